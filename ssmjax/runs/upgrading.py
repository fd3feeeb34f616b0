"""Brings what an earlier release stored up to date as it is opened, so that no other code needs to know its age.

This happens in memory, since a checkpoint's copy of `run.json` has a checksum. When a default changes, or a new
setting's default is not what the code did before, add the old value to `_FORMER_DEFAULTS`.
"""

import copy
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

RELEASE = 3

_MAIN_SCORES = {  # by objective, for runs that did not record theirs
    "chat": "reply",
    "decisions": "log_loss",
    "manifold": "denoised_token",
    "latent": "latent_mse",
    "adapter": "second_token",
}
_STACK = {"mixer_options": {}, "without_mlp": ["mamba2"]}
# By the last release that had them, oldest first. A group is "data", "model NAME" or "objective NAME".
_FORMER_DEFAULTS: dict[int, dict[str, dict[str, Any]]] = {
    1: {
        "model ssm": {**_STACK, "mixers": [], "context": 1024, "head_bias": True},
        "model gpt": {**_STACK, "mixers": ["attention"]},
    },
    2: {
        "data": {"strict": False, "split": "end", "separator": "", "keep_splits": True, "conversations": "transcript"},
        "objective chat": {"context_tokens": 1024},
    },
}


def description(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a `run.json`. Whatever is malformed stays so, for validation to name."""
    release = stored.get("release", 2 if stored.get("identity") else 1)  # the first two did not record their number
    current = {**stored, "release": release}
    if isinstance(stored.get("settings"), dict):
        current["settings"] = settings(stored["settings"])
    _without_what_was_ignored(_group(current, "settings"), release)
    if release < 3:
        objectives = [_group(stage, "objective").get("name") for stage in _stages(_group(current, "settings"))]
        current["main_score"] = _MAIN_SCORES.get(str(objectives[-1] if objectives else None), "next_token")
    if release == 1:
        current["identity"] = ""
        if stored.get("built_in_recipe") is None:
            released = json.loads(Path(__file__).with_name("release_1_recipes.json").read_bytes())
            current["built_in_recipe"] = released.get(str(stored.get("recipe")))
    return current


def settings(stored: dict[str, Any], release: int = 1) -> dict[str, Any]:
    """A run's or an export's settings. Those are stored in full, so one that is absent did not exist yet."""
    values = copy.deepcopy(stored)
    _group(values, "data").pop("reading", None)  # the version of the rules for reading. Hashes show any difference
    for former in (groups for last, groups in _FORMER_DEFAULTS.items() if last >= release):
        for name, group in _groups(values):
            for setting, value in former.get(name, {}).items():
                group.setdefault(setting, copy.deepcopy(value))
    return values


def command(requested: Settings, recipe: Mapping[str, Any], changes: Mapping[str, Any], release: int) -> Settings:
    """What `recipe` with dotted `changes`, which mean `requested` today, meant to the release that began a run."""
    values = dataclasses.asdict(requested)
    in_recipe = recipe.get("data", {})
    values["data"] = {name: it for name, it in values["data"].items() if name in in_recipe or f"data.{name}" in changes}
    values = settings(values, release)
    _without_what_was_ignored(values, release)
    return build(Settings, values)


def fits_context(release: int) -> bool:
    """Whether that release made a model's context its training window."""
    return release > 2


def _without_what_was_ignored(values: dict[str, Any], release: int) -> None:
    """Some settings had no effect then, and would have one today."""
    for stage in _stages(values):
        optimizer = _group(stage, "optimizer")
        is_split = optimizer.get("name") == "muon" or optimizer.get("adam_learning_rate") is not None
        if release == 1 and not is_split:
            optimizer["adam_weight_decay"] = optimizer.get("weight_decay", 0.0)
        if release < 3 and _group(values, "model").get("name") != "ssm":  # such as a subclass of it
            optimizer["sparse_tables"] = False


def _groups(values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "data", _group(values, "data")
    for kind, owner in [("model", values), *(("objective", stage) for stage in _stages(values))]:
        group = _group(owner, kind)
        yield f"{kind} {group.get('name')}", group


def _stages(values: dict[str, Any]) -> list[dict[str, Any]]:
    stages = values.get("stages")
    return [it for it in stages if isinstance(it, dict)] if isinstance(stages, list | tuple) else []


def _group(owner: dict[str, Any], name: str) -> dict[str, Any]:
    group = owner.get(name)
    return group if isinstance(group, dict) else {}
