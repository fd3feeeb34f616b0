"""One training step, the same for every stage of every model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from ssmjax.arrays import Batch, Params, State, merge
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.contract import Context, Objective, Terms
from ssmjax.objectives.frozen import call_objective
from ssmjax.settings.schema import OptimizerSettings
from ssmjax.training.optimizers import Rates


class TrainState(NamedTuple):
    params: Params  # the trainable weights alone
    optimizer: Any
    carried: State  # the model's state for each micro-batch, or None if every window starts afresh


class StepInput(NamedTuple):
    batch: Batch  # [micro-batch, batch, ...]
    keys: ArrayLike  # uint32 [micro-batch, 2]
    rates: Rates


class RepeatedInput(NamedTuple):
    """The input of one call that takes many steps."""

    steps: StepInput  # each array with one more axis in front
    turns: ArrayLike  # how many of those to take
    resident: Any  # the training tokens, if they are on the device


Step = Callable[[TrainState, Params, Any], tuple[TrainState, dict[str, Any]]]


def build_step(
    model: LanguageModel,
    objective: Objective,
    optimizer_at: Callable[[Rates], optax.GradientTransformation],
    settings: OptimizerSettings,
) -> Step:
    """`step(state, frozen, inputs) -> (state, metrics)`, to be jitted with the state donated."""

    def step(state: TrainState, frozen: Params, inputs: StepInput) -> tuple[TrainState, dict[str, Array]]:
        def loss(params: Params, batch: Batch, key: Array, carried: State) -> tuple[Array, tuple[Terms, State]]:
            context = Context(jax.random.wrap_key_data(key, impl="threefry2x32"), carried, training=True)
            terms, onward = call_objective(objective, model, merge(frozen, params), batch, context)
            reported = {name: term for name, term in terms.items() if not name.startswith("_")}
            return terms["loss"].value, (reported, None if carried is None else onward)

        def evaluate(params: Params) -> tuple[Params, dict[str, Array], State]:
            return _accumulate(jax.grad(loss, has_aux=True), params, (inputs.batch, inputs.keys, state.carried))

        gradients, terms, carried = evaluate(state.params)

        with jax.named_scope("optimizer"):
            norm = _norm(gradients)
            clipped = norm > (settings.clip or jnp.inf)
            if settings.clip:
                gradients = optax.tree.scale(jnp.where(clipped, settings.clip / norm, 1), gradients)
            # Line searches and Polyak's step size ask for these. Most optimizers ignore them.
            more = {"value": terms["loss"], "grad": gradients, "value_fn": lambda params: evaluate(params)[1]["loss"]}
            optimizer = optax.with_extra_args_support(optimizer_at(inputs.rates))
            updates, moments = optimizer.update(gradients, state.optimizer, state.params, **more)
            params = optax.apply_updates(state.params, updates)
            # A NaN fails the comparison too. Withheld, the update leaves no trace in the moments either.
            accepted = (norm < (settings.skip_above or jnp.inf)) & jnp.isfinite(terms["loss"])
            params, moments = optax.tree.where(accepted, (params, moments), (state.params, state.optimizer))
            carried = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), carried)

        metrics = terms | {"gradient_norm": norm, "clipped": clipped & accepted, "skipped": ~accepted}
        return TrainState(params, moments, carried), metrics

    return step


def repeat(step: Step, expand: Callable[[Any, Batch], Batch]) -> Step:
    """`step` in a compiled loop, with metrics for each turn. `expand(resident, batch)` makes a turn's whole batch."""

    def steps(state: TrainState, frozen: Params, inputs: RepeatedInput) -> tuple[TrainState, dict[str, Array]]:
        @jax.jit  # traced once, for its shapes and for the loop
        def one(turn: Array, state: TrainState) -> tuple[TrainState, dict[str, Array]]:
            chosen = jax.tree.map(lambda x: x[turn], inputs.steps)
            return step(state, frozen, chosen._replace(batch=expand(inputs.resident, chosen.batch)))

        def advance(turn: Array, carry: tuple[TrainState, dict[str, Array]]) -> tuple[TrainState, dict[str, Array]]:
            state, metrics = one(turn, carry[0])
            return state, {name: column.at[turn].set(metrics[name]) for name, column in carry[1].items()}

        shapes = one.eval_shape(inputs.turns, state)[1]
        columns = {name: jnp.zeros(jnp.shape(inputs.steps.rates.factor), x.dtype) for name, x in shapes.items()}
        # The count is an argument, so a call that an evaluation cuts short needs no program of its own.
        return jax.lax.fori_loop(np.int32(0), inputs.turns, advance, (state, columns))

    return steps


def _norm(gradients: Params) -> Array:
    """An accelerator sums all arrays of one shape together, which saves it two launches for each."""
    if jax.default_backend() == "cpu":
        return optax.tree.norm(gradients)
    leaves = jax.tree.leaves(gradients)
    shapes = sorted({it.shape for it in leaves})
    return jnp.sqrt(sum(jnp.sum(sum(it * it for it in leaves if it.shape == shape)) for shape in shapes))


def _accumulate(gradient: Callable, params: Params, pieces: Any) -> tuple[Params, dict[str, Array], State]:
    """The gradient and terms of all micro-batches as if they were one: each counts by what it scored."""
    if len(pieces[1]) == 1:
        gradients, (terms, carried) = gradient(params, *jax.tree.map(lambda x: x[0], pieces))
        return (gradients, {name: term.value for name, term in terms.items()}, jax.tree.map(lambda x: x[None], carried))

    def add(total: Params, piece: Any) -> tuple[Params, tuple[Terms, State]]:
        gradients, (terms, carried) = gradient(params, *piece)
        with jax.named_scope("optimizer"):
            return optax.tree.add_scale(total, terms["loss"].weight, gradients), (terms, carried)

    total, (terms, carried) = jax.lax.scan(add, optax.tree.zeros_like(params), pieces)
    weights = {name: jnp.maximum(term.weight.sum(), 1) for name, term in terms.items()}
    means = {name: jnp.sum(term.value * term.weight) / weights[name] for name, term in terms.items()}
    return optax.tree.scale(1 / weights["loss"], total), means, carried
