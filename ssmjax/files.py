"""Paths, who may read them, where caches live, and writes that a crash cannot leave half done."""

import errno
import glob
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ssmjax.errors import UserError

RUN_LOCK = "ssmjax.lock"  # it also marks a folder as a run's
_LITTER = (".DS_Store", "._.DS_Store", "Thumbs.db", "desktop.ini")  # left by file managers in folders that they show


def local_path(path: str | Path) -> Path:
    """A path that the user gave. A URL would otherwise become a local folder with a name such as `gs:`."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise UserError(f"{path} is a URL, and ssmjax works in local folders. Give one, or mount the bucket.")
    return Path(path).expanduser()


def is_empty(folder: Path) -> bool:
    """Whether it holds nothing of the user's. So does one that does not exist."""
    return all(entry.name in _LITTER for entry in folder.glob("*"))


def limit_readers(copy: Path, sources: Iterable[str]) -> None:
    """Close `copy` to all who cannot read every one of `sources`, which are files, folders or globs."""
    status = copy.stat()
    mode = stat.S_IMODE(status.st_mode)
    for source in sources:
        mode &= _allowed_mode(source, status.st_gid)
    with suppress(OSError):  # some drives have no permissions, and only its owner can change a file's
        copy.chmod(mode)


def _allowed_mode(source: str, group: int) -> int:
    """The most that a copy in `group` may allow. Where that cannot be told, only its owner may read it."""
    found = [Path(it) for it in ([source] if os.path.exists(source) else glob.glob(source, recursive=True))]
    everyone = members = bool(found)
    try:
        files = {it.resolve() for path in found for it in [path, *path.rglob("*")]}
        for path in files.union(*(it.parents for it in files)):
            status = path.stat()
            needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
            by_others, by_group = bool(status.st_mode & needed), bool(status.st_mode & needed << 3)
            everyone &= by_others and by_group
            # Under an access list, the group's bits are only a limit on the entries of that list.
            members &= by_group and (by_others or (status.st_gid == group and not _has_access_list(path)))
            if not members:
                break
    except (OSError, RuntimeError):  # the second is a loop of links
        return stat.S_IRWXU
    return stat.S_IRWXU | stat.S_IRWXG * members | stat.S_IRWXO * everyone


def _has_access_list(path: Path) -> bool:
    return sys.platform == "linux" and "system.posix_acl_access" in os.listxattr(path)


@contextmanager
def pinned(folder: Path) -> Iterator[Path]:
    """An absolute path that goes on leading to this very folder if it is moved, where the system offers one."""
    if not os.path.isdir("/proc/self/fd"):
        yield folder.resolve()
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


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
            sync_descriptor(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network drives cannot
            raise
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # some file systems cannot
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
