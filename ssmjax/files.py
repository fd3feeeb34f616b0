"""Where caches live, and writes that a crash cannot leave half done."""

import errno
import os
from pathlib import Path

RUN_LOCK = "ssmjax.lock"  # it also marks a folder as a run's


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


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network drives cannot
            raise
    finally:
        os.close(descriptor)
