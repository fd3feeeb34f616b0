"""Solving (I + L) x = b for a stack of small, strictly lower triangular L, in float32 and by products alone.

`solve_triangular` is slower on a CPU, and can deadlock on two cores.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from ssmjax.ops.products import contract

Square = Float[Array, "stack size size"]
Columns = Float[Array, "stack size columns"]

_SMALLEST = 16  # below this size, products of smaller blocks save less than cutting them out costs
_matmul = functools.partial(jnp.matmul, precision="highest")


def invert(lower: Square) -> Square:
    """The inverse of I + `lower`, by merging diagonal blocks of 2, 4, 8 and so on:

        inverse of [A 0; C B] = [A' 0; -B' C A' B'], where A' and B' are the inverses of A and B

    That is accurate even where keys repeat, which the series I - L + L^2 - ... is not.
    """
    size = lower.shape[-1]
    if size <= _SMALLEST or size % 2:
        return _invert_in_place(lower)
    half = size // 2
    blocks = jnp.stack([lower[:, :half, :half], lower[:, half:, half:]], axis=1)
    first, second = jnp.unstack(invert(blocks.reshape(-1, half, half)).reshape(blocks.shape), axis=1)
    corner = -_matmul(_matmul(second, lower[:, half:, :half]), first)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


def _invert_in_place(lower: Square) -> Square:
    """The same merging for any size, with masks in place of blocks."""
    place = np.arange(lower.shape[-1])
    apart = place[:, None] ^ place  # two places share a block of size s exactly if this is below s
    inverse = (apart == 0) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (len(place) - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    return inverse


@jax.custom_vjp
def solve(lower: Square, inverse: Square, wanted: Columns) -> Columns:
    """`inverse @ wanted`, with a gradient that goes straight to `lower` and takes two products.

    The result is named "solution", so that a `jax.checkpoint` can keep it.
    """
    return _matmul(inverse, wanted)


def _solve_forward(lower: Square, inverse: Square, wanted: Columns) -> tuple[Columns, tuple[Square, Columns]]:
    solution = checkpoint_name(_matmul(inverse, wanted), "solution")
    return solution, (inverse, solution)


def _solve_backward(saved: tuple[Square, Columns], cotangent: Columns) -> tuple[Square, None, Columns]:
    inverse, solution = saved
    to_wanted = contract("sji,sjc->sic", inverse, cotangent)
    return -_matmul(to_wanted, solution.mT), None, to_wanted


solve.defvjp(_solve_forward, _solve_backward)
