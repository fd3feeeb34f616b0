"""The inputs of each call of the compiled step, made ahead of it on another thread."""

import functools
from collections.abc import Generator, Iterable
from contextlib import closing

from ssmjax.data.prefetch import prefetch
from ssmjax.training.metrics import Metrics
from ssmjax.training.stage import Stage
from ssmjax.training.step import RepeatedInput, StepInput

Inputs = StepInput | RepeatedInput


def timed_batches(
    stage: Stage, calls: Iterable[range], metrics: Metrics
) -> Generator[tuple[range, Inputs], None, None]:
    """Each call's steps and inputs. Any wait for them is logged as `data_seconds`."""
    with closing(prefetch(functools.partial(_with_inputs, stage), calls)) as ahead:
        while True:
            with metrics.timing("data_seconds"):
                call = next(ahead, None)
            if call is None:
                return
            yield call


def _with_inputs(stage: Stage, steps: range) -> tuple[range, Inputs]:
    return steps, stage.inputs(steps[0], len(steps))
