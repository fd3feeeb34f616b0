"""The choices that make the one stack an SSM, a GPT or a Llama."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ssmjax.arrays import Part
from ssmjax.models.layers import rms_norm
from ssmjax.models.parameters import Draw, Parameter, constant, normal, with_role, zeros
from ssmjax.ops.products import scaled

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),  # jax.nn.gelu's erfc is slower on a CPU
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
}


@dataclass(frozen=True, kw_only=True)
class Linear:
    """How a model draws and stores a linear map."""

    scale: float
    residual_scale: float  # for a map that writes to the stream
    by_inputs: bool = True  # the deviation is the scale over the root of the inputs, and not the scale itself
    nested: bool = False  # stored as a dictionary of `weight` and perhaps `bias`, and not as a matrix
    bias: bool = False

    def __call__(self, inputs: int, outputs: int, residual: bool) -> Any:
        scale = self.residual_scale if residual else self.scale
        deviation = scale * inputs**-0.5 if self.by_inputs else scale
        weight = Parameter((inputs, outputs), normal(deviation), hidden_matrix=True)
        if self.bias:
            return {"weight": weight, "bias": Parameter((outputs,), zeros)}
        return {"weight": weight} if self.nested else weight


@dataclass(frozen=True, kw_only=True)
class Design:
    linear: Linear

    embedding: Draw
    embedding_multiplier: float = 1.0
    learned_positions: bool = False
    embedding_dropout: float = 0.0
    ngrams: int = 0
    ngram_rows: int = 0
    ngram_dropout: float = 0.0

    norm_centres: bool = False  # LayerNorm, and not RMSNorm
    norm_gain: bool = False
    norm_bias: bool = False
    norm_epsilon: float = 1e-6
    post_norm: bool = False
    residual_multiplier: float = 1.0  # of what each mixer and MLP adds to the stream

    mlp_width: int
    activation: str
    mlp_gate: bool = False  # down(activation(gate x) * up x), and not down(activation(up x))
    mlp_taps: int = 1  # with more, the MLP reads a weighted sum of each channel's last few values

    head: Draw | None  # None: the token table
    head_bias: bool

    noise_by_time: bool = False  # the order in which dropout numbers its places, which a seed's noise depends on

    def norm_plan(self, name: str, width: int) -> Part:
        weights = {"gain": Parameter((width,), constant(1))} if self.norm_gain else {}
        weights |= {"bias": Parameter((width,), zeros)} if self.norm_bias else {}
        return {name: with_role("norms", weights)} if weights else {}

    def normalize(self, weights: Any, x: Array) -> Array:
        y = x.astype(jnp.float32)
        y = rms_norm(y - y.mean(axis=-1, keepdims=True) if self.norm_centres else y, self.norm_epsilon)
        y = scaled(y, weights["gain"]) if self.norm_gain else y
        return (y + weights["bias"] if self.norm_bias else y).astype(x.dtype)
