"""An objective's terms on held-out text, each beside its baselines."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Batch, Params
from ssmjax.inference.evaluation import average
from ssmjax.models.contract import LanguageModel
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import HeldOut
from ssmjax.training.objectives.contract import Context, Objective, Terms

Scores = dict[str, dict[str, Any]]  # term -> {"value": float, "baselines": {name: float}}


def with_resets(batch: Batch, boundary: int | None) -> Batch:
    """A document's end-of-text token is the first thing that a fresh state sees, as with an empty prompt."""
    return batch if boundary is None else batch | {"resets": batch["tokens"] == boundary}


def score(
    model: LanguageModel,
    objective: Objective,
    params: Params,
    held_out: HeldOut,
    shape: tuple[int, int],
    boundary: int | None,
    reporter: Reporter,
) -> Scores:
    """In batches of `shape`: rows, and the window. Empty if there is too little to score."""
    rows, seq_len = shape
    if min(len(held_out.tokens), seq_len + 1) < objective.shortest_row:
        return {}
    params = {name: params[name] for name in objective.parts(model)}

    def one_batch(batch: Batch, number: int) -> Terms:
        return _terms(model, objective, params, with_resets(batch, boundary), np.array([0, number], np.uint32))

    means = average(one_batch, held_out.tokens, seq_len, rows, reporter)
    baselines = objective.baselines(means, held_out)
    reported = (name for name in means if not name.startswith("_"))
    return {name: {"value": float(means[name]), "baselines": baselines.get(name, {})} for name in reported}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _terms(model: LanguageModel, objective: Objective, params: Params, batch: Batch, key: Array) -> Terms:
    context = Context(jax.random.wrap_key_data(key, impl="threefry2x32"), None, training=False)
    return objective(model, params, batch, context)[0]
