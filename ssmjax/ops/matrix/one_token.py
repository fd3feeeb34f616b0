"""`definition.step` as a CPU decodes it: the state is updated in place, and read by products."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.ops.matrix.definition import Inputs, Matrices, step
from ssmjax.ops.products import computed_once


def step_on_cpu(state: Matrices, now: Inputs) -> tuple[Matrices, Float[Array, "batch heads value"]]:
    if now.erase is None and now.log_decay.shape[-1] == 1:
        # For a batch, the product would make XLA copy the state into another layout and back.
        return _step_by_groups(state, now) if len(state) == 1 else step(state, now)
    query, key = (it.repeat(state.shape[1] // it.shape[1], axis=1) for it in (now.query, now.key))
    decay = jnp.exp(now.log_decay)
    written = now.value if now.erase is None else now.value - _read(state, now.erase * decay)
    state = decay[..., None] * state + _outer(key, written)
    return state, _read(state, query)


def _step_by_groups(state: Matrices, now: Inputs) -> tuple[Matrices, Float[Array, "batch heads value"]]:
    """A group's matrices lie side by side, as one. Mamba-2 holds them so, and XLA cancels its transpositions."""
    (batch, groups, key_size), value_size = now.key.shape, state.shape[-1]
    wide = state.reshape(batch, groups, -1, key_size, value_size).swapaxes(2, 3).reshape(batch, groups, key_size, -1)
    decay = jnp.broadcast_to(jnp.exp(now.log_decay), now.value.shape).reshape(batch, groups, -1)
    wide = computed_once(decay)[:, :, None] * wide + _outer(now.key, now.value.reshape(decay.shape))
    onward = wide.reshape(batch, groups, key_size, -1, value_size).swapaxes(2, 3).reshape(state.shape)
    return onward, _read(wide, now.query).reshape(now.value.shape)


def _outer(key: Array, value: Array) -> Matrices:
    return computed_once(key)[..., None] * computed_once(value)[..., None, :]


def _read(state: Matrices, reader: Float[Array, "batch heads key"]) -> Float[Array, "batch heads value"]:
    return jnp.einsum("bhk,bhkv->bhv", reader, state)
