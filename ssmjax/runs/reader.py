"""What a run is and how far it has come, from its small files and the end of its log.

It needs no JAX, follows no link out of the run, and makes what it can of a run that is damaged or still being written.
"""

import dataclasses
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ssmjax.errors import UserError
from ssmjax.runs import groups, manifest, status, upgrading
from ssmjax.runs.logs import METRICS
from ssmjax.runs.metric_blocks import Step
from ssmjax.runs.safe_files import conform, fitting, modified_at, own_file, read_last_objects, read_object
from ssmjax.runs.stored_arrays import snapshot_paths
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

EXPORT = "model.json"
_DEEPEST = 3
_TAIL_BYTES = 1 << 15
_SECONDS_OF_SILENCE = 20


class _Stage(msgspec.Struct):
    """As the status or the settings describe it."""

    name: str
    steps: int = 0
    train: list[str] = []
    freeze: list[str] = []
    frozen: list[str] | None = None


def mapping(value: Any) -> dict[str, Any]:
    return conform(value, dict, {})


def runs_in(folder: Path) -> Iterator[Path]:
    for parent, inner, _ in os.walk(folder):  # which follows no link
        path = Path(parent)
        if is_run := own_file(path, manifest.NAME):
            yield path
        is_last = is_run or len(path.relative_to(folder).parts) >= _DEEPEST
        inner[:] = [] if is_last else sorted(it for it in inner if not it.startswith("."))


def newest_snapshot(run: Path) -> str | None:
    """Its path within the run."""
    found = [] if os.path.islink(run / "snapshots") else snapshot_paths(run / "snapshots")
    return f"snapshots/{found[0].name}" if found else None


def up_to_date(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a `run.json` in today's form. If its settings are sound, every default is written out."""
    current = upgrading.description(stored)
    if mapping(stored.get("settings")):
        with suppress(UserError):
            settings = dataclasses.asdict(build(Settings, current["settings"]))
            current["settings"] = json.loads(json.dumps(settings))
    return current


def traits(run: Path | None) -> groups.Traits:
    """What decides a run's result. An export has none, and nor has a model that is only in memory."""
    return groups.traits(description(run)) if run and own_file(run, manifest.NAME) else {}


def description(run: Path) -> dict[str, Any]:
    """`run.json`, or as much of it as an export's sidecar holds."""
    if stored := read_object(run, manifest.NAME):
        return up_to_date(stored)
    sidecar = read_object(run, EXPORT)
    settings = {"model": sidecar.get("model_config")} | mapping(sidecar.get("checkpoint_config")) if sidecar else {}
    return mapping(sidecar.get("provenance")) | {"settings": settings, "parameters": sidecar.get("num_parameters")}


def outline(run: Path) -> dict[str, Any]:
    described = description(run)
    stored = read_object(run, status.NAME)
    is_run = modified_at(run, manifest.NAME) is not None
    lines = fitting(read_last_objects(run, METRICS, _TAIL_BYTES), Step)
    last = lines[-1] if lines else {}
    settings = mapping(described.get("settings"))
    planned = conform(stored.get("stages") or settings.get("stages"), list[_Stage], [])
    # Weights that were saved from Python keep their stages, though no device trained them into this folder.
    was_saved = described.get("recipe") == manifest.IMPORTED and not described.get("device")
    stages = _stages(planned, last) if is_run and not was_saved else []
    touched = [it for name in (METRICS, manifest.NAME) if (it := modified_at(run, name)) is not None]
    if stored.get("state"):
        stored = status.settle(stored, modified_at(run, status.NAME) or 0.0)
    else:
        stored = {"state": _guess_state(stages, max(touched)) if touched else "exported"}
    state, reason = stored["state"], stored.get("reason")
    if is_run and not settings:
        state, reason = "damaged", f"Its {manifest.NAME} is damaged. Restore it from a copy."
    elif state == "stopped" and reason:
        reason = f"Stopped early: {reason}."
    snapshot = newest_snapshot(run)
    recent = [it for it in lines if it["stage"] == last["stage"]]
    saved_best = saved_totals(run, snapshot, last.get("stage", "")).get("best_val_loss")
    return {
        "state": state,
        "reason": reason,
        "started_at": stored.get("started_at"),
        "updated_at": max(touched, default=None),
        "recipe": described.get("recipe"),
        "device": mapping(described.get("device")),
        "parameters": stored.get("parameters", described.get("parameters")),
        "stages": stages,
        "snapshot": snapshot,
        "last": {name: last.get(name) for name in ("stage", "step", "loss")},
        "best_val_loss": min(fitting([saved_best, *(it.get("val_loss") for it in recent)], float), default=None),
    }


def saved_totals(run: Path, snapshot: str | None, stage: str) -> dict[str, Any]:
    """A stage's steps, tokens, seconds and scores, as a checkpoint records them."""
    stages = mapping(read_object(run, f"{snapshot}/progress.json").get("stages")) if snapshot else {}
    return mapping(stages.get(stage))


def _stages(planned: list[_Stage], last: dict[str, Any]) -> list[dict[str, Any]]:
    names = [it.name for it in planned]
    current = names.index(last["stage"]) if last.get("stage") in names else -1
    stages = []
    for index, stage in enumerate(planned):
        # Settings do not list what is frozen, but what an earlier stage trained and this one does not must be.
        earlier = [part for it in planned[:index] for part in it.train if stage.train and part not in stage.train]
        frozen = [*dict.fromkeys(earlier + stage.freeze)] if stage.frozen is None else stage.frozen
        done = stage.steps if index < current else last["step"] if index == current else 0
        stages.append({"name": stage.name, "steps": stage.steps, "done": done, "train": stage.train, "frozen": frozen})
    return stages


def _guess_state(stages: list[dict[str, Any]], touched_at: float) -> str:
    """For a run that has no status file."""
    if not stages:
        return "imported"
    if all(it["done"] >= it["steps"] for it in stages):
        return "completed"
    return "running" if time.time() - touched_at < _SECONDS_OF_SILENCE else "stopped"
