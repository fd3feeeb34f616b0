"""Keeps a stage's accounts: its clock, its totals, and the log line of each step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from ssmjax.hardware.memory import peak_memory_bytes
from ssmjax.runs.snapshots import Progress
from ssmjax.training.stage import Stage

Line = dict[str, Any]


class Ledger:
    def __init__(self, stage: Stage, progress: Progress, position: int) -> None:
        self._stage, self._progress, name = stage, progress, stage.settings.name
        if progress.position != position:
            progress.position, progress.stage, progress.step = position, name, 0
            progress.stages[name] = {"steps": 0, "tokens": 0, "seconds": 0.0, "skipped": 0, "scores": {}}
        self.totals = progress.stages[name]
        self.skipped_in_a_row = 0
        self.gave_up = False
        self.ideal_seconds: float | None = None  # of a step, at the devices' peak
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

    def finish(self, metrics: dict[str, jax.Array], steps: int) -> list[Line]:
        """Wait for the oldest call whose steps have no lines yet, and count them. They share its time equally."""
        columns = {name: value.reshape(-1).tolist() for name, value in jax.device_get(metrics).items()}
        now = time.perf_counter()
        seconds, self._clock = (now - self._clock) / steps, now
        return [self._count({name: column[n] for name, column in columns.items()}, seconds) for n in range(steps)]

    def _count(self, values: Line, seconds: float) -> Line:
        stage, progress, totals, ideal = self._stage, self._progress, self.totals, self.ideal_seconds
        progress.step += 1
        for part in stage.trainable:
            progress.part_steps[part] = progress.part_steps.get(part, 0) + 1
        increments = {"steps": 1, "tokens": stage.tokens_a_step, "seconds": seconds, "skipped": values["skipped"]}
        for name, increment in increments.items():
            totals[name] += increment
        totals["mfu"] = ideal and ideal * totals["steps"] / totals["seconds"]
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
            "tokens": stage.tokens_a_step,
            "tokens_seen": totals["tokens"],
            "tokens_per_second": round(stage.tokens_a_step / seconds, 1),
            "mfu": ideal and round(ideal / seconds, 4),
            "peak_memory_bytes": peak_memory_bytes(),
            "data_seconds": 0.0,
        }
