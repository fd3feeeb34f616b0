"""The scan of a cell and its gradient, each as one sweep through time whose state never leaves the chip.

`gpu.py` and `tpu.py` supply the loops around the steps that are defined here:

    forward(step, initial, decay, drive, keep) -> states
    backward(step, initial, decay, drive, keep, states, cotangents) -> the gradients of initial, decay and drive

`initial` is [rows, width], `keep` is [time, rows, 1] and the others are [time, rows, width].
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.hardware.mesh import on_own_rows
from ssmjax.ops.exclusive import exclusive_cell
from ssmjax.ops.kernels.translation import triton_source


@functools.partial(jax.jit, static_argnames=("cell", "sweep"))
def fused_scan(
    initial: Float[Array, "*rows width"],
    decay: Float[Array, "time *rows width"],
    drive: Float[Array, "time *rows width"],
    keep: Float[Array, "time *rows 1"] | None = None,
    *,
    cell: Callable = exclusive_cell,
    sweep: ModuleType | None = None,
) -> Float[Array, "time *rows width"]:
    """What `scan_cell` computes. `sweep` is `gpu` or `tpu`, and by default this platform's."""
    keep = jnp.broadcast_to(1 if keep is None else keep, (*drive.shape[:-1], 1)).astype(initial.dtype)
    sequences = (x.reshape(len(x), -1, x.shape[-1]) for x in (decay, drive, keep))
    scan = on_own_rows(functools.partial(_scan, cell, sweep or platform_sweep()), (0, 1, 1, 1), 1)
    return scan(initial.reshape(-1, initial.shape[-1]), *sequences).reshape(drive.shape)


def platform_sweep() -> ModuleType:
    """Only this platform's is imported, so what another lacks does not matter. A CPU interprets the GPU's."""
    return importlib.import_module(f"ssmjax.ops.kernels.{'tpu' if jax.default_backend() == 'tpu' else 'gpu'}")


def is_elementwise(cell: Callable) -> bool:
    """Whether the cell and its derivative treat every channel alike and apart, in ways that the kernel has."""
    try:  # at two widths, since a cell may also read its width
        return all(
            triton_source(step, 1009, row_sums=False) == triton_source(step, 1013, row_sums=False)
            for step in (_forward_step(cell), _backward_step(cell))
        )
    except Exception:  # it cannot be translated, or it needs another shape
        return False


def _forward_step(cell: Callable) -> Callable:
    def forward_step(state: Array, decay: Array, drive: Array, keep: Array) -> tuple[Array]:
        return (cell(state * keep, decay, drive),)

    return forward_step


def _backward_step(cell: Callable) -> Callable:
    def backward_step(later: Array, cotangent: Array, before: Array, decay: Array, drive: Array, keep: Array) -> tuple:
        earlier, to_decay, to_drive = jax.vjp(cell, before * keep, decay, drive)[1](later + cotangent)
        return earlier * keep, to_decay, to_drive

    return backward_step


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(cell: Callable, sweep: ModuleType, initial: Array, decay: Array, drive: Array, keep: Array) -> Array:
    return _forward(cell, sweep, initial, decay, drive, keep)[0]


def _forward(cell: Callable, sweep: ModuleType, *inputs: Array) -> tuple[Array, tuple]:
    states = sweep.forward(_forward_step(cell), *inputs)
    return states, (*inputs, states)


def _backward(cell: Callable, sweep: ModuleType, saved: tuple, cotangents: Array) -> tuple[Array | None, ...]:
    return *sweep.backward(_backward_step(cell), *saved, cotangents), None


_scan.defvjp(_forward, _backward)
