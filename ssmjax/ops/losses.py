"""Losses at each position, and their averages."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Mean(NamedTuple):
    """An average and the number of things in it, so that averages of unequal batches combine exactly."""

    value: Array
    weight: Array


def mean(values: Array, mask: Array) -> Mean:
    """The average of `values` over the leading axes that `mask` has, where it is true."""
    weight = jnp.sum(mask, dtype=jnp.float32)
    chosen = jnp.where(jnp.expand_dims(mask, range(mask.ndim, values.ndim)), values, 0)
    return Mean(chosen.sum(axis=tuple(range(mask.ndim))) / jnp.maximum(weight, 1), weight)


def cross_entropy(logits: Float[Array, "*rows vocab"], targets: Int[Array, " *rows"]) -> Float[Array, " *rows"]:
    # A comparison fuses with its neighbours, where a gather's gradient would be a serial scatter.
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)


def squared_error(left: Float[Array, "*rows width"], right: Float[Array, "*rows width"]) -> Float[Array, " *rows"]:
    return jnp.mean(jnp.square(left - right), axis=-1)
