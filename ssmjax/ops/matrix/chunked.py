"""The matrix recurrence for a whole sequence, cut into chunks. Within a chunk it is a masked attention.

Write d(i, j) for the decay from token j to token i, and d(i) for that from the chunk's start, where the state is S:

    written_i = value_i - S^T (d(i) erase_i) - sum over j < i of (erase_i . d(i, j) key_j) written_j
    output_i = S^T (d(i) query_i) + sum over j <= i of (query_i . d(i, j) key_j) written_j
    next S = d(last) S + sum over j of (d(last, j) key_j) written_j^T

Only S needs a loop. The rest is done at once for a span of chunks: on a CPU as many as its cache holds, and on an
accelerator, which pays for each launch, all of them.

The states of heads that share a query and a key lie side by side, so that one product serves them all.
Axes are merged wherever one may have size 1: XLA's CPU runtime sums a product ten times slower if it has such an axis.

Axes: c chunks times groups or heads, i and j tokens, k key size, v value size or a group's values.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from ssmjax.ops.defaults import on_cpu
from ssmjax.ops.forks import Forest
from ssmjax.ops.matrix import decays, triangular
from ssmjax.ops.matrix.decays import by_head
from ssmjax.ops.matrix.definition import Inputs, Matrices
from ssmjax.ops.products import contract, scaled

States = list[Float[Array, "rows groups key values"]]  # the latest state, and with forks its trunk's too

_SPAN = 2048  # chunks times heads times value size, in a CPU's span
_UNROLLED_CHUNKS = 16  # in one turn of the loop that carries the state
_UNROLLED_SPANS = 4  # where spans are light, so that one's products can run beside another's


def chunked(
    state: Matrices,
    inputs: Inputs,
    resets: Bool[Array, "batch time"] | None = None,
    forks: Bool[Array, "batch time"] | None = None,
    *,
    chunk: int | None = None,
    precision: str = "fp32",
) -> tuple[Matrices, Float[Array, "batch time heads value"]]:
    """The last state and every output. See `Forest` for resets and forks.

    With bf16 `precision` only the operands of products are rounded. States, decays and the solve stay float32.
    """
    batch, time, heads, value_size = inputs.value.shape
    plain = inputs.erase is None and inputs.log_decay.shape[-1] == 1
    if not plain:  # each head decays or erases along its keys in its own way, so nothing can be shared
        query, key = (it.repeat(heads // it.shape[2], axis=2) for it in (inputs.query, inputs.key))
        inputs = inputs._replace(query=query, key=key)
    chunk = min(chunk or (32 if on_cpu() and not plain else 64), time)
    spans, span = _spans(time, chunk, batch * heads * value_size)

    def pad(x: Array) -> Array:  # padding neither forgets nor writes
        return jnp.pad(x, [(0, 0), (0, spans * span - time), *[(0, 0)] * (x.ndim - 2)])

    inputs, resets, forks = jax.tree.map(pad, (inputs, resets, forks))
    given = inputs, _landmarks(resets, forks, chunk)
    grouped = state.reshape(batch, inputs.key.shape[2], -1, *state.shape[2:]).swapaxes(2, 3)
    states = [grouped.reshape(*grouped.shape[:3], -1)] * (1 if forks is None else 2)
    advance = functools.partial(_advance, chunk=chunk, precision=precision)
    unroll = _UNROLLED_SPANS if plain and span == chunk else 1
    states, outputs = _through_spans(advance, states, given, spans, unroll)
    return states[0].reshape(grouped.shape).swapaxes(2, 3).reshape(state.shape), outputs[:, :time]


def _spans(time: int, chunk: int, values: int) -> tuple[int, int]:
    """How many spans there are, and the tokens in each. `values` is their number at one place in time."""
    chunks = -(-time // chunk)
    spans = -(-chunks // max(1, _SPAN // values)) if on_cpu() else 1
    return spans, chunk * -(-chunks // spans)


def _landmarks(resets: Array | None, forks: Array | None, chunk: int) -> list[Array] | None:
    """`Forest`'s landmarks, counted from the start of each token's chunk."""
    if resets is None:
        return None
    chunk_starts = np.arange(resets.shape[1]) // chunk * chunk
    return [it - chunk_starts for it in Forest(resets, jnp.zeros_like(resets) if forks is None else forks).landmarks]


def _through_spans(advance: Callable, states: States, given: Any, spans: int, unroll: int) -> tuple[States, Array]:
    """`lax.scan` over the spans of what is given, which is [batch, time, ...]."""
    if spans == 1:
        return advance(states, given)
    given = jax.tree.map(lambda x: x.reshape(len(x), spans, -1, *x.shape[2:]).swapaxes(0, 1), given)
    # For the gradient, computing most of a span again is quicker than storing it.
    policy = jax.checkpoint_policies.save_only_these_names("inverse", "solution")
    step = jax.checkpoint(advance, prevent_cse=False, policy=policy)
    states, outputs = jax.lax.scan(step, states, given, unroll=unroll)
    return states, outputs.swapaxes(0, 1).reshape(outputs.shape[1], -1, *outputs.shape[3:])


class _Exit(NamedTuple):
    """What makes a state that leaves a chunk."""

    shares: list[Float[Array, "c #key #values"]]  # of each state that entered
    key: Float[Array, "c token key"]
    remaining: Float[Array, "c token decays"]  # d(exit, j)


class _Erasing(NamedTuple):
    """(I + overlaps) written = value - sum of probe @ state, over the states that enter."""

    overlaps: triangular.Square  # erase_i . d(i, j) key_j, for j < i
    inverse: triangular.Square
    probes: list[Float[Array, "c token key"]]  # d(i) erase_i


def _advance(states: States, given: tuple[Inputs, Any], chunk: int, precision: str) -> tuple[States, Array]:
    """The module's three equations for one span, given its inputs and landmarks."""
    shape = given[0].value.shape
    dtype = states[0].dtype
    inputs = jax.tree.map(lambda x: x.astype(dtype).reshape(-1, chunk, *x.shape[2:]), given[0])
    links = decays.link(jax.tree.map(lambda x: x.reshape(-1, chunk), given[1]), len(states) == 2, chunk)
    chunks, _, groups, _ = inputs.key.shape

    def by_group(x: Array) -> Array:
        return by_head(x.reshape(chunks, chunk, groups, -1))

    def by_token(x: Array) -> Array:
        return x.reshape(chunks, -1, *x.shape[1:]).swapaxes(1, 2).reshape(shape)

    key = by_group(inputs.key)
    readers = [by_group(it) for it in (inputs.query, inputs.erase) if it is not None]
    scores, *overlaps = decays.matches(readers, key, inputs.log_decay, links, precision)
    kept = decays.since_entry(inputs.log_decay, links)
    passed = [[_over_state(it, states[0]) for it in shares] for shares in decays.passed_through(kept, links)]
    remaining = [by_group(it) for it in decays.until_exit(inputs.log_decay, links)]
    exits = [_Exit(shares, key, left) for shares, left in zip(passed, remaining, strict=True)]
    kept = [by_group(it) for it in kept]
    if inputs.erase is None:
        states, entering = _carry(states, exits, by_group(inputs.value), [], precision)
        written = by_head(inputs.value)
    else:
        lower = jnp.tril(overlaps[0], -1)
        inverse = checkpoint_name(triangular.invert(jax.lax.stop_gradient(lower)), "inverse")
        erasing = _Erasing(lower, inverse, [_scale(it, readers[1]) for it in kept])
        carry = _erase_in_the_loop if on_cpu() else _erase_before_the_loop
        states, (entering, written) = carry(states, exits, by_head(inputs.value), erasing, precision)
    if groups < shape[2]:  # the heads share the query, so their decays go on the results
        found = [_read(readers[:1], [state], precision) for state in entering]
        read = functools.reduce(jnp.add, map(_scale, kept, found))
    else:
        read = _read([_scale(it, readers[0]) for it in kept], entering, precision)
    return states, by_token(read) + by_token(contract("cij,cjv->civ", scores, written, precision))


def _over_state(share: Float[Array, "chunks heads decays"], state: Array) -> Float[Array, "c #key #values"]:
    """Shaped to multiply the states: by row where each head has its own, and by column where heads lie side by side."""
    groups, _, values = state.shape[1:]
    if groups == share.shape[1]:
        return share.reshape(-1, share.shape[2], 1)
    share = share.reshape(len(share) * groups, 1, -1)
    return share.repeat(values // share.shape[2], axis=2)


def _scale(factors: Array, x: Array) -> Array:
    """Each factor multiplies its own stretch of the last axis of `x`."""
    if factors.shape == x.shape:
        return factors * x
    return (factors.reshape(-1, 1) * x.reshape(factors.size, -1)).reshape(x.shape)


def _read(readers: list[Array], states: list[Array], precision: str) -> Array:
    """The sum of S^T reader_i over the states."""
    found = (contract("cik,ckv->civ", *pair, precision) for pair in zip(readers, states, strict=True))
    return functools.reduce(jnp.add, found)


def _remainder(shares: list[Array], states: list[Array]) -> Array:
    """d(last) S, summed over the states."""
    return functools.reduce(jnp.add, map(scaled, states, shares))


def _addition(exit: _Exit, written: Array, precision: str) -> Array:
    """The sum over j of d(last, j) key_j written_j^T."""
    if exit.shares[0].shape[2] > 1:  # heads share the key, so their decays go on what they write
        return contract("cjk,cjv->ckv", exit.key, _scale(exit.remaining, written), precision)
    return contract("cjk,cjv->ckv", _scale(exit.remaining, exit.key), written, precision)


def _carry(
    states: States, exits: list[_Exit], written: Array, probes: list[Array], precision: str
) -> tuple[States, Any]:
    """The last states and those that enter each chunk, where a chunk writes `written` - sum of probe @ state."""

    def step(states: list[Array], changes: list[tuple]) -> tuple[list[Array], list[Array]]:
        return [
            _remainder(shares, states) + (added - _read(taken, states, precision) if taken else added)
            for shares, (added, *taken) in changes
        ], states

    changes = [(exit.shares, [_addition(exit, it, precision) for it in (written, *probes)]) for exit in exits]
    # On a CPU, unrolling pays only for a short loop.
    chunks = len(written) // (states[0].shape[0] * states[0].shape[1])
    unroll = 1 if on_cpu() and chunks > _UNROLLED_CHUNKS // 2 else _UNROLLED_CHUNKS
    return _through_chunks(step, states, changes, unroll)


def _erase_before_the_loop(
    states: States, exits: list[_Exit], value: Array, erasing: _Erasing, precision: str
) -> tuple[States, tuple[list[Array], Array]]:
    """With the fewest launches. What a chunk writes is linear in its states, so each term is solved for beforehand."""
    written, *probes = (triangular.solve(erasing.overlaps, erasing.inverse, it) for it in (value, *erasing.probes))
    states, entering = _carry(states, exits, written, probes, precision)
    return states, (entering, written - _read(probes, entering, precision))


def _erase_in_the_loop(
    states: States, exits: list[_Exit], value: Array, erasing: _Erasing, precision: str
) -> tuple[States, tuple[list[Array], Array]]:
    """With the fewest products. Each chunk solves for what it writes once its states are known."""

    def step(states: list[Array], now: tuple[list[_Exit], Array, _Erasing]) -> tuple[list[Array], tuple]:
        exits, value, (overlaps, inverse, probes) = now
        written = triangular.solve(overlaps, inverse, value - _read(probes, states, precision))
        onward = [_remainder(it.shares, states) + _addition(it, written, precision) for it in exits]
        return onward, (states, written)

    return _through_chunks(step, states, (exits, value, erasing), _UNROLLED_CHUNKS // 2)


def _through_chunks(step: Callable, states: States, given: Any, unroll: int) -> tuple[States, Any]:
    """`lax.scan` over a span's chunks. The first axis of what is given and found is batch * chunks * groups."""
    batch, groups = states[0].shape[:2]

    def by_chunk(x: Array) -> Array:
        return x.reshape(batch, -1, groups, *x.shape[1:]).swapaxes(0, 1).reshape(-1, batch * groups, *x.shape[1:])

    def by_row(x: Array) -> Array:
        return x.reshape(-1, batch, groups, *x.shape[2:]).swapaxes(0, 1).reshape(-1, *x.shape[2:])

    flat = [it.reshape(-1, *it.shape[2:]) for it in states]
    flat, found = jax.lax.scan(step, flat, jax.tree.map(by_chunk, given), unroll=unroll)
    return [it.reshape(states[0].shape) for it in flat], jax.tree.map(by_row, found)
