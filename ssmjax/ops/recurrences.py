"""Recurrences that a stacked SSM can be built on. Each is a cell, and may have a faster scan of its own."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.errors import UserError
from ssmjax.ops.defaults import defaults, on_cpu
from ssmjax.ops.exclusive import exclusive_cell, exclusive_scan
from ssmjax.ops.kernels.scan import is_elementwise
from ssmjax.ops.scans import Cell, Scan, ScanName, find_scan, scan_cell
from ssmjax.ops.segments import Segments
from ssmjax.settings import plugins


@dataclass(frozen=True)
class Recurrence:
    cell: Cell
    scan: Scan | None = None  # must equal the cell, scanned

    @functools.cached_property
    def has_kernel(self) -> bool:
        """A plug-in that brings a scan of its own keeps it."""
        is_ours = self.scan in (None, exclusive_scan, linear_scan)
        return is_ours and (self.cell is exclusive_cell or is_elementwise(self.cell))

    def __call__(
        self,
        initial: Float[Array, "*rows width"],
        decay: Float[Array, "time *rows width"],
        drive: Float[Array, "time *rows width"],
        keep: Float[Array, "time *rows 1"] | None,
    ) -> Float[Array, "time *rows width"]:
        """The state after every step. Where `keep` is 0, that step starts from a zero state."""
        if self.scan is not None and len(drive) > 1:
            return self.scan(initial, decay, drive, keep)
        return scan_cell(self.cell, initial, decay, drive, keep)


def linear_cell(state: Array, decay: Array, drive: Array) -> Array:
    """The exclusive cell without its projection."""
    return decay * state + drive


def linear_scan(initial: Array, decay: Array, drive: Array, keep: Array | None) -> Array:
    """A CPU is quickest with a loop. An accelerator without the kernel joins steps in pairs, in log(time) rounds."""
    if on_cpu():
        return scan_cell(linear_cell, initial, decay, drive, keep)

    def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] * later[0], linear_cell(earlier[1], *later)

    return linear_cell(initial, *jax.lax.associative_scan(join, (decay if keep is None else decay * keep, drive)))


RECURRENCES = {"exclusive": Recurrence(exclusive_cell, exclusive_scan), "linear": Recurrence(linear_cell, linear_scan)}


def find_recurrence(name: str, scan: ScanName = "lax") -> Recurrence:
    found = plugins.resolve("recurrence", name, RECURRENCES)
    if not callable(found) or isinstance(found, type):
        raise UserError(
            f"The recurrence {name} must be a function (state, decay, drive) -> state. Name a mixer in model.mixers."
        )
    recurrence = found if isinstance(found, Recurrence) else Recurrence(found)
    fused = scan == "kernel" and recurrence.has_kernel
    return replace(recurrence, scan=find_scan(scan, recurrence.cell)) if fused else recurrence


class ScanCall(NamedTuple):
    """What decides the speed of a scan, apart from its batch and length. The kernel has a trial for each."""

    recurrence: str
    width: int


def vector_recurrence(
    name: str,
    initial: Float[Array, "batch heads width"],
    decay: Float[Array, "time batch heads width"],
    drive: Float[Array, "time batch heads width"],
    segments: Segments,
) -> Float[Array, "time batch heads width"]:
    """The state after each token, by the cell of that name. Within a model, it uses the run's kernel.

    The states on padding mean nothing, so take the next `initial` with `segments.last`.
    """
    run = defaults.value
    run.notice(ScanCall(name, initial.shape[-1]))
    recurrence = find_recurrence(name, run.scan)
    if segments.forks is None:
        keep = None if segments.resets is None else (~segments.resets.T[..., None, None]).astype(jnp.float32)
        return recurrence(initial, decay, drive, keep)
    inputs = decay.swapaxes(0, 1), drive.swapaxes(0, 1)
    return segments.scan(lambda state, now: (recurrence.cell(state, *now),) * 2, initial, inputs)[1].swapaxes(0, 1)


def check_recurrence(name: str, shape: tuple[int, ...]) -> None:
    """A cell of the user's that changes the state's shape would otherwise fail deep inside a scan."""
    cell, state = find_recurrence(name).cell, jax.ShapeDtypeStruct(shape, "float32")
    if name not in RECURRENCES and getattr(result := jax.eval_shape(cell, state, state, state), "shape", None) != shape:
        raise UserError(
            f"The recurrence {name} turns a state of shape {shape} into {result}. Return one like the state."
        )
