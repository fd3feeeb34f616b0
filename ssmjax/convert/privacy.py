"""An export or a report shows no folder of the machine that made it, and has no readers that its run lacks."""

import os
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from ssmjax.data.tokenizers import HUB_NAME
from ssmjax.files import limit_readers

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


def restrict(copy: Path, sources: Iterable[str | Path]) -> None:
    """`limit_readers`, for a file or for a folder with all that it holds."""
    limit_readers(copy, map(str, sources))
    allowed = copy.stat().st_mode | stat.S_IRWXU
    for path in copy.rglob("*"):
        if (mode := path.stat().st_mode) & 0o777 & ~allowed:
            path.chmod(mode & allowed & 0o777)
