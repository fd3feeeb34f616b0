"""The compiled half of generation: prefill, which reads prompts into a state, and the loop that draws tokens."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from ssmjax import arrays
from ssmjax.arrays import Params, State
from ssmjax.hardware.machine import host_memory
from ssmjax.models.caches import fresh_state, resized, room_for, state_bytes
from ssmjax.models.contract import LanguageModel
from ssmjax.ops.defaults import on_cpu

# Prompts are padded to one of these lengths, which bounds both compilations and memory.
PROMPT_LENGTHS = (16, 128, 512)
MOST_ALTERNATIVES = 20

# For one row on a CPU. A sum and what feeds it become one vectorised loop. XLA would split it, or call a library.
ONE_ROW_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_prefer_vector_width": 512,
}

Model = TypeVar("Model", bound=LanguageModel)


class Filter(NamedTuple):
    """One value for each row."""

    top_k: ArrayLike
    top_p: ArrayLike


class Penalties(NamedTuple):
    """One value for each row. They are apart from `Filter` because they need no search, which is slower."""

    repetition: Float[Array, " batch"]
    min_p: Float[Array, " batch"]
    seen: Bool[Array, "batch vocab"]  # the tokens of the prompt, and those drawn since


class Scores(NamedTuple):
    """Tokens with the model's own log-probabilities, which no temperature, filter or penalty has changed."""

    token: Any
    log_probability: Any
    likeliest: Any  # one more axis, of the tokens that were likeliest in its place
    their_log_probabilities: Any


_Carry = tuple[Array, Penalties | None, Array, Scores | None, State]


def spare_bytes(model: LanguageModel) -> int:
    """What the weights leave for states, in half of the device's memory. The rest may be training's."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_memory() or sys.maxsize
    is_halved = model.precision == "bf16" and model.takes_stored_weights and not on_cpu()
    return max(0, memory // 2 - (2 if is_halved else 4) * arrays.count(model.plan()))


def states_that_fit(model: LanguageModel, tokens: int, memory: int) -> int:
    """How many rows of that many tokens fit in `memory` bytes. One is always tried."""
    return max(1, memory // max(1, state_bytes(model, room_for(tokens))))


def prefill(
    model: LanguageModel, params: Params, prompts: Sequence[np.ndarray], state: State = None, earlier: int = 0
) -> State:
    """The state after each prompt, on the device. They may differ in length, and be empty.

    It uses up `state`, whose longest row has read `earlier` tokens.
    """
    longest = max(map(len, prompts))
    model.check_window(longest)
    for start in range(0, longest, PROMPT_LENGTHS[-1]):
        pieces = [prompt[start : start + PROMPT_LENGTHS[-1]] for prompt in prompts]
        lengths = np.array([len(piece) for piece in pieces], np.int32)
        padded = next(length for length in PROMPT_LENGTHS if length >= lengths.max())
        tokens = np.stack([np.pad(piece, (0, padded - len(piece))) for piece in pieces]).astype(np.int32)
        state = _prefill(model, params, tokens, lengths, _with_room(model, state, earlier + start + lengths.max()))
    if state is None:
        return jax.device_put(jax.tree.map(np.array, fresh_state(model, len(prompts), room_for(0))))
    return state


def _with_room(model: LanguageModel, state: State, tokens: int) -> State:
    return None if state is None else resized(model, state, room_for(tokens))


def prefill_and_score(
    model: LanguageModel, known_tokens: int, params: Params, piece: Sequence[int], state: State, earlier: int
) -> tuple[Scores, State]:
    """Read all of `piece` but its last token, and score all but its first. `state` is as for `prefill`."""
    length = len(piece) - 1
    tokens = np.pad(np.array(piece, np.int32), (0, next(it for it in PROMPT_LENGTHS if it >= length) - length))
    state = _with_room(model, state, earlier + length)
    scores, state = _prefill_and_score(model, known_tokens, params, tokens[None], np.array([length], np.int32), state)
    return Scores(*(np.asarray(it)[0, :length] for it in scores)), state


def compile_prefill(model: LanguageModel, params: Params) -> None:
    """Compile each program that reads a piece into the smallest room: a first and a later one, of every length."""
    limit = model.context_limit()
    for length in PROMPT_LENGTHS:
        piece = [np.zeros(min(length, limit or length), np.int32)]
        state = prefill(model, params, piece)
        if limit is None or limit > PROMPT_LENGTHS[-1]:
            state = prefill(model, params, piece, state, length)
        jax.block_until_ready(state)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _prefill(model: LanguageModel, params: Params, tokens: Array, lengths: Array, state: State) -> State:
    state = fresh_state(model, len(tokens), room_for(tokens.shape[1])) if state is None else state
    return model.features(params, tokens, state, lengths=lengths)[1]


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=5)
def _prefill_and_score(
    model: LanguageModel, known_tokens: int, params: Params, tokens: Array, lengths: Array, state: State
) -> tuple[Scores, State]:
    state = fresh_state(model, len(tokens), room_for(tokens.shape[1] - 1)) if state is None else state
    features, state = model.features(params, tokens[:, :-1], state, lengths=lengths)
    return _score(model.logits(params, features), tokens[:, 1:], known_tokens), state


def _score(logits: Float[Array, "*rows vocab"], tokens: Int[Array, " *rows"], known_tokens: int) -> Scores:
    logs = jax.nn.log_softmax(logits)[..., :known_tokens]
    # Without the barrier, a CPU's compiler merges the slices below into top_k, and then sorts the whole vocabulary.
    highest, likeliest = jax.lax.optimization_barrier(jax.lax.top_k(logs, min(MOST_ALTERNATIVES, known_tokens)))
    own = jnp.take_along_axis(logs, tokens[..., None], axis=-1)[..., 0]
    # Clients test for the likeliest token by equality, so it must not be computed twice and rounded differently.
    return Scores(tokens, jnp.where(tokens == likeliest[..., 0], highest[..., 0], own), likeliest, highest)


@functools.partial(jax.jit, donate_argnums=0)
def put_row(state: State, index: ArrayLike, row: State) -> State:
    return jax.tree.map(lambda whole, one: whole.at[index].set(one[0]), state, row)


@jax.jit
def take_rows(state: State, indices: ArrayLike) -> State:
    return jax.tree.map(lambda whole: whole[indices], state)


def choose(
    logits: Float[Array, "batch vocab"],
    uniform: Array,
    temperature: Array,
    limits: Filter | None,
    penalties: Penalties | None = None,
) -> Int[Array, " batch"]:
    """The token at which each row's cumulative probability passes its `uniform` number in [0, 1).

    The order is that of transformers: repetition penalty, temperature, top-k, top-p, min-p.
    """
    if penalties is not None:
        factor = jnp.where(penalties.seen, penalties.repetition[:, None], 1)
        logits = jnp.where(logits < 0, logits * factor, logits / factor)
    highest = logits.max(axis=-1, keepdims=True)
    weights = jnp.exp((logits - highest) / jnp.maximum(temperature, 1e-6)[:, None])
    if limits is not None:
        weights = jnp.where(_likeliest(weights, limits), weights, 0)
    if penalties is not None:
        weights = jnp.where(weights >= penalties.min_p[:, None] * weights.max(axis=-1, keepdims=True), weights, 0)
    running = jnp.cumsum(weights, axis=-1)
    # The second test keeps rounding in the running sum from ever choosing a token without weight.
    passed = (running > uniform[:, None] * running[:, -1:]) & (weights > 0)
    return _first(jnp.where(temperature[:, None] > 0, passed, logits == highest))


def _first(marks: Bool[Array, "batch vocab"]) -> Int[Array, " batch"]:
    """`argmax`, which a CPU would not vectorise."""
    count = marks.shape[-1]
    return jnp.where(marks, jnp.arange(count), count).min(axis=-1) % count


def _likeliest(weights: Float[Array, "batch vocab"], limits: Filter) -> Bool[Array, "batch vocab"]:
    """In the vocabulary's order, so that a row without limits draws the same beside one that has them."""
    top_k, top_p = (jnp.asarray(limit)[:, None] for limit in limits)
    kept = _heaviest(weights, jnp.ones_like(weights), top_k)
    weights = jnp.where(kept, weights, 0)
    return kept & (_heaviest(weights, weights, top_p * weights.sum(axis=-1, keepdims=True)) | (top_p >= 1))


def _heaviest(weights: Float[Array, "batch vocab"], sizes: Array, wanted: Array) -> Bool[Array, "batch vocab"]:
    """The fewest whose `sizes` add up to `wanted`, and at least one. Of equal weights, the earlier go first.

    A CPU takes as long to sort a large vocabulary as to run a small model. So this searches for the last weight that
    is needed, a bit at a time: positive floats are in the order of their bits.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)
    wanted = jnp.maximum(wanted, jnp.finfo(jnp.float32).tiny)

    def size_of(marks: Array) -> Array:
        return jnp.where(marks, sizes, 0).sum(axis=-1, keepdims=True)

    def narrow(turn: Array, last: Array) -> Array:
        tried = last | (1 << 30 >> turn)
        return jnp.where(size_of(bits >= tried) >= wanted, tried, last)

    last = jax.lax.fori_loop(0, 31, narrow, jnp.zeros_like(bits[:, :1]))
    tied = jnp.where(bits == last, sizes, 0)
    before = size_of(bits > last) + (jnp.cumsum(tied, axis=-1) - tied)
    return (bits > last) | ((bits == last) & (before < wanted))


def having_seen(penalties: Penalties | None, token: Int[Array, " batch"]) -> Penalties | None:
    return penalties and penalties._replace(seen=penalties.seen.at[jnp.arange(len(token)), token].set(True))


def for_decoding(model: Model) -> Model:
    """Reading the weights takes a CPU's time, so each is used as it is held. A bf16 model would cast them first."""
    return dataclasses.replace(model, precision="fp32") if on_cpu() else model


def draw_tokens(
    model: LanguageModel, known_tokens: int, params: Params, token: Int[Array, " batch"], *rest: Any
) -> tuple[Int[Array, "time batch"], Scores | None, State]:
    """`_draw_tokens`, compiled for this backend and batch. It uses up the state."""
    return drawing_program(on_cpu(), len(token) == 1)(model, known_tokens, params, token, *rest)


@functools.cache
def drawing_program(for_cpu: bool, one_row: bool = False) -> Any:
    options = ONE_ROW_OPTIONS if for_cpu and one_row and _compiler_takes(ONE_ROW_OPTIONS) else None
    return jax.jit(_draw_tokens, static_argnums=(0, 1, 10), donate_argnums=4, compiler_options=options)


def _compiler_takes(options: dict[str, Any]) -> bool:
    """Options change between XLA's versions. Decoding is right without them, only slower."""
    try:
        jax.jit(jnp.negative).lower(0.0).compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _draw_tokens(
    model: LanguageModel,
    known_tokens: int,
    params: Params,
    token: Int[Array, " batch"],
    state: State,
    uniforms: Float[Array, "time batch"],
    count: ArrayLike,
    temperature: Float[Array, " batch"],
    limits: Filter | None,
    penalties: Penalties | None,
    scoring: bool = False,
) -> tuple[Int[Array, "time batch"], Scores | None, State]:
    """Feed `token`, then each token drawn, for the first `count` rows of `uniforms`. The last one drawn is not fed.

    `state` must have room for them. The random numbers come from the host, so a row's text depends on neither its
    neighbours nor the device.
    """
    model = for_decoding(model)

    def step(time: Array, carry: _Carry) -> _Carry:
        token, penalties, tokens, scores, state = carry
        features, state = model.features(params, token[:, None], state)
        logits = model.logits(params, features)
        token = choose(logits[:, 0, :known_tokens], uniforms[time], temperature, limits, penalties)
        if scoring:
            new = _score(logits[:, 0], token, known_tokens)
            scores = jax.tree.map(lambda whole, one: whole.at[time].set(one), scores, new)
        return token, having_seen(penalties, token), tokens.at[time].set(token), scores, state

    tokens, top = jnp.zeros(uniforms.shape, token.dtype), (*uniforms.shape, min(MOST_ALTERNATIVES, known_tokens))
    scores = Scores(tokens, jnp.zeros(uniforms.shape), jnp.zeros(top, jnp.int32), jnp.zeros(top)) if scoring else None
    return jax.lax.fori_loop(0, count, step, (token, penalties, tokens, scores, state))[2:]
