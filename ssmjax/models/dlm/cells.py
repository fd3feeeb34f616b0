"""The DLM one position at a time, as its equations are written.

Decoding runs these, and the tests hold the whole-sequence forms in `model.py` to them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.arrays import Part
from ssmjax.ops.exclusive import exclusive_cell
from ssmjax.ops.products import product

Product = Callable[[Array, Array], Array]
Vector = Float[Array, "*rows width"]


def unit(x: Vector) -> Vector:
    squared = jnp.sum(x * x, axis=-1, keepdims=True)
    # The floor keeps the square root's gradient finite at a zero vector.
    return x / (jnp.sqrt(jnp.maximum(squared, 1e-30)) + 1e-6)


def tanh_pair(x: Vector, u: Array, v: Array, dot: Product = product) -> Vector:
    return dot(jnp.tanh(dot(x, u)), v)


def softplus_pair(x: Vector, u: Array, v: Array, dot: Product = product) -> Vector:
    return dot(jax.nn.softplus(dot(x, u)), v)


def base_inputs(base: Part, x: Vector, dot: Product = product) -> tuple[Vector, Vector]:
    """The decay and the drive for a point `x` of the manifold."""
    delta = jnp.maximum(jax.nn.softplus(tanh_pair(x, base["du"], base["dv"], dot) - 3), 0.01)
    return jnp.exp(-delta * jnp.abs(base["a"])), tanh_pair(x, base["bu"], base["bv"], dot)


def base_cell(base: Part, state: Vector, x: Vector, dot: Product = product) -> Vector:
    return exclusive_cell(state, *base_inputs(base, x, dot))


def base_probes(base: Part, state: Vector, dot: Product = product) -> tuple[Array, Array]:
    """Logits of the next token and of the previous one."""
    z = tanh_pair(state, base["cu"], base["cv"], dot)
    return dot(z, base["vw"]) + base["vb"], dot(z, base["rw"]) + base["rb"]


def latent_inputs(latent: Part, valve: Array, force: Vector) -> tuple[Vector, Vector]:
    """The decay and the drive. The valve has one channel or all of them."""
    delta = jnp.clip(jax.nn.softplus(valve + latent["vb"] - 3), 0.01, 1)
    return jnp.exp(-delta * jnp.abs(latent["a"])), delta * force


def latent_cell(latent: Part, state: Vector, x: Vector, one_back: Vector, two_back: Vector) -> Vector:
    """`x`, `one_back` and `two_back` are the base's last three states."""
    mixed = x + softplus_pair(two_back, latent["mu1"], latent["mv1"])
    mixed += softplus_pair(one_back, latent["mu2"], latent["mv2"])
    force = softplus_pair(mixed, latent["bu"], latent["bv"])
    return exclusive_cell(state, *latent_inputs(latent, product(mixed, latent["vw"]), force))


def latent_output(latent: Part, state: Vector, x: Vector) -> Vector:
    """The notebook's `y`. No stage uses it."""
    return softplus_pair(state, latent["cu"], latent["cv"]) + softplus_pair(x, latent["du"], latent["dv"])


@jax.named_scope("prediction")
def predict(latent: Part, state: Vector, dot: Product = product) -> Vector:
    """The latent part's guess at the base's next state."""
    return dot(state, latent["out_w"]) + latent["out_b"]


def adapt(adapter: Part, prediction: Vector, dot: Product = product) -> Vector:
    hidden = jnp.tanh(dot(prediction, adapter["w1"]) + adapter["b1"])
    return prediction + dot(hidden, adapter["w2"]) + adapter["b2"]
