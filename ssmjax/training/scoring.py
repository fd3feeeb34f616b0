"""An objective's terms on held-out data, each beside its baselines."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Batch, Params
from ssmjax.inference.evaluation import Batches, average
from ssmjax.models.contract import LanguageModel
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import HeldOut
from ssmjax.training.objectives.contract import Context, Objective, Terms

Scores = dict[str, dict[str, Any]]  # term -> {"value": float, "baselines": {name: float}}


def score(
    model: LanguageModel, objective: Objective, params: Params, batches: Batches, held_out: HeldOut, reporter: Reporter
) -> Scores:
    if not batches.total:
        return {}
    params = {name: params[name] for name in objective.parts(model)}

    def one_batch(batch: Batch, number: int) -> Terms:
        return _terms(model, objective, params, batch, np.array([0, number], np.uint32))

    means = average(one_batch, batches, reporter)
    baselines = objective.baselines(means, held_out)
    reported = (name for name in means if not name.startswith("_"))
    return {name: {"value": float(means[name]), "baselines": baselines.get(name, {})} for name in reported}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _terms(model: LanguageModel, objective: Objective, params: Params, batch: Batch, key: Array) -> Terms:
    context = Context(jax.random.wrap_key_data(key, impl="threefry2x32"), None, training=False)
    return objective(model, params, batch, context)[0]
