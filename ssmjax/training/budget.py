"""Fits a run's steps to a length of working time, over however many stops and resumes.

No measurement before the run could do that, since a machine's speed drifts. So training starts on the recipe's steps
and runs in segments, and the speed of each corrects the steps. A correction is stored before a step depends on it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ssmjax import arrays
from ssmjax.errors import UserError
from ssmjax.files import write_atomically
from ssmjax.hardware import hosts
from ssmjax.runs.snapshots import Progress
from ssmjax.settings.durations import parse_duration
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import Natural, NonNegative
from ssmjax.training.clock import WorkClock
from ssmjax.training.experiment import Experiment
from ssmjax.training.schedules import replanned
from ssmjax.training.stage import Stage

_LEDGER = "budget.json"
_ENDING_SECONDS = 0.5  # the last sample, and the exit
_SAVED_WEIGHTS_A_SECOND = 1.5e7  # with their optimizer state
_EVALUATED_BATCH = 0.4  # of the time of a trained one
_TOLERANCE = 0.01  # of the budget. A smaller error is not worth a correction
_FEWEST_STEPS = 2  # that give a pace
_SETTLED_SHARE = 0.05  # of a stage's steps: these last ones see no correction
_SETTLED_STEPS = 8  # at least


class Ledger(msgspec.Struct):
    """How much of its budget a run has spent. The budget sets the steps for as long as the run has this file."""

    planned_for: NonNegative = 0.0  # the budget, in seconds, that the steps were fitted to
    steps: Natural = 0  # of all stages, when this was written
    seconds: NonNegative = 0.0  # spent by then
    pace: NonNegative = 0.0  # seconds a step

    @classmethod
    def read(cls, run: Path) -> "Ledger | None":
        try:
            return msgspec.json.decode((run / _LEDGER).read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise UserError(f"{run / _LEDGER} is damaged ({error}). Delete it, and the run keeps its steps.") from error

    def write(self, run: Path) -> None:
        write_atomically(run / _LEDGER, msgspec.json.encode(self))


class FixedSteps:
    """A run without a budget."""

    def __init__(self, experiment: Experiment, progress: Progress) -> None:
        self.stages = list(experiment.stages)
        self._progress = progress

    def segments(self, stage: Stage) -> Iterator[tuple[Stage, range]]:
        """The remaining steps of the stage that the run is in, in runs. Each comes with the stage as planned for it."""
        yield stage, range(self._progress.step + 1, stage.settings.steps + 1)

    def is_finished(self) -> bool:
        return (self._progress.position, self._progress.step) == (len(self.stages), self.stages[-1].settings.steps)

    def end(self) -> None:
        """After this process's last step."""


class Budget(FixedSteps):
    """It replaces members of `stages` by stages with other steps."""

    def __init__(
        self,
        experiment: Experiment,
        progress: Progress,
        ledger: Ledger,
        clock: WorkClock,
        store: Callable[[Sequence[Stage], Ledger], None],
        kept_back: float = 0.0,
    ) -> None:
        """The share `kept_back` of the budget is left for what the command does after training."""
        super().__init__(experiment, progress)
        self._experiment = experiment
        self._ledger = ledger
        self._clock = clock
        self._store = store
        self._seconds = budget_seconds(experiment.settings) * (1 - kept_back)
        self._is_capped = False
        self._is_restarting = bool(progress.position or ledger.steps)
        self._is_first_segment = True  # of this process, in this stage
        self._counted_work = -clock.head_start
        self._counted_stepping = _total(progress, "seconds")
        self._forgiven = 0.0

        # After a kill, the checkpoint is of another step than the ledger. Work that was lost is not counted.
        ledger.seconds = max(0.0, ledger.seconds + (_total(progress, "steps") - ledger.steps) * ledger.pace)
        ledger.steps = _total(progress, "steps")
        if progress.position == len(self.stages) and progress.step < _most_steps(self.stages[-1]):
            self._leave_room()  # which reopens a finished run whose budget was raised

    def segments(self, stage: Stage) -> Iterator[tuple[Stage, range]]:
        progress = self._progress
        totals = progress.stages[progress.stage]
        self.stages[progress.position - 1] = stage
        first_step = progress.step
        while True:
            done = progress.step
            seconds_before = totals["seconds"]
            self._is_first_segment = done == first_step
            self._leave_room()
            stage = self.stages[progress.position - 1]
            last = self._segment_end(stage.settings.steps, done - first_step)
            yield stage, range(done + 1, last + 1)
            if last == stage.settings.steps:
                return
            self._count_time()
            self._correct_steps(stage, pace=(totals["seconds"] - seconds_before) / (last - done))
            if not self._is_first_segment:  # the first steps of a process are too slow to rely on
                self._ledger.planned_for = self._seconds
            self._store(self.stages, self._ledger)

    def end(self) -> None:
        if _total(self._progress, "steps") > self._ledger.steps:
            self._count_time()
            self._store(self.stages, self._ledger)
        if not self.is_finished():
            return
        reporter = self._experiment.reporter
        if self._is_capped:
            reporter.note(
                "The run has read its text as often as most_epochs allows, and so needed less than its budget."
            )
        late = self._ledger.seconds + self._forgiven - self._seconds
        if late > self._seconds / 20 and not self._is_restarting:
            reporter.warn(f"The run ended {late:,.0f} s after its budget. Give more time, or choose a smaller model.")

    def _is_unsure(self) -> bool:
        """Whether the stage's steps rest on no sound measurement for this budget."""
        return self._progress.step <= _FEWEST_STEPS or self._ledger.planned_for != self._seconds

    def _leave_room(self) -> None:
        """For the steps that a measurement takes, and one more, so that the stage does not end before it counts."""
        index = self._progress.position - 1
        fewest = self._progress.step + _FEWEST_STEPS + 1
        if self._is_unsure() and self.stages[index].settings.steps < fewest:
            self._replan(index, self._progress.step, fewest)
            self._store(self.stages, self._ledger)

    def _segment_end(self, steps: int, taken_here: int) -> int:
        """Segments grow as this process's measurements do, and shrink again towards the stage's end."""
        done = self._progress.step
        length = 3 * taken_here
        if self._is_first_segment and not self._is_unsure():  # a sound plan gives way only to a sound measurement
            length = (steps - done) // 20
        end = done + max(_FEWEST_STEPS, min(length, (steps - done) // 3))
        is_settled = not self._is_unsure() and steps - end < max(_SETTLED_STEPS, _SETTLED_SHARE * steps)
        return steps if is_settled else end

    def _count_time(self) -> None:
        """Steps count in full. All else, such as compiling, may take half of the time left, and a restart none."""
        ledger = self._ledger
        steps = _total(self._progress, "steps")
        worked = self._clock.seconds() - self._counted_work
        stepped = _total(self._progress, "seconds") - self._counted_stepping
        self._counted_work += worked
        self._counted_stepping += stepped
        if self._is_first_segment:  # a process's first steps also load their kernels
            stepped = (steps - ledger.steps) * ledger.pace
        stepped = min(stepped, worked)
        other = 0.0 if self._is_restarting else worked - stepped
        counted = min(other, max(0.0, self._seconds - ledger.seconds - stepped) / 2)
        self._forgiven += other - counted
        self._is_restarting = False
        ledger.seconds += stepped + counted
        ledger.steps = steps

    def _correct_steps(self, stage: Stage, pace: float) -> None:
        """Those of this stage, and in the same proportion those of the later ones."""
        batches = stage.held_out_batches(self._experiment.held_out).total
        evaluation_seconds = pace * _EVALUATED_BATCH * batches / stage.layout.pieces
        if every := self._experiment.settings.evaluation.every_steps:
            pace += evaluation_seconds / every
        self._ledger.pace = pace

        position = self._progress.position
        taken = {position - 1: self._progress.step} | dict.fromkeys(range(position, len(self.stages)), 0)
        left = {index: self.stages[index].settings.steps - done for index, done in taken.items()}
        planned = sum(left.values())
        seconds = self._seconds - self._ledger.seconds - len(left) * evaluation_seconds - self._ending_seconds()
        is_off = self._is_unsure() or abs(seconds - planned * pace) > _TOLERANCE * self._seconds
        possible = hosts.least(max(0, int(seconds / pace)) if is_off else planned)  # the same in every process
        is_first_plan = self._is_unsure() and (self._is_first_segment or not stage.settings.schedule.earlier_plans)
        for index, done in taken.items():
            before = self.stages[index].settings.steps
            most = _most_steps(self.stages[index])
            fewest = min(done + _FEWEST_STEPS, math.inf if is_first_plan else before)
            wanted = done + round(left[index] * possible / planned)
            self._is_capped = wanted > most
            steps = int(max(fewest, min(wanted, most)))
            if is_first_plan or steps != before:
                self._replan(index, done, steps)

    def _replan(self, index: int, done: int, steps: int) -> None:
        stage = self.stages[index]
        self.stages[index] = stage.with_settings(replanned(stage.settings, done, steps))

    def _ending_seconds(self) -> float:
        last = self.stages[-1]
        _, saved = arrays.split(last.plan, last.stored_once(last.plan))
        return _ENDING_SECONDS + arrays.count(saved) / _SAVED_WEIGHTS_A_SECOND


def budget_seconds(settings: Settings) -> float:
    return parse_duration(settings.budget, "--budget") if settings.budget else 0.0


def awaits_its_steps(settings: Settings) -> bool:
    """Whether it has a budget, but still the recipe's steps."""
    return bool(settings.budget and settings.stages and not settings.stages[0].schedule.earlier_plans)


def with_stored_steps(settings: Settings, stored: Settings) -> Settings:
    """Once a budget has set a run's steps, the same command goes on with those."""
    steps = {stage.name: stage.steps for stage in stored.stages} if settings.budget else {}
    stages = tuple(dataclasses.replace(stage, steps=steps.get(stage.name, stage.steps)) for stage in settings.stages)
    return dataclasses.replace(settings, stages=stages)


def check_budget(run: Path, stored: Settings, settings: Settings) -> None:
    if budget_seconds(settings) < budget_seconds(stored):
        remedy = f"A budget can only be raised: give --budget {stored.budget} or more"
    elif settings.budget and not stored.budget:
        remedy = "The run was begun with a number of steps: raise --steps instead"
    else:
        return
    raise UserError(
        f"{run} cannot be resumed: budget was {stored.budget or 'none'} and is now "
        f"{settings.budget or 'none'}. {remedy}, or choose a new --out."
    )


def settle_ledger(run: Path, stored: Settings, settings: Settings, progress: Progress, has_new_steps: bool) -> None:
    """Begin the ledger if the budget is to set the steps. Steps that the user gives end it."""
    is_raised = budget_seconds(settings) > budget_seconds(stored)
    if has_new_steps and is_raised:
        raise UserError("--budget sets the steps. Leave out either it or --steps.")
    if has_new_steps:
        (run / _LEDGER).unlink(missing_ok=True)
    elif awaits_its_steps(stored) and not progress.position:
        Ledger().write(run)
    elif (is_raised or awaits_its_steps(stored)) and not Ledger.read(run):
        spent = min(budget_seconds(stored), _total(progress, "seconds"))
        Ledger(steps=_total(progress, "steps"), seconds=spent).write(run)


def _most_steps(stage: Stage) -> float:
    most = stage.settings.most_epochs
    return int(most * stage.feed.steps_an_epoch) if most else math.inf


def _total(progress: Progress, name: str) -> Any:
    return sum(totals[name] for totals in progress.stages.values())
