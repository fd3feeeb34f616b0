"""`metrics.jsonl` in memory, kept up to date by reading only what is new."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ssmjax.runs import metric_blocks
from ssmjax.runs.logs import METRICS
from ssmjax.runs.metric_blocks import Columns
from ssmjax.runs.safe_files import own_file

_TAIL_BYTES = 1024
_BYTES_BETWEEN_MARKS = 1 << 20
_COUNTS = ("step", "tokens_seen")  # these outgrow the whole numbers of a float32


class StageLog:
    """One stage's columns, each with a value or NaN for every line."""

    def __init__(self) -> None:
        self.count = 0
        self.baselines: dict[str, Any] = {}
        self.counters: set[str] = set()
        # Joined only when asked for, so that reading a long log copies each number once.
        self._pieces: dict[str, list[np.ndarray]] = {}

    def names(self) -> list[str]:
        return list(self._pieces)

    def column(self, name: str) -> np.ndarray:
        if name not in self._pieces:
            return np.full(self.count, np.nan, np.float32)
        if len(self._pieces[name]) > 1:
            self._pieces[name] = [np.concatenate(self._pieces[name])]
        return self._pieces[name][0]

    def extend(self, lines: Columns) -> None:
        added = len(lines.by_name["step"])
        for name in dict.fromkeys([*self._pieces, *lines.by_name]):
            if name not in self._pieces:
                self._pieces[name] = [self.column(name)]
            values = lines.by_name[name] if name in lines.by_name else np.full(added, np.nan, np.float32)
            with np.errstate(over="ignore"):
                self._pieces[name].append(values if name in _COUNTS else values.astype(np.float32, copy=False))
        self.count += added
        self.baselines = lines.baselines or self.baselines
        self.counters |= lines.counters

    def cut(self, count: int) -> None:
        self._pieces = {name: [self.column(name)[:count]] for name in self.names()}
        self.count = count


@dataclass(frozen=True)
class _Mark:
    """A place in the file, the bytes before it, and what had been read by then."""

    offset: int = 0
    tail: bytes = b""
    counts: dict[str, int] = field(default_factory=dict)
    damaged: int = 0

    def holds(self, file: BinaryIO) -> bool:
        file.seek(self.offset - len(self.tail))
        return file.read(len(self.tail)) == self.tail


class MetricLog:
    def __init__(self, run: Path, parse: Callable[[bytes], tuple[list[Columns], int]] = metric_blocks.parse) -> None:
        self.stages: dict[str, StageLog] = {}
        self._run, self._parse, self._marks = run, parse, [_Mark()]

    @property
    def damaged(self) -> int:
        return self._marks[-1].damaged

    def unread_bytes(self) -> int:
        path = own_file(self._run, METRICS)
        return path.stat().st_size - self._marks[-1].offset if path else 0

    def update(self) -> None:
        if not (path := own_file(self._run, METRICS)):
            self.stages, self._marks = {}, [_Mark()]
            return
        with path.open("rb") as file:
            self._rewind(file)
            for block in metric_blocks.whole_lines(file):
                self._add(block)

    def _rewind(self, file: BinaryIO) -> None:
        """A resumed run cuts its log back and may have outgrown it since, which only the bytes can show."""
        newest = self._marks[-1]
        while not self._marks[-1].holds(file):
            self._marks.pop()
        if (mark := self._marks[-1]) is not newest:
            self.stages = {name: self.stages[name] for name in mark.counts}
            for name, count in mark.counts.items():
                self.stages[name].cut(count)

    def _add(self, block: bytes) -> None:
        found, damaged = self._parse(block)
        for lines in found:
            self.stages.setdefault(lines.stage, StageLog()).extend(lines)
        last, counts = self._marks[-1], {name: stage.count for name, stage in self.stages.items()}
        if len(self._marks) > 1 and last.offset - self._marks[-2].offset < _BYTES_BETWEEN_MARKS:
            self._marks.pop()
        tail = (last.tail + block[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._marks.append(_Mark(last.offset + len(block), tail, counts, last.damaged + damaged))
