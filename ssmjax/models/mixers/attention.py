"""Causal attention over the new tokens and a cache of earlier ones."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssmjax import Segments, UserError
from ssmjax.mixers import Count, Mixer, Natural, Positive, Span, State, Stream, attend

Heads = Float[Array, "batch heads time size"]
Cache = Sequence[Heads]  # keys and values: a slot for each sink, and then a ring of slots for the later tokens

_LONGEST_WINDOW = 2**30  # positions are int32


class Attention(Mixer):
    key_value_heads: Natural = 0  # 0: as many as the model's heads
    attention_head_size: Natural = 0  # 0: the width divided by the heads
    window: Natural = 0  # 0: none. Otherwise a token sees itself and the window - 1 before it
    sinks: Natural = 0  # the first tokens of a text, which are seen even when they have left the window
    # RoPE is on wherever the model has no learned positions. The last four settings are Llama 3's scaling.
    rope_base: Positive = 10000.0
    rope_factor: Positive = 1.0
    rope_low_frequency_factor: Positive = 1.0
    rope_high_frequency_factor: Positive = 4.0
    rope_original_context: Count = 8192

    label = "attention"

    def __post_init__(self) -> None:
        host, (heads, size) = self.host, self.cached_heads
        if host.heads % heads:
            raise UserError(
                f"model.mixer_options.key_value_heads is {heads}, but it must divide model.heads, {host.heads}."
            )
        if host.learned_positions:
            changed = [name for name, value in self.options().items() if value != getattr(type(self), name, None)]
            if given := [name for name in changed if name.startswith("rope_")]:
                raise UserError(f"This model learns its positions. Leave model.mixer_options.{given[0]} out.")
        elif size % 2:
            raise UserError(
                f"RoPE turns pairs of channels, but a head has {size}. "
                "Change model.heads, or give an even model.mixer_options.attention_head_size."
            )
        for name in ("window", "sinks"):
            if (tokens := getattr(self, name)) > _LONGEST_WINDOW:
                raise UserError(f"model.mixer_options.{name} is {tokens:,}. Give at most {_LONGEST_WINDOW:,}, or 0.")
        if self.sinks and not self.window:
            raise UserError("Sinks are kept beside a window. Give model.mixer_options.window too, or leave sinks out.")
        if self.rope_low_frequency_factor >= self.rope_high_frequency_factor:
            raise UserError("model.mixer_options.rope_low_frequency_factor must be below rope_high_frequency_factor.")
        super().__post_init__()

    @property
    def cached_heads(self) -> tuple[int, int]:
        """How many heads of keys there are, and their size."""
        host = self.host
        return self.key_value_heads or host.heads, self.attention_head_size or host.width // host.heads

    @nn.nowrap
    def frequencies(self) -> np.ndarray:
        """The angle by which RoPE turns each pair of channels from one token to the next."""
        size, low, high = self.cached_heads[1], self.rope_low_frequency_factor, self.rope_high_frequency_factor
        plain = self.rope_base ** -(np.arange(0, size, 2) / size)
        kept = np.clip((plain * self.rope_original_context / (2 * np.pi) - low) / (high - low), 0, 1)
        return plain * (kept + (1 - kept) / self.rope_factor)

    def initial_state(self, batch_size: int) -> State:
        host, (heads, size) = self.host, self.cached_heads
        slots = self.window or host.context
        slots = min(slots, host.context) if host.learned_positions else slots
        empty = np.broadcast_to(np.float32(0), (batch_size, heads, self.sinks + slots, size))
        return {"cache": (empty, empty)}

    def context_limit(self) -> int | None:
        return None if self.window else self.host.context

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        host, (heads, size), positions = self.host, self.cached_heads, segments.positions
        joined = self.dense("qkv", x, (host.heads + 2 * heads) * size)
        parts = jnp.split(joined, [host.heads * size, (host.heads + heads) * size], axis=-1)
        query, key, value = (it.reshape(*x.shape[:2], -1, size).swapaxes(1, 2) for it in parts)
        if not host.learned_positions:
            query, key = (_rotate(it, positions, self.frequencies()) for it in (query, key))
        (key, value), spans, cache = _look_back((key, value), state["cache"], segments, bool(self.window), self.sinks)
        causal = segments.earlier is None and not self.window
        found = attend(query, key, value, spans, causal=causal, complete=causal and segments.resets is None)
        found = found.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        if not (self.window or segments.is_plain):  # past the context the cache forgets, which must not go unnoticed
            found = jnp.where(positions[..., None] < host.context, found, jnp.nan)
        return self.dense("attention_output", found, host.width, residual=True), {"cache": tuple(cache)}


def _rotate(x: Heads, positions: Array, frequencies: np.ndarray) -> Heads:
    """RoPE, pairing channel i with i + size / 2.

    Angles are counted in 2**-32 of a turn, so whole turns overflow away. In float32, a late token's would be inexact.
    """
    steps = np.round(frequencies / (2 * np.pi) % 1 * 2**32).astype(np.int64).astype(np.int32)
    angles = (positions[:, None, :, None].astype(jnp.int32) * steps).astype(jnp.float32) * (2 * np.pi / 2**32)
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _look_back(
    new: Cache, cache: Cache, segments: Segments, slides: bool, sinks: int
) -> tuple[Cache, list[Span], Cache]:
    """The keys and values to attend to, the spans of them that each token sees, and the cache with `new` in it."""
    slots, origins = cache[0].shape[2], segments.origins
    ring = slots - sinks
    # What each token sees, as positions in its own text. Padding counts on, so that its keys lie near its neighbours'.
    positions = jnp.arange(segments.shape[1]) - origins if segments.forest is None else segments.positions
    seen = [Span(jnp.maximum(sinks, positions + 1 - ring), positions)]
    first_tokens = Span(0 * positions, jnp.minimum(sinks - 1, positions))
    seen += [first_tokens] if sinks else []
    if segments.forest is not None:
        root, trunk_end, start = segments.forest.landmarks
        trunk = jnp.where(start > root, trunk_end + 1 - root, 0)  # how many of a branch's positions lie there
        return new, [part for span in seen for part in _split(span, trunk, root, start)], cache
    onward = _remember(new, cache, segments, slides, sinks)
    if segments.earlier is None:
        return new, [_moved(span, origins) for span in seen], onward
    # Decoding must not copy the cache. It serves as it is if no new token has overwritten what another one sees.
    if segments.shape[1] == 1 or (segments.resets is None and not slides):
        return onward, [Span(0 * positions, jnp.minimum(segments.positions, slots - 1))], onward
    each = jnp.arange(slots)
    in_order = jnp.where(each < sinks, each, _slot(segments.earlier[:, None] - slots + each, sinks, ring))
    before = (jnp.take_along_axis(it, in_order[:, None, :, None], axis=2, mode="promise_in_bounds") for it in cache)
    both = [jnp.concatenate(pair, axis=2) for pair in zip(before, new, strict=True)]
    spans = [_moved(seen[0], slots + origins)]
    if sinks:  # those of earlier calls are in their own slots, and the others among the new keys
        spans += _split(first_tokens, jnp.maximum(-origins, 0), 0, slots + jnp.maximum(origins, 0))
    return both, spans, onward


def _moved(span: Span, by: Array) -> Span:
    return Span(span.first + by, span.last + by)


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
    return [jnp.asarray(old).at[place].set(added, mode="drop") for old, added in zip(cache, new, strict=True)]
