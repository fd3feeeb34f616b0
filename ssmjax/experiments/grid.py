"""The trials of a sweep: every combination of the varied settings, for every seed."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ssmjax.errors import UserError, unknown
from ssmjax.runs.groups import spell
from ssmjax.settings import overrides
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

MOST_TRIALS = 10_000
_LONGEST_NAME = 120


class Trial(NamedTuple):
    name: str  # of its folder
    settings: dict[str, Any]  # those that are varied
    seed: int
    implied: Mapping[str, Any] = {}  # settings that follow from the varied ones, and so are no part of its name


def trials(vary: Mapping[str, Any], seeds: range, fixed: Collection[str] = ()) -> list[Trial]:
    """Seed by seed, so that a sweep that is cut short has tried every setting. `fixed` holds the keys of `--set`."""
    if not isinstance(vary, Mapping):
        raise UserError(f"vary is {vary!r}. Give a dictionary, such as {{'model.width': [64, 128]}}.")
    choices = {key: _values(key, values) for key, values in vary.items()}
    if both := [key for key in choices if key in fixed or f"{key}.name" in fixed]:
        raise UserError(f"{both[0]} is both varied and set. Leave one of them out.")
    if "seed" in choices and len(seeds) > 1:
        raise UserError("Both --seeds and --vary give the seeds. Leave one of them out.")
    all_seeds = [build(Settings, {"model": {}, "seed": it}).seed for it in choices.pop("seed", ())] or seeds
    if (count := len(all_seeds) * math.prod(map(len, choices.values()))) > MOST_TRIALS:
        raise UserError(f"That is {count:,} trials, and a sweep takes at most {MOST_TRIALS:,}. Vary less.")
    grid = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    return [trial(settings, seed) for seed in all_seeds for settings in grid]


def trial(settings: dict[str, Any], seed: int, implied: Mapping[str, Any] | None = None) -> Trial:
    return Trial(_name(settings, seed), settings, seed, implied or {})


def with_own_settings(trials: list[Trial], settings_for: Mapping[str, Mapping[str, Any]]) -> list[Trial]:
    """`settings_for` is by one of the varied values. A plug-in also answers to its name without its file."""
    if not isinstance(settings_for, Mapping):
        raise UserError(f"settings_for is {settings_for!r}. Give a dictionary, such as {{'mamba2': {{'steps': 9}}}}.")
    own = {spell(name): overrides.dotted(settings) for name, settings in settings_for.items()}
    known = dict.fromkeys(name for it in trials for name in _names_of(it))
    for name, settings in own.items():
        if name not in known:
            raise unknown("value of --vary in --set-for", name, known)
        if both := settings.keys() & {"seed", *trials[0].settings}:
            raise UserError(f"{min(both)} is both varied and set for {name}. Leave one of them out.")
    return [
        it._replace(implied={key: value for name in own if name in _names_of(it) for key, value in own[name].items()})
        for it in trials
    ]


def _names_of(trial: Trial) -> list[str]:
    spellings = [spell(value) for value in trial.settings.values()]
    return spellings + [re.sub(r"[^,]*:(?=[^\W\d])", "", it) for it in spellings]


def _values(key: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Collection) or not len(values):
        raise UserError(f"The values to vary for {key} are {values!r}. Give a list of at least one.")
    values = [overrides.plain(value, key) for value in values]
    if len(set(map(spell, values))) < len(values):
        raise UserError(f"{key} is given the same value twice. To repeat a trial, use --seeds.")
    return values


def _name(settings: Mapping[str, Any], seed: int) -> str:
    """It depends on nothing but the trial's own values, so a grid can grow and keep what it has."""
    pairs = [(key, spell(settings[key])) for key in sorted(settings)]
    readable = [f"{key}={value.replace(',', '+').replace(':', '@')}," for key, value in pairs]
    name = re.sub(r"[^A-Za-z0-9_.,=+@-]", "_", "".join(readable))[:_LONGEST_NAME]
    if name != "".join(readable) or any(set(value) & set("+@=") for _, value in pairs):
        name = f"{name.rstrip(',')}-{hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:6]},"
    return f"{name}seed={seed}"
