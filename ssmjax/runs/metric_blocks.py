"""Blocks of `metrics.jsonl` as columns of numbers. NaN stands for what a line lacks or holds as null."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from ssmjax.runs.safe_files import fitting

_BLOCK_BYTES = 1 << 20
_SKIM_STRIDE = 256
_BYTES_OF_AN_EVALUATION = 48  # fewer than it adds to a line


class Step(msgspec.Struct, gc=False):
    """What every line has."""

    stage: str
    step: Annotated[int, msgspec.Meta(ge=0, lt=2**53)]  # what a float64 counts exactly


class _Loss(msgspec.Struct, gc=False):
    loss: float | None


@dataclass
class Columns:
    """Consecutive lines of one stage."""

    stage: str
    by_name: dict[str, np.ndarray]
    baselines: dict[str, Any]
    counters: set[str]  # the columns that are written as integers, which a term never is


_WHOLE, _LOSSES = msgspec.json.Decoder(), msgspec.json.Decoder(_Loss)
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


def whole_lines(file: BinaryIO) -> Iterator[bytes]:
    """The rest of a file in blocks. A line that is still being written is left out."""
    while block := file.read(_BLOCK_BYTES) + file.readline():
        if end := block.rfind(b"\n") + 1:
            yield block[:end]
        if end < len(block):
            return


def parse(block: bytes) -> tuple[list[Columns], int]:
    """Every number in a block, and how many of its lines are damaged."""
    try:
        values = _WHOLE.decode_lines(block)
    except _UNREADABLE:
        values = [_decode(line) for line in block.split(b"\n") if line.strip()]
    lines = fitting(values, Step)
    groups = itertools.groupby(lines, itemgetter("stage"))
    return [_columns(stage, list(group)) for stage, group in groups], len(values) - len(lines)


def skim(block: bytes) -> tuple[list[Columns], int]:
    """Like `parse` and several times faster: every loss, but the other numbers from only some lines."""
    try:
        losses = np.fromiter([it.loss for it in _LOSSES.decode_lines(block)], float)
    except _UNREADABLE:
        return parse(block)
    starts = np.append(0, np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1)
    lengths, count = np.diff(starts), len(losses)
    if count != len(lengths) or count <= _SKIM_STRIDE:
        return parse(block)
    evaluated = np.flatnonzero(lengths > np.median(lengths) + _BYTES_OF_AN_EVALUATION).tolist()
    chosen = sorted({*range(0, count, _SKIM_STRIDE), count - 1, int(losses.argmax()), *evaluated})
    found, damaged = parse(b"".join(block[starts[index] : starts[index + 1]] for index in chosen))
    if damaged or len(found) != 1:
        return parse(block)
    columns = found[0].by_name
    steps = columns["step"][0] + np.arange(count)
    if not np.array_equal(columns["step"], steps[chosen]):
        return parse(block)
    for name, values in columns.items():
        columns[name] = np.full(count, np.nan)
        columns[name][chosen] = values
    columns |= {"step": steps, "loss": losses}
    return found, 0


def _decode(line: bytes) -> Any:
    try:
        return _WHOLE.decode(line)
    except _UNREADABLE:
        return None


def _columns(stage: str, lines: list[dict[str, Any]]) -> Columns:
    names = dict.fromkeys([*lines[0], *sorted(set().union(*lines))])
    columns = {name: _numbers([it.get(name) for it in lines]) for name in names if name not in ("stage", "baselines")}
    baselines = [it["baselines"] for it in lines if isinstance(it.get("baselines"), dict)]
    counters = {name for name, it in lines[0].items() if type(it) is int}
    return Columns(stage, columns, baselines[-1] if baselines else {}, counters)


def _numbers(values: list[Any]) -> np.ndarray:
    try:
        return np.fromiter(values, float, len(values))
    except (ValueError, TypeError, OverflowError):
        numbers = (it if isinstance(it, int | float) and abs(it) < 1e300 else None for it in values)
        return np.fromiter(numbers, float, len(values))
