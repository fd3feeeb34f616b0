"""The scan's sweeps for CUDA and ROCm, in Triton: one program for each row, with the state in registers."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from ssmjax.ops.kernels import arithmetic
from ssmjax.ops.kernels.launching import current_target, launch
from ssmjax.ops.kernels.translation import triton_source

_WARP = 32  # threads
_MOST_WARPS = 8  # with more, each thread gets fewer registers
_VECTOR = 4  # floats in one load instruction
_REGISTERS_AN_INPUT = 32  # in each thread, of about 255
_INTERPRETED_BLOCK = 2**16  # numbers


def forward(step: Callable, initial: Array, decay: Array, drive: Array, keep: Array) -> Array:
    states = jax.ShapeDtypeStruct(drive.shape, initial.dtype)
    return _sweep(scan_forward, step, [initial, decay, drive, keep], [states])[0]


def backward(
    step: Callable, initial: Array, decay: Array, drive: Array, keep: Array, states: Array, cotangents: Array
) -> Sequence[Array]:
    return _sweep(scan_backward, step, [initial, decay, drive, keep, states, cotangents], [initial, decay, drive])


def _sweep(kernel: Any, step: Callable, inputs: Sequence[Array], outputs: Sequence[Any]) -> Sequence[Array]:
    length, rows, width = inputs[1].shape
    columns = triton.next_power_of_2(width)
    warps = min(max(columns // (_WARP * _VECTOR), 1), _MOST_WARPS)
    group = min(max(_REGISTERS_AN_INPUT // max(columns // (_WARP * warps), _VECTOR), 1), length)
    # The interpreter runs programs in turn, and takes about as long over many rows as over one.
    interpreted = current_target().backend == "cpu"
    block = min(triton.next_power_of_2(rows), max(_INTERPRETED_BLOCK // columns, 1)) if interpreted else 1
    sizes = {"length": length, "rows": rows, "width": width, "block": block, "columns": columns, "group": group}
    function = _define(triton_source(step, width))
    return launch(kernel, (triton.cdiv(rows, block),), inputs, outputs, warps=warps, stages=1, step=function, **sizes)


@functools.cache
def _define(source: str) -> Any:
    """Triton reads a function's source through `linecache`. So it stays in memory, where nobody else can change it."""
    name = f"step_{hashlib.sha256(source.encode()).hexdigest()[:16]}"  # Triton tells functions apart by their names
    source = source.replace("def step", f"def {name}", 1)
    linecache.cache[f"<{name}>"] = (len(source), None, source.splitlines(keepends=True), f"<{name}>")
    scope = dict(vars(arithmetic))
    exec(compile(source, f"<{name}>", "exec"), scope)
    return triton.jit(scope[name])


@triton.jit
def _own_rows(rows: tl.constexpr, width: tl.constexpr, block: tl.constexpr, columns: tl.constexpr) -> tuple:
    """This program's rows, the places of their numbers within one step, and which of those exist."""
    row = tl.program_id(0) * block + tl.arange(0, block)[:, None]
    column = tl.arange(0, columns)[None, :]
    return row, row * width + column, (row < rows) & (column < width)


@triton.jit
def _during(time: tl.tensor, length: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    """The mask, or nothing for the steps by which the last group overhangs."""
    return tl.where((time >= 0) & (time < length), mask, False)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def scan_forward(
    initial: tl.tensor,
    decay: tl.tensor,
    drive: tl.tensor,
    keep: tl.tensor,
    states: tl.tensor,
    step: tl.constexpr,
    length: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
) -> None:
    row, places, inside = _own_rows(rows, width, block, columns)
    state = _load(initial + places, inside)
    for first in range(0, length, group):
        # A load takes longer than a step's arithmetic, so those of several steps are started together.
        loaded: tl.tuple = ()
        for number in tl.static_range(group):
            time = first + number
            start = time * rows * width
            wanted = _during(time, length, inside)
            kept = _load(keep + time * rows + row, _during(time, length, row < rows))
            loaded += ((_load(decay + start + places, wanted), _load(drive + start + places, wanted), kept),)
        for number in tl.static_range(group):
            time = first + number
            (state,) = step(state, *loaded[number], inside)
            tl.store(states + time * rows * width + places, state, _during(time, length, inside))


@triton.jit
def scan_backward(
    initial: tl.tensor,
    decay: tl.tensor,
    drive: tl.tensor,
    keep: tl.tensor,
    states: tl.tensor,
    cotangents: tl.tensor,
    to_initial: tl.tensor,
    to_decay: tl.tensor,
    to_drive: tl.tensor,
    step: tl.constexpr,
    length: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    columns: tl.constexpr,
    group: tl.constexpr,
) -> None:
    row, places, inside = _own_rows(rows, width, block, columns)
    first_state = _load(initial + places, inside)
    later = tl.zeros((block, columns), tl.float32)
    for done in range(0, length, group):
        loaded: tl.tuple = ()
        for number in tl.static_range(group):
            time = length - 1 - done - number
            start = time * rows * width
            wanted = _during(time, length, inside)
            cotangent = _load(cotangents + start + places, wanted)
            before = _load(states + (start - rows * width) + places, _during(time - 1, length, inside))
            kept = _load(keep + time * rows + row, _during(time, length, row < rows))
            given = _load(decay + start + places, wanted), _load(drive + start + places, wanted), kept
            loaded += ((cotangent, before, given),)
        for number in tl.static_range(group):
            time = length - 1 - done - number
            start = time * rows * width
            cotangent, before, given = loaded[number]
            before = tl.where(time == 0, first_state, before)
            earlier, decay_slope, drive_slope = step(later, cotangent, before, *given, inside)
            tl.store(to_decay + start + places, decay_slope, _during(time, length, inside))
            tl.store(to_drive + start + places, drive_slope, _during(time, length, inside))
            later = tl.where(time >= 0, earlier, later)
    tl.store(to_initial + places, later, inside)
