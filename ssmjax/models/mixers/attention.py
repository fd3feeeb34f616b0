"""Causal attention over the new tokens and a cache of earlier ones."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ssmjax import Parameter, Segments, UserError
from ssmjax.mixers import (
    Count,
    Found,
    Fraction,
    Heads,
    Mixer,
    Natural,
    NonNegative,
    Positive,
    Seen,
    State,
    Stream,
    attend,
    attend_in_part,
    combine,
    constant,
    empty_cache,
    look_back,
    rms_norm,
    scaled,
    sigmoid,
)

_LONGEST_WINDOW = 2**30  # positions are int32


class Attention(Mixer):
    key_value_heads: Natural = 0  # 0: as many as the model's heads
    attention_head_size: Natural = 0  # 0: the width divided by the heads
    window: Natural = 0  # 0: none. Otherwise a token sees itself and the window - 1 before it
    sinks: Natural = 0  # the first tokens of a text, which are seen even when they have left the window
    qkv_bias: bool = False
    query_key_norm: bool = False  # RMSNorm over each head's query and key, before RoPE
    score_scale: NonNegative = 0.0  # 0: one over the root of a head's size
    output_gate: bool = False  # what the heads find is multiplied by a sigmoid of the input
    # RoPE is on wherever the model has no learned positions. The last four settings are Llama 3's scaling.
    rope_share: Fraction = 1.0  # of each head's channels, which are its first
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
        elif self.rope_share < 1 and self.turned_channels % 2:
            raise UserError(
                f"RoPE turns pairs of channels, but {self.rope_share} of a head's {size} is {self.turned_channels}. "
                "Change model.mixer_options.rope_share."
            )
        elif self.turned_channels % 2:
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

    @property
    def turned_channels(self) -> int:
        """How many of a head's channels RoPE turns."""
        return 0 if self.host.learned_positions else int(self.rope_share * self.cached_heads[1])

    @nn.nowrap
    def frequencies(self) -> np.ndarray:
        """The angle by which RoPE turns each pair of channels from one token to the next."""
        size, low, high = self.turned_channels, self.rope_low_frequency_factor, self.rope_high_frequency_factor
        plain = self.rope_base ** -(np.arange(0, size, 2) / size)
        kept = np.clip((plain * self.rope_original_context / (2 * np.pi) - low) / (high - low), 0, 1)
        return plain * (kept + (1 - kept) / self.rope_factor)

    @property
    def most_slots(self) -> int:
        """Of a cache that has grown as far as it can."""
        slots = self.window or self.host.context
        return self.sinks + (min(slots, self.host.context) if self.host.learned_positions else slots)

    def initial_state(self, batch_size: int) -> State:
        heads, size = self.cached_heads
        empty = empty_cache((batch_size, heads, self.most_slots, size), axis=2, reserved=self.sinks)
        return {"cache": (empty, empty)}

    def context_limit(self) -> int | None:
        return None if self.window else self.host.context

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        query, key, value = self.queries_keys_values(x)
        key = self.rotate(key, segments.positions)
        seen, cache = look_back((key, value), state["cache"], segments, bool(self.window), self.sinks)
        if self.sinks:
            found = combine(self.window_and_sinks(query, seen, segments)).astype(query.dtype)
        else:
            causal = segments.earlier is None and not self.window
            complete = causal and segments.resets is None
            query = self.rotate(query, segments.positions)
            found = attend(query, seen.key, seen.value, seen.recent, causal=causal, complete=complete)
        return self.finish(x, self.unless_outgrown(found, cache[0].shape[2], segments)), {"cache": tuple(cache)}

    @nn.nowrap
    def unless_outgrown(self, found: Heads, slots: int, segments: Segments) -> Heads:
        """NaN past a cache's last slot, so that forgetting is noticed. Only a window of its full size may forget."""
        if segments.is_plain or (self.window and slots >= self.most_slots):
            return found
        return jnp.where(segments.positions[:, None, :, None] < slots, found, jnp.nan)

    @nn.nowrap
    def queries_keys_values(self, x: Stream) -> tuple[Heads, Heads, Heads]:
        """Before RoPE."""
        host, (heads, size) = self.host, self.cached_heads
        joined = self.dense("qkv", x, (host.heads + 2 * heads) * size)
        if self.qkv_bias:
            joined = (joined + self.weight("qkv_bias", Parameter(joined.shape[-1:], constant(0)))).astype(joined.dtype)
        parts = jnp.split(joined, [host.heads * size, (host.heads + heads) * size], axis=-1)
        query, key, value = (it.reshape(*x.shape[:2], -1, size).swapaxes(1, 2) for it in parts)
        if self.query_key_norm:
            query = self._normalize("query_gain", query)
            key = self._normalize("key_gain", key)
        if self.score_scale:  # `attend` divides by the root of the size
            query = query.astype(jnp.float32) * (self.score_scale * size**0.5)
        return query.astype(value.dtype), key.astype(value.dtype), value

    @nn.nowrap
    def _normalize(self, name: str, x: Heads) -> Heads:
        return scaled(rms_norm(x, self.host.norm_epsilon), self.weight(name, Parameter(x.shape[-1:], constant(1))))

    @nn.nowrap
    def rotate(self, x: Heads, positions: Array) -> Heads:
        return _rotate(x, positions, self.frequencies()) if self.turned_channels else x

    @nn.nowrap
    def window_and_sinks(self, query: Heads, seen: Seen, segments: Segments) -> list[Found]:
        """However long the text, the sinks seem no further back than the context, which is all that RoPE was taught."""
        for_window = self.rotate(query, segments.positions)
        for_sinks = self.rotate(query, jnp.minimum(segments.positions, self.host.context - 1))
        return [
            attend_in_part(for_window, seen.key, seen.value, seen.recent, self.window),
            attend_in_part(for_sinks, seen.key, seen.value, seen.sinks, self.sinks),
        ]

    @nn.nowrap
    def finish(self, x: Stream, found: Heads) -> Stream:
        """From what the heads found to the mixer's output."""
        found = found.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        if self.output_gate:
            found *= sigmoid(self.dense("attention_gate", x, found.shape[-1])).astype(found.dtype)
        return self.dense("attention_output", found, self.host.width, residual=True)


def _rotate(x: Heads, positions: Array, frequencies: np.ndarray) -> Heads:
    """RoPE with n frequencies, pairing channel i with i + n. The channels from 2n on stay as they are.

    Angles are counted in 2**-32 of a turn, so whole turns overflow away. In float32, a late token's would be inexact.
    """
    steps = np.round(frequencies / (2 * np.pi) % 1 * 2**32).astype(np.int64).astype(np.int32)
    angles = (positions[:, None, :, None].astype(jnp.int32) * steps).astype(jnp.float32) * (2 * np.pi / 2**32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second, rest = jnp.split(x, [len(steps), 2 * len(steps)], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)
