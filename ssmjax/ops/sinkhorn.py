"""Balanced soft assignments."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@jax.named_scope("sinkhorn")
def sinkhorn(
    scores: Float[Array, "items classes"], shares: Float[Array, " classes"], iterations: int = 3
) -> Float[Array, "items classes"]:
    """Rows that sum to 1, like a softmax, scaled so that each class receives about its share of the items."""
    assignments = jax.nn.softmax(scores)
    for _ in range(iterations):
        # The floor keeps a class or an item whose every score underflowed from dividing by zero.
        assignments *= shares / jnp.maximum(assignments.mean(axis=0), 1e-30)
        assignments /= jnp.maximum(assignments.sum(axis=1, keepdims=True), 1e-30)
    return assignments
