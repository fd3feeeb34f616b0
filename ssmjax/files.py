"""Where caches live, and writes that a crash cannot leave half done."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """A folder for things that can be rebuilt. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ssmjax"
    return Path(os.environ.get("SSMJAX_CACHE") or default) / name


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
