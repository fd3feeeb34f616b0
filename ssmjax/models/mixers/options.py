"""Reads `model.mixer_options`, in which `MIXER.NAME` is for one kind of mixer and `NAME` is for all that have it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ssmjax import arrays
from ssmjax.errors import UserError, unknown
from ssmjax.models.mixers.registry import MIXERS, option_types, short_name
from ssmjax.settings import plugins
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

_PREFIX = "model.mixer_options."


def read_options(mixers: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """Each option as the type of the field that it sets. One that no mixer has is refused.

    Those of a built-in mixer are taken even if the model lacks it, so that a recipe's mixers can be changed.
    """
    if not given:
        return {}
    groups, types = _types(mixers)
    suggestions = list(types)
    if _split(given, groups, types)[1]:
        groups, _ = _types([*MIXERS, *mixers])
        types = _types(list(MIXERS))[1] | types
    options = {}
    for key, value in sorted(given.items()):
        if isinstance(value, Mapping) and key in groups:
            own = groups[key]
            options[key] = {
                name: _read(name, value[name], own, list(own), f"{_PREFIX}{key}.") for name in sorted(value)
            }
        elif isinstance(value, Mapping) and key not in types:
            raise unknown("mixer in model.mixer_options", key, list(groups))
        else:
            options[key] = _read(key, value, types, suggestions, _PREFIX)
    return options


def options_for(mixers: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that reach any of `mixers`."""
    return _split(options, *_types(mixers))[0]


def idle_options(mixers: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    """The full names of those that reach none of `mixers`."""
    return list(arrays.flatten(_split(options, *_types(mixers))[1], _PREFIX))


def without_options_of(others: Sequence[str], mixers: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that reach `others` and none of `mixers`. A misspelt one stays, for the model to refuse."""
    theirs = options_for(others, options)
    ours = options_for(mixers, theirs) if theirs else {}
    return {key: value for key, value in options.items() if key in ours or key not in theirs}


def fit_recipe(settings: Settings, recipe: Mapping[str, Any]) -> Settings:
    """Without the options of the recipe's own plug-ins, where other mixers have taken their place."""
    model = settings.model
    if not (isinstance(recipe.get("model"), Mapping) and isinstance(model.get("mixer_options"), Mapping)):
        return settings
    others = _plug_ins(recipe["model"].get("mixers", ()))
    options = without_options_of(others, model.get("mixers", ()), model["mixer_options"])
    return dataclasses.replace(settings, model=model | {"mixer_options": options})


def fit_changes(changes: Mapping[str, Any], others: Sequence[str]) -> dict[str, Any]:
    """A trial's dotted `changes`, without the options of the plug-ins among `others` that only other trials have."""
    if "model.mixers" not in changes:
        return dict(changes)
    own = functools.partial(without_options_of, _plug_ins(others), changes["model.mixers"])
    fitted = dict(changes)
    for key, value in changes.items():
        if key == "model.mixer_options" and isinstance(value, Mapping):
            fitted[key] = own(value)
        elif key.startswith(_PREFIX) and not own(arrays.unflatten({key.removeprefix(_PREFIX): value})):
            del fitted[key]
    return fitted


def _plug_ins(mixers: Sequence[str]) -> list[str]:
    return [name for name in mixers if plugins.Reference.parse(name)]


def _types(mixers: Sequence[str]) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """The types of the options: by each mixer's short name, and all together."""
    groups: dict[str, dict[str, Any]] = {}
    for name in mixers:
        groups.setdefault(short_name(name), {}).update(option_types(name))
    return groups, {key: hint for group in groups.values() for key, hint in group.items()}


def _split(options: Mapping[str, Any], groups: Mapping, types: Mapping) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that `groups` or `types` know, and the rest."""
    known = {key: it for key, it in options.items() if key in types or (key in groups and isinstance(it, Mapping))}
    return known, {key: value for key, value in options.items() if key not in known}


def _read(name: str, value: Any, types: Mapping[str, Any], suggestions: list[str], prefix: str) -> Any:
    if name in types:
        return getattr(build(dataclasses.make_dataclass("Option", [(name, types[name])]), {name: value}, prefix), name)
    if not suggestions:
        raise UserError(f"Leave {prefix}{name} out: it reaches no mixer that has settings.")
    raise unknown("setting", prefix + name, [prefix + known for known in suggestions])
