"""A step that reads and writes only the rows of the n-gram tables that its batch uses.

The ordinary step runs on a small table of those rows, with their moments, and the results are then put back.
"""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ssmjax.arrays import Batch, Params, State
from ssmjax.models.contract import LanguageModel
from ssmjax.models.stack import NGRAM_PLACES
from ssmjax.objectives.contract import Objective
from ssmjax.settings.schema import OptimizerSettings
from ssmjax.training.optimizers import is_decoupled
from ssmjax.training.step import Step, StepInput, TrainState

_DECAY_TURNS = 16  # each step decays this share of the rows, that many times over


def sparse_table(model: LanguageModel, settings: OptimizerSettings, trained: Collection[str]) -> str | None:
    """The trained table that the settings would update by rows, given an objective that says which it reads."""
    # A plug-in optimizer's state need not have a row for each of the table's.
    if not (settings.sparse_tables and is_decoupled(settings)):
        return None
    return next((name for name in model.sparse_tables() if name in trained), None)


def on_used_rows(
    step: Step, model: LanguageModel, objective: Objective, settings: OptimizerSettings, table: str
) -> Step:
    """`step` must leave the table's weight decay out. It is applied here, to the unused rows as well."""
    part, name = table.split(".")

    def is_table(path: tuple) -> bool:
        return [getattr(it, "key", None) for it in path[-2:]] == [part, name]

    def is_read(path: tuple) -> bool:
        """Without momentum, Adam's first moment is only ever overwritten."""
        return settings.beta1 > 0 or all(getattr(it, "name", None) != "mu" for it in path)

    def rows_of(batch: Batch, carried: State) -> Array:
        tokens, resets = objective.tokens_read(batch)
        return model.rows_read(tokens, carried, resets)[table]

    def sparse(state: TrainState, frozen: Params, inputs: StepInput) -> tuple[TrainState, dict[str, Array]]:
        size = len(state.params[part][name])
        with jax.named_scope("optimizer"):
            rows = _of_each_piece(rows_of, inputs.batch, state.carried).ravel()
            # Of several uses of a row, one stands for all. That finds the distinct rows without sorting.
            uses = jnp.arange(len(rows))
            places = jnp.zeros(size, int).at[rows].set(uses)
            distinct = jnp.where(places[rows] == uses, rows, size)

        def take(path: tuple, whole: Array) -> Array:
            if not is_table(path):
                return whole
            return whole[rows] if is_read(path) else jnp.zeros((len(rows), whole.shape[1]))

        def put_back(path: tuple, whole: Array, new: Array) -> Array:
            if not is_table(path):
                return new
            return whole.at[distinct].set(new, mode="drop") if is_read(path) else whole

        with jax.named_scope("optimizer"):
            few = jax.tree.map_with_path(take, state)
        few, metrics = step(few, frozen | {NGRAM_PLACES: {name: places}}, inputs)
        with jax.named_scope("optimizer"):
            state = jax.tree.map_with_path(put_back, state, few)
            if decay := settings.written_out().adam_weight_decay:
                lost = jnp.where(metrics["skipped"], 0, inputs.rates.adam_learning_rate * inputs.rates.decay * decay)
                state.params[part][name] = _decay_some(state.params[part][name], lost, inputs.rates.step)
        return state, metrics

    return sparse


def _of_each_piece(function: Callable[[Batch, State], Array], batch: Batch, carried: State) -> Array:
    """One micro-batch gets the very operations that the model applies to it, so XLA compiles and runs them once."""
    if len(jax.tree.leaves(batch)[0]) == 1:
        return function(*jax.tree.map(lambda x: x[0], (batch, carried)))
    return jax.vmap(function)(batch, carried)


def _decay_some(table: Array, lost: Array, step: Array) -> Array:
    count = -(-len(table) // _DECAY_TURNS)
    wanted = step % _DECAY_TURNS * count
    start = jnp.minimum(wanted, len(table) - count)  # the last share may overlap the one before it
    kept = jnp.where(start + jnp.arange(count) >= wanted, (1 - lost) ** _DECAY_TURNS, 1)[:, None]
    return jax.lax.dynamic_update_slice_in_dim(
        table, kept * jax.lax.dynamic_slice_in_dim(table, start, count), start, 0
    )
