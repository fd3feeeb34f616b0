"""Tool calls as Qwen3.5 writes them: a tag for the function, and within it one for each argument, as plain text."""

import json
import re
from typing import Any

from ssmjax.formats.conversations import ToolCall

_FUNCTION = re.compile(r"<function=([^<>\n]+)>")
_PARAMETER = re.compile(r"(?s)\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>")
_END = re.compile(r"\s*</function>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as a template prints these values


def tagged_call(text: str, position: int, schemas: dict[str, Any]) -> tuple[ToolCall, int]:
    """The call at `position`, and its end. `schemas` has each function's `parameters`. Raises ValueError if none is."""
    if not (function := _FUNCTION.match(text, position)):
        raise ValueError("no function")
    arguments, position = {}, function.end()
    while parameter := _PARAMETER.match(text, position):
        name, written = parameter.groups()
        arguments[name] = _value(written, _types(_entry(_entry(schemas.get(function[1]), "properties"), name)))
        position = parameter.end()
    if not (end := _END.match(text, position)):
        raise ValueError("the function is not closed")
    return ToolCall(function[1], json.dumps(arguments, ensure_ascii=False)), end.end()


def _value(written: str, types: list[Any]) -> Any:
    """Only the schema tells the text "12" from the number."""
    try:
        value = json.loads(_PYTHON_WORDS.get(written.strip(), written))
        json.dumps(value, allow_nan=False)  # Python reads NaN, which a client could not
    except (ValueError, RecursionError):
        return written
    return written if "string" in types and not (value is None and "null" in types) else value


def _types(schema: Any) -> list[Any]:
    """The JSON types that it allows."""
    choices = _entry(schema, "anyOf") or _entry(schema, "oneOf")
    stated = [_entry(it, "type") for it in (choices if isinstance(choices, list) else [schema])]
    return [name for it in stated for name in (it if isinstance(it, list) else [it])]


def _entry(schema: Any, key: str) -> Any:
    """A client's schema may have any form."""
    return schema.get(key) if isinstance(schema, dict) else None
