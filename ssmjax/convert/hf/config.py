"""A JSON file of settings, read as transformers reads it. It notes what was asked, so that no key goes unnoticed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ssmjax.errors import UserError
from ssmjax.formats.tensors import read_config

CONFIG = "config.json"

# Our setting: its name in config.json, and the value that transformers takes where that is left out.
Names = Mapping[str, tuple[str, Any]]


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]
    path: Path
    asked: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, path: Path) -> "Config":
        """Empty if there is no such file."""
        return cls(read_config(path) if path.is_file() else {}, path)

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def typed(self, name: str, kind: Any, default: Any = None) -> Any:
        """As `get`, for a value that no model's settings will check."""
        if self.get(name) is not None and not isinstance(self.values[name], kind):
            raise UserError(f"{self.path} has the wrong kind of value for {name}. Correct it, or copy the file again.")
        return self.get(name, default)

    def settings(self, names: Names) -> dict[str, Any]:
        return {ours: self.get(*theirs) for ours, theirs in names.items()}

    def mixer_sizes(self, names: Names) -> dict[str, Any]:
        """As `settings`. Far beyond any real size, merely planning the weights could exhaust the memory."""
        if huge := [name for name, _ in names.values() if type(self.get(name)) is int and self.get(name) > 2**16]:
            raise self.lacking(*huge)
        return self.settings(names)

    def require(self, allowed: Mapping[str, tuple[Any, ...]]) -> None:
        """Each entry must be left out, or have one of the values given for it."""
        if unusual := [name for name, values in allowed.items() if self.get(name, values[0]) not in values]:
            raise self.lacking(*unusual)

    def unread(self, harmless: Collection[str]) -> list[str]:
        """The keys that are set, that nothing has asked for, and that are not known to be harmless."""
        stated = (name for name, value in self.values.items() if value is not None)
        return [name for name in stated if name not in self.asked and name not in harmless]

    def refuse_unread(self, harmless: Collection[str]) -> None:
        if names := self.unread(harmless):
            raise self.lacking(*names)

    def lacking(self, *names: str) -> UserError:
        entries = " and ".join(f"{name} to {self.values[name]!r:.200}" for name in names)
        return UserError(
            f"{self.path} sets {entries}, which ssmjax lacks. If the model is right without that, "
            "remove it in a copy of the model's folder. Otherwise choose another model."
        )


def entries(names: Names, owner: object) -> dict[str, Any]:
    """The settings of a model or a mixer, under their names in config.json."""
    return {theirs: getattr(owner, ours) for ours, (theirs, _) in names.items()}
