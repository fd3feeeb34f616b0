"""`markers.json`: the notes that a user pins to steps."""

import json
import threading
import uuid
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from ssmjax.errors import UserError
from ssmjax.runs.metric_blocks import Step
from ssmjax.runs.safe_files import conform, fitting, own_file, read_object, replace_file

NAME = "markers.json"
MOST_MARKERS = 200
LONGEST_LABEL = 120
_WRITING = threading.Lock()


class _Marker(Step):
    id: Any
    label: str


def read_markers(run: Path) -> list[dict[str, Any]]:
    return fitting(read_object(run, NAME).get("markers"), _Marker)[:MOST_MARKERS]


def damage(run: Path) -> str | None:
    """What to tell the user if the file holds anything that rewriting it would lose."""
    stored = read_object(run, NAME)
    if not own_file(run, NAME) or (stored.get("format_version", 1), stored.get("markers")) == (1, read_markers(run)):
        return None
    return f"This run's {NAME} is damaged or from a newer version, so it is left as it is. Repair it or move it away."


def add_marker(run: Path, stage: Any, step: Any, label: Any) -> list[dict[str, Any]]:
    marker = {"id": uuid.uuid4().hex, "stage": stage, "step": step, "label": label}
    if conform(marker, Step) is None or len(stage) > LONGEST_LABEL:
        raise UserError("A marker has no valid place. Give it a stage's name and a whole step from 0 up.")
    if not conform(label, Annotated[str, Meta(max_length=LONGEST_LABEL)], "").strip():
        raise UserError(f"A marker's label is missing or too long. Give it 1 to {LONGEST_LABEL} characters.")
    with _WRITING:
        markers = read_markers(run)
        kept = [(it["stage"], it["step"], it["label"].strip()) for it in markers]
        if (stage, step, label.strip()) in kept and not damage(run):  # as after a double click
            return markers
        if len(markers) >= MOST_MARKERS:
            raise UserError(f"A run can have {MOST_MARKERS} markers. Remove one first.")
        return _write(run, sorted([*markers, marker], key=lambda it: it["step"]))


def remove_marker(run: Path, identity: Any) -> list[dict[str, Any]]:
    with _WRITING:
        return _write(run, [it for it in read_markers(run) if it["id"] != identity])


def _write(run: Path, markers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if problem := damage(run):
        raise UserError(problem)
    try:
        replace_file(run / NAME, json.dumps({"format_version": 1, "markers": markers}, indent=2).encode() + b"\n")
    except OSError as error:
        raise UserError(
            f"Markers cannot be saved in this run's folder ({error.strerror}). Make it writable, or use a copy."
        ) from error
    return markers
