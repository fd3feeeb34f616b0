"""Finds what a sweep's folder already holds of its trials, however their values were spelt then."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ssmjax import arrays
from ssmjax.errors import UserError
from ssmjax.experiments.grid import Trial
from ssmjax.files import local_path
from ssmjax.runs import code, groups, manifest, upgrading
from ssmjax.runs.manifest import Manifest
from ssmjax.settings import recipes
from ssmjax.settings.durations import parse_duration
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build


def for_trials(out: str | Path) -> Path:
    folder = local_path(out)
    if folder.is_file() or (folder / manifest.NAME).exists():
        raise UserError(f"{folder} is a file or a run, so it is left alone. Give --out a folder for the trials.")
    return folder


def stored_runs(out: Path) -> dict[str, Manifest]:
    found = {}
    for path in sorted(out.glob(f"*/{manifest.NAME}")):
        with suppress(UserError):  # if it is a trial's, that trial reports it
            found[path.parent.name] = Manifest.read(path.parent)
    return found


def refuse_repeats(trials: Sequence[Trial], settings: Sequence[Settings]) -> None:
    for first, *others in groups.by(zip(trials, settings, strict=True), lambda it: _meaning(it[1])).values():
        if others:
            raise UserError(f"{first[0].name} and {others[0][0].name} are the same trial twice. Leave one value out.")


def in_their_folders(trials: Sequence[Trial], out: Path, stored: Mapping[str, Manifest]) -> list[Trial]:
    """A trial without a folder of its own name takes one that varied the same settings, and has its values."""
    names = {trial.name for trial in trials}
    spare = groups.by((name for name in stored if name not in names), _pattern)

    def holds(name: str, trial: Trial) -> bool:
        with suppress(UserError):  # such as a stage that this run lacks, or code that is not trusted
            own = build(Settings, code.as_runnable(out / name, stored[name].settings))
            return _meaning(recipes.change(own, trial.settings)) == _meaning(recipes.change(own, {}))
        return False

    found = []
    for trial in trials:
        candidates = [] if trial.name in stored else spare.get(_pattern(trial.name), [])
        if name := next((it for it in candidates if holds(it, trial)), None):
            candidates.remove(name)
        found.append(trial._replace(name=name or trial.name))
    return found


def former_defaults(
    stored: Mapping[str, Manifest], plain_recipe: dict[str, Any], trials: Sequence[Settings]
) -> dict[str, Any]:
    """The changes by which a new trial gets the recipe and the defaults of those that an earlier release began."""
    oldest = min(stored.values(), key=lambda it: it.release, default=None)
    if oldest is None or oldest.release == upgrading.RELEASE:
        return {}

    def values(recipe: dict[str, Any], release: int) -> dict[str, Any]:
        whole = dataclasses.asdict(upgrading.command(recipes.load_recipe(recipe, {}), recipe, {}, release))
        only_stage = whole["stages"][0] if len(whole["stages"]) == 1 else {}
        return arrays.flatten({"data": whole["data"], **only_stage})

    today = values(plain_recipe, upgrading.RELEASE)
    former = values(oldest.built_in_recipe or plain_recipe, oldest.release)
    changes = {key: value for key, value in former.items() if value != today.get(key)}
    model = oldest.settings["model"]
    if "context" in model and all(it.model.get("name", model["name"]) == model["name"] for it in trials):
        changes["model.context"] = model["context"]
    return changes


def _pattern(name: str) -> tuple[str, ...]:
    """The settings that a folder's name gives values for, and its seed."""
    return *re.findall(r"(?:^|,)([\w.]+)=", name), name.rpartition("=")[2]


def _meaning(settings: Settings) -> str:
    """Equal for settings that differ only in spelling."""
    values = code.as_stored(dataclasses.asdict(settings))  # a plug-in counts by its content
    values["budget"] = settings.budget and parse_duration(settings.budget, "--budget")
    values["stages"] = {stage["name"]: stage for stage in values["stages"]}
    flat = arrays.flatten(values)
    untyped = [key for key in flat if re.match(r"model\.|stages\.\w+\.(objective|optimizer\.options)\.", key)]
    return json.dumps(flat | {key: _read(flat[key]) for key in untyped}, sort_keys=True)


def _read(value: Any) -> Any:
    """A model's or an objective's option stays text until its class is loaded."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    pieces = groups.spell(value).split(",")
    for place, piece in enumerate(pieces):
        with suppress(ValueError):
            pieces[place] = repr(float(piece))
    return [{"true": True, "false": False, "none": None, "null": None}.get(it.lower(), it) for it in pieces]
