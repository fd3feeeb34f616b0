"""One token of the matrix recurrence. For each head, with a state S of [key, value]:

    S = diag(exp(log_decay)) S
    S = S + key (value - S^T erase)^T
    output = S^T query

The chunked form and the kernel compute the same for a whole sequence.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

Matrices = Float[Array, "batch heads key value"]


class Inputs(NamedTuple):
    """`*rows` is [batch, time] for a sequence, and [batch] for one step. Neighbouring heads form a group."""

    query: Float[Array, "*rows groups key"]
    key: Float[Array, "*rows groups key"]
    value: Float[Array, "*rows heads value"]
    log_decay: Float[Array, "*rows heads decays"]  # at most 0. `decays` is 1, or `key` for one in each channel
    erase: Float[Array, "*rows heads key"] | None = None


def step(state: Matrices, now: Inputs) -> tuple[Matrices, Float[Array, "batch heads value"]]:
    query, key = (it.repeat(state.shape[1] // it.shape[1], axis=1) for it in (now.query, now.key))
    state = jnp.exp(now.log_decay)[..., None] * state
    written = now.value if now.erase is None else now.value - _read(state, now.erase)
    state = state + key[..., None] * written[..., None, :]
    return state, _read(state, query)


def _read(state: Matrices, reader: Float[Array, "batch heads key"]) -> Float[Array, "batch heads value"]:
    return (reader[..., None] * state).sum(axis=2)
