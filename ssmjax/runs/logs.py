"""A run's append-only logs. Each can be cut back to where a checkpoint left it."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ssmjax.runs.events import EventFile

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"


def read_metrics(run: str | Path) -> Iterator[dict[str, Any]]:
    """Each training step's line. A line that is still being written is left out."""
    with (Path(run) / METRICS).open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def finite_or_none(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {name: finite_or_none(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class LineFile:
    """A JSONL file, opened for appending after its first `keep` whole lines."""

    def __init__(self, path: Path, keep: int) -> None:
        self.file = path.open("a+b")
        self.file.seek(0)
        self.count = size = 0
        for line in self.file:
            if self.count == keep or not line.endswith(b"\n"):
                break
            self.count, size = self.count + 1, size + len(line)
        self.file.truncate(size)
        self.file.seek(size)

    def write(self, record: dict[str, Any]) -> None:
        self.file.write(json.dumps(finite_or_none(record), separators=(",", ":")).encode() + b"\n")
        self.file.flush()
        self.count += 1


class Logs:
    def __init__(self, folder: Path, metrics_lines: int, sample_lines: int) -> None:
        self.metrics = LineFile(folder / METRICS, metrics_lines)
        self.samples = LineFile(folder / SAMPLES, sample_lines)
        self._events = EventFile(folder / "tensorboard", self.metrics.count)
        self._files = (self.metrics.file, self.samples.file, self._events.file)

    def write_step(self, line: dict[str, Any]) -> None:
        self.metrics.write(line)
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float) and name != "step"}
        self._events.write(line["step"], {f"{line['stage']}/{name}": value for name, value in numbers.items()})

    def sync(self) -> None:
        """Reach the disk before a checkpoint does, so that no power cut leaves it ahead of its log."""
        for file in self._files:
            os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files:
            # Every write was flushed, so all that closing can do is fail again on a disk that is full.
            file.raw.close()
