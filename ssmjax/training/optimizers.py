"""Adam, AdamW, Muon, and any optax optimizer as a plug-in."""

import dataclasses
import inspect
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from ssmjax import arrays
from ssmjax.errors import UserError
from ssmjax.models.contract import LanguageModel
from ssmjax.ops.products import activation_type, transposed
from ssmjax.reporting import Reporter
from ssmjax.settings import plugins
from ssmjax.settings.schema import OptimizerSettings

_BUILT_IN = dict.fromkeys(("adam", "adamw", "muon"))
_TUNING = ("beta1", "beta2", "epsilon", "weight_decay", "momentum", "adam_learning_rate", "adam_weight_decay")
# Each is the odd quintic nearest to 1 on the range that the one before leaves, from [0.015, 1], with 2% to spare
# for rounding. These three steps train as well as Muon's usual five.
_POLYNOMIALS = ((7.7545, -21.5773, 15.2816), (3.3682, -2.4323, 0.4733), (2.3839, -1.6929, 0.3974))


class Rates(NamedTuple):
    """One step's. They are arguments of the compiled step, so changing them compiles nothing."""

    learning_rate: Any
    adam_learning_rate: Any
    factor: Any  # the schedule's, which the other two already include
    decay: Any  # the share of the weight decay that applies
    step: Any

    @classmethod
    def of(cls, settings: OptimizerSettings, factor: float = 1.0, decay: float = 1.0, step: int = 1) -> "Rates":
        adam = settings.learning_rate if settings.adam_learning_rate is None else settings.adam_learning_rate
        rates = (np.float32(factor * peak) for peak in (settings.learning_rate, adam, 1))
        return cls._make([*rates, np.float32(decay), np.int32(step)])


def without_rates(settings: OptimizerSettings) -> OptimizerSettings:
    """What the compiled step depends on."""
    adam = None if settings.adam_learning_rate is None else 1.0
    return dataclasses.replace(settings, learning_rate=1.0, adam_learning_rate=adam, decay_steps=None)


def build_optimizer(
    settings: OptimizerSettings, model: LanguageModel, rates: Rates | None = None, undecayed: str | None = None
) -> optax.GradientTransformation:
    """At these rates, or else at the peak ones. The `undecayed` weight is a table that it sees only part of."""
    settings, rates, plan = settings.written_out(), rates or Rates.of(settings), arrays.flatten(model.plan())
    if settings.name not in _BUILT_IN:
        return _plugged_in(settings, rates)

    def choose(params: arrays.Params, for_hidden: Any, for_others: Any) -> dict[str, Any]:
        hidden = {name for name, it in plan.items() if it.hidden_matrix and min(it.shape) > 1}
        return arrays.unflatten({name: for_hidden if name in hidden else for_others for name in arrays.flatten(params)})

    def add_decay(updates: arrays.Params, params: arrays.Params) -> arrays.Params:
        def decayed(rate: float, update: Array, x: Any) -> Array:
            is_matrix = getattr(x, "ndim", 0) > 1  # not a vector, nor optax's mark for a weight of the other group
            return update + rate * rates.decay * x if rate and is_matrix else update

        each = choose(params, settings.weight_decay, settings.adam_weight_decay)
        if undecayed:
            each = arrays.merge(each, arrays.unflatten({undecayed: 0}))
        return jax.tree.map(decayed, each, updates, params)

    moments, decay = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon), optax.stateless(add_decay)
    descend = optax.scale(-rates.learning_rate)
    if settings.name == "muon":
        orthogonalize = optax.stateless(lambda updates, _: orthogonalize_all(updates, model.precision))
        main = optax.chain(optax.trace(settings.momentum, nesterov=True), orthogonalize, decay, descend)
    else:
        main = optax.chain(decay, moments, descend) if settings.name == "adam" else optax.chain(moments, decay, descend)
    if not settings.is_split:
        return main
    groups = {"muon": main, "adam": optax.chain(moments, decay, optax.scale(-rates.adam_learning_rate))}
    return optax.partition(groups, lambda params: choose(params, "muon", "adam"))  # checkpoints use these labels


def initial_state(settings: OptimizerSettings, model: LanguageModel, params: arrays.Params, real: bool) -> Any:
    """As NumPy arrays. Unless it is `real`, only its shapes and types mean anything."""
    init = build_optimizer(settings, model).init
    if real and settings.name not in _BUILT_IN:
        return jax.device_get(jax.jit(init)(params))
    # The built-in optimizers do start from zeros, and compiling their `init` would add to every start.
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), jax.eval_shape(init, params))


def is_decoupled(settings: OptimizerSettings) -> bool:
    """Whether the tables get AdamW, whose decay can be applied apart from the rest of the update."""
    return settings.name in _BUILT_IN and (settings.is_split or settings.name == "adamw")


def peak_rate(settings: OptimizerSettings) -> float | None:
    """None for a plug-in that has a rate of its own."""
    return settings.learning_rate if settings.name in _BUILT_IN or "learning_rate" in _takes(settings) else None


def check_optimizer(settings: OptimizerSettings, model: LanguageModel, reporter: Reporter) -> None:
    build_optimizer(settings, model)
    if settings.name in _BUILT_IN:
        if settings.options:
            raise UserError(f"optimizer.options are for a plug-in, and {settings.name} is built in. Leave them out.")
        return
    changed = [
        name for name in ("learning_rate", *_TUNING) if getattr(settings, name) != getattr(OptimizerSettings, name)
    ]
    if unused := [name for name in changed if name not in _takes(settings)]:
        reporter.warn(
            f"The optimizer {settings.name} has no argument named {', '.join(unused)}, so those settings have no "
            "effect. Give its own arguments with --set optimizer.options.NAME=VALUE."
        )


def _takes(settings: OptimizerSettings) -> list[str]:
    found = plugins.resolve("optimizer", settings.name, _BUILT_IN)
    return list(inspect.signature(found).parameters) if callable(found) else []


def _plugged_in(settings: OptimizerSettings, rates: Rates) -> optax.GradientTransformation:
    """The plug-in is a transformation, or a function that returns one and is given the settings that it names."""
    found, takes = plugins.resolve("optimizer", settings.name, _BUILT_IN), _takes(settings)
    offered = {name: getattr(settings, name) for name in _TUNING} | {"learning_rate": rates.learning_rate}
    offered["adam_learning_rate"] = rates.adam_learning_rate
    arguments = {name: offered[name] for name in takes if name in offered} | settings.options
    try:
        made = found(**arguments) if callable(found) else found
    except TypeError as error:
        raise UserError(f"The optimizer {settings.name} cannot be made: {error}. Check optimizer.options.") from error
    if not isinstance(made, optax.GradientTransformation):
        raise UserError(f"The optimizer {settings.name} must be an optax optimizer, or a function that returns one.")
    inner = optax.chain(made, optax.scale(1.0 if "learning_rate" in takes else rates.factor))

    # A checkpoint holds plain arrays, so a random key in the state is kept as its numbers.
    def is_key(x: Any) -> bool:
        return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)

    def stored(state: Any) -> Any:
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(jnp.asarray(x)) else x, state)

    def update(updates: Any, state: Any, params: Any = None, **more: Any) -> tuple[Any, Any]:
        first = jax.eval_shape(inner.init, params)
        state = jax.tree.map(lambda x, like: jax.random.wrap_key_data(x) if is_key(like) else x, state, first)
        updates, state = inner.update(updates, state, params, **more)
        state = jax.tree.map(lambda x, like: x if is_key(like) else jnp.asarray(x, like.dtype), state, first)
        return updates, stored(state)

    return optax.GradientTransformationExtraArgs(lambda params: stored(inner.init(params)), update)


@jax.named_scope("newton_schulz")
def orthogonalize_all(matrices: Any, precision: str) -> Any:
    """Muon's direction for each [inputs, outputs] matrix. Those of one shape, either way up, go through together."""
    leaves, structure = jax.tree.flatten(matrices)
    wide = [leaf if leaf.shape[0] <= leaf.shape[1] else _transposed(leaf, precision) for leaf in leaves]
    groups = defaultdict(list)
    for index, leaf in enumerate(wide):
        groups[leaf.shape].append(index)
    for indices in groups.values():
        directions = _orthogonalize(jnp.stack([wide[index] for index in indices]), precision)
        for index, direction in zip(indices, directions, strict=True):
            inputs, outputs = leaves[index].shape
            direction = direction.astype(jnp.float32)
            leaves[index] = direction * (outputs / inputs) ** 0.5 if inputs <= outputs else direction.T
    return jax.tree.unflatten(structure, leaves)


def _transposed(x: Array, precision: str) -> Array:
    return transposed(x) if precision == "bf16" else x.mT


def _orthogonalize(x: Float[Array, "count short long"], precision: str) -> Float[Array, "count short long"]:
    """Newton-Schulz steps, which keep the singular vectors and bring the singular values near 1."""
    dtype, passes = (jnp.bfloat16, None) if precision == "bf16" else (jnp.float32, "highest")
    kept = activation_type(precision)

    def times(left: Array, right: Array) -> Array:
        return jnp.matmul(left.astype(dtype), right.astype(dtype), precision=passes, preferred_element_type=kept)

    def norm(stack: Array) -> Array:
        return jnp.linalg.norm(stack.astype(jnp.float32), axis=(1, 2), keepdims=True) + 1e-12

    x = (x / norm(x)).astype(kept)
    for step, (linear, cubic, quintic) in enumerate(_POLYNOMIALS):
        gram = times(x, _transposed(x.astype(dtype), precision))
        square = times(gram, gram)
        # The first step gets, for nothing, a bound on the largest singular value far tighter than the norm.
        scale = norm(square) ** -0.25 if step == 0 else np.float32(1)
        higher = cubic * scale**3 * gram + quintic * scale**5 * square
        if kept == jnp.bfloat16:  # with the linear term inside the product, nothing else passes over x
            x = times(higher + linear * scale * jnp.eye(x.shape[1]), x)
        else:
            x = linear * scale * x + times(higher, x)
    return x
