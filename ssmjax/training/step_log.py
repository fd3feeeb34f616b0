"""Turns what the compiled step returns into lines, and takes each to the callbacks and then to the run's log."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from ssmjax.callbacks import Callback, Training
from ssmjax.errors import Diverged
from ssmjax.hardware.memory import peak_memory_bytes
from ssmjax.hardware.peaks import peak_operations
from ssmjax.objectives.scoring import Scores
from ssmjax.runs.snapshots import Progress
from ssmjax.runs.writer import Writer
from ssmjax.settings.schema import Settings
from ssmjax.training.clock import WorkClock
from ssmjax.training.stage import Stage
from ssmjax.training.stalls import Watch

Line = dict[str, Any]
_NOT_TERMS = ("gradient_norm", "clipped", "skipped")


@dataclass
class _Call:
    """One call of the compiled program, which may still be running."""

    stage: Stage
    steps: int
    outputs: dict[str, Any]  # each with a value for every step
    operations: int  # of one step
    seconds: float | None = None  # likewise, once it has ended

    def has_ended(self) -> bool:
        return self.outputs["loss"].is_ready()


class Metrics:
    """Makes the lines, and keeps the stage's times and totals. It writes nothing, so a rehearsal uses it alone."""

    def __init__(self, stage: Stage, progress: Progress, settings: Settings, watch: Watch, clock: WorkClock) -> None:
        self.totals = progress.stages[stage.settings.name]
        self.skipped_in_a_row = 0
        self.gave_up = False
        self._skip_limit = stage.settings.optimizer.skip_limit
        self._progress = progress
        self._first_step = progress.step
        self._watch = watch
        self._clock = clock
        peak = settings.peak_tflops * 1e12 if settings.peak_tflops else peak_operations(stage.model.precision)
        self._peak = peak and peak * stage.placement.device_count
        self._calls: list[_Call] = []
        self._timed: Line = {}  # where `timing` puts its seconds, which go on the next line
        self._counted_until = clock.seconds()

    def restart_clock(self) -> None:
        """Leave what has happened since the last step out of the next one's time."""
        self._counted_until = self._clock.seconds()

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Log the seconds that the block takes."""
        started = self._clock.seconds()
        yield
        self._timed[name] = round(self._timed.get(name, 0) + self._clock.seconds() - started, 6)

    def add(self, stage: Stage, steps: int, outputs: dict[str, Any], operations: int) -> None:
        self._calls.append(_Call(stage, steps, outputs, operations))

    def take(self, leave: int = 0) -> list[Line]:
        """Wait for all calls but the last `leave`, and return a line for each of their steps."""
        lines = []
        while len(self._calls) > leave:
            call = self._calls[0]
            if not call.has_ended():  # only a real wait is worth the watch's thread
                is_familiar = self._progress.step > self._first_step
                self._watch.call(jax.block_until_ready, call.outputs, is_familiar=is_familiar)
            columns = jax.device_get(call.outputs)
            self._time_ended_calls()
            del self._calls[0]
            for turn in range(call.steps):
                lines.append(self._line({name: column.item(turn) for name, column in columns.items()}, call))
        self._time_ended_calls()
        return lines

    def failure(self) -> Diverged:
        return Diverged(
            f"Stage {self._progress.stage} withheld {self._skip_limit} updates in a row: their gradients were "
            "not finite, or above optimizer.skip_above. Start a new --out with a lower learning rate or a higher "
            "threshold, and --init-from RUN/snapshots/NAME for a checkpoint from before the trouble."
        )

    def _time_ended_calls(self) -> None:
        """A CPU runs a small step on the spot, so several calls may be found ended. Their steps share the time."""
        if ended := [call for call in self._calls if call.seconds is None and call.has_ended()]:
            started = self._counted_until
            self.restart_clock()
            seconds = max(self._counted_until - started, 1e-6)  # a suspension may leave no time at all
            for call in ended:
                call.seconds = seconds / sum(each.steps for each in ended)

    def _line(self, values: Line, call: _Call) -> Line:
        stage = call.stage
        seconds = call.seconds
        assert seconds
        step = self._count_step(stage, values["skipped"])
        counts = stage.feed.counts(step, stage.layout)
        times = {"data_seconds": 0.0} | self._timed
        self._timed = {}
        ideal_seconds = self._peak and call.operations / self._peak
        added = {"tokens": counts["tokens"], "seconds": seconds, "data_seconds": times["data_seconds"]}
        self._add_to_totals(added | {"steps": 1, "skipped": values["skipped"]}, ideal_seconds)
        self.totals["last_terms"] = {name: value for name, value in values.items() if name not in _NOT_TERMS}
        factor = stage.lr_factor(step)
        return {
            "stage": stage.settings.name,
            "step": step,
            "loss": values.pop("loss"),
            **values,
            "learning_rate": stage.learning_rate and factor * stage.learning_rate,
            "lr_factor": factor,
            "seconds": round(seconds, 6),
            **counts,
            "tokens_seen": self.totals["tokens"],
            "tokens_per_second": round(counts["tokens"] / seconds, 1),
            "mfu": ideal_seconds and round(ideal_seconds / seconds, 4),
            "peak_memory_bytes": peak_memory_bytes(),
            **times,
        }

    def _count_step(self, stage: Stage, is_skipped: bool) -> int:
        progress = self._progress
        progress.step += 1
        progress.val_loss = None
        for part in stage.trained_parts:
            progress.part_steps[part] = progress.part_steps.get(part, 0) + 1
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if is_skipped else 0
        self.gave_up |= self.skipped_in_a_row >= self._skip_limit
        return progress.step

    def _add_to_totals(self, amounts: dict[str, float], ideal_seconds: float | None) -> None:
        """`ideal_seconds` is what the step would take at the device's peak, if that is known."""
        totals = self.totals
        earlier = totals["mfu"] * totals["seconds"] if totals.get("mfu") else (ideal_seconds or 0) * totals["steps"]
        for name, amount in amounts.items():
            totals[name] = totals.get(name, 0) + amount
        totals["mfu"] = ideal_seconds and (earlier + ideal_seconds) / totals["seconds"]


class StepLog(Metrics):
    def __init__(
        self,
        training: Training,
        callback: Callback,
        writer: Writer,
        stage: Stage,
        progress: Progress,
        settings: Settings,
        watch: Watch,
        clock: WorkClock,
    ) -> None:
        super().__init__(stage, progress, settings, watch, clock)
        self.training = training
        self.is_best = False  # whether the paused step has the stage's lowest held-out loss so far
        self._callback = callback
        self._writer = writer
        self._paused: Line = {}  # the line of that step, until it is written

    def write_earlier_steps(self) -> None:
        """Those of every call but the latest, which the device is still working on."""
        self._write(self.take(leave=1))

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Let the device finish first, so that the block's time counts in no step."""
        self._write(self.take())
        self._callback.on_pause(self.training)
        with self.timing("compile_seconds"):
            yield
        self.restart_clock()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Let the device finish, and hold the latest step's line back, so that the block can add to it."""
        *earlier, self._paused = self.take()
        self._callback.on_pause(self.training)
        self._write(earlier)
        self.is_best = False
        self._timed = self._paused
        yield
        self.write_paused_step()
        self._timed = {}
        self.restart_clock()

    def add_scores(self, scores: Scores) -> None:
        if not scores:
            return
        self._paused.update({f"val_{name}": term["value"] for name, term in scores.items()})
        self._paused["baselines"] = {name: term["baselines"] for name, term in scores.items() if term["baselines"]}
        self.totals["scores"] = scores
        loss = self._progress.val_loss = self._paused.get("val_loss")
        self.is_best = loss is not None and loss < self.totals.get("best_val_loss", float("inf"))
        if self.is_best:
            self.totals["best_val_loss"] = loss

    def add_samples(self, samples: list[tuple[str, str]]) -> None:
        self.totals["samples"] = [prompt + text for prompt, text in samples]
        self._writer.write_samples(self.training.stage, self._paused["step"], samples)

    def show_to_callbacks(self) -> None:
        self._show(self._paused)

    def write_paused_step(self) -> None:
        if self._paused:
            self._writer.write_step(self._paused)
        self._paused = {}

    def _write(self, lines: list[Line]) -> None:
        for line in lines:
            self._show(line)
            self._writer.write_step(line)

    def _show(self, line: Line) -> None:
        self.training.step = line["step"]
        self.training.metrics = line
        self._callback.on_step(self.training)
