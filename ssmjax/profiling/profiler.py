"""The callback that traces a few steps of each stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ssmjax.callbacks import Callback, Training
from ssmjax.errors import RunError
from ssmjax.hardware import hosts
from ssmjax.profiling.recording import Recording
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.profiles import save_profile
from ssmjax.settings.schema import ProfileSettings


class Profiler(Callback):
    """Keeps each profile in the claimed run. A trace holds steps of one program alone, so any pause ends it early."""

    def __init__(self, settings: ProfileSettings, folder: RunFolder, reporter: Reporter) -> None:
        self._settings = settings
        self._folder = folder
        self._reporter = reporter
        self._trace: tuple[Recording, dict[str, Any]] | None = None  # with the totals at its start

    @contextmanager
    def on_stage(self, training: Training) -> Iterator[None]:
        # A resumed stage that has passed the step is traced soon after it starts again.
        self._after = max((self._settings.at_step or 0) - 1, training.step + 1)
        try:
            yield
        finally:
            if self._trace:
                self._trace[0].close()
            self._trace = None

    def needs_weights(self, step: int) -> bool:
        return step in (self._after, self._after + self._settings.steps)

    def on_step(self, training: Training) -> None:
        if training.step == self._after < training.steps and hosts.is_leader():
            training.wait_for_saves()
            try:
                self._trace = Recording(), dict(training.totals)
            except RunError as error:
                self._fail(error)

    def on_pause(self, training: Training) -> None:
        if self._trace is None or training.totals["steps"] == self._after:
            return
        recording, before = self._trace
        self._trace = None
        spent = (training.totals[name] - before[name] for name in ("steps", "seconds", "data_seconds"))
        try:
            profile = recording.finish(training.program, *spent) | {"step": self._after + 1}
            save_profile(self._folder.locked(), training.stage, profile["step"], profile)
        except RunError as error:
            self._fail(error)

    def _fail(self, error: RunError) -> None:
        self._reporter.warn(f"{error} Training goes on without a profile.")
