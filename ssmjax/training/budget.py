"""Fits a run's steps to a length of working time, over however many stops and resumes.

No trial before the run could do that, since a machine's speed drifts. So training starts on the recipe's steps, and
now and then corrects them by its own speed. Each correction is stored before a step depends on it.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

from ssmjax import arrays
from ssmjax.hardware import hosts
from ssmjax.runs.snapshots import Progress
from ssmjax.settings.durations import parse_duration
from ssmjax.settings.schema import Settings
from ssmjax.training.clock import WorkClock
from ssmjax.training.experiment import Experiment
from ssmjax.training.ledger import Ledger, total
from ssmjax.training.schedules import replanned
from ssmjax.training.stage import Stage

_ENDING_SECONDS = 0.5  # the last sample, and the exit
_SAVED_WEIGHTS_A_SECOND = 1.5e7  # with their optimizer state
_EVALUATED_BATCH = 0.4  # of the time of a trained one
_TOLERANCE = 0.01  # of the budget. A smaller error is not worth a correction
_FEWEST_STEPS = 2  # that give a pace
_SETTLED_SHARE = 0.05  # of a stage's steps: these last ones see no correction
_SETTLED_STEPS = 8  # at least


def budget_seconds(settings: Settings) -> float:
    return parse_duration(settings.budget, "--budget") if settings.budget else 0.0


def awaits_its_steps(settings: Settings) -> bool:
    """Whether it has a budget, but still the recipe's steps."""
    return bool(settings.budget and settings.stages and not settings.stages[0].schedule.earlier_plans)


class Pacer:
    def __init__(
        self,
        experiment: Experiment,
        progress: Progress,
        ledger: Ledger,
        clock: WorkClock,
        head_start: float,
        store: Callable[[], None],
    ) -> None:
        """The command began `head_start` seconds before `clock`. `store` saves `experiment.settings` and `ledger`."""
        self._experiment = experiment
        self._progress = progress
        self._ledger = ledger
        self._clock = clock
        self._store = store
        self._seconds = budget_seconds(experiment.settings)
        self.next_look = sys.maxsize
        self.is_capped = False

        last = experiment.stages[-1]
        shared = last.stored_once(last.plan)
        saved = arrays.count({part: it for part, it in last.plan.items() if part not in shared})
        self._ending = _ENDING_SECONDS + saved / _SAVED_WEIGHTS_A_SECOND

        self._is_restarting = bool(progress.position or ledger.steps)
        ledger.move_to(progress)
        self._counted = -head_start, total(progress, "seconds")  # the clock and the steps' time, as last counted
        self._forgiven = 0.0
        self._begun = 0  # the stage's step when this process took it up
        self._looked = 0, 0.0, 0  # the stage's step and seconds, and the clock's suspensions, at the last look
        if progress.position == len(experiment.stages) and progress.step < _most_steps(last):
            self._leave_room(last, progress.step)

    def begin(self, stage: Stage) -> None:
        totals = self._progress.stages[stage.settings.name]
        self._begun = totals["steps"]
        self._look_later(stage, totals)

    def look(self, stage: Stage, totals: dict[str, Any]) -> int:
        """Correct the steps of this stage, which it returns, and in the same proportion those of the later ones."""
        worked = self._count()
        done, (step, seconds, suspensions) = totals["steps"], self._looked
        # The steps' own times include any suspension, and until the first look the clock's includes compiling.
        if step == self._begun and not hosts.least(self._clock.suspensions == suspensions):
            self._leave_room(stage, done)
            self._look_later(stage, totals)
            return stage.settings.steps
        self._correct(stage, done, min(totals["seconds"] - seconds, worked) / (done - step))
        if step > self._begun:  # the first steps of a process are too slow to rely on
            self._ledger.planned_for = self._seconds
        self._store()
        self._look_later(stage, totals, 3 * (done - self._begun))
        return stage.settings.steps

    def end(self) -> None:
        """Store the time that this process has spent."""
        if total(self._progress, "steps") > self._ledger.steps:
            self._count()
            self._store()

    def lateness(self) -> float:
        """Seconds past the budget, if that is by more than a twentieth of it, and this process took a step."""
        late = self._ledger.seconds + self._forgiven - self._seconds
        return late if late > self._seconds / 20 and not self._is_restarting else 0

    def _count(self) -> float:
        """Enter the time worked since the last call, which it returns.

        Steps count in full. All else, such as compiling, may take half of the time left, and a restart none.
        """
        before, self._counted = self._counted, (self._clock.seconds(), total(self._progress, "seconds"))
        worked, stepped = (now - then for now, then in zip(self._counted, before, strict=True))
        steps, ledger = total(self._progress, "steps"), self._ledger
        if self._looked[0] == self._begun:  # a process's first steps also load their kernels
            stepped = (steps - ledger.steps) * ledger.pace
        stepped = min(stepped, worked)
        other = 0.0 if self._is_restarting else worked - stepped
        counted = min(other, max(0.0, self._seconds - ledger.seconds - stepped) / 2)
        self._forgiven += other - counted
        self._is_restarting = False
        ledger.seconds += stepped + counted
        ledger.steps = steps
        return worked

    def _correct(self, stage: Stage, done: int, pace: float) -> None:
        experiment = self._experiment
        batches = stage.feed.held_out(experiment.held_out, stage.layout).total
        evaluation = pace * _EVALUATED_BATCH * batches / stage.layout.pieces
        if every := experiment.settings.evaluation.every_steps:
            pace += evaluation / every
        self._ledger.pace = pace

        later = experiment.stages[experiment.stages.index(stage) + 1 :]
        left = [(stage, done, max(1, stage.settings.steps - done)), *((it, 0, it.settings.steps) for it in later)]
        planned = sum(share for *_, share in left)
        seconds = self._seconds - self._ledger.seconds - len(left) * evaluation - self._ending
        is_first = self._is_unsure(done) and (
            self._looked[0] == self._begun or not stage.settings.schedule.earlier_plans
        )
        is_off = self._is_unsure(done) or abs(seconds - planned * pace) > _TOLERANCE * self._seconds
        # Every process must reach the same plan.
        possible = hosts.least(max(0, int(seconds / pace)) if is_off else planned)
        for each, taken, share in left:
            steps = taken + round(share * possible / planned)
            self.is_capped = steps > _most_steps(each)
            fewest = min(taken + _FEWEST_STEPS, math.inf if is_first else each.settings.steps)
            steps = int(max(fewest, min(steps, _most_steps(each))))
            if is_first or steps != each.settings.steps:
                each.settings = replanned(each.settings, taken, steps)
        experiment.restate_stages()

    def _is_unsure(self, done: int) -> bool:
        """Whether the stage's steps rest on no sound measurement for this budget."""
        return done <= _FEWEST_STEPS or self._ledger.planned_for != self._seconds

    def _leave_room(self, stage: Stage, done: int) -> None:
        """For the steps that a measurement takes. This is what reopens a finished run whose budget was raised."""
        if self._is_unsure(done) and stage.settings.steps < done + _FEWEST_STEPS:
            stage.settings = replanned(stage.settings, done, done + _FEWEST_STEPS)
            self._experiment.restate_stages()
            self._store()

    def _look_later(self, stage: Stage, totals: dict[str, Any], stride: int | None = None) -> None:
        done, steps = totals["steps"], stage.settings.steps
        if stride is None:  # a sound plan gives way only to a sound measurement
            stride = 0 if self._is_unsure(done) else (steps - done) // 20
        self.next_look = min(steps, done + max(_FEWEST_STEPS, min(stride, (steps - done) // 3)))
        if not self._is_unsure(done) and steps - self.next_look < max(_SETTLED_STEPS, _SETTLED_SHARE * steps):
            self.next_look = sys.maxsize
        self._looked = done, totals["seconds"], self._clock.suspensions


def _most_steps(stage: Stage) -> float:
    most = stage.settings.most_epochs
    return int(most * stage.feed.steps_an_epoch) if most else math.inf
