"""Keeps a stage's accounts: its clock, its totals, and the log line of each step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from ssmjax.hardware.memory import peak_memory_bytes
from ssmjax.runs.snapshots import Progress
from ssmjax.training.stage import Stage

Line = dict[str, Any]


class Call(NamedTuple):
    """One call of a compiled program, which may still be running."""

    metrics: dict[str, Any]
    steps: int
    ideal_seconds: float | None  # of one step, at the devices' peak


class Ledger:
    def __init__(self, stage: Stage, progress: Progress, position: int) -> None:
        self._stage, self._progress, name = stage, progress, stage.settings.name
        if progress.position != position:
            progress.position, progress.stage, progress.step = position, name, 0
            progress.stages[name] = {"steps": 0, "tokens": 0, "seconds": 0.0, "skipped": 0, "scores": {}}
        self.totals = progress.stages[name]
        self.skipped_in_a_row = 0
        self.gave_up = False
        self._spent: dict[str, float] = defaultdict(float)  # seconds on other things since the last line
        self._clock = 0.0

    def restart_clock(self) -> None:
        """What has happened since the last step is no part of the next one's time."""
        self._clock = time.perf_counter()

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._spent[name] += time.perf_counter() - started

    def take_times(self) -> Line:
        spent, self._spent = self._spent, defaultdict(float)
        return {name: round(seconds, 6) for name, seconds in spent.items()}

    def finish(self, call: Call, also_done: int) -> list[Line]:
        """Wait for a call and count its steps. They share the time equally with `also_done` later ones."""
        metrics = jax.device_get(call.metrics)
        seconds = (time.perf_counter() - self._clock) / (call.steps + also_done)
        self._clock += seconds * call.steps
        steps = ({name: column.item(n) for name, column in metrics.items()} for n in range(call.steps))
        return [self._count(values, seconds, call.ideal_seconds) for values in steps]

    def _count(self, values: Line, seconds: float, ideal: float | None) -> Line:
        stage, progress, totals = self._stage, self._progress, self.totals
        progress.step += 1
        counts = stage.feed.counts(progress.step, stage.layout)
        for part in stage.trainable:
            progress.part_steps[part] = progress.part_steps.get(part, 0) + 1
        so_far = totals["mfu"] * totals["seconds"] if totals.get("mfu") else (ideal or 0) * totals["steps"]
        increments = {"steps": 1, "tokens": counts["tokens"], "seconds": seconds, "skipped": values["skipped"]}
        for name, increment in increments.items():
            totals[name] += increment
        totals["mfu"] = ideal and (so_far + ideal) / totals["seconds"]
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if values["skipped"] else 0
        self.gave_up |= self.skipped_in_a_row >= stage.settings.optimizer.skip_limit
        factor = stage.lr_factor(progress.step)
        return {
            "stage": stage.settings.name,
            "step": progress.step,
            "loss": values.pop("loss"),
            **values,
            "learning_rate": factor * stage.settings.optimizer.learning_rate,
            "lr_factor": factor,
            "seconds": round(seconds, 6),
            **counts,
            "tokens_seen": totals["tokens"],
            "tokens_per_second": round(counts["tokens"] / seconds, 1),
            "mfu": ideal and round(ideal / seconds, 4),
            "peak_memory_bytes": peak_memory_bytes(),
            "data_seconds": 0.0,
        }
