"""Attention's cache of keys and values, and which of them each new token sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssmjax.ops.attention import Span
from ssmjax.ops.segments import Segments

Heads = Float[Array, "batch heads time size"]
Cache = Sequence[Heads]  # keys and values: a slot for each sink, and then a ring of slots for the later tokens


class Room(NamedTuple):
    """What `empty_cache` makes. Training carries a whole cache in float32, and its checkpoints store that."""

    tokens: int | None = None
    dtype: Any = np.float32


cache_room = jax.make_user_context(Room())


def empty_cache(shape: Sequence[int], axis: int, reserved: int = 0) -> np.ndarray:
    """Zeros for an `initial_state`, with a slot for each token along `axis`. `shape` is the most that it ever needs.

    In decoding it is in the model's precision, and begins shorter. Zeros are added at its end before a text outgrows
    it. So put token n in slot n until the array is full, and take the number of slots and the type from the array.
    `reserved` slots are there from the start, besides those for the text.
    """
    room, sizes = cache_room.value, list(shape)
    if room.tokens is not None:
        sizes[axis] = min(sizes[axis], reserved + room.tokens)
    return np.broadcast_to(np.zeros((), room.dtype), sizes)


class Seen(NamedTuple):
    """The keys and values to attend to, and each token's spans of them."""

    key: Heads
    value: Heads
    recent: list[Span]
    sinks: list[Span]  # empty, if it keeps none


def look_back(new: Cache, cache: Cache, segments: Segments, slides: bool, sinks: int) -> tuple[Seen, Cache]:
    """What the `new` tokens see, and the cache with them in it. A cache that `slides` is a window."""
    slots, origins = cache[0].shape[2], segments.origins
    ring = slots - sinks
    # What each token sees, as positions in its own text. Padding counts on, so that its keys lie near its neighbours'.
    positions = jnp.arange(segments.shape[1]) - origins if segments.forest is None else segments.positions
    recent = Span(jnp.maximum(sinks, positions + 1 - ring), positions)
    first_tokens = Span(0 * positions, jnp.minimum(sinks - 1, positions))
    if segments.forest is not None:
        return Seen(new[0], new[1], _in_forest(recent, segments), _in_forest(first_tokens, segments)), cache
    onward = _remember(new, cache, segments, slides, sinks)
    if segments.earlier is None:
        return Seen(new[0], new[1], [_moved(recent, origins)], [_moved(first_tokens, origins)]), onward
    # Decoding must not copy the cache. It serves as it is if no new token has overwritten what another one sees.
    if segments.shape[1] == 1 or (segments.resets is None and not slides):
        filled = Span(0 * positions + sinks, jnp.minimum(segments.positions, slots - 1))
        return Seen(onward[0], onward[1], [filled], [first_tokens]), onward
    each = jnp.arange(slots)
    in_order = jnp.where(each < sinks, each, _slot(segments.earlier[:, None] - slots + each, sinks, ring))
    key, value = (jnp.concatenate([_at(old, in_order), added], axis=2) for old, added in zip(cache, new, strict=True))
    # The sinks of earlier calls are in their own slots, and the others among the new keys.
    sink_spans = _split(first_tokens, jnp.maximum(-origins, 0), 0, slots + jnp.maximum(origins, 0))
    return Seen(key, value, [_moved(recent, slots + origins)], sink_spans), onward


def leaving(new: Cache, cache: Cache, segments: Segments, sinks: int) -> tuple[Cache, Bool[Array, "batch time"]]:
    """The key and value that each `new` token pushes out of a window's `cache`, and whether it pushes any out."""
    ring, time = cache[0].shape[2] - sinks, segments.shape[1]
    positions = segments.positions - ring
    pushes = positions >= sinks
    if segments.forest is not None:
        in_trunk, in_branch = _in_forest(Span(positions, positions), segments)
        places = jnp.where(in_trunk.first <= in_trunk.last, in_trunk.first, in_branch.first)
        return [_at(it, jnp.where(pushes, places, 0)) for it in new], pushes
    early = min(ring, time)  # these push out tokens of earlier calls
    slots = _slot(positions[:, :early], sinks, ring)
    pairs = zip(cache, new, strict=True)
    return [jnp.concatenate([_at(old, slots), added[:, :, : time - early]], axis=2) for old, added in pairs], pushes


def _at(heads: Heads, places: Int[Array, "batch count"]) -> Heads:
    return jnp.take_along_axis(heads, places[:, None, :, None], axis=2, mode="promise_in_bounds")


def _moved(span: Span, by: Array) -> Span:
    return Span(span.first + by, span.last + by)


def _in_forest(span: Span, segments: Segments) -> list[Span]:
    assert segments.forest is not None
    root, trunk_end, start = segments.forest.landmarks
    trunk = jnp.where(start > root, trunk_end + 1 - root, 0)  # how many of a branch's positions lie there
    return _split(span, trunk, root, start)


def _split(span: Span, count: Array, early: Array | int, late: Array) -> list[Span]:
    """The keys of a span of positions, if the first `count` positions lie from `early` on, and the rest from `late`."""
    return [
        Span(early + span.first, early + jnp.minimum(span.last, count - 1)),
        Span(late + jnp.maximum(span.first - count, 0), late + span.last - count),
    ]


def _slot(positions: Array, sinks: int, ring: int) -> Array:
    """Where tokens that are not sinks are kept."""
    return sinks + (positions - sinks) % ring


def _remember(new: Cache, cache: Cache, segments: Segments, slides: bool, sinks: int) -> Cache:
    """The cache with as much of each row's last text as it has room for: the end if it `slides`, or else the start."""
    (batch, heads, slots, _), origins, positions = cache[0].shape, segments.origins, segments.positions
    ring, is_sink = slots - sinks, positions < sinks
    fits = positions >= segments.total[:, None] - ring if slides else positions < slots
    stays = segments.real & (origins == origins[:, -1:]) & (fits | is_sink)
    own = jnp.where(is_sink, positions, _slot(positions, sinks, ring))
    # With an index for each leading axis, XLA writes in place. It would otherwise transpose the whole cache.
    rows, each_head = np.ogrid[:batch, :heads, :1][:2]
    place = rows, each_head, jnp.where(stays, own, slots)[:, None]
    pairs = zip(cache, new, strict=True)
    return [jnp.asarray(old).at[place].set(_as_held(added, old.dtype), mode="drop") for old, added in pairs]


def _as_held(heads: Heads, dtype: Any) -> Heads:
    largest = jnp.finfo(jnp.float16).max
    return (jnp.clip(heads, -largest, largest) if dtype == jnp.float16 else heads).astype(dtype)
