"""What the layers over `matrix_recurrence` share: one projection, a short convolution, and Mamba's decay."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssmjax.arrays import State
from ssmjax.errors import UserError
from ssmjax.models.layers import rms_norm
from ssmjax.models.mixers.base import Mixer, Stream
from ssmjax.models.parameters import Parameter, constant, log_uniform, zeros
from ssmjax.ops.products import LowRank, scaled, stored
from ssmjax.ops.segments import Segments
from ssmjax.settings.validation import Count, Natural


class MatrixMixer(Mixer):
    head_size: Natural = 0  # 0: 64, halved until it divides the inner width
    taps: Count = 4
    chunk: Natural = 0  # 0: the quickest for the recurrence and the device

    needs_positions = False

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
        return self.model.width

    @property
    def heads(self) -> int:
        return self.inner_width // self.head_size

    @nn.nowrap
    def empty_state(self, batch_size: int, groups: int, key_size: int, convolved: int) -> State:
        matrices = (batch_size, groups, key_size, self.inner_width // groups)
        history = [np.zeros((batch_size, convolved), np.float32)] * (self.taps - 1)
        return {"matrices": np.broadcast_to(np.float32(0), matrices), "history": history}

    @nn.nowrap
    def project(self, x: Stream, sizes: Sequence[int]) -> list[Array]:
        """The pieces of one linear map. A CPU copies what it cuts up, so it cuts the weights if they are smaller."""
        weights = self.weight("input", self.model.design.linear(x.shape[-1], sum(sizes), False))
        is_adapted = isinstance(weights.get("weight") if isinstance(weights, Mapping) else weights, LowRank)
        if is_adapted or math.prod(x.shape[:-1]) <= x.shape[-1] or not _on_cpu():
            return _cut(self.model.dense(weights, x), sizes)
        return [self.model.dense(piece, x) for piece in _cut(weights, sizes)]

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
        if not _on_cpu():  # a card pays for each launch, and a CPU for each copy
            mixed, history = mix(jnp.concatenate(pieces, axis=-1), weights)
            return [silu(it) for it in _cut(mixed, sizes)], history
        results, histories = zip(*map(mix, pieces, _cut(weights, sizes)), strict=True)
        return [silu(it) for it in results], jax.tree.map(lambda *each: jnp.concatenate(each, axis=-1), *histories)

    @nn.nowrap
    def step_and_log_decay(self, x: Float[Array, "batch time steps"]) -> tuple[Array, Array]:
        """Mamba's dt and g, as [batch, time, heads, steps of a head]. As vectors, their weights get no weight decay."""
        step = self.by_head(jax.nn.softplus(x + self.weight("step_bias", Parameter(x.shape[-1:], _step_bias))))
        return step, scaled(step, -jnp.exp(self.weight("log_rate", Parameter((self.heads,), _log_rate)))[:, None])

    @nn.nowrap
    def by_head(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.heads, -1)

    @nn.nowrap
    def normalize(self, x: Array) -> Array:
        return rms_norm(x, self.model.design.norm_epsilon)

    @nn.nowrap
    def gain(self, size: int) -> Array:
        return self.weight("output_gain", Parameter((size,), constant(1)))


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _cut(tree: Any, sizes: Sequence[int]) -> list[Any]:
    """A tree for each size, with that piece of every array's last axis."""
    leaves, structure = jax.tree.flatten(tree)
    pieces = [jax.lax.split(leaf, sizes, leaf.ndim - 1) for leaf in leaves]
    return [jax.tree.unflatten(structure, [it[n] for it in pieces]) for n in range(len(sizes))]


def _taps(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.uniform(-1, 1, shape) / shape[0] ** 0.5


@jax.custom_jvp
def silu(x: Array) -> Array:
    """Its gradient needs no `x`, so XLA does not compute the convolution again for it."""
    return x / (1 + _odds_against(x))


@silu.defjvp
def _silu_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, odds = silu(*primals), _odds_against(*primals)
    return y, tangents[0] / (1 + odds) * (1 + y * odds)


def _odds_against(x: Array) -> Array:
    return jnp.exp(jnp.minimum(-x, 80))  # finite in float32


def unit(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _step_bias(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(np.expm1(log_uniform(0.001, 0.1)(random, shape)))  # the inverse of softplus


def _log_rate(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(random.uniform(1, 16, shape))
