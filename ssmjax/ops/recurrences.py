"""Recurrences that a stacked SSM can be built on. Each is a cell, and may have a faster scan of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jaxtyping import Array, Float

from ssmjax import plugins
from ssmjax.errors import UserError
from ssmjax.ops.exclusive import exclusive_cell, exclusive_scan


@dataclass(frozen=True)
class Recurrence:
    cell: Callable[[Array, Array, Array], Array]  # (state, decay, drive) -> state, each [..., width]
    scan: Callable[[Array, Array, Array, Array | None], Array] | None = None  # must equal the cell, scanned

    def __call__(
        self,
        initial: Float[Array, "*rows width"],
        decay: Float[Array, "time *rows width"],
        drive: Float[Array, "time *rows width"],
        keep: Float[Array, "time *rows 1"] | None,
    ) -> Float[Array, "time *rows width"]:
        """The state after every step. Where `keep` is 0, that step starts from a zero state."""

        def step(state: Array, inputs: tuple) -> tuple[Array, Array]:
            decay, drive, keep = inputs
            state = self.cell(state if keep is None else state * keep, decay, drive)
            return state, state

        if self.scan is not None and len(drive) > 1:
            return self.scan(initial, decay, drive, keep)
        return jax.lax.scan(step, initial, (decay, drive, keep))[1]


def linear_cell(state: Array, decay: Array, drive: Array) -> Array:
    """The exclusive cell without its projection."""
    return decay * state + drive


RECURRENCES = {"exclusive": Recurrence(exclusive_cell, exclusive_scan), "linear": Recurrence(linear_cell)}


def find_recurrence(name: str) -> Recurrence:
    found = plugins.resolve("recurrence", name, RECURRENCES)
    if not callable(found):
        raise UserError(f"The recurrence {name} must be a function (state, decay, drive) -> state.")
    return found if isinstance(found, Recurrence) else Recurrence(found)
