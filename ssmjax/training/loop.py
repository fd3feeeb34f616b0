"""The one loop, for every stage of every model. step.py has what the device does in a step."""

import copy
import functools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.callbacks import Callback, Training
from ssmjax.data.prefetch import prefetch
from ssmjax.settings.schema import Settings
from ssmjax.training.checkpointer import Checkpointer
from ssmjax.training.clock import WorkClock
from ssmjax.training.compiling import CompiledSteps, Inputs
from ssmjax.training.evaluating import Evaluator
from ssmjax.training.experiment import Experiment
from ssmjax.training.stage import Stage
from ssmjax.training.stalls import Watch
from ssmjax.training.step import TrainState
from ssmjax.training.step_log import Metrics, StepLog


@dataclass(frozen=True)
class Timetable:
    """What is due after which step."""

    steps: range  # to take now, counted from 1
    last_step: int  # of the stage
    is_last_stage: bool
    settings: Settings
    callback: Callback

    def evaluation(self, step: int) -> bool:
        return step == self.last_step or _is_multiple(step, self.settings.evaluation.every_steps)

    def samples(self, step: int) -> bool:
        return (step == self.last_step and self.is_last_stage) or _is_multiple(step, self.settings.samples.every_steps)

    def save(self, step: int) -> bool:
        return step == self.last_step or _is_multiple(step, self.settings.save.every_steps)

    def pause(self, step: int) -> bool:
        """Whether something needs this step's weights or results before the next step begins."""
        is_due = self.evaluation(step) or self.samples(step) or self.save(step)
        return is_due or step == self.steps[-1] or self.callback.needs_weights(step)

    def calls(self) -> Iterator[range]:
        """The steps of each call of the compiled program."""
        first = self.steps.start
        for step in self.steps:
            if step - first + 1 == self.settings.steps_per_call or self.pause(step):
                yield range(first, step + 1)
                first = step + 1


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def train_stage(
    experiment: Experiment,
    stage: Stage,
    segments: Iterable[tuple[Stage, range]],
    checkpointer: Checkpointer,
    callback: Callback,
    clock: WorkClock,
) -> None:
    """Go on from the checkpoint to the stage's last step, or until something asks to stop.

    `segments` are its remaining steps. There is one, unless a budget corrects the number of steps between them.
    """
    settings = experiment.settings
    checkpoint = checkpointer.checkpoint
    is_last_stage = checkpoint.progress.position == len(experiment.stages)
    state, frozen = stage.start(checkpoint.weights, checkpoint.training_state)

    training = _as_callbacks_see_it(experiment, stage, checkpointer, stage.params(state, frozen))
    watch = Watch(f"Stage {training.stage}", settings.stall_minutes, checkpointer.stop)
    log = StepLog(training, callback, checkpointer.writer, stage, checkpoint.progress, settings, watch, clock)
    evaluator = Evaluator(experiment, stage, watch, is_last_stage)
    warm_ups = [checkpointer.writer.warm_up, *evaluator.warm_ups(frozen | training.params)]
    train_step = CompiledSteps(stage, watch, warm_ups)

    with callback.on_stage(training), closing(stage), closing(watch):
        for planned, steps in segments:
            training.steps = planned.settings.steps
            due = Timetable(steps, training.steps, is_last_stage, settings, callback)
            state = take_steps(planned, due, train_step, state, frozen, log, evaluator, checkpointer)
            if checkpointer.is_stopping:
                break
        checkpointer.writer.await_shards()
    if log.gave_up:
        checkpointer.writer.wait()
        raise log.failure()
    if not (checkpointer.is_stopping or is_last_stage):
        checkpointer.leave(state)


def take_steps(
    stage: Stage,
    due: Timetable,
    train_step: CompiledSteps,
    state: TrainState,
    frozen: Params,
    log: StepLog,
    evaluator: Evaluator,
    checkpointer: Checkpointer,
) -> TrainState:
    """A call of `train_step` takes one step, or up to `steps_per_call` of them.

    `frozen` also holds any weights of the objective's own, which `training.params` does not.
    """
    training = log.training
    log.restart_clock()
    with closing(timed_batches(stage, due.calls(), log)) as batches:
        for steps, inputs in batches:
            if not train_step.is_ready_for(inputs):
                with log.compiling():
                    training.program = train_step.prepare(frozen | training.params, inputs)

            with training.lock:  # the step overwrites weights that a server may be reading
                state, metrics = train_step(state, frozen, inputs)
                training.params = _with_trained(training.params, state.params, frozen)
            log.add(stage, len(steps), metrics, train_step.operations)
            log.write_earlier_steps()  # one call late, so that the device never waits for the host

            step = steps[-1]
            if not (checkpointer.vote_to_pause(log) or due.pause(step)):
                continue
            with log.pause():
                if due.evaluation(step):
                    with log.timing("evaluation_seconds"):
                        log.add_scores(evaluator.scores(frozen | training.params))
                if due.samples(step):
                    with log.timing("sample_seconds"):
                        log.add_samples(evaluator.samples(training.params))
                log.show_to_callbacks()
                checkpointer.maybe_save(state, log, is_due=due.save(step))
            if checkpointer.is_stopping:
                break
    return state


def timed_batches(
    stage: Stage, calls: Iterable[range], metrics: Metrics
) -> Generator[tuple[range, Inputs], None, None]:
    """Each call's steps and inputs, made ahead on another thread. Any wait for them is logged as `data_seconds`."""
    with closing(prefetch(functools.partial(_with_inputs, stage), calls)) as ahead:
        while True:
            with metrics.timing("data_seconds"):
                call = next(ahead, None)
            if call is None:
                return
            yield call


def _with_inputs(stage: Stage, steps: range) -> tuple[range, Inputs]:
    return steps, stage.inputs(steps[0], len(steps))


def _with_trained(weights: Params, trained: Params, frozen: Params) -> Params:
    """This runs at every step, so only a part that is partly frozen is merged weight by weight."""
    mixed = {part: arrays.merge(frozen[part], values) for part, values in trained.items() if part in frozen}
    return weights | trained | mixed


def _as_callbacks_see_it(experiment: Experiment, stage: Stage, checkpointer: Checkpointer, placed: Params) -> Training:
    checkpoint = checkpointer.checkpoint
    return Training(
        arrays.merge(checkpoint.weights, placed),
        for_decoding=stage.for_decoding,
        model=stage.model,
        tokenizer=experiment.data.tokenizer,
        stage=stage.settings.name,
        steps=stage.settings.steps,
        step=checkpoint.progress.step,
        totals=checkpoint.progress.stages[stage.settings.name],
        kept=copy.deepcopy(checkpoint.kept),  # a save may still be reading the original
        stop=checkpointer.stop.request,
        wait_for_saves=checkpointer.writer.wait,
        _merge=functools.partial(checkpointer.merged, stage),
    )
