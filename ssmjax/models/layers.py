"""What the Flax blocks share."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ssmjax.models.parameters import Parameter


class Layer(nn.Module):
    """A module whose `init` returns a plan of its weights, and leaves drawing them to `parameters.draw`."""

    def weight(self, name: str, parameter: Parameter) -> Array:
        if self.is_initializing():
            self.put_variable("params", name, parameter)
            return jnp.zeros(parameter.shape)
        return self.get_variable("params", name)

    @nn.nowrap
    def plan(self, *example: Any) -> dict[str, Any]:
        return jax.eval_shape(lambda: self.init({}, *example))["params"]


def rms_norm(x: Array) -> Array:
    """Without a gain: the weights that read the result can learn any scale."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def sigmoid(x: Array) -> Array:
    """Through tanh, which needs neither an exponential nor a second saved array for its gradient."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def scramble(words: Array) -> Array:
    """A hash of uint32 values, with MurmurHash3's mixing constants. Stored n-gram tables depend on it."""
    words = (words ^ words >> 16) * jnp.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * jnp.uint32(0xC2B2AE35)
    return words ^ words >> 16


def dropout(x: Array, rate: float, noise: Array | None) -> Array:
    """`noise` is two random uint32 words, or None for no dropout.

    Hashing each position with them costs a CPU far less, to compile and to run, than JAX's generator.
    """
    if noise is None or rate == 0:
        return x
    positions = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    bits = scramble(scramble(positions + scramble(noise[0])) + noise[1])
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)
