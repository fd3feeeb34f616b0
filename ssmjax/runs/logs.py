"""A run's append-only logs. Each can be cut back to where a checkpoint left it."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ssmjax.files import sync_descriptor
from ssmjax.runs.events import EventFile

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
_SECONDS_BETWEEN_WRITES = 0.25


def read_metrics(run: str | Path) -> Iterator[dict[str, Any]]:
    """Each training step's line. A line that is still being written is left out."""
    with (Path(run) / METRICS).open("rb") as file:
        yield from (msgspec.json.decode(line) for line in file if line.endswith(b"\n"))


def finite_or_none(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {name: finite_or_none(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_none(item) for item in value]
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
        self.count += 1


class Logs:
    def __init__(self, folder: Path, metrics_lines: int, sample_lines: int) -> None:
        self._metrics = LineFile(folder / METRICS, metrics_lines)
        self._samples = LineFile(folder / SAMPLES, sample_lines)
        self._events = EventFile(folder / "tensorboard", self._metrics.count)
        self._files = (self._metrics.file, self._samples.file, self._events.file)
        self._waiting: list[dict[str, Any]] = []
        self._flushed_at = -math.inf

    def write_step(self, line: dict[str, Any]) -> None:
        """Fast steps' lines are written a few at a time, which costs a fraction of writing each."""
        # A callback may have added NumPy or JAX numbers.
        self._waiting.append({name: it.tolist() if hasattr(it, "tolist") else it for name, it in line.items()})
        if time.monotonic() - self._flushed_at > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def write_sample(self, sample: dict[str, Any]) -> None:
        self._samples.write(sample)

    def flush(self) -> tuple[int, int]:
        """Write what is waiting. Returns the number of lines of metrics, and of samples."""
        lines, self._waiting = self._waiting, []
        for line in lines:
            self._metrics.write(line)
            numbers = {name: it for name, it in line.items() if isinstance(it, int | float) and name != "step"}
            self._events.write(line["step"], {f"{line['stage']}/{name}": it for name, it in numbers.items()})
        for file in self._files:
            file.flush()
        self._flushed_at = time.monotonic()
        return self._metrics.count, self._samples.count

    def sync(self) -> None:
        """Reach the disk before a checkpoint does, so that no power cut leaves it ahead of its log."""
        for file in self._files:
            sync_descriptor(file.fileno())

    def close(self) -> None:
        # A run that ends well has flushed for its last checkpoint. Any other has its own error to report.
        with suppress(OSError):
            self.flush()
        for file in self._files:
            with suppress(OSError):
                file.close()
