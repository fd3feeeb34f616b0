"""Mamba-3: Mamba-2 whose keys and queries turn by a running angle, and whose writes are shared by two tokens."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import Parameter, Segments, UserError, matrix_recurrence
from ssmjax.mixers import (
    Count,
    MatrixMixer,
    Positive,
    State,
    Stream,
    constant,
    scaled,
    sigmoid,
    silu,
    vector_recurrence,
)

_SLOWEST_RATE = 1e-4
_NOTCHES = 256  # of a turn. float32 adds whole notches exactly, for at least 131,072 tokens in one call


class Mamba3(MatrixMixer):
    state_size: Count = 128
    inner_expansion: Count = 2
    rope_fraction: Positive = 0.5  # the share of a key's channels that turn

    label = "mamba3"
    reads_positions = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_fraction > 1 or not self.pairs:
            raise UserError(
                f"model.mixer_options.rope_fraction is {self.rope_fraction}, of a state_size of {self.state_size}. "
                "Give at most 1, and enough for two channels."
            )

    @property
    def inner_width(self) -> int:
        return self.inner_expansion * self.host.width

    @property
    def pairs(self) -> int:
        return int(self.rope_fraction * self.state_size) // 2

    @property
    def pieces(self) -> dict[str, int]:
        mixed = {"gate": self.inner_width, "value": self.inner_width, "key": self.state_size, "query": self.state_size}
        return mixed | dict.fromkeys(("step", "rate", "balance"), self.heads) | {"speed": self.pairs}

    def initial_state(self, batch_size: int) -> State:
        shapes = {"matrices": (self.state_size, self.head_size), "turns": (self.pairs,)}
        shapes |= {"key": (self.state_size,), "value": (self.head_size,), "share": (1,)}  # of the last token
        return {name: np.broadcast_to(np.float32(0), (batch_size, self.heads, *it)) for name, it in shapes.items()}

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        heads = self.heads
        onward = {}
        with jax.named_scope("mixer"):
            gate, value, key, query, *controls = self.project("input", x, [*self.pieces.values()])
            step, rate, balance, speed = (it.astype(jnp.float32) for it in controls)
            step = self.step_sizes(step)
            rate = jnp.where(rate < 0, 1 / (1 + jnp.abs(rate)), 1 + rate)
            log_decay = -step * jnp.maximum(rate, _SLOWEST_RATE)[..., None]
            self.sow("intermediates", "log_decay", log_decay)

            turns = _running_turns(step * jnp.tanh(speed)[:, :, None] / 2, state["turns"], segments)
            onward["turns"] = segments.last(turns, state["turns"])
            key = _turned(self.for_each_head("key", key), turns).astype(value.dtype)
            query = _turned(self.for_each_head("query", query), turns).astype(value.dtype)
            value = self.by_head(value)

            # A token writes `share` of its step with its own key and value, and the rest with the last token's.
            # The matrices take both parts of a key's write at once, a token late, which halves their work.
            share = step * sigmoid(balance)[..., None]
            last_key, onward["key"] = segments.delay(key, state["key"])
            last_value, onward["value"] = segments.delay(value, state["value"])
            last_share, onward["share"] = segments.delay(share, state["share"])
            written = scaled(last_value, jnp.exp(log_decay) * (last_share + step - share)).astype(value.dtype)
        found, onward["matrices"] = matrix_recurrence(
            query, last_key, written, log_decay, state=state["matrices"], segments=segments, chunk=self.chunk or None
        )
        with jax.named_scope("output"):
            own = share * jnp.sum(query.astype(jnp.float32) * key, axis=-1, keepdims=True)
            found += scaled(value, own + self.weight("skip", Parameter((heads,), constant(1)))[:, None])
            found = found.reshape(gate.shape).astype(x.dtype) * silu(gate)
            return self.dense("output", found, x.shape[-1], residual=True), onward

    @nn.nowrap
    def for_each_head(self, name: str, x: jax.Array) -> jax.Array:
        """The heads share a normalised key or query, and each adds a bias of its own."""
        gain = self.weight(f"{name}_gain", Parameter((self.state_size,), constant(1)))
        bias = self.weight(f"{name}_bias", Parameter((self.heads * self.state_size,), constant(1)))
        return (self.normalize(x) * gain)[:, :, None] + bias.reshape(self.heads, -1)


def _running_turns(steps: jax.Array, before: jax.Array, segments: Segments) -> jax.Array:
    """The sum of `steps` so far, less whole turns. A plain float32 sum would lose the angle as the turns mount up."""
    parts = _notches_and_rest(steps).swapaxes(0, 1)
    sums = vector_recurrence("linear", _notches_and_rest(before), jnp.ones_like(parts), parts, segments)
    return _fraction(_fraction(sums).sum(axis=2)).swapaxes(0, 1).reshape(steps.shape)


def _notches_and_rest(turns: jax.Array) -> jax.Array:
    """[..., heads, pairs] as [..., 2, heads * pairs]."""
    turns = turns.reshape(*turns.shape[:-2], -1)
    notches = jnp.round(turns * _NOTCHES) / _NOTCHES
    return jnp.stack([_fraction(notches), turns - notches], axis=-2)


def _fraction(turns: jax.Array) -> jax.Array:
    return turns - jnp.round(turns)


def _turned(x: jax.Array, turns: jax.Array) -> jax.Array:
    pairs = turns.shape[-1]
    real, imaginary, still = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    cos, sin = jnp.cos(2 * np.pi * turns), jnp.sin(2 * np.pi * turns)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos, still], axis=-1)
