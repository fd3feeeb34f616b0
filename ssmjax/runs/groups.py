"""Which runs are repeats of one another with other seeds, and what tells the groups apart. It needs no JAX."""

import json
import math
import re
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from ssmjax.runs.manifest import FITTING, IMPORTED, WATCHING

T = TypeVar("T")
Traits = dict[str, str]

_NAMED_FIRST = ("recipe", "model.name", "model.mixers", "data.tokenizer")
_SELF_EVIDENT = ("recipe", "model.mixers")
# These mostly follow from other settings, so they are named only if nothing else tells two groups apart.
_IMPLIED = re.compile(r"hashes\.|parents\.|.*vocabulary_size|.*adam_weight_decay|.*earlier_plans")
_MOST_NAMED = 3


def spell(value: Any) -> str:
    """As `--set` takes it."""
    if isinstance(value, list | tuple):
        return ",".join(map(spell, value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def traits(description: Mapping[str, Any]) -> Traits:
    """What decides a run's result, from its `reader.description`. There are none if that does not say."""
    settings = description.get("settings")
    if not isinstance(settings, dict) or description.get("recipe") in (None, IMPORTED):
        return {}
    kept = {key: value for key, value in settings.items() if key not in WATCHING}
    origin = {key: description.get(key) or {} for key in ("hashes", "parents")}
    found = _flatten({"recipe": description["recipe"]} | kept | origin)
    if settings.get("budget"):  # which gives each run its own number of steps
        found = {key: it for key, it in found.items() if not key.endswith((".steps", ".earlier_plans"))}
    # A setting that every stage shares goes by its short name.
    stages = {key.split(".")[1] for key in found if key.startswith("stages.")}
    own = by(list(found), lambda key: key.split(".", 2)[-1] if key.startswith("stages.") else None)
    for short, keys in own.items():
        if short not in (None, "name") and len(keys) == len(stages) and len({found[key] for key in keys}) == 1:
            (found[short],) = {found.pop(key) for key in keys}
    return found


def _flatten(value: Any, key: str = "") -> Traits:
    if key == "stages" and isinstance(value, list):
        value = {str(stage.get("name")): stage for stage in value if isinstance(stage, dict)}
    if isinstance(value, dict):
        inner = (_flatten(item, f"{key}.{name}".lstrip(".")) for name, item in value.items())
        return {name: text for it in inner for name, text in it.items()}
    if key.endswith("paths") and isinstance(value, list):  # files may move, and their hashes tell them apart
        value = [PurePath(str(it)).name for it in value]
    return {key: spell(value)}


def by(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found


def group(runs: Sequence[tuple[str, Traits]], always: Sequence[str] = ()) -> list[dict[str, Any]]:
    """For each name and traits: the name of its `group`, its `seed`, and its `settings` that differ among the runs.

    A run without traits stands alone, under its own name. So does a copy, since a seed must not count twice.
    The keys in `always` are part of the names even if they do not differ.
    """
    plain = [(name, {key: it for key, it in own.items() if key not in FITTING}) for name, own in runs]
    if len({frozenset(own.items()) for _, own in plain}) == len({frozenset(own.items()) for _, own in runs}):
        runs = plain  # how a run was fitted to its device counts only where that is what is compared
    first = {frozenset(own.items()): place for place, (_, own) in reversed(list(enumerate(runs))) if own}
    known = {
        place: {key: it for key, it in runs[place][1].items() if key != "seed"} for place in sorted(first.values())
    }
    naming, differing = ([*dict.fromkeys([*always, *keys])] for keys in _telling_apart(list(known.values())))
    found = []
    for place, (name, own) in enumerate(runs):
        settings = {key: _brief(key, own[key], known.values()) for key in differing if key in own}
        shown = label({key: settings[key] for key in naming if key in settings}) or own.get("recipe")
        seed = int(own["seed"]) if own.get("seed", "").isdecimal() else None
        found.append({"group": shown if place in known else name, "seed": seed, "settings": settings})
    return found


def _telling_apart(runs: list[Traits]) -> tuple[list[str], list[str]]:
    """The keys to name the groups by, and those together with all others that were set differently."""

    def count(keys: Iterable[str]) -> int:
        return len({tuple(run.get(key) for key in keys) for run in runs})

    keys = [key for key in dict.fromkeys([*_NAMED_FIRST, *(key for run in runs for key in run)]) if count([key]) > 1]
    explicit = [key for key in keys if all(key in run for run in runs) and not _IMPLIED.match(key)]
    naming = list(explicit) if len(explicit) <= _MOST_NAMED else []
    for key in explicit + keys:
        if count([*naming, key]) > count(naming):
            naming.append(key)
    return naming, list(dict.fromkeys(naming + explicit))


def _brief(key: str, value: str, runs: Iterable[Traits]) -> str:
    """Without the path of a plug-in's copy or the tail of a hash, unless two values would then look alike."""

    def shorten(text: str) -> str:
        return re.sub(r"code/\w+/[^,]+\.py:|(?<=^[0-9a-f]{8})[0-9a-f]{56}$", "", text)

    values = {run[key] for run in runs if key in run}
    return shorten(value) if len(set(map(shorten, values))) == len(values) else value


def label(settings: Mapping[str, Any]) -> str:
    """Short enough for a legend, such as `deltanet, learning_rate=0.01`."""
    words = {key: key.removesuffix(".name").rpartition(".")[2] for key in settings}
    names = {key: key if [*words.values()].count(word) > 1 else word for key, word in words.items()}
    values = {key: spell(value) or "none" for key, value in settings.items()}
    return ", ".join(it if key in _SELF_EVIDENT else f"{names[key]}={it}" for key, it in values.items())


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def add_statistics(rows: Sequence[dict[str, Any]], keys: Sequence[str], counts: Callable[[Any], bool]) -> None:
    """Give each of one group's rows the `mean` and `spread` of `keys`, over the `seeds` rows for which `counts` holds.

    The spread is the sample standard deviation. One value that is missing or not finite leaves the group without both.
    """
    counted = list(filter(counts, rows))
    columns = {key: [row[key] for row in counted] for key in keys}
    columns = {key: values if all(map(_is_finite, values)) else [] for key, values in columns.items()}
    mean = {key: statistics.fmean(values) if values else None for key, values in columns.items()}
    spread = {key: statistics.stdev(values) if len(values) > 1 else None for key, values in columns.items()}
    for row in rows:
        row |= {"seeds": len(counted), "mean": mean, "spread": spread}
