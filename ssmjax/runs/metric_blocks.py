"""Blocks of `metrics.jsonl` as columns of numbers. NaN stands for what a line lacks or holds as null."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, BinaryIO

import msgspec
import numpy as np

_BLOCK_BYTES = 1 << 20
_SKIM_STRIDE = 64
_MOST_STEPS = 2**53  # what a float64 counts exactly


@dataclass
class Rows:
    """Consecutive lines of one stage."""

    stage: str
    columns: dict[str, np.ndarray]
    baselines: dict[str, Any]


class _Skimmed(msgspec.Struct, gc=False):
    loss: float | None = None
    gradient_norm: float | None = None
    val_loss: float | None = None


_WHOLE, _SKIMMED = msgspec.json.Decoder(), msgspec.json.Decoder(_Skimmed)
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


def whole_lines(file: BinaryIO) -> Iterator[bytes]:
    """The rest of a file in blocks. A line that is still being written is left out."""
    while block := file.read(_BLOCK_BYTES) + file.readline():
        if end := block.rfind(b"\n") + 1:
            yield block[:end]
        if end < len(block):
            return


def parse(block: bytes) -> tuple[list[Rows], int]:
    """Every number in a block, and how many of its lines are damaged."""
    try:
        values = _WHOLE.decode_lines(block)
    except _UNREADABLE:
        values = [_decode(line) for line in block.split(b"\n") if line.strip()]
    lines = [it for it in values if is_step(it)]
    groups = itertools.groupby(lines, itemgetter("stage"))
    return [_rows(stage, list(group)) for stage, group in groups], len(values) - len(lines)


def skim(block: bytes) -> tuple[list[Rows], int]:
    """Like `parse` and faster: every loss, gradient norm and evaluation, but the rest from only some lines."""
    try:
        skimmed = _SKIMMED.decode_lines(block)
    except _UNREADABLE:
        return parse(block)
    starts = np.append(0, np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1)
    count = len(skimmed)
    if not count or len(starts) != count + 1:
        return parse(block)
    evaluated = (index for index, it in enumerate(skimmed) if it.val_loss is not None)
    chosen = sorted({*range(0, count, _SKIM_STRIDE), count - 1, *evaluated})
    found, damaged = parse(b"".join(block[starts[index] : starts[index + 1]] for index in chosen))
    if damaged or len(found) != 1:
        return parse(block)
    rows, steps = found[0], found[0].columns["step"][0] + np.arange(count)
    if not np.array_equal(rows.columns["step"], steps[chosen]):
        return parse(block)
    for name, values in rows.columns.items():
        rows.columns[name] = np.full(count, np.nan)
        rows.columns[name][chosen] = values
    rows.columns["step"] = steps
    for name in ("loss", "gradient_norm"):
        rows.columns[name] = np.fromiter(map(attrgetter(name), skimmed), float, count)
    return [rows], 0


def is_step(line: Any) -> bool:
    if not (isinstance(line, dict) and isinstance(line.get("stage"), str)):
        return False
    return isinstance(step := line.get("step"), int) and 0 <= step < _MOST_STEPS


def _decode(line: bytes) -> Any:
    try:
        return _WHOLE.decode(line)
    except _UNREADABLE:
        return None


def _rows(stage: str, lines: list[dict[str, Any]]) -> Rows:
    names = dict.fromkeys([*lines[0], *sorted(set().union(*lines))])
    columns = {name: _numbers([it.get(name) for it in lines]) for name in names if name not in ("stage", "baselines")}
    baselines = next((it["baselines"] for it in reversed(lines) if isinstance(it.get("baselines"), dict)), {})
    return Rows(stage, columns, baselines)


def _numbers(values: list[Any]) -> np.ndarray:
    try:
        return np.fromiter(values, float, len(values))
    except (ValueError, TypeError, OverflowError):
        numbers = (it if isinstance(it, int | float) and abs(it) < 1e300 else None for it in values)
        return np.fromiter(numbers, float, len(values))
