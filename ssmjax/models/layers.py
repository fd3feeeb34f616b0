"""Small functions that the stack and its mixers share."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ssmjax import arrays
from ssmjax.ops.products import Precision, product

Noise = Array | None  # two random uint32 words, or None for no dropout


def dense(weights: Any, x: Array, precision: Precision, rounded: bool = True) -> Array:
    """`weights` are as a `Linear` plans them. In bf16, activations are `rounded` to that."""
    weights = weights if isinstance(weights, Mapping) else {"weight": weights}
    x = product(x, weights["weight"], precision, rounded)
    return (x + weights["bias"]).astype(x.dtype) if "bias" in weights else x


def cut(tree: Any, sizes: Sequence[int]) -> list[Any]:
    """A tree for each size, with that piece of every array's last axis."""
    leaves, structure = jax.tree.flatten(tree)
    pieces = [jax.lax.split(leaf, sizes, leaf.ndim - 1) for leaf in leaves]
    return [jax.tree.unflatten(structure, [it[n] for it in pieces]) for n in range(len(sizes))]


def sown_values(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Flax's intermediates under dotted names. A name that was sown several times has a tuple of its values."""
    sown = arrays.flatten(variables.get("intermediates", {}))
    return {name: it[0] if isinstance(it, tuple) and len(it) == 1 else it for name, it in sown.items()}


def rms_norm(x: Array, epsilon: float = 1e-6) -> Array:
    """In float32, and without a gain: the weights that read the result can learn any scale."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def sigmoid(x: Array) -> Array:
    """Through tanh, which needs neither an exponential nor a second saved array for its gradient."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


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


@jax.jit  # traced once for a shape, however often a model calls it
def scramble(words: Array) -> Array:
    """A hash of uint32 values, with MurmurHash3's mixing constants. Stored n-gram tables depend on it."""
    words = (words ^ words >> 16) * jnp.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * jnp.uint32(0xC2B2AE35)
    return words ^ words >> 16


def dropout(x: Array, rate: float, noise: Noise, by_time: bool = False) -> Array:
    """`by_time` counts positions time first.

    Hashing each position with the noise costs a CPU far less, to compile and to run, than JAX's generator.
    """
    if noise is None or rate == 0:
        return x
    places = jnp.arange(x.size, dtype=jnp.uint32)
    positions = places.reshape(x.swapaxes(0, 1).shape).swapaxes(0, 1) if by_time else places.reshape(x.shape)
    bits = scramble(scramble(positions + scramble(noise[0])) + noise[1])
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)
