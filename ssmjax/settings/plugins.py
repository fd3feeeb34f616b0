"""Turns the name of a model, objective, optimizer or recurrence into the thing itself, and decides whose code may run.

A name is built in, or `package.module:attribute`, or `path/to/file.py:attribute`. Names also arrive in other people's
runs and exports, so nothing is loaded unless the user has named it themselves, in a recipe or a setting.
"""

import dataclasses
import hashlib
import importlib
import os
import reprlib
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from ssmjax.errors import UserError, unknown
from ssmjax.files import cache_folder
from ssmjax.settings.validation import build

T = TypeVar("T")

_GROUPS = {"model", "objective", "optimizer"}  # the settings that can name code
_FILES_RUN: dict[Path, tuple[bytes, types.ModuleType]] = {}
_ADMITTED: dict[Path, bytes] = {}
_TRUSTED: set[Path] = set()  # this process's records, in case the cache cannot be written


class Reference(NamedTuple):
    source: str  # a module's name, or a file's path
    attribute: str

    @classmethod
    def parse(cls, name: str) -> "Reference | None":
        source, _, attribute = name.rpartition(":")
        is_module = all(word.isidentifier() for word in [*source.split("."), attribute])
        return cls(source, attribute) if is_module or source.endswith(".py") else None

    @property
    def file(self) -> Path | None:
        return Path(self.source) if self.source.endswith(".py") else None

    def admit(self, named_by_the_user: bool = False) -> None:
        """Read it afresh, and allow it to be loaded. Trust is given to a file's content, or to a module's name."""
        identity = _read(self.file) if self.file else f"\0module {self.source!a}".encode()
        if named_by_the_user:
            record_trust(identity)
        record = _record(identity)
        if not (os.environ.get("SSMJAX_TRUST_CODE") == "1" or record in _TRUSTED or record.exists()):
            what = self.source if self.file else f"the module {self.source}"
            raise UserError(
                f"This would execute {what}, which you have not trained with here. "
                "Read it; if you trust it, set SSMJAX_TRUST_CODE=1."
            )
        if self.file:
            _ADMITTED[self.file.absolute()] = identity

    def load(self) -> types.ModuleType:
        if self.file:
            return _run(source_of(self.file), self.file)
        self.admit()
        return importlib.import_module(self.source)


def source_of(file: Path) -> bytes:
    """The file as it was admitted. Editing or moving it does not disturb a run that is under way."""
    if file.absolute() not in _ADMITTED:
        Reference(str(file), "").admit()
    return _ADMITTED[file.absolute()]


def _record(identity: bytes) -> Path:
    return cache_folder("trusted") / hashlib.sha256(identity).hexdigest()


def record_trust(identity: bytes) -> None:
    _TRUSTED.add(record := _record(identity))
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()


def trust(settings: Mapping[str, Any]) -> None:
    """Allow the code that `settings` name, now and later. They must be the user's own, and never stored ones."""
    for reference in references(settings):
        reference.admit(named_by_the_user=True)


def admitted() -> dict[str, Any]:
    """What this process may load, as plain values for `inherit` in a child process."""
    return {"files": {str(path): it.hex() for path, it in _ADMITTED.items()}, "records": list(map(str, _TRUSTED))}


def inherit(parents: Mapping[str, Any]) -> None:
    """Load the very code that the parent does, even if a file has been edited since or the cache is read-only."""
    _ADMITTED.update({Path(path): bytes.fromhex(it) for path, it in parents["files"].items()})
    _TRUSTED.update(map(Path, parents["records"]))


def name_of(plugin: Any, setting: str) -> str:
    """The name by which another process finds `plugin`: a name already, or a class or a function."""
    if isinstance(plugin, str):
        source, _, attribute = plugin.rpartition(":")
    else:
        source, attribute = getattr(plugin, "__module__", ""), getattr(plugin, "__name__", "")
    if source in ("__main__", "__mp_main__"):
        raise UserError(
            f"The setting {setting} is defined in the running script or notebook (__main__), so the run could not be "
            f"opened later. Move it to a file of its own, and import it or name it as FILE.py:{attribute or 'NAME'}."
        )
    if isinstance(plugin, str):
        return plugin
    module = sys.modules.get(source)
    if module is None or getattr(module, attribute, None) is not plugin:
        raise UserError(
            f"The setting {setting} is {reprlib.repr(plugin)}, which a run cannot store. "
            "Give a name, such as FILE.py:NAME, or a class or function from the top level of a module."
        )
    # A lone file is importable only from its own folder, so it goes by its path and the run keeps a copy.
    file = getattr(module, "__file__", None) or ""
    return f"{os.path.abspath(file) if file.endswith('.py') and not module.__package__ else source}:{attribute}"


def resolve(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    if name in built_in:
        return built_in[name]
    if (reference := Reference.parse(name)) is None:
        raise unknown(kind, name, [*built_in, "FILE.py:NAME"])
    try:
        module = reference.load()
    except ImportError as error:
        raise UserError(f"The {kind} {name} cannot be imported: {error}. Install what it needs.") from error
    if not hasattr(module, reference.attribute):
        raise UserError(f"{reference.source} defines no {reference.attribute!r}. Check the {kind}'s name.")
    return getattr(module, reference.attribute)


def create(base: type[T], options: Mapping[str, Any], built_in: Mapping[str, type[T]], prefix: str) -> T:
    """The subclass of `base` that `options["name"]` names, built from the other options."""
    kind, others = prefix.rpartition(".")[2], dict(options)
    name = str(others.pop("name", ""))
    chosen = resolve(kind, name, built_in)
    if not (isinstance(chosen, type) and issubclass(chosen, base) and dataclasses.is_dataclass(chosen)):
        raise UserError(f"The {kind} {name} must be a subclass of ssmjax.{base.__name__}.")
    return build(cast(type[T], chosen), others, f"{prefix}.")


def run_recipe(path: Path) -> types.ModuleType:
    """A recipe's path always comes from the user."""
    return _run(_read(path), path)


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    return path.read_bytes()


def _run(source: bytes, path: Path) -> types.ModuleType:
    known_source, known_module = _FILES_RUN.get(path, (None, None))
    if known_module is not None and known_source == source:
        return known_module
    module = types.ModuleType(f"ssmjax_plugin_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(source, path, "exec"), module.__dict__)
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}. Correct the file.") from error
    # Compiled programs know a model by its settings, which name this file and do not show that it was edited.
    if path in _FILES_RUN and "jax" in sys.modules:
        sys.modules["jax"].clear_caches()
    _FILES_RUN[path] = source, module
    return module


def references(settings: Any) -> list[Reference]:
    """All that plain `settings` name. Their keys may be dotted."""
    found: list[Reference] = []
    _rewrite(settings, lambda reference: found.append(reference) or reference)  # type: ignore[func-returns-value]
    return found


def relocate(settings: Any, move: Callable[[Path], Path]) -> Any:
    """Plain `settings` with the file of each `file.py:attribute` replaced by `move(file)`."""
    return _rewrite(settings, lambda it: it._replace(source=move(it.file).as_posix()) if it.file else it)


def _rewrite(value: Any, change: Callable[[Reference], Reference], names_code: bool = False) -> Any:
    if isinstance(value, Mapping):
        inside = {key: names_code or not _GROUPS.isdisjoint(str(key).split(".")) for key in value}
        return {key: _rewrite(item, change, inside[key]) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rewrite(item, change, names_code) for item in value]
    if names_code and isinstance(value, str) and (reference := Reference.parse(value)):
        return type(value)(":".join(change(reference)))
    return value
