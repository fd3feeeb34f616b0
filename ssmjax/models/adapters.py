"""Low-rank adapters (LoRA): a frozen matrix W acts as W + left @ right, and only those two thin factors are trained.

They are one more part of the weights, beside the model's own. In training they are `attached` to their matrices, and
afterwards they are `merged` into them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Params, Part
from ssmjax.models.parameters import Parameter, normal, zeros
from ssmjax.ops.products import LowRank

ADAPTERS = "low_rank_adapters"


def adapter_plan(matrices: Mapping[str, Parameter], rank: int, weights: Params | None = None) -> Part:
    """One factor starts at zero, so that training starts from the model as it is.

    Given `weights`, it takes their shapes, since imported ones may differ from the model's plan.
    """
    plan, found = {}, arrays.flatten(weights or {})
    for name, matrix in matrices.items():
        rows, columns = found.get(name, matrix).shape
        inner = min(rank, rows, columns)
        is_table = matrix.token_axis == 0
        plan[f"{name}.left"] = Parameter((rows, inner), zeros if is_table else normal(rows**-0.5))
        plan[f"{name}.right"] = Parameter((inner, columns), normal(columns**-0.5) if is_table else zeros)
    return arrays.unflatten(plan)


def without_adapters(params: Params) -> Params:
    return {part: weights for part, weights in params.items() if part != ADAPTERS}


def attached(params: Params) -> Params:
    """With a `LowRank` in place of each adapted matrix."""
    return _joined(params, LowRank)


def merged(params: Params) -> Params:
    """NumPy weights with their adapters added in, as a model without any has them."""
    return _joined(params, lambda weight, left, right: weight + np.dot(left, right))


def _joined(params: Params, join: Callable[[Any, Any, Any], Any]) -> Params:
    own, factors = without_adapters(params), arrays.flatten(params.get(ADAPTERS, {}))
    adapted = {
        name: join(weight, factors[f"{name}.left"], factors[f"{name}.right"])
        for name, weight in arrays.flatten(own).items()
        if f"{name}.left" in factors
    }
    return arrays.merge(own, arrays.unflatten(adapted))
