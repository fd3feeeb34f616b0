"""A stage's step, compiled once for each shape of batch. Text has only one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ssmjax.arrays import Params
from ssmjax.hardware.peaks import model_operations
from ssmjax.training.stage import Stage
from ssmjax.training.stalls import Watch
from ssmjax.training.step import RepeatedInput, StepInput, TrainState

Inputs = StepInput | RepeatedInput


class CompiledSteps:
    def __init__(self, stage: Stage, watch: Watch, meanwhile: Sequence[Callable[[], Any]] = ()) -> None:
        """The jobs in `meanwhile` run beside the first compilation, which saves time and shows their faults early."""
        self._stage = stage
        self._watch = watch
        self._meanwhile = meanwhile
        self._cache: dict[tuple, tuple[Any, int]] = {}
        self._shapes: tuple | None = None
        self._calls = 0
        self.program: Any = None
        self.operations = 0  # of the model, in one step of `program`

    def is_ready_for(self, inputs: Inputs) -> bool:
        return _shapes(inputs) == self._shapes

    def prepare(self, weights: Params, inputs: Inputs) -> Any:
        """Make `program`, which it returns, the one for inputs of these shapes."""
        self._shapes = _shapes(inputs)
        if self._shapes not in self._cache:
            self._cache[self._shapes] = self._compile(weights, inputs)
        self.program, self.operations = self._cache[self._shapes]
        return self.program

    def __call__(self, state: TrainState, frozen: Params, inputs: Inputs) -> tuple[TrainState, dict[str, Any]]:
        """Start the step, which uses up `state`. The device may still be working when this returns."""
        if jax.process_count() > 1:
            # XLA orders exchanges between processes only within a thread, and this one makes some while a step runs.
            return self.program(state, frozen, inputs)
        self._calls += 1
        # The second call starts before the first has been waited for.
        return self._watch.call(self.program, state, frozen, inputs, is_familiar=self._calls > 2)

    def _compile(self, weights: Params, inputs: Inputs) -> tuple[Any, int]:
        traced = self._stage.trace(weights, inputs)
        lowered = traced.lower()
        operations = model_operations(traced)
        # The jobs of several processes exchange arrays, which each process must do in the same order.
        lanes = 2 if jax.process_count() == 1 else 1
        jobs = [self._watch.start(job, number % lanes) for number, job in enumerate(self._meanwhile)]
        self._meanwhile = ()
        program = lowered.compile()
        for job in jobs:
            self._watch.result(job)
        return program, operations


def _shapes(inputs: Inputs) -> tuple:
    return tuple(x.shape for x in jax.tree.leaves(inputs))
