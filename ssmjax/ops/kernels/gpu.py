"""A sweep for CUDA and ROCm, through Triton: one program for each row, with the carry in registers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import triton
from jaxtyping import Array

_WARP = 32  # threads
_MOST_WARPS = 8  # with more, each thread gets fewer registers
_VECTOR = 4  # floats in one load instruction
_REGISTERS_AN_INPUT = 32  # in each thread, of about 255


def sweep(
    step: Callable, initial: Array, inputs: Sequence[Array], output_count: int, reverse: bool, interpret: bool = False
) -> Sequence[Array]:
    length, (rows, width) = len(inputs[0]), initial.shape
    columns = pallas.next_power_of_2(width)
    warps = min(max(columns // (_WARP * _VECTOR), 1), _MOST_WARPS)
    group = min(max(_REGISTERS_AN_INPUT // max(columns // (_WARP * warps), _VECTOR), 1), length)

    def kernel(initial: Any, sources: Sequence[Any], final: Any, *targets: Any) -> None:
        inside = jnp.arange(columns) < width

        def load(view: Any) -> Array:
            return triton.load(view, mask=inside, other=0.0) if view.shape == inside.shape else triton.load(view)

        def advance(first: Array, count: int, carry: Array) -> Array:
            times = [length - 1 - (first + n) if reverse else first + n for n in range(count)]
            # A load takes longer than a step's arithmetic, so those of several steps are started together.
            loaded = [[load(source.at[time]) for source in sources] for time in times]
            for time, values in zip(times, loaded, strict=True):
                carry, *results = step(carry, *values)
                for target, result in zip(targets, results, strict=True):
                    triton.store(target.at[time], result, mask=inside)
            return carry

        groups = length // group
        carry = jax.lax.fori_loop(0, groups, lambda n, carry: advance(n * group, group, carry), load(initial))
        carry = jax.lax.fori_loop(groups * group, length, lambda n, carry: advance(n, 1, carry), carry)
        triton.store(final, carry, mask=inside)

    def sequence(width: int) -> pallas.BlockSpec:
        return pallas.BlockSpec((length, None, pallas.next_power_of_2(width)), lambda row: (0, row, 0))

    state = pallas.BlockSpec((None, columns), lambda row: (row, 0))
    shapes = [initial.shape] + [(length, rows, width)] * output_count
    return pallas.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, initial.dtype) for shape in shapes],
        grid=(rows,),
        in_specs=[state, [sequence(x.shape[-1]) for x in inputs]],
        out_specs=[state] + [sequence(width)] * output_count,
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
        interpret=interpret,
        name=f"sweep{step.__name__}",
    )(initial, list(inputs))
