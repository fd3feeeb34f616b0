"""The compiled half of generation: reading prompts into a state, and the loop that draws tokens from it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ssmjax.arrays import Params, State
from ssmjax.models.contract import LanguageModel

# Prompts are padded to one of these lengths, which bounds both compilations and memory.
_PROMPT_LENGTHS = (16, 128, 1024)


class Filter(NamedTuple):
    """One value for each row."""

    top_k: ArrayLike
    top_p: ArrayLike


def read_prompts(model: LanguageModel, params: Params, prompts: Sequence[np.ndarray], state: State = None) -> State:
    """The state after each prompt. The prompts may differ in length, and be empty."""
    state = model.initial_state(len(prompts)) if state is None else state
    for start in range(0, max(map(len, prompts)), _PROMPT_LENGTHS[-1]):
        pieces = [prompt[start : start + _PROMPT_LENGTHS[-1]] for prompt in prompts]
        lengths = np.array([len(piece) for piece in pieces], np.int32)
        padded = next(length for length in _PROMPT_LENGTHS if length >= lengths.max())
        tokens = np.stack([np.pad(piece, (0, padded - len(piece))) for piece in pieces]).astype(np.int32)
        state = _read(model, params, tokens, lengths, state)
    return state


@functools.partial(jax.jit, static_argnums=0)
def _read(model: LanguageModel, params: Params, tokens: Array, lengths: Array, state: State) -> State:
    return model.features(params, tokens, state, lengths=lengths)[1]


def choose(
    logits: Float[Array, "batch vocab"], uniform: Array, temperature: Array, limits: Filter | None
) -> Int[Array, " batch"]:
    """The token at which each row's cumulative probability passes its `uniform` number in [0, 1)."""
    greedy = jnp.argmax(logits, axis=-1)
    weights = jnp.exp((logits - logits.max(axis=-1, keepdims=True)) / jnp.maximum(temperature, 1e-6)[:, None])
    if limits is not None:
        order = jnp.argsort(-weights, axis=-1)
        weights = jnp.take_along_axis(weights, order, axis=-1)
        weights = jnp.where(jnp.arange(weights.shape[-1]) < jnp.asarray(limits.top_k)[:, None], weights, 0)
        running = jnp.cumsum(weights, axis=-1)
        weights = jnp.where(running - weights < jnp.asarray(limits.top_p)[:, None] * running[:, -1:], weights, 0)
    running = jnp.cumsum(weights, axis=-1)
    # The second test keeps rounding in the running sum from ever choosing a token without weight.
    chosen = jnp.argmax((running > uniform[:, None] * running[:, -1:]) & (weights > 0), axis=-1)
    if limits is not None:
        chosen = jnp.take_along_axis(order, chosen[:, None], axis=-1)[:, 0]
    return jnp.where(temperature > 0, chosen, greedy)


@functools.partial(jax.jit, static_argnums=(0, 1))
def draw_tokens(
    model: LanguageModel,
    known_tokens: int,
    params: Params,
    token: Int[Array, " batch"],
    state: State,
    uniforms: Float[Array, "time batch"],
    temperature: Float[Array, " batch"],
    limits: Filter | None,
) -> tuple[Int[Array, "time batch"], State]:
    """Feed `token`, then each token drawn, once for each row of `uniforms`. The last one drawn is not fed.

    The random numbers come from the host, so a row's text depends on neither its neighbours nor the device.
    """

    def step(carry: tuple[Array, State], uniform: Array) -> tuple[tuple[Array, State], Array]:
        token, state = carry
        logits, state = model(params, token[:, None], state)
        token = choose(logits[:, 0, :known_tokens], uniform, temperature, limits)
        return (token, state), token

    (_, state), tokens = jax.lax.scan(step, (token, state), uniforms)
    return tokens, state
