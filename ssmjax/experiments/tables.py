"""The rows that `sweep` and `compare` return: their statistics, their order, and their form as CSV."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ssmjax.runs import groups
from ssmjax.runs.logs import finite_or_none

Row = dict[str, Any]

SCORES = ("bits_per_byte", "loss", "parameters", "tokens", "seconds")
_NUMBER = re.compile(r"-?[0-9.]+(e[-+]?[0-9]+)?")


def cost(stages: Mapping[str, Mapping[str, Any]]) -> Row:
    """The tokens and seconds of all the stages together."""
    return {key: sum(stage[key] for stage in stages.values()) for key in ("tokens", "seconds")}


def add_statistics(rows: Iterable[Row], has_finished: Callable[[Row], bool]) -> None:
    for members in groups.by(rows, lambda row: row["group"]).values():
        groups.add_statistics(members, SCORES, has_finished)


def rank(scores: Mapping[str, Any]) -> list[float]:
    """Sorts the best first, of runs or of groups' means. Bits per byte lead, since they compare across tokenizers."""
    values = (scores["bits_per_byte"], scores["loss"])
    return [value if value is not None and math.isfinite(value) else math.inf for value in values]


def as_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A setting gets a column under its own name, and a statistic one such as `loss_mean`."""
    flat = []
    for row in finite_or_none(rows):
        scores = {f"{key}_{kind}": row[kind][key] for key in row["mean"] for kind in ("mean", "spread")}
        plain = {key: value for key, value in row.items() if not isinstance(value, dict)}
        settings = {f"settings.{key}" if key in plain else key: value for key, value in row["settings"].items()}
        flat.append(plain | scores | settings)
    columns, text = list(dict.fromkeys(key for row in flat for key in row)), io.StringIO()
    lines = [columns, *([row.get(key) for key in columns] for row in flat)]
    csv.writer(text).writerows(map(_as_text, line) for line in lines)
    return text.getvalue().encode(errors="backslashreplace")


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take some names for formulas, even in quotes. An apostrophe keeps them text."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
