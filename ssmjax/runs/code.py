"""A run or an export carries copies of the Python files that its settings name, so that it can be moved."""

import hashlib
from pathlib import Path
from typing import Any

from ssmjax.errors import UserError
from ssmjax.files import write_atomically
from ssmjax.runs import upgrading
from ssmjax.settings import plugins


def _place(file: Path) -> Path:
    """Named by content, so that an edit shows as a changed setting."""
    return Path("code", hashlib.sha256(plugins.source_of(file)).hexdigest()[:12], file.name)


def as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return plugins.relocate(settings, _place)


def copy_into(run: Path, settings: dict[str, Any]) -> None:
    for file in filter(None, (reference.file for reference in plugins.references(settings))):
        copy = run / _place(file)
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(copy, plugins.source_of(file))
        plugins.record_trust(plugins.source_of(file))  # even if only SSMJAX_TRUST_CODE admitted it


def as_runnable(run: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Up to date, and naming the folder's own copies. An untrusted file is refused here, before any slow work."""

    def locate(stored: Path) -> Path:
        if not (file := run.absolute() / stored).is_file():
            raise UserError(f"{run} needs its file {stored}, which is missing. Restore it from a copy.")
        plugins.Reference(str(file), "").admit()
        return file

    return plugins.relocate(upgrading.settings(settings), locate)
