"""The cells of a table: lists and objects that are held as text, and numbers and lists that are meant as text."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


def as_written(cell: Any) -> Any:
    """A CSV cell holds a list or an object as its JSON, or as Python prints it. Other values stay as they are."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        for parse in (json.loads, _python_value):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def is_null(cell: Any) -> bool:
    """NaN is pandas's null."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: Any) -> str:
    """A number, a list or an object is written as its JSON. A null is empty."""
    if is_null(cell):
        return ""
    if isinstance(cell, int | float | list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def in_lower_case(record: dict[str, Any]) -> dict[str, Any]:
    """For finding columns whatever their case. Of two that differ only in that, the one in lower case is kept."""
    others = {str(name).strip().lower(): cell for name, cell in record.items()}
    return others | {name: cell for name, cell in record.items() if name in others and cell is not None}


def field_names(record: dict[str, Any]) -> str:
    """For a message, and so of a bounded length."""
    return ", ".join(repr(it[:40]) for it in list(record)[:12])


def _python_value(cell: str) -> Any:
    """NumPy prints a list with no commas, and Python would join such texts into one."""
    return ast.literal_eval(_ITEM_END.sub(lambda found: found[1] + "," * bool(found[2]), cell))
