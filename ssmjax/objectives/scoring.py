"""An objective's terms on held-out data, each beside its baselines."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Batch, Params
from ssmjax.data.counts import HeldOut
from ssmjax.data.feeds import Batches
from ssmjax.errors import UserError
from ssmjax.hardware.hosts import to_host
from ssmjax.models.adapters import ADAPTERS
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.contract import Context, Objective, Terms
from ssmjax.objectives.frozen import OF_OBJECTIVE, call_objective, load_frozen, pack
from ssmjax.reporting import Reporter

Scores = dict[str, dict[str, Any]]  # term -> {"value": float, "baselines": {name: float}}


def score(
    model: LanguageModel, objective: Objective, params: Params, batches: Batches, held_out: HeldOut, reporter: Reporter
) -> Scores:
    """The float64 mean of each term that had anything to score."""
    if not batches.total:
        return {}
    parts = (*objective.parts(model), ADAPTERS, OF_OBJECTIVE)
    params = {name: params[name] for name in params if name in parts}
    if OF_OBJECTIVE not in params:  # as when a stored run is scored, which must not need its teacher
        try:
            entries = load_frozen(objective, model)
        except (UserError, OSError) as error:
            reporter.warn(f"The terms of {type(objective).__name__} are left out, for want of its weights: {error}")
            return {}
        params |= {OF_OBJECTIVE: jax.device_put(pack(entries, model, params))} if entries else {}
    sums: dict[str, np.ndarray] = {}
    weights: dict[str, float] = {}
    with reporter.task("evaluating", batches.total) as advance:
        for number, batch in zip(range(batches.total), batches.each, strict=False):
            terms = to_host(_terms(model, objective, params, batch, np.array([0, number], np.uint32)))
            for name, term in terms.items():
                sums[name] = sums.get(name, 0) + np.asarray(term.value, np.float64) * float(term.weight)
                weights[name] = weights.get(name, 0) + float(term.weight)
            advance(1)
    means = {name: sums[name] / weights[name] for name in sums if weights[name]}
    baselines = objective.baselines(means, held_out)
    reported = (name for name in means if not name.startswith("_"))
    return {name: {"value": float(means[name]), "baselines": baselines.get(name, {})} for name in reported}


def score_each_source(held_out: HeldOut, scores_of: Callable[[HeldOut], Scores]) -> Scores:
    """A mixture's terms weigh its sources as training does. Each source's loss follows, under its name."""
    found = [(portion, scores) for portion, own in held_out.each() if (scores := scores_of(own))]
    if len(held_out.portions) < 2 or not found:
        return found[0][1] if found else {}

    def mean(term: str, baseline: str | None = None) -> float:
        terms = [(it.share, scores[term]) for it, scores in found if term in scores]
        values = [own["value"] if baseline is None else own["baselines"].get(baseline, np.nan) for _, own in terms]
        return float(np.average(values, weights=[share for share, _ in terms]))

    mixed = {
        name: {"value": mean(name), "baselines": {it: mean(name, it) for it in term["baselines"]}}
        for _, scores in found
        for name, term in scores.items()
    }
    main = "next_token" if "next_token" in mixed else "loss"
    return mixed | {f"{main}_{it.name}": {"value": scores[main]["value"], "baselines": {}} for it, scores in found}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _terms(model: LanguageModel, objective: Objective, params: Params, batch: Batch, key: Array) -> Terms:
    context = Context(jax.random.wrap_key_data(key, impl="threefry2x32"), None, training=False)
    return call_objective(objective, model, params, batch, context)[0]
