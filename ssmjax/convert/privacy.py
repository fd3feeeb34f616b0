"""An export or a report shows no folder of the machine that made it, and has no readers that its run lacks."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from ssmjax.data.tokenizers import HUB_NAME

_PATHS = ("paths", "validation_paths", "batch_starts", "tokenizer", "recipe")
_TEXTS = ("field", "separator", "add_tokens", "prompts", "samples", "markers", "labels")  # in which a slash is text
_FOLDERS = re.compile(r"(?<![\w.:/<}])(/[^\s/]+)/(?:[^/\n'\",:;]+/)*")


def last_name(path: str, tokenizer_name: str | None) -> str:
    """The tokenizer's name on the hub stays whole."""
    on_the_hub = path == tokenizer_name and HUB_NAME.fullmatch(path) and not os.path.exists(path)
    return path if on_the_hub else PureWindowsPath(path).name or path  # which takes both kinds of slash


def without_folders(value: Any, tokenizer_name: str | None, key: str = "") -> Any:
    """Plain `value`, with every path cut down to its last name.

    A slash alone does not make a path. Outside the settings that hold paths, it must lead somewhere on this machine.
    """
    if key in _TEXTS:
        return value
    if isinstance(value, Mapping):
        return {
            without_folders(name, None): without_folders(item, tokenizer_name, str(name).rpartition(".")[2])
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_folders(item, tokenizer_name, key) for item in value]
    if not isinstance(value, str):
        return value
    if key in _PATHS or os.path.exists(value):
        return last_name(value, tokenizer_name)
    return _FOLDERS.sub(lambda found: "" if os.path.isdir(found[1]) else found[0], value)


def restrict(copy: Path, sources: Iterable[Path]) -> None:
    """Close `copy`, and all that it holds, to whoever cannot read the whole of `sources`."""
    group, closed = copy.stat().st_gid, 0
    for _, source in (entry for it in sources for entry in _entries(it)):
        needed = 0o5 if stat.S_ISDIR(source.st_mode) else 0o4
        others_read = source.st_mode & needed == needed
        group_reads = source.st_mode >> 3 & needed == needed
        # The members of another group may or may not be in the source's.
        closed |= 0 if group_reads and (others_read or source.st_gid == group) else stat.S_IRWXG
        closed |= 0 if others_read and (group_reads or source.st_gid == group) else stat.S_IRWXO
    for path, found in _entries(copy):
        if found.st_mode & closed:
            path.chmod(stat.S_IMODE(found.st_mode) & ~closed)


def _entries(top: Path) -> Iterator[tuple[Path, os.stat_result]]:
    inner = (Path(parent, name) for parent, folders, files in os.walk(top) for name in (*folders, *files))
    for path in (top, *inner):
        with suppress(FileNotFoundError):  # training may prune a checkpoint meanwhile
            yield path, path.stat()
