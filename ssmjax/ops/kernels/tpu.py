"""The scan's sweeps for TPUs, in Pallas: chunks of time stream through VMEM, where the rows' carry stays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import tpu
from jaxtyping import Array

_SUBLANES, _LANES = 8, 128  # a register, and the tile that VMEM pads arrays to
_CARRY_REGISTERS = 16  # enough rows that their sums overlap, few enough that a step spills little
_BUFFER_BYTES = 8 * 2**20  # half of the smallest VMEM


def forward(step: Callable, initial: Array, decay: Array, drive: Array, keep: Array) -> Array:
    # The next state is both the carry and the output.
    return _sweep(lambda *given: step(*given) * 2, initial, (decay, drive, keep), output_count=1, reverse=False)[1]


def backward(
    step: Callable, initial: Array, decay: Array, drive: Array, keep: Array, states: Array, cotangents: Array
) -> Sequence[Array]:
    inputs = (cotangents, jnp.concatenate([initial[None], states[:-1]]), decay, drive, keep)
    return _sweep(step, jnp.zeros_like(initial), inputs, output_count=2, reverse=True)


def _sweep(step: Callable, initial: Array, inputs: Sequence[Array], output_count: int, reverse: bool) -> list[Array]:
    """A `lax.scan` of `step(carry, *inputs) -> (carry, *outputs)`. It gives the final carry, then the outputs."""
    length, (rows, width) = len(inputs[0]), initial.shape
    across = pallas.cdiv(width, _LANES)
    down = min(max(_CARRY_REGISTERS // across, 1), pallas.cdiv(rows, _SUBLANES))
    block_rows = min(down * _SUBLANES, rows)
    frame_bytes = down * _SUBLANES * across * _LANES * initial.dtype.itemsize
    buffers = 2 * (len(inputs) + output_count)  # one chunk is copied while another is used
    chunk_length = min(max(_BUFFER_BYTES // (buffers * frame_bytes), 1), length)
    chunks = pallas.cdiv(length, chunk_length)

    def in_order(index: Array, count: Array | int) -> Array:
        return count - 1 - index if reverse else index

    # The block of `final` is the same for every chunk, so it stays in VMEM and hands the carry on.
    def kernel(initial: Any, sources: Sequence[Any], final: Any, *targets: Any) -> None:
        @pallas.when(pallas.program_id(1) == 0)
        def start() -> None:
            final[...] = initial[...]

        count = jnp.minimum(chunk_length, length - in_order(pallas.program_id(1), chunks) * chunk_length)

        def advance(index: Array, carry: Array) -> Array:
            time = in_order(index, count)
            carry, *results = step(carry, *(source[time] for source in sources))
            for target, result in zip(targets, results, strict=True):
                target[time] = result
            return carry

        final[...] = jax.lax.fori_loop(0, count, advance, final[...])

    def sequence(width: int) -> pallas.BlockSpec:
        shape = (chunk_length, block_rows, width)
        return pallas.BlockSpec(shape, lambda block, chunk: (in_order(chunk, chunks), block, 0))

    state = pallas.BlockSpec((block_rows, width), lambda block, chunk: (block, 0))
    shapes = [initial.shape] + [(length, rows, width)] * output_count
    return pallas.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, initial.dtype) for shape in shapes],
        grid=(pallas.cdiv(rows, block_rows), chunks),
        in_specs=[state, [sequence(x.shape[-1]) for x in inputs]],
        out_specs=[state] + [sequence(width)] * output_count,
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=jax.default_backend() != "tpu",
        name="scan_backward" if reverse else "scan_forward",
    )(initial, list(inputs))
