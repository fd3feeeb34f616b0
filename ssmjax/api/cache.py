"""`cache`: what the cache holds, and pruning it."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from ssmjax.data import store
from ssmjax.data.corpus import SOURCES_FILE
from ssmjax.errors import UserError
from ssmjax.files import cache_folder
from ssmjax.settings.durations import parse_duration

# Not `trusted`: that records the user's decisions, which nothing can rebuild.
# Each with the names that ssmjax gives its entries, since SSMJAX_CACHE may be a folder with the user's own files.
_KINDS = {
    "tokens": r"[0-9a-f]{20}-[0-9a-f]{20}",
    "compiled": r".+-[0-9a-f]{64}-cache",
    "baselines": r"\w+-[0-9a-f]{20}-[0-9a-f]{20}-\d+\.json",
    "ceilings": r".*-(fp32|bf16)",
    "scans": r".+-jax-.+-kernel-.+\.json",
    "checked": r"[0-9a-f]{64}\.json",
}


def cache(*, prune: bool = False, older_than: str | float | None = None) -> dict[str, Any]:
    """The cache's `path`, its `bytes` of each kind, its token `stores`, newest first, and the bytes `freed`.

    `prune` first deletes all that can be rebuilt or, with `older_than` such as "30d", all that has lain unused so long.
    """
    if older_than is not None and not prune:
        raise UserError("--older-than says what to delete. Add --prune.")
    cutoff, freed = time.time() - parse_duration(older_than or 0, "--older-than"), 0
    for entry in (entry for kind in _KINDS for entry in _entries(kind)) if prune else ():
        with suppress(OSError, filelock.Timeout):  # another process is writing it, or has just removed it
            if _last_used(entry) <= cutoff:
                freed += _remove(entry)
    stores = []
    for entry in _entries("tokens"):
        with suppress(OSError):
            sources = (entry / SOURCES_FILE).read_text("utf-8", "replace") if (entry / SOURCES_FILE).exists() else None
            stores.append({"path": entry, "bytes": _size(entry), "last_used": _last_used(entry), "sources": sources})
    return {
        "path": cache_folder(""),
        "bytes": {kind: sum(map(_size, _entries(kind))) for kind in _KINDS},
        "stores": sorted((it for it in stores if it["bytes"]), key=lambda it: -it["last_used"]),
        "freed": freed,
    }


def _entries(kind: str) -> list[Path]:
    found = (it for it in cache_folder(kind).glob("*") if not it.is_symlink() and it.is_dir() == (kind == "tokens"))
    return sorted(it for it in found if re.fullmatch(_KINDS[kind], it.name))


def _stamp(entry: Path) -> Path:
    """JAX keeps a time stamp beside each compiled program, and needs both or neither."""
    return entry.with_name(f"{entry.name.removesuffix('-cache')}-atime")


def _last_used(entry: Path) -> float:
    return (_stamp(entry) if _stamp(entry).exists() else entry).stat().st_mtime


def _size(entry: Path) -> int:
    with suppress(OSError):
        return (
            sum(it.stat().st_size for it in entry.rglob("*") if it.is_file())
            if entry.is_dir()
            else entry.stat().st_size
        )
    return 0


def _remove(entry: Path) -> int:
    """A run that has the tokens open keeps them until it ends."""
    size = _size(entry)
    if entry.is_dir():
        with filelock.FileLock(store.cache_lock(entry), blocking=False):
            shutil.rmtree(entry)
    else:
        os.unlink(entry)
        _stamp(entry).unlink(missing_ok=True)
    return size
