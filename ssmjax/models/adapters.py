"""Low-rank adapters (LoRA): a frozen matrix W acts as W + left @ right, and only those two thin factors are trained.

They are one more part of the weights, beside the model's own. A model knows nothing of them: training gives it
`applied` weights, and everything else gets them `merged`.
"""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Params, Part
from ssmjax.errors import UserError
from ssmjax.models.contract import LanguageModel
from ssmjax.models.parameters import Parameter, normal, zeros
from ssmjax.models.stack import Stack
from ssmjax.ops.products import LowRank

ADAPTERS = "low_rank_adapters"


def large_matrices(model: LanguageModel) -> dict[str, Parameter]:
    """The hidden matrices, and those with a row or a column for each token, without which no new token is learned."""
    plan = arrays.flatten(model.plan())
    if isinstance(model, Stack):  # by name, since another size may happen to equal the vocabulary's
        return {
            name: it for name, it in plan.items() if it.hidden_matrix or name in ("embedding.tokens", "head.weight")
        }
    matrices = {name: it for name, it in plan.items() if len(it.shape) == 2}
    return {name: it for name, it in matrices.items() if it.hidden_matrix or model.vocabulary_size in it.shape}


def adapter_plan(model: LanguageModel, parts: Collection[str], rank: int, weights: Params | None = None) -> Part:
    """One factor starts at zero, so that training starts from the model as it is.

    Given `weights`, it takes their shapes, since imported ones may differ from the model's plan.
    """
    plan, found = {}, arrays.flatten(weights or {})
    for name, matrix in large_matrices(model).items():
        if name in parts or name.partition(".")[0] in parts:
            rows, columns = found.get(name, matrix).shape
            is_table, inner = rows == model.vocabulary_size and not matrix.hidden_matrix, min(rank, rows, columns)
            plan[f"{name}.left"] = Parameter((rows, inner), zeros if is_table else normal(rows**-0.5))
            plan[f"{name}.right"] = Parameter((inner, columns), normal(columns**-0.5) if is_table else zeros)
    if not plan:
        raise UserError(f"Adapters need matrices, and {', '.join(parts)} has none. Leave adapter_rank out.")
    return arrays.unflatten(plan)


def in_bf16(model: LanguageModel, params: Params) -> Params:
    """Frozen weights at half the size. The model takes them through `applied`."""
    weights, matrices = arrays.flatten(params), large_matrices(model)
    return params | arrays.unflatten({n: it.astype(jnp.bfloat16) if n in matrices else it for n, it in weights.items()})


def applied(model: LanguageModel, params: Params) -> Params:
    """What the model computes with. A stack multiplies by the factors in turn, which needs no copy of its matrices."""
    params = dict(params)
    factors, weights = arrays.flatten(params.pop(ADAPTERS, {})), arrays.flatten(params)
    for name, weight in weights.items():
        # Any other model, and a plug-in's mixer, does its own arithmetic on plain float32 matrices.
        is_ours = isinstance(model, Stack) and ".mixer." not in name
        if getattr(weight, "dtype", None) == jnp.bfloat16 and not (is_ours and model.precision == "bf16"):
            weights[name] = weight = weight.astype(jnp.float32)
        if f"{name}.left" in factors:
            left, right = factors[f"{name}.left"], factors[f"{name}.right"]
            weights[name] = (
                LowRank(weight, left, right) if is_ours else weight + jnp.dot(left, right, precision="highest")
            )
    return params | arrays.unflatten(weights)


def without_adapters(params: Params) -> Params:
    return {part: weights for part, weights in params.items() if part != ADAPTERS}


def merged(params: Params) -> Params:
    """NumPy weights with their adapters added in, as a model without any has them."""
    params = dict(params)
    factors, weights = arrays.flatten(params.pop(ADAPTERS, {})), arrays.flatten(params)
    for name in weights:
        if f"{name}.left" in factors:
            weights[name] = weights[name] + np.dot(factors[f"{name}.left"], factors[f"{name}.right"])
    return params | arrays.unflatten(weights)
