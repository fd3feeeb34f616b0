"""The learning rate and the weight decay at each step. They run on the host, so changing them compiles nothing."""

import dataclasses
import math

from ssmjax.errors import UserError
from ssmjax.settings.schema import ScheduleSettings, StageSettings

_RAMP = 0.05  # the least share of a new plan's remaining steps over which the rate moves to it


def learning_rate_factor(schedule: ScheduleSettings, step: int, steps: int) -> float:
    """The share of the peak rate at `step`, counted from 1, of `steps`.

    Where the number of steps was changed, the rate does not jump. It moves to the new plan in a straight line.
    """
    changes = [change for change in schedule.earlier_plans if change[0] < step]
    steps = planned_steps(schedule, step, steps)
    if not changes:
        return _shape(schedule, step, steps)
    changed_at = changes[-1][0]
    before = learning_rate_factor(schedule, changed_at, steps)
    if changes[0][1] > steps:  # a warm-up that was meant for a far longer run would leave no steps to anneal in
        schedule = dataclasses.replace(schedule, warmup_steps=min(schedule.warmup_steps, steps // 2))
    left, gap = steps - changed_at, before - _shape(schedule, changed_at, steps)
    ramp = max(1, min(max(schedule.warmup_steps, _RAMP * left), left / 2))
    return max(0, _shape(schedule, step, steps) + gap * max(0, 1 - (step - changed_at) / ramp))


def _shape(schedule: ScheduleSettings, step: int, steps: int) -> float:
    done, warmup = step - 1, schedule.warmup_steps
    if done < warmup:
        return step / warmup
    if schedule.name == "cosine":
        height = (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2
    elif schedule.name == "wsd":
        height = min(1, (steps - done) / max(1, round(schedule.decay_fraction * steps)))
    else:
        return 1.0
    return schedule.final_factor + (1 - schedule.final_factor) * height


def decay_factor(stage: StageSettings, step: int, steps_an_epoch: float = math.inf) -> float:
    """The share of the weight decay that applies. A longer run then forgets no more in all than the tuned one did.

    Steps beyond two epochs do not count: there, the decay is what keeps the model from memorising.
    """
    steps = min(planned_steps(stage.schedule, step, stage.steps), 2 * steps_an_epoch)
    return min(1, (stage.optimizer.decay_steps or steps) / steps)


def in_steps(stage: StageSettings, steps_an_epoch: float) -> StageSettings:
    """With the steps that its `epochs` come to, as a run stores it. A small data set gets a short warm-up."""
    if not math.isfinite(length := (stage.epochs or 0) * steps_an_epoch):
        raise UserError(f"The data of stage {stage.name} never comes round again, so it has no epochs. Give --steps.")
    steps = max(1, math.ceil(length))
    return dataclasses.replace(stage, steps=steps, epochs=None, schedule=shortened_warm_up(stage.schedule, steps))


def shortened_warm_up(schedule: ScheduleSettings, steps: int) -> ScheduleSettings:
    return dataclasses.replace(schedule, warmup_steps=min(schedule.warmup_steps, steps // 5))


def planned_steps(schedule: ScheduleSettings, step: int, steps: int) -> int:
    """How many steps the stage was to have when it took this one."""
    return next((planned for until, planned in schedule.earlier_plans if step <= until), steps)


def replanned(stage: StageSettings, done: int, steps: int) -> StageSettings:
    """With another number of steps, of which the first `done` keep the rates that they had."""
    kept = tuple(it for it in stage.schedule.earlier_plans if it[0] < done)
    plans = (*kept, (done, planned_steps(stage.schedule, done, stage.steps))) if done else ()
    return dataclasses.replace(stage, steps=steps, schedule=dataclasses.replace(stage.schedule, earlier_plans=plans))
