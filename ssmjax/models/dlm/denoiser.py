"""The small network that shapes the manifold. Only the manifold's own stage runs it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.arrays import Part
from ssmjax.models.dlm.cells import Product, unit
from ssmjax.models.parameters import Parameter, matrix, zeros


def denoiser_plan(width: int) -> dict[str, Parameter]:
    return {"input": matrix(3 * width, width), "bias": Parameter((width,), zeros), "output": matrix(width, width)}


def sinusoids(length: int, width: int) -> Float[Array, "length width"]:
    return jnp.sin(jnp.arange(length)[:, None] / 10000 ** (jnp.arange(width) / width))


@jax.named_scope("denoiser")
def denoise(denoiser: Part, noisy: Array, level: Array, before: Array, after: Array, dot: Product) -> Array:
    """A unit vector: the guess at the clean point, given the noise level's code and the two neighbours."""
    joined = jnp.concatenate([noisy, before, after], axis=-1) * noisy.shape[-1] ** 0.5
    hidden = jax.nn.relu(dot(joined, denoiser["input"]) + level + denoiser["bias"])
    return unit(dot(hidden, denoiser["output"]))
