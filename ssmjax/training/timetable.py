"""What is due after which step."""

from collections.abc import Iterator
from dataclasses import dataclass

from ssmjax.callbacks import Callback
from ssmjax.settings.schema import Settings


@dataclass(frozen=True)
class Timetable:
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
