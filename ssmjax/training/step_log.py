"""Takes each step's line to the callbacks, and then to the run's log."""

from collections.abc import Iterator
from contextlib import contextmanager

from ssmjax.callbacks import Callback, Training
from ssmjax.objectives.scoring import Scores
from ssmjax.runs.snapshots import Progress
from ssmjax.runs.writer import Writer
from ssmjax.settings.schema import Settings
from ssmjax.training.clock import WorkClock
from ssmjax.training.metrics import Line, Metrics
from ssmjax.training.stage import Stage
from ssmjax.training.stalls import Watch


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
