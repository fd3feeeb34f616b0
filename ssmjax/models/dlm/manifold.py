"""Unit vectors, and the pieces of the small network that shapes the manifold in its own stage."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.models.parameters import Parameter, matrix, zeros


def unit(x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
    squared = jnp.sum(x * x, axis=-1, keepdims=True)
    # The floor keeps the square root's gradient finite at a zero vector.
    return x / (jnp.sqrt(jnp.maximum(squared, 1e-30)) + 1e-6)


def denoiser_plan(width: int) -> dict[str, Parameter]:
    return {"input": matrix(3 * width, width), "bias": Parameter((width,), zeros), "output": matrix(width, width)}


def sinusoids(length: int, width: int) -> Float[Array, "length width"]:
    return jnp.sin(jnp.arange(length)[:, None] / 10000 ** (jnp.arange(width) / width))
