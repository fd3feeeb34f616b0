"""Reads the settings that a user gives, nested or dotted, and merges them into a recipe's."""

import dataclasses
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ssmjax import arrays
from ssmjax.errors import UserError, unknown
from ssmjax.settings import plugins
from ssmjax.settings.schema import Settings, StageSettings
from ssmjax.settings.validation import Typed, as_list

_STAGE_FIELDS = [field.name for field in dataclasses.fields(StageSettings) if field.name != "name"]
_RUN_FIELDS = [field.name for field in dataclasses.fields(Settings)]
_NAMED = ("model", "objective", "optimizer", "schedule")  # a bare name may stand for one of these groups
_GROUPS = (*_NAMED, "data", "save", "evaluation", "samples", "profile", "serve", "optimizer.options")
_CODE = ("model.name", "model.recurrence", "model.mixers", "objective.name", "optimizer.name")
_STACK_FIELDS = {"depth", "width", "heads", "dropout", "vocabulary_size"}
_SHARED_FIELDS = dict.fromkeys(("ssm", "gpt", "stack"), _STACK_FIELDS) | {"dlm": {"width", "vocabulary_size"}}


class _NameInGroup(str):
    """A name that came in a dictionary. If it is a new choice, that dictionary is all of its settings."""


def is_group(value: Any) -> bool:
    """A dictionary or a ConfigDict, which is no Mapping."""
    return hasattr(value, "items") and not isinstance(value, type)


def plain(value: Any, key: str = "") -> Any:
    """The user's value for the setting `key`, in the types that a run can store."""
    setting = _within_stage(key)
    if is_group(value):
        return {name: plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if setting == "model.mixers" and value is not None:
        mixers = as_list(Typed(value) if isinstance(value, str) else value, key)
        return [plugins.name_of(it.strip() if isinstance(it, str) else it, key) for it in mixers]
    if (setting in _CODE or f"{setting}.name" in _CODE) and value is not None:
        return plugins.name_of(value, key)
    if key == "data.field" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, list | tuple):
        return [plain(item, f"{key}.{place}") for place, item in enumerate(value)]
    if setting.startswith("optimizer.options."):
        if callable(value):
            raise UserError(f"A run cannot store {value!r} as {key}. Pass it on in an optimizer plug-in of your own.")
        if isinstance(value, Typed):
            with suppress(ValueError):
                return json.loads(value)
    if key == "budget" and isinstance(value, int | float):
        return f"{value:f}".rstrip("0").rstrip(".") + "s"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The user's settings with one dotted key for each, however they were nested."""
    if not is_group(settings):
        raise UserError(f"The settings are {settings!r}, but they must be a dictionary, such as {{'steps': 100}}.")
    found: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        setting = _within_stage(key)
        if is_group(value) and (setting in _GROUPS or setting in ("", "stages")):
            found |= dotted(value, f"{key}.")
        elif setting in _NAMED and value is not None:
            found[f"{key}.name"] = plain(value, key)
        elif name == "name" and setting in _CODE and value is not None:
            found[key] = _NameInGroup(plain(value, key))
        else:
            found[key] = plain(value, key)
    return found


def merge(values: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Put dotted `changes` into a run's plain `values`. One stage's own change beats one for all stages."""
    stages = {stage["name"]: stage for stage in values["stages"]}
    of_run, of_all_stages = {}, {}
    of_stage: dict[str, dict[str, Any]] = {name: {} for name in stages}
    for key, value in changes.items():
        first, *rest = key.split(".")
        if first == "stages" and len(rest) > 1:
            if rest[0] not in stages:
                raise unknown("stage", rest[0], stages)
            of_stage[rest[0]][_within_stage(key)] = value
        elif first in _STAGE_FIELDS:
            of_all_stages[key] = value
        elif first in _RUN_FIELDS and first != "stages":
            of_run[key] = value
        else:
            raise unknown("setting", key, [*_RUN_FIELDS, *_STAGE_FIELDS, "stages.NAME.SETTING"])
    for group, own in [(values, of_run), *((stages[name], of_all_stages | of_stage[name]) for name in stages)]:
        _drop_old_choices(group, own)
        _drop_narrower_options(group, own)
        if "steps" in own:
            if own.get("epochs") is not None:
                raise UserError("Both steps and epochs say how long a stage is. Leave one of them out.")
            group["epochs"] = None
        for key, value in own.items():
            _assign(group, key.split("."), value, key)


def _within_stage(key: str) -> str:
    return ".".join(key.split(".")[2:]) if key.startswith("stages.") else key


def _drop_old_choices(values: dict[str, Any], changes: Mapping[str, Any]) -> None:
    for kind in ("model", "objective", "optimizer"):
        name, old = changes.get(f"{kind}.name"), values.get(kind, {})
        if name is None or name == old.get("name", name):
            continue
        if kind == "optimizer":
            old["options"] = {}  # all optimizers share its other settings
        elif (
            isinstance(name, _NameInGroup)
            or not _has_fields(kind, name, old.keys() - {"name"})
            or (name in _SHARED_FIELDS and old.get("heads") == 0)
        ):
            old.clear()


def _drop_narrower_options(values: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """A change for all mixers replaces what the recipe gave to one."""
    options = values.get("model", {}).get("mixer_options")
    changed = arrays.flatten(changes)
    for own in filter(is_group, options.values() if is_group(options) else ()):
        for name in [name for name in own if f"model.mixer_options.{name}" in changed]:
            del own[name]


def _has_fields(kind: str, name: str, fields: set[str]) -> bool:
    """A choice that has all of the old one's settings, as a subclass does, keeps their values."""
    if not fields or plugins.Reference.parse(name) is None:
        return fields <= _SHARED_FIELDS.get(name, set())
    return fields <= set(getattr(plugins.resolve(kind, name, {}), "__dataclass_fields__", ()))


def _assign(group: dict[str, Any], path: list[str], value: Any, key: str) -> None:
    name, *rest = path
    if rest:
        if not isinstance(group.setdefault(name, {}), dict):
            raise UserError(f"Unknown setting {key!r}: {name!r} is not a group. `ssmjax info RECIPE` lists them.")
        _assign(group[name], rest, value, key)
    elif isinstance(group.get(name), dict) and isinstance(value, dict):
        for inner, item in value.items():
            _assign(group[name], [inner], item, key)
    else:
        group[name] = str(value) if isinstance(value, _NameInGroup) else value
