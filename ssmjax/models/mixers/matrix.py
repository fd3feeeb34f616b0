"""Mixers with a matrix for each head's state: Mamba-2 and Gated DeltaNet. `ops/chunked.py` has their recurrences."""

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
from ssmjax.models.layers import rms_norm, sigmoid
from ssmjax.models.mixers.base import Mixer, Stream
from ssmjax.models.parameters import Parameter, constant, log_uniform, zeros
from ssmjax.ops.chunked import Inputs, Matrices, matrix_scan, matrix_step
from ssmjax.ops.products import LowRank, scaled
from ssmjax.ops.segments import Segments
from ssmjax.settings.validation import Count, Natural


class _MatrixMixer(Mixer):
    head_size: Natural = 0  # 0: 64, halved until it divides the inner width
    taps: Count = 4
    chunk: Count = 64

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
    def _empty_state(self, batch_size: int, groups: int, key_size: int, convolved: int) -> State:
        matrices = (batch_size, groups, key_size, self.inner_width // groups)
        history = [np.zeros((batch_size, convolved), np.float32)] * (self.taps - 1)
        return {"matrices": np.broadcast_to(np.float32(0), matrices), "history": history}

    @nn.nowrap
    def _project(self, x: Stream, sizes: Sequence[int]) -> list[Array]:
        """The pieces of one linear map. Cutting up its weights or its result copies them, so it cuts the smaller."""
        weights = self.weight("input", self.model.design.linear(x.shape[-1], sum(sizes), False))
        is_adapted = isinstance(weights.get("weight") if isinstance(weights, Mapping) else weights, LowRank)
        if is_adapted or math.prod(x.shape[:-1]) <= x.shape[-1]:
            return _cut(self.model.dense(weights, x), sizes)
        return [self.model.dense(piece, x) for piece in _cut(weights, sizes)]

    @nn.nowrap
    def _convolve(
        self, pieces: Sequence[Array], state: State, segments: Segments, bias: bool
    ) -> tuple[list[Array], State]:
        """silu of a short convolution of each piece, and the next history."""
        sizes = [it.shape[-1] for it in pieces]
        taps = self.weight("taps", Parameter((self.taps, sum(sizes)), _taps))
        pieces, history = zip(
            *map(segments.convolve, pieces, _cut(state["history"], sizes), _cut(taps, sizes)), strict=True
        )
        if bias:
            biases = _cut(self.weight("taps_bias", Parameter((sum(sizes),), zeros)), sizes)
            pieces = tuple((it + bias).astype(it.dtype) for it, bias in zip(pieces, biases, strict=True))
        mixed = [_silu(it) for it in pieces]
        return mixed, jax.tree.map(lambda *each: jnp.concatenate(each, axis=-1), *history)

    @nn.nowrap
    def _step_and_log_decay(self, x: Float[Array, "batch time heads"]) -> tuple[Array, Array]:
        """Mamba's dt and g. Their weights are vectors, so they get no weight decay."""
        step = jax.nn.softplus(x + self.weight("step_bias", Parameter((self.heads,), _step_bias)))
        return step, -jnp.exp(self.weight("log_rate", Parameter((self.heads,), _log_rate))) * step

    @nn.nowrap
    def _scan(self, state: Matrices, inputs: Inputs, segments: Segments) -> tuple[Matrices, Array]:
        with jax.named_scope("scan"):
            inputs = jax.tree.map(lambda it: it.astype(jnp.float32), inputs)
            if segments.shape[1] == 1:
                return segments.scan(matrix_step, state, inputs)
            marks = segments.lengths, segments.resets, segments.forks
            return matrix_scan(state, inputs, *marks, chunk=self.chunk, precision=self.model.precision)

    @nn.nowrap
    def _normalize(self, x: Array) -> Array:
        return rms_norm(x, self.model.design.norm_epsilon)


class Mamba2(_MatrixMixer):
    state_size: Count = 128
    groups: Count = 1
    inner_expansion: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.groups:
            raise UserError(f"model.mixer_options.groups is {self.groups}, but it must divide {self.heads}, the heads.")

    @property
    def inner_width(self) -> int:
        return self.inner_expansion * self.model.width

    @property
    def _convolved(self) -> int:
        return self.inner_width + 2 * self.groups * self.state_size

    def initial_state(self, batch_size: int) -> State:
        return self._empty_state(batch_size, self.groups, self.state_size, self._convolved)

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        inner, keys, grouped = self.inner_width, self.groups * self.state_size, (*x.shape[:2], self.groups, -1)
        with jax.named_scope("mixer"):
            gate, *mixed, step = self._project(x, [inner, inner, keys, keys, self.heads])
            (value, key, query), history = self._convolve(mixed, state, segments, bias=True)
            value, key, query = (
                value.reshape(*x.shape[:2], self.heads, -1),
                key.reshape(grouped),
                query.reshape(grouped),
            )
            step, log_decay = self._step_and_log_decay(step)
        matrices, found = self._scan(
            state["matrices"], Inputs(query, key, scaled(value, step[..., None]), log_decay), segments
        )
        with jax.named_scope("output"):
            found += self.weight("skip", Parameter((self.heads,), constant(1)))[:, None] * value
            found = found.reshape(gate.shape) * _silu(gate)
            found = self._normalize(found.reshape(-1, inner // self.groups)).reshape(gate.shape)
            found = scaled(found, self.weight("output_gain", Parameter((inner,), constant(1))))
            return self.dense("output", found, x.shape[-1], residual=True), {"matrices": matrices, "history": history}


class DeltaNet(_MatrixMixer):
    chunk: Count = 32
    negative_eigenvalues: bool = False

    def initial_state(self, batch_size: int) -> State:
        return self._empty_state(batch_size, self.heads, self.head_size, 3 * self.inner_width)

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        width, by_head = self.inner_width, (*x.shape[:2], self.heads, -1)
        with jax.named_scope("mixer"):
            *mixed, gate, beta, step = self._project(x, [width] * 4 + [self.heads] * 2)
            mixed, history = self._convolve(mixed, state, segments, bias=False)
            query, key, value = (it.reshape(by_head) for it in mixed)
            beta = sigmoid(beta.astype(jnp.float32)) * (2 if self.negative_eigenvalues else 1)
            inputs = Inputs(  # each head is a group of its own
                _unit(query) * self.head_size**-0.5,
                _unit(key),
                value,
                self._step_and_log_decay(step)[1],
                beta,
            )
        matrices, found = self._scan(state["matrices"], inputs, segments)
        with jax.named_scope("output"):
            gain = self.weight("output_gain", Parameter((self.head_size,), constant(1)))
            found = scaled(self._normalize(found), gain).reshape(x.shape) * _silu(gate)
            return self.dense("output", found, width, residual=True), {"matrices": matrices, "history": history}


def _cut(tree: Any, sizes: Sequence[int]) -> list[Any]:
    """A tree for each size, with that piece of every array's last axis."""
    leaves, structure = jax.tree.flatten(tree)
    pieces = [jax.lax.split(leaf, sizes, leaf.ndim - 1) for leaf in leaves]
    return [jax.tree.unflatten(structure, [it[n] for it in pieces]) for n in range(len(sizes))]


def _taps(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.uniform(-1, 1, shape) / shape[0] ** 0.5


@jax.custom_jvp
def _silu(x: Array) -> Array:
    """Its gradient needs no `x`, so XLA does not compute the convolution again for it."""
    return x / (1 + _odds_against(x))


@_silu.defjvp
def _silu_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, odds = _silu(*primals), _odds_against(*primals)
    return y, tangents[0] / (1 + odds) * (1 + y * odds)


def _odds_against(x: Array) -> Array:
    return jnp.exp(jnp.minimum(-x, 80))  # finite in float32


def _unit(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _step_bias(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(np.expm1(log_uniform(0.001, 0.1)(random, shape)))  # the inverse of softplus


def _log_rate(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(random.uniform(1, 16, shape))
