"""Losses at each position, and their averages."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_LOGITS_AT_ONCE = 2**26


class Mean(NamedTuple):
    """An average and the number of things in it, so that averages of unequal batches combine exactly."""

    value: Array
    weight: Array


@jax.named_scope("loss")
def mean(values: Array, mask: Array) -> Mean:
    """The average of `values` over the leading axes that `mask` has, where it is true."""
    weight = jnp.sum(mask, dtype=jnp.float32)
    chosen = jnp.where(jnp.expand_dims(mask, range(mask.ndim, values.ndim)), values, 0)
    # Row by row, since one long float32 sum loses a digit. The division keeps XLA from joining the two again.
    of_rows = chosen.sum(axis=tuple(range(1, mask.ndim))) / jnp.maximum(weight, 1)
    return Mean(of_rows.sum(axis=0) if mask.ndim else of_rows, weight)


@jax.named_scope("loss")
def cross_entropy(logits: Float[Array, "*rows vocab"], targets: Int[Array, " *rows"]) -> Float[Array, " *rows"]:
    return jax.nn.logsumexp(logits, axis=-1) - _pick(logits, targets)


@jax.custom_jvp
def _pick(logits: Array, targets: Array) -> Array:
    """A gather reads one logit of each row. Its gradient would be a serial scatter, where a comparison fuses."""
    return jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")[..., 0]


_pick.defjvps(
    lambda slopes, _, logits, targets: jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), slopes, 0).sum(
        axis=-1
    ),
    None,
)


@jax.named_scope("loss")
def divergence(wanted: Float[Array, "*rows vocab"], logits: Float[Array, "*rows vocab"]) -> Float[Array, " *rows"]:
    """KL, from the distribution of the logits `wanted` to that of `logits`."""
    differences = jnp.sum(jax.nn.softmax(wanted) * (wanted - logits), axis=-1)
    return differences + jax.nn.logsumexp(logits, axis=-1) - jax.nn.logsumexp(wanted, axis=-1)


@jax.named_scope("loss")
def squared_error(left: Float[Array, "*rows width"], right: Float[Array, "*rows width"]) -> Float[Array, " *rows"]:
    return jnp.mean(jnp.square(left - right), axis=-1)


def cross_entropy_in_chunks(
    to_logits: Callable[[Array], Array],
    features: Float[Array, "batch time width"],
    targets: Int[Array, "batch time"],
    whole: bool = False,
) -> Float[Array, "batch time"]:
    """Where the logits would be huge, only a few positions' exist at once, unless they are to be kept `whole`."""
    a_position = jax.eval_shape(to_logits, features[:, 0]).size
    chunks = 1 if whole else -(-a_position * targets.shape[1] // _LOGITS_AT_ONCE)
    return in_chunks(lambda some, wanted: cross_entropy(to_logits(some), wanted), chunks, features, targets)


def in_chunks(function: Callable[..., Any], chunks: int, *arrays: Array) -> Any:
    """For a function of [batch, time, ...] that treats each position alone. A gradient computes each chunk again."""
    batch, time = arrays[0].shape[:2]
    chunks = min(time, chunks)
    if chunks == 1:
        return function(*arrays)

    def split(x: Array) -> Array:
        # Along time, which leaves the batch's split across devices alone.
        padded = jnp.pad(x, [(0, -time % chunks if axis == 1 else 0) for axis in range(x.ndim)])
        return padded.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    results = jax.lax.map(jax.checkpoint(lambda some: function(*some)), tuple(map(split, arrays)))
    return jax.tree.map(lambda it: it.swapaxes(0, 1).reshape(batch, -1)[:, :time], results)
