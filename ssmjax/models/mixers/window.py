"""Attention with constant memory: a window with sinks, alone or beside a state of the tokens that have left it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ssmjax import Attention, Parameter, Segments, UserError, matrix_recurrence
from ssmjax.mixers import (
    Count,
    Heads,
    Natural,
    State,
    Stream,
    combine,
    constant,
    leaving,
    look_back,
    scaled,
    sigmoid,
)

# The state's weights are stored in units that let one learning rate suit them all.
_SCALAR_UNIT = 3.0
_VECTOR_UNIT = 0.1
_FIRST_GATE = -2.0  # the state starts with a small share of the output
_FIRST_LOG_RATE = -6.5  # and forgets over about 650 tokens
_LEAST_TOTAL = 1e-6


class SlidingWindow(Attention):
    window: Natural = 256
    sinks: Natural = 4

    def __post_init__(self) -> None:
        if not self.window:
            raise UserError("This mixer needs a window. Give a model.mixer_options.window above 0, or use attention.")
        super().__post_init__()


class WindowState(SlidingWindow):
    """Each head of keys has a matrix, which takes a token in as the window drops it. That is linear attention:

        S = decay S + write features(key) [value, 1]^T
        [sum, total] = S^T features(query)

    A gate mixes `sum / total` with what the window found. The state sees no RoPE, so it works at any length.
    """

    state_features: Count = 32

    def __post_init__(self) -> None:
        if self.state_features % 2:
            raise UserError(f"model.mixer_options.state_features is {self.state_features}. Give an even number.")
        super().__post_init__()

    def initial_state(self, batch_size: int) -> State:
        heads, size = self.cached_heads
        matrices = np.broadcast_to(np.float32(0), (batch_size, heads, self.state_features, size + 1))
        return super().initial_state(batch_size) | {"matrices": matrices}

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        query, key, value = self.queries_keys_values(x)
        new = self.rotate(key, segments.positions), value
        seen, cache = look_back(new, state["cache"], segments, True, self.sinks)
        near = combine(self.window_and_sinks(query, seen, segments))

        (old_key, old_value), has_left = leaving(new, state["cache"], segments, self.sinks)
        old_key = self.rotate(old_key.astype(jnp.float32), self.window - segments.positions)
        far, total, matrices = self.recall(query, old_key, old_value, has_left, state["matrices"], segments)

        # The more that the state holds of what a query seeks, the more it counts. An empty one counts for nothing.
        logits = _FIRST_GATE + self.scalars("gate_bias", query) + self.along("gate_query", query)
        logits += scaled(jnp.log(total), 0.5 + self.scalars("gate_total", query) / _SCALAR_UNIT)
        share = jnp.where(has_left[:, None, :, None], sigmoid(logits), 0)
        self.sow("intermediates", "state_share", share[..., 0].swapaxes(1, 2))
        found = self.unless_outgrown(near + share * (far - near), cache[0].shape[2], segments)
        return self.finish(x, found.astype(x.dtype)), {"cache": tuple(cache), "matrices": matrices}

    @nn.nowrap
    def recall(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        has_left: Bool[Array, "batch time"],
        matrices: Array,
        segments: Segments,
    ) -> tuple[Heads, Float[Array, "batch heads time 1"], Array]:
        """The mean of the values that each query finds in the state, their total weight, and the next state."""
        write = jnp.where(has_left[:, None, :, None], sigmoid(self.along("write_key", key)), 0)
        written = scaled(jnp.concatenate([value.astype(jnp.float32), jnp.ones_like(write)], axis=-1), write)
        log_decay = jnp.broadcast_to(-jnp.exp(_FIRST_LOG_RATE + self.scalars("log_rate", key)), write.shape)
        # The heads that share their keys compute the same matrix, and one copy is kept.
        group = query.shape[1] // key.shape[1]
        shared = self.features("key_features", key), written, log_decay
        found, matrices = matrix_recurrence(
            self.features("query_features", query).swapaxes(1, 2),
            *(jnp.repeat(it.swapaxes(1, 2), group, axis=2) for it in shared),
            state=jnp.repeat(matrices, group, axis=1),
            segments=segments,
        )
        sums, total = jnp.split(found.swapaxes(1, 2), [value.shape[-1]], axis=-1)
        total = jnp.maximum(total, _LEAST_TOTAL)
        return sums / total, total, matrices[:, ::group]

    @nn.nowrap
    def features(self, name: str, x: Heads) -> Heads:
        """Positive, so that the state's weights are, as attention's are."""
        maps = self.weight(name, Parameter((x.shape[1], x.shape[3], self.state_features // 2), _slow_channels))
        logits = jnp.einsum("bhtd,hdf->bhtf", x.astype(jnp.float32), maps, precision="highest")
        return jax.nn.softmax(jnp.concatenate([logits, -logits], axis=-1))

    @nn.nowrap
    def along(self, name: str, x: Heads) -> Float[Array, "batch heads time 1"]:
        """How far `x` reaches along a learned direction of each head."""
        directions = self.weight(name, Parameter((x.shape[1], 1, x.shape[3]), constant(0)))
        return _VECTOR_UNIT * scaled(x.astype(jnp.float32), directions).sum(axis=-1, keepdims=True)

    @nn.nowrap
    def scalars(self, name: str, like: Heads) -> Float[Array, "heads 1 1"]:
        return _SCALAR_UNIT * self.weight(name, Parameter((like.shape[1],), constant(0)))[:, None, None]


def _slow_channels(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Picks the channels that RoPE turns least, since those are how attention finds distant tokens."""
    _, size, count = shape
    slowest_first = np.argsort(-(np.arange(size) % max(1, size // 2)), kind="stable")
    return 2 * size**-0.25 * np.eye(size)[:, np.resize(slowest_first, count)] + 0.01 * random.standard_normal(shape)
