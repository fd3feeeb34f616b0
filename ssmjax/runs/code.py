"""A run carries the Python files that its settings name, and runs only those that this user has run before.

Otherwise opening a downloaded run would execute a stranger's code.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

from ssmjax import plugins
from ssmjax.errors import UserError
from ssmjax.files import cache_folder, write_atomically


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _place(file: Path) -> Path:
    """Named by content, so that an edit shows as a changed setting."""
    return Path("code", _digest(file)[:12], file.name)


def as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return plugins.relocate(settings, _place)


def copy_into(run: Path, settings: dict[str, Any]) -> None:
    def copy(file: Path) -> Path:
        for path, content in ((run / _place(file), file.read_bytes()), (cache_folder("trusted") / _digest(file), b"")):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        return file

    plugins.relocate(settings, copy)


def as_runnable(run: Path, settings: dict[str, Any]) -> dict[str, Any]:
    def locate(stored: Path) -> Path:
        file = run.absolute() / stored
        if not file.is_file():
            raise UserError(f"{run} needs its file {stored}, which is missing. Restore it from a copy.")
        if os.environ.get("SSMJAX_TRUST_CODE") != "1" and not (cache_folder("trusted") / _digest(file)).exists():
            raise UserError(f"Opening {run} would execute {file}. Read it; if you trust it, set SSMJAX_TRUST_CODE=1.")
        return file

    return plugins.relocate(settings, locate)
