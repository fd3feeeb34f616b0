"""Adam, AdamW and Muon at their peak learning rate. The step scales their updates by the schedule."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ssmjax import arrays
from ssmjax.config import OptimizerSettings
from ssmjax.models.contract import LanguageModel


def build_optimizer(settings: OptimizerSettings, model: LanguageModel) -> optax.GradientTransformation:
    moments = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    descend = optax.scale_by_learning_rate(settings.learning_rate)
    # Gains, biases and decay rates have a meaningful size of their own, so only matrices are decayed.
    decay = optax.add_decayed_weights(settings.weight_decay, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    if settings.name == "adam":
        return optax.chain(decay, moments, descend)
    if settings.name == "adamw":
        return optax.chain(moments, decay, descend)

    plan = arrays.flatten(model.plan())

    def labels(params: arrays.Params) -> dict[str, Any]:
        suited = {name: plan[name].hidden_matrix and min(x.shape) > 1 for name, x in arrays.flatten(params).items()}
        return arrays.unflatten({name: "muon" if suits else "adam" for name, suits in suited.items()})

    adam_rate = settings.learning_rate if settings.adam_learning_rate is None else settings.adam_learning_rate
    muon = optax.chain(
        optax.trace(settings.momentum, nesterov=True),
        optax.stateless(lambda updates, _: orthogonalize_all(updates, model.precision)),
        optax.add_decayed_weights(settings.weight_decay),
        descend,
    )
    return optax.partition({"muon": muon, "adam": optax.chain(moments, optax.scale(-adam_rate))}, labels)


@jax.named_scope("newton_schulz")
def orthogonalize_all(matrices: Any, precision: str) -> Any:
    """Muon's direction for each [inputs, outputs] matrix. Those of one shape go through together."""
    leaves, structure = jax.tree.flatten(matrices)
    groups = defaultdict(list)
    for index, leaf in enumerate(leaves):
        groups[leaf.shape].append(index)
    for (inputs, outputs), indices in groups.items():
        stack = jnp.stack([leaves[index] for index in indices])
        stack = _orthogonalize(stack, precision) if inputs <= outputs else _orthogonalize(stack.mT, precision).mT
        for index, direction in zip(indices, stack, strict=True):
            leaves[index] = direction * max(1, outputs / inputs) ** 0.5
    return jax.tree.unflatten(structure, leaves)


def _orthogonalize(x: Float[Array, "count short long"], precision: str) -> Float[Array, "count short long"]:
    """Five Newton-Schulz steps, which bring every singular value near 1 (Jordan et al., 2024)."""
    dtype = jnp.bfloat16 if precision == "bf16" else jnp.float32

    def times(left: Array, right: Array) -> Array:
        return jnp.matmul(left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)

    def step(_: int, x: Array) -> Array:
        gram = times(x, x.mT)
        return 3.4445 * x + times(-4.7750 * gram + 2.0315 * times(gram, gram), x)

    return jax.lax.fori_loop(0, 5, step, x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8))
