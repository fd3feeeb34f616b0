"""Reading and writing in a folder that someone else may have made, without following a link out of it."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from ssmjax.files import write_atomically


def _stays_in(folder: Path, path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def own_file(folder: Path, name: str) -> Path | None:
    """The path of an ordinary file that really lies in the folder."""
    path = folder / name
    return path if os.path.isfile(path) and _stays_in(folder, path) else None


def own_tree(folder: Path, name: str) -> Path | None:
    """The path of an inner folder, if a library can read all of it without leaving `folder`."""
    path = folder / name
    if not (os.path.isdir(path) and _stays_in(folder, path)):
        return None
    for parent, folders, files in os.walk(path):
        if any(os.path.islink(Path(parent, it)) for it in folders):
            return None
        if not all(own_file(folder, str(Path(parent, it).relative_to(folder))) for it in files):
            return None
    return path


def conform(value: Any, kind: Any, default: Any = None) -> Any:
    """A JSON value as the type `kind`, or else `default`."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError):
        return default


def fitting(values: Any, kind: Any) -> list[Any]:
    """Those of a list's JSON values that have the type `kind`, unchanged."""
    if conform(values, list[kind]) is not None:
        return values
    return [it for it in conform(values, list, []) if conform(it, kind) is not None]


def parse_object(text: bytes) -> dict[str, Any]:
    """A JSON object, or an empty one for anything else. msgspec would refuse a sample with a lone surrogate in it."""
    try:
        return conform(json.loads(text, parse_constant=lambda _: None), dict, {})
    except (ValueError, RecursionError):
        return {}


def read_object(folder: Path, name: str) -> dict[str, Any]:
    try:
        return parse_object(path.read_bytes()) if (path := own_file(folder, name)) else {}
    except OSError:
        return {}


def read_last_objects(folder: Path, name: str, most_bytes: int) -> list[dict[str, Any]]:
    """The whole, undamaged lines at the end of a JSONL file."""
    if not (path := own_file(folder, name)):
        return []
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, path.stat().st_size - most_bytes))
            lines = file.read(most_bytes).split(b"\n")[bool(start) : -1]
    except OSError:
        return []
    return [it for it in map(parse_object, lines) if it]


def modified_at(folder: Path, name: str) -> float | None:
    try:
        return path.stat().st_mtime if (path := own_file(folder, name)) else None
    except OSError:
        return None


def replace_file(path: Path, content: bytes) -> None:
    """A link at the path, or at its temporary name, is replaced and not written through."""
    path.with_name(f"{path.name}.partial").unlink(missing_ok=True)
    write_atomically(path, content)
