"""A run's tokens a second over its whole latest stage, cheaply enough for a list of many runs."""

import functools
import math
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from ssmjax.runs.logs import METRICS
from ssmjax.runs.reader import saved_totals
from ssmjax.runs.safe_files import fitting, own_file, parse_object

_PIECES = 64
_PIECE_BYTES = 1 << 13


class _Work(Struct):
    tokens: Annotated[float, Meta(ge=0, lt=2.0**63)]
    seconds: Annotated[float, Meta(ge=0, lt=2.0**63)]


def stage_speed(run: Path, outline: dict[str, Any]) -> float | None:
    """From the newest checkpoint's totals if they are up to date, and otherwise from the log."""
    stage, log = outline["last"]["stage"], own_file(run, METRICS)
    if stage is None or log is None:
        return None
    totals = saved_totals(run, outline["snapshot"], stage)
    if totals.get("steps") == outline["last"]["step"]:
        return _speed([totals])
    facts = log.stat()
    return _logged_speed(log, stage, facts.st_size, facts.st_mtime)


@functools.lru_cache(1024)
def _logged_speed(log: Path, stage: str, size: int, modified_at: float) -> float | None:
    """A long log is sampled at even distances. `modified_at` only keys the cache."""
    with log.open("rb") as file:
        if size <= _PIECES * _PIECE_BYTES:
            lines = file.read(size).splitlines()
        else:
            lines = []
            for piece in range(1, _PIECES + 1):
                file.seek(size * piece // _PIECES - _PIECE_BYTES)
                lines += file.read(_PIECE_BYTES).splitlines()
    return _speed([it for it in map(parse_object, lines) if it.get("stage") == stage])


def _speed(records: list[dict[str, Any]]) -> float | None:
    tokens, seconds = (sum(it[name] for it in fitting(records, _Work)) for name in ("tokens", "seconds"))
    return tokens / seconds if seconds > 0 and math.isfinite(tokens / seconds) else None
