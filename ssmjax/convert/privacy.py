"""An export is made to be shared, so it must not show the folders of the machine that made it."""

import os
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from ssmjax.data.tokenizers import HUB_NAME

# The export's own copy of a Python file, and a marker such as </s>.
_NOT_PRIVATE = re.compile(r"code[/\\][0-9a-f]{12}[/\\][^/\\]+|<[^<>]*>")


def without_folders(value: Any, tokenizer_name: str) -> Any:
    """Plain `value`, with every path cut down to its last name. The tokenizer's name on the hub stays whole."""
    if isinstance(value, Mapping):
        return {key: without_folders(item, tokenizer_name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(item, tokenizer_name) for item in value]
    if not isinstance(value, str) or not re.search(r"[/\\]", value) or _NOT_PRIVATE.fullmatch(value):
        return value
    on_the_hub = value == tokenizer_name and HUB_NAME.fullmatch(value) and not os.path.exists(value)
    return value if on_the_hub else PureWindowsPath(value).name  # which takes both kinds of slash
