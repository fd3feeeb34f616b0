"""A trial: whether a kernel gives the plain form's results and gradients on this device, and how fast each is."""

import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np

from ssmjax.ops.obstacles import Kernel, one_line

_MOST_CALLS = 20
_ENOUGH_SECONDS = 2  # after which a slow form is timed no further


class Example(NamedTuple):
    varied: tuple  # the first arguments, whose gradients are compared
    fixed: tuple = ()


class Report(TypedDict):
    """Times are of the forward and the backward pass together."""

    matches: bool | None  # None if the kernel did not run
    lax_seconds: float | None  # the plain form's
    kernel_seconds: float | None
    reason: str


@dataclass(frozen=True)
class Trial(ABC):
    """Its fields are plain values, so that it can be sent to another process."""

    @property
    @abstractmethod
    def kernel(self) -> Kernel: ...

    @property
    @abstractmethod
    def tolerance(self) -> float:
        """As a share of each array's largest entry."""

    @abstractmethod
    def subject(self) -> str:
        """What a verdict holds for, in a few words."""

    @abstractmethod
    def form(self, fused: bool) -> Callable: ...

    @abstractmethod
    def examples(self) -> list[Example]:
        """All are compared, and the first is timed. They are small, since training holds most of the card's memory."""


def compare(trial: Trial) -> Report:
    """Holds the trial in this process. An error is reported, not raised."""
    try:
        plain, fused = (with_gradients(trial.form(it)) for it in (False, True))
        alone = jax.jit(trial.form(True))
        examples = [arguments_of(trial, example) for example in trial.examples()]
        for example in examples:
            expected = jax.device_get(plain(*example))  # first, since a wrong launch may write anywhere
            # With no gradient to keep things for, a kernel may be another program.
            found = fused(*example), alone(*example[1].varied, *example[1].fixed)
            if not (gap := largest_gap(found, (expected, expected[0]))) <= trial.tolerance:
                return failure(f"the kernel's results differ from the plain form's by {gap:.2g} of their size", False)
        plain_seconds = best_seconds(lambda: jax.block_until_ready(plain(*examples[0])))
        kernel_seconds = best_seconds(lambda: jax.block_until_ready(fused(*examples[0])))
    except Exception as error:  # each compiler has errors of its own
        return failure(f"the kernel failed ({one_line(error)})")
    reason = f"the kernel ran at {plain_seconds / kernel_seconds:.2f} times the speed of the plain form"
    return {"matches": True, "lax_seconds": plain_seconds, "kernel_seconds": kernel_seconds, "reason": reason}


def failure(reason: str, matches: bool | None = None) -> Report:
    return {"matches": matches, "lax_seconds": None, "kernel_seconds": None, "reason": reason}


def with_gradients(function: Callable) -> Callable:
    def run(cotangents: Any, example: Example) -> tuple:
        results, pull = jax.vjp(lambda *varied: function(*varied, *example.fixed), *example.varied)
        return results, pull(cotangents)

    return jax.jit(run)


def arguments_of(trial: Trial, example: Example) -> tuple[Any, Example]:
    """What `with_gradients` takes, on the device."""
    chance, results = np.random.default_rng(1), jax.eval_shape(trial.form(False), *example.varied, *example.fixed)
    return jax.device_put((jax.tree.map(lambda it: chance.normal(size=it.shape).astype(it.dtype), results), example))


def largest_gap(actual: Any, expected: Any) -> float:
    """Among all arrays, as a share of each one's largest entry. It is NaN if any entry is."""

    def gap(ours: Any, theirs: Any) -> float:
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        return np.abs(ours - theirs).max() / (np.abs(theirs).max() + 1e-30)

    return float(np.max(jax.tree.leaves(jax.tree.map(gap, actual, expected))))


def best_seconds(call: Callable[[], Any]) -> float:
    """`call` must have run once already, so that it compiles nothing."""
    times: list[float] = []
    while len(times) < _MOST_CALLS and sum(times) < _ENOUGH_SECONDS:
        times.append(timeit.timeit(call, number=1))
    return min(times)
