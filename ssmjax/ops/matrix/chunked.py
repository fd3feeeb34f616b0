"""The matrix recurrence for a whole sequence, cut into chunks.

Write d(i, j) for the decay from token j to token i, and d(i) for that from the chunk's start, where the state is S:

    written_i = value_i - S^T (d(i) erase_i) - sum over j < i of (erase_i . d(i, j) key_j) written_j
    output_i = S^T (d(i) query_i) + sum over j <= i of (query_i . d(i, j) key_j) written_j
    next S = d(last) S + sum over j of (d(last, j) key_j) written_j^T

Axes: c chunks, h heads, i and j tokens, k key size, v value size.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ssmjax.ops.forks import Forest
from ssmjax.ops.matrix.definition import Inputs, Matrices
from ssmjax.ops.products import contract

_UNROLLED = 16  # chunks in one turn of an accelerator's loop
_matmul = functools.partial(jnp.matmul, precision="highest")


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
    batch, time, heads, _ = inputs.value.shape
    chunk = min(chunk or 64, time)

    def pad(x: Array) -> Array:  # padding neither forgets nor writes
        return jnp.pad(x, [(0, 0), (0, -time % chunk), *[(0, 0)] * (x.ndim - 2)])

    def split(x: Array) -> Array:
        return x.astype(state.dtype).reshape(-1, chunk, *x.shape[2:]).swapaxes(1, 2)

    inputs, resets, forks = jax.tree.map(pad, (inputs, resets, forks))
    state, outputs = _all_at_once(state, jax.tree.map(split, inputs), _links(resets, forks, chunk), precision)
    return state, outputs.swapaxes(1, 2).reshape(inputs.value.shape)[:, :time]


class _Links(NamedTuple):
    """Who depends on what within each chunk. One state is carried, or with forks two: the latest, and its trunk's."""

    own: Bool[Array, "chunks token token"]  # each token's own stretch, up to itself
    trunk: Bool[Array, "chunks token token"] | None  # for a token in a branch, its trunk
    entries: list[Bool[Array, "chunks token"]]  # for each state, the tokens whose text goes on from it
    exits: list[Bool[Array, "chunks token"]]  # for each state, the token that it is taken after, if it changes

    @property
    def visible(self) -> Array:
        return self.own if self.trunk is None else self.own | self.trunk


def _links(resets: Array | None, forks: Array | None, chunk: int) -> _Links:
    place = jnp.arange(chunk)
    causal = place <= place[:, None]
    last = place[None] == chunk - 1
    if resets is None:
        return _Links(causal[None], None, [jnp.ones((1, chunk), bool)], [last])
    landmarks = Forest(resets, jnp.zeros_like(resets) if forks is None else forks).landmarks
    chunk_starts = np.arange(resets.shape[1]) // chunk * chunk
    root, trunk_end, start = ((it - chunk_starts).reshape(-1, chunk) for it in landmarks)
    own = causal & (start[..., None] <= place)
    if forks is None:
        return _Links(own, None, [start < 0], [last])
    trunk = (root[..., None] <= place) & (place <= trunk_end[..., None]) & ~own
    return _Links(own, trunk, [start < 0, (start >= 0) & (root < 0)], [last, place == trunk_end[:, -1:]])


def _sums(chosen: Array, log_decay: Array) -> Array:
    return jnp.einsum("cij,chjk->chik", chosen.astype(log_decay.dtype), log_decay, precision="highest")


def _matches(reader: Array, key: Array, log_decay: Array, links: _Links, precision: str) -> Array:
    """reader_i . d(i, j) key_j, for each j that i sees."""
    heads, chunk = log_decay.shape[1:3]
    place = np.arange(chunk)
    same = np.eye(chunk, dtype=bool)
    if log_decay.shape[-1] == 1:
        total = _sums(links.visible, log_decay)
        decays = jnp.exp(jnp.where(links.visible[:, None] & ~same, total - total.mT, -jnp.inf)) + same
        return _repeat(contract("chik,chjk->chij", reader, _repeat(key, reader.shape[1]), precision), heads) * decays
    reader, key = _repeat(reader, heads), _repeat(key, heads)
    apart = place[:, None] ^ place
    after = links.own.mT & ~same
    splits = [
        (links.own & (apart >> level == 1), links.own & (apart >> level == 0), after & (apart >> level == 0))
        for level in range((chunk - 1).bit_length())
    ]
    if links.trunk is not None:
        splits.append((links.trunk, links.own, after))
    matches = same * (reader * key).sum(axis=-1, keepdims=True)
    for pairs, since, until in splits:
        decayed = reader * jnp.exp(_sums(since, log_decay)), key * jnp.exp(_sums(until, log_decay))
        matches += jnp.where(pairs[:, None], contract("chik,chjk->chij", *decayed, precision), 0)
    return matches


def _repeat(x: Array, heads: int) -> Array:
    return x.repeat(heads // x.shape[1], axis=1)


def _all_at_once(state: Matrices, inputs: Inputs, links: _Links, precision: str) -> tuple[Matrices, Array]:
    times = functools.partial(contract, precision=precision)
    query, key, written, log_decay, erase = inputs
    heads, chunk = log_decay.shape[1:3]
    total = _sums(links.visible, log_decay)
    kept = [jnp.where(entry[:, None, :, None], jnp.exp(total), 0) for entry in links.entries]
    probes = []
    if erase is not None:
        overlaps = jnp.tril(_matches(erase, key, log_decay, links, precision), -1)
        inverse = _inverse(jax.lax.stop_gradient(overlaps))
        written = _solve(overlaps, inverse, written)
        probes = [_solve(overlaps, inverse, erase * share) for share in kept]
    changes = []
    for n, exit in enumerate(links.exits):
        text = (links.visible & exit[..., None]).any(axis=1)
        remaining = jnp.exp(_sums(text[:, None] & ~np.tri(chunk, dtype=bool), log_decay))
        writer = _repeat(key, heads) * jnp.where(text[:, None, :, None], remaining, 0)
        shares = [jnp.where(exit[:, None, :, None], it, 0).sum(axis=2) for it in kept]
        shares[n] += ~exit.any(axis=1)[:, None, None]
        changes.append((shares, [times("chjk,chjv->chkv", writer, it) for it in (written, *probes)]))

    def found(readers: list[Array], states: list[Array]) -> Array | int:
        return sum(times("chik,chkv->chiv", *pair) for pair in zip(readers, states, strict=False))

    def carry(states: list[Array], now: list) -> tuple[list[Array], list[Array]]:
        return [
            sum(share[..., None] * it for share, it in zip(shares, states, strict=True)) + added - found(taken, states)
            for shares, (added, *taken) in now
        ], states

    changes = jax.tree.map(lambda x: x.reshape(len(state), -1, *x.shape[1:]).swapaxes(0, 1), changes)
    unroll = 1 if jax.default_backend() == "cpu" else _UNROLLED
    last, entering = jax.lax.scan(carry, [state] * len(kept), changes, unroll=unroll)
    entering = [it.swapaxes(0, 1).reshape(-1, *state.shape[1:]) for it in entering]
    scores = _matches(query, key, log_decay, links, precision)
    outputs = times("chij,chjv->chiv", scores, written - found(probes, entering))
    return last[0], outputs + found([_repeat(query, heads) * share for share in kept], entering)


def _inverse(lower: Array) -> Array:
    """Of I + `lower`, by merging diagonal blocks of 2, 4, 8 and so on."""
    place = np.arange(lower.shape[-1])
    apart = place[:, None] ^ place  # two places share a block of size s exactly if this is below s
    inverse = (apart == 0) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (len(place) - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    return inverse


def _solve(lower: Array, inverse: Array, wanted: Array) -> Array:
    """`inverse @ wanted`, with a gradient that goes straight to `lower` and takes two products."""
    return jax.lax.custom_linear_solve(
        lambda x: x + _matmul(lower, x), wanted, lambda _, x: _matmul(inverse, x), lambda _, x: _matmul(inverse.mT, x)
    )
