"""`lax.scan` or the fused kernel, for a recurrence whose state is a vector."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
from jaxtyping import Array

from ssmjax.ops.exclusive import exclusive_cell, exclusive_scan
from ssmjax.ops.kernels.scan import fused_scan
from ssmjax.ops.obstacles import obstacle, refusal

ScanName = Literal["lax", "kernel"]
Cell = Callable[[Array, Array, Array], Array]  # (state, decay, drive) -> state, each [..., width]
Scan = Callable[[Array, Array, Array, Array | None], Array]  # (initial, decay, drive, keep) -> states


def scan_cell(cell: Cell, initial: Array, decay: Array, drive: Array, keep: Array | None) -> Array:
    """The definition of every scan: the state after each step. Where `keep` is 0, a step starts from a zero state."""

    def step(state: Array, inputs: tuple) -> tuple[Array, Array]:
        decay, drive, keep = inputs
        state = cell(state if keep is None else state * keep, decay, drive)
        return state, state

    return jax.lax.scan(step, initial, (decay, drive, keep))[1]


def find_scan(name: ScanName, cell: Cell = exclusive_cell) -> Scan:
    """A kernel that cannot run here is refused."""
    if name == "lax":
        return exclusive_scan if cell is exclusive_cell else functools.partial(scan_cell, cell)
    if found := obstacle("scan"):
        raise refusal("scan", found)
    return functools.partial(fused_scan, cell=cell)
