"""An export is made to be shared, so it must not show the folders of the machine that made it."""

import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

_PRIVATE = re.compile(r"[/\\]|~[^/\\]*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]")


def without_folders(value: Any) -> Any:
    """Plain `value`, with every path that starts from the root, a home or a dot cut down to its last name."""
    if isinstance(value, Mapping):
        return {key: without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(item) for item in value]
    # A Windows path takes both kinds of slash.
    return PureWindowsPath(value).name if isinstance(value, str) and _PRIVATE.match(value) else value
