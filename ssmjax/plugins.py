"""Turns the name of a model, objective or recurrence into the thing itself.

A name is built in, or `package.module:attribute`, or `path/to/file.py:attribute`.
"""

import dataclasses
import hashlib
import importlib
import re
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from ssmjax.errors import UserError, unknown
from ssmjax.validation import build

T = TypeVar("T")

_FILE_REFERENCE = re.compile(r"(.+\.py):(\w+)")
_FILES_RUN: dict[str, tuple[bytes, types.ModuleType]] = {}


def resolve(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    if name in built_in:
        return built_in[name]
    source, _, attribute = name.rpartition(":")
    if not source:
        raise unknown(kind, name, [*built_in, "FILE.py:NAME"])
    try:
        module = run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except ImportError as error:
        raise UserError(f"The {kind} {name} cannot be imported: {error}. Install what it needs.") from error
    if not hasattr(module, attribute):
        raise UserError(f"{source} defines no {attribute!r}. Check the {kind}'s name.")
    return getattr(module, attribute)


def create(base: type[T], options: Mapping[str, Any], built_in: Mapping[str, type[T]], prefix: str) -> T:
    """The subclass of `base` that `options["name"]` names, built from the other options."""
    kind, others = prefix.rpartition(".")[2], dict(options)
    name = str(others.pop("name", ""))
    chosen = resolve(kind, name, built_in)
    if not (isinstance(chosen, type) and issubclass(chosen, base) and dataclasses.is_dataclass(chosen)):
        raise UserError(f"The {kind} {name} must be a subclass of ssmjax.{base.__name__}.")
    return build(cast(type[T], chosen), others, f"{prefix}.")


def run_file(path: Path) -> types.ModuleType:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    try:
        return _run_source(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}. Correct the file.") from error


def _run_source(source: bytes, filename: str) -> types.ModuleType:
    known_source, known_module = _FILES_RUN.get(filename, (None, None))
    if known_module is not None and known_source == source:
        return known_module
    module = types.ModuleType(f"ssmjax_plugin_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = filename
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(source, filename, "exec"), module.__dict__)
    # Compiled programs know a model by its settings, which name this file and do not show that it was edited.
    if filename in _FILES_RUN and "jax" in sys.modules:
        sys.modules["jax"].clear_caches()
    _FILES_RUN[filename] = source, module
    return module


def relocate(settings: Any, move: Callable[[Path], Path]) -> Any:
    """Plain `settings` with the file of each `file.py:attribute` replaced by `move(file)`."""
    if isinstance(settings, Mapping):
        return {key: value if key == "prompts" else relocate(value, move) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [relocate(value, move) for value in settings]
    if isinstance(settings, str) and (match := _FILE_REFERENCE.fullmatch(settings)):
        return f"{move(Path(match[1])).as_posix()}:{match[2]}"
    return settings
