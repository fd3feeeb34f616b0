"""What the layers over `matrix_recurrence` share: heads, a short convolution and Mamba's decay."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssmjax.arrays import State
from ssmjax.errors import UserError
from ssmjax.models.layers import cut, rms_norm, silu
from ssmjax.models.mixers.base import Mixer
from ssmjax.models.parameters import Parameter, constant, log_uniform, zeros
from ssmjax.ops.defaults import on_cpu
from ssmjax.ops.products import scaled, stored
from ssmjax.ops.segments import Segments
from ssmjax.settings.validation import Count, Natural


class MatrixMixer(Mixer):
    head_size: Natural = 0  # 0: 64, halved until it divides the inner width
    taps: Count = 4
    chunk: Natural = 0  # 0: the quickest for the recurrence and the device

    def __post_init__(self) -> None:
        self.head_size = self.head_size or math.gcd(64, self.inner_width)
        if self.inner_width % self.head_size:
            raise UserError(
                f"model.mixer_options.head_size is {self.head_size}, "
                f"but it must divide {self.name}'s inner width, {self.inner_width}."
            )
        super().__post_init__()

    @property
    def inner_width(self) -> int:
        return self.host.width

    @property
    def heads(self) -> int:
        return self.inner_width // self.head_size

    @property
    def pieces(self) -> dict[str, int]:
        """The sizes of what its matrix `input` gives, in order. Distillation starts each piece by its name."""
        return {}

    @nn.nowrap
    def empty_state(self, batch_size: int, groups: int, key_size: int, convolved: int) -> State:
        matrices = (batch_size, groups, key_size, self.inner_width // groups)
        history = [np.zeros((batch_size, convolved), np.float32)] * (self.taps - 1)
        return {"matrices": np.broadcast_to(np.float32(0), matrices), "history": history}

    @nn.nowrap
    def convolve(
        self, pieces: Sequence[Array], state: State, segments: Segments, bias: bool
    ) -> tuple[list[Array], State]:
        """silu of a short convolution of each piece, and the next history."""
        sizes = [it.shape[-1] for it in pieces]
        taps = self.weight("taps", Parameter((self.taps, sum(sizes)), _taps))
        biases = self.weight("taps_bias", Parameter((sum(sizes),), zeros)) if bias else None

        def mix(x: Array, weights: tuple) -> tuple[Array, State]:
            history, taps, biases = weights
            mixed, history = segments.convolve(x, history, taps)
            return stored(mixed if biases is None else (mixed + biases).astype(x.dtype)), history

        weights = state["history"], taps, biases
        if not on_cpu():  # a card pays for each launch, and a CPU for each copy
            mixed, history = mix(jnp.concatenate(pieces, axis=-1), weights)
            return [silu(it) for it in cut(mixed, sizes)], history
        results, histories = zip(*map(mix, pieces, cut(weights, sizes)), strict=True)
        return [silu(it) for it in results], jax.tree.map(lambda *each: jnp.concatenate(each, axis=-1), *histories)

    @nn.nowrap
    def step_sizes(self, x: Float[Array, "batch time steps"]) -> Float[Array, "batch time heads each"]:
        """Mamba's dt, for a mixer with a decay of its own."""
        return self.by_head(jax.nn.softplus(x + self.weight("step_bias", Parameter(x.shape[-1:], _step_bias))))

    @nn.nowrap
    def step_and_log_decay(self, x: Float[Array, "batch time steps"]) -> tuple[Array, Array]:
        """Mamba's dt and g, as [batch, time, heads, steps of a head]. As vectors, their weights get no weight decay."""
        step = self.step_sizes(x)
        log_decay = scaled(step, -jnp.exp(self.weight("log_rate", Parameter((self.heads,), _log_rate)))[:, None])
        self.sow("intermediates", "log_decay", log_decay)
        return step, log_decay

    @nn.nowrap
    def by_head(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.heads, -1)

    @nn.nowrap
    def normalize(self, x: Array) -> Array:
        return rms_norm(x, self.host.norm_epsilon)

    @nn.nowrap
    def gain(self, size: int) -> Array:
        return self.weight("output_gain", Parameter((size,), constant(1)))


def _taps(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.uniform(-1, 1, shape) / shape[0] ** 0.5


def _step_bias(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(np.expm1(log_uniform(0.001, 0.1)(random, shape)))  # the inverse of softplus


def _log_rate(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(random.uniform(1, 16, shape))
