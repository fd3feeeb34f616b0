"""How much each token's write has decayed when a later token of its chunk reads it.

d(i, j) is the decay from token j to token i, and 0 unless j is in i's text. No exponent here is above 0, so nothing
overflows however strong the decay is.

Axes: c chunks (times heads or groups, where it says so), i and j tokens, k key size.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssmjax.ops.products import contract

Pairs = Bool[Array, "#chunks token token"]
Tokens = Bool[Array, "#chunks token"]
LogDecay = Float[Array, "chunks token heads decays"]


class Links(NamedTuple):
    """Who depends on what within each chunk. One state is carried, or with forks two: the latest, and its trunk's."""

    own: Pairs  # each token's own stretch, up to itself
    trunk: Pairs | None  # for a token in a branch, its trunk
    entries: list[Tokens]  # for each state, the tokens whose text goes on from it
    exits: list[Tokens]  # for each state, the token that it is taken after, if it changes

    @property
    def visible(self) -> Pairs:
        return self.own if self.trunk is None else self.own | self.trunk


def link(landmarks: list[Int[Array, "chunks token"]] | None, forked: bool, chunk: int) -> Links:
    """`landmarks` are `Forest`'s, counted from each chunk's start."""
    place = jnp.arange(chunk)
    causal = place <= place[:, None]
    last = place[None] == chunk - 1
    if landmarks is None:
        return Links(causal[None], None, [jnp.ones((1, chunk), bool)], [last])
    root, trunk_end, start = landmarks
    own = causal & (start[..., None] <= place)
    if not forked:
        return Links(own, None, [start < 0], [last])
    trunk = (root[..., None] <= place) & (place <= trunk_end[..., None]) & ~own
    return Links(own, trunk, [start < 0, (start >= 0) & (root < 0)], [last, place == trunk_end[:, -1:]])


def by_head(x: Float[Array, "chunks token heads size"]) -> Float[Array, "chunks*heads token size"]:
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])


def _sums(chosen: Pairs, log_decay: LogDecay) -> LogDecay:
    """For each token i, the sum over the tokens j that are `chosen`."""
    chunks, chunk, heads, decays = log_decay.shape
    chosen = chosen.astype(log_decay.dtype)
    if decays > 1:
        chosen = jnp.broadcast_to(chosen, (chunks, chunk, chunk))
        return contract("cij,cjk->cik", chosen, log_decay.reshape(chunks, chunk, -1)).reshape(log_decay.shape)
    # With each head's tokens next to each other, the exponentials that follow are vectorized.
    rows = log_decay[..., 0].mT
    sums = contract("chj,cij->chi", rows.reshape(len(chosen), -1, chunk), chosen)
    return sums.reshape(chunks, heads, chunk).mT[..., None]


def _masked(x: Float[Array, "chunks*heads token token"], pairs: Pairs) -> Array:
    return x * (pairs if len(pairs) == 1 else pairs.repeat(len(x) // len(pairs), axis=0)).astype(x.dtype)


def since_entry(log_decay: LogDecay, links: Links) -> list[LogDecay]:
    """For each state that enters a chunk, d(i): the share of it that is left at token i."""
    total = _sums(links.visible, log_decay)
    return [jnp.where(entry[..., None, None], jnp.exp(total), 0) for entry in links.entries]


def until_exit(log_decay: LogDecay, links: Links) -> list[LogDecay]:
    """For each state that leaves a chunk, d(exit, j): the share of token j's write that is left in it."""
    later = ~np.tri(log_decay.shape[1], dtype=bool)
    texts = [(links.visible & exit[..., None]).any(axis=1) for exit in links.exits]
    return [jnp.where(text[..., None, None], jnp.exp(_sums(text[:, None] & later, log_decay)), 0) for text in texts]


def passed_through(kept: list[LogDecay], links: Links) -> list[list[Float[Array, "chunks heads decays"]]]:
    """For each state that leaves a chunk, its share of each that entered. `kept` is from `since_entry`."""
    shares = [[it[:, -1] for it in kept]]
    if links.trunk is not None:
        exit = links.exits[1][..., None, None]
        from_latest, from_trunk = (jnp.where(exit, it, 0).sum(axis=1) for it in kept)
        shares.append([from_latest, from_trunk + ~exit.any(axis=1)])  # with no exit here, it is unchanged
    return shares


def matches(readers: list[Array], key: Array, log_decay: LogDecay, links: Links, precision: str) -> list[Array]:
    """For each kind of reader, reader_i . d(i, j) key_j.

    The readers and the key are [chunks * groups, token, key], and the results [chunks * heads, token, token].
    """
    form = _matches_by_head if log_decay.shape[-1] == 1 else _matches_by_channel
    return form(readers, key, log_decay, links, precision)


def _matches_by_head(
    readers: list[Array], key: Array, log_decay: LogDecay, links: Links, precision: str
) -> list[Array]:
    """d(i, j) = exp(G_i - G_j), where G is the running sum of the log decays, multiplies the whole product."""
    total = by_head(_sums(links.visible, log_decay))
    # Masked before the exponential: the other way round in time the difference is positive, and would overflow.
    # From a token to itself it is a constant, or two gradients would cancel and take the small ones' digits with them.
    earlier = links.visible & ~np.eye(key.shape[1], dtype=bool)
    decays = _masked(jnp.exp(_masked(total - total.mT, earlier)), links.visible)
    products = (contract("cik,cjk->cij", reader, key, precision) for reader in readers)
    return [decays * it.repeat(len(decays) // len(it), axis=0) for it in products]


def _matches_by_channel(
    readers: list[Array], key: Array, log_decay: LogDecay, links: Links, precision: str
) -> list[Array]:
    """d(i, j) lies inside the sum over channels, so it is split as d(i, m) d(m, j) about a place m between the two."""
    same = np.eye(key.shape[1], dtype=key.dtype)
    results = [same * (reader * key).sum(axis=-1, keepdims=True) for reader in readers]
    for pairs, between in _splits(links):
        factors = by_head(jnp.exp(_sums(between, log_decay)))
        for n, reader in enumerate(readers):
            results[n] += _masked(contract("cik,cjk->cij", reader * factors, key * factors, precision), pairs)
    return results


def _splits(links: Links) -> list[tuple[Pairs, Pairs]]:
    """Sets of pairs (i, j) that can share places m. With each, the tokens that lie between every token and its m.

    Pairs whose places first differ in one bit lie in the two halves of one block, and m is that block's middle.
    Pairs of a branch and its trunk have the trunk's end as m. Within a set, no token is both an i and a j.
    """
    place = np.arange(links.own.shape[-1])
    apart = place[:, None] ^ place
    after = links.own.mT & (apart != 0)
    splits = []
    for bit in range((len(place) - 1).bit_length()):
        in_second_half = place[:, None] >> bit & 1 == 1
        between = jnp.where(in_second_half, links.own, after) & (apart >> bit == 0)
        splits.append((links.own & (apart >> bit == 1), between))
    if links.trunk is not None:
        splits.append((links.trunk, jnp.where(links.trunk.any(axis=-1, keepdims=True), links.own, after)))
    return splits
