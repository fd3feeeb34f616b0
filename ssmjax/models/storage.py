"""How a model's weights are stored on a device: plain, in bf16, with adapters, or laid out for decoding.

What each `Parameter` declares decides its form. `ops/products.py` computes with any of them.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.hardware.devices import has_native_bf16
from ssmjax.models.adapters import attached
from ssmjax.models.contract import LanguageModel
from ssmjax.models.parameters import Parameter
from ssmjax.ops.defaults import on_cpu
from ssmjax.ops.products import ByOutput, plain

_FEWEST_WEIGHTS = 2**24  # a smaller model stays in a processor's cache, and gains nothing from another form


def large_matrices(model: LanguageModel) -> dict[str, Parameter]:
    """The weights that may be stored in another form: the hidden matrices, and those that hold the tokens."""
    matrices = {name: it for name, it in arrays.flatten(model.plan()).items() if len(it.shape) == 2}
    if all(it.token_axis is None for it in matrices.values()):
        matrices = {name: _with_token_axis(it, model.vocabulary_size) for name, it in matrices.items()}
    return {name: it for name, it in matrices.items() if it.hidden_matrix or it.token_axis is not None}


def _with_token_axis(matrix: Parameter, vocabulary_size: int) -> Parameter:
    """For a model that declares none, it is the axis of the vocabulary's size."""
    if matrix.hidden_matrix or vocabulary_size not in matrix.shape:
        return matrix
    return dataclasses.replace(matrix, token_axis=matrix.shape.index(vocabulary_size))


def in_bf16(model: LanguageModel, params: Params) -> Params:
    """Frozen weights at half the size."""
    weights = arrays.flatten(params)
    rounded = {name: weights[name].astype(jnp.bfloat16) for name in large_matrices(model) if name in weights}
    return arrays.merge(params, arrays.unflatten(rounded))


def for_model(model: LanguageModel, params: Params) -> Params:
    """Stored weights as the model computes with them. One that does its own arithmetic gets float32 arrays."""
    if not model.takes_stored_weights:
        return plain(attached(params))
    # A product with a bf16 weight would round its input too.
    return attached(params if model.precision == "bf16" else plain(params))


def cast_for_decoding(model: LanguageModel, params: Params) -> Params:
    """On the device. Reading weights is most of a token's time, so the large matrices take their quickest form.

    That is bf16 if the model computes in it, and on a CPU it is `ByOutput`.
    """
    has_quicker_form = has_native_bf16() if model.precision == "bf16" else on_cpu()
    if not (model.takes_stored_weights and has_quicker_form):
        return jax.device_put(params)
    weights = arrays.flatten(params)
    # A Flax module does its own arithmetic.
    matrices = {name: it for name, it in large_matrices(model).items() if not it.inner_name}
    if sum(weights[name].size for name in matrices) < _FEWEST_WEIGHTS:
        return jax.device_put(params)
    dtype = jnp.bfloat16 if model.precision == "bf16" else jnp.float32
    held = {name: _held(weights[name], dtype, it.token_axis == 0) for name, it in matrices.items()}
    tables = [name for name, it in matrices.items() if it.token_axis == 0]
    if not any(it.token_axis == 1 for it in matrices.values()):  # a tied head reads the table as it lies
        held["head.weight"] = ByOutput(held[tables[0]])
    if on_cpu() and model.precision == "bf16":  # to look one token up in bf16, it would convert the whole table
        held |= {name: weights[name] for name in tables}
    return jax.device_put(arrays.merge(params, arrays.unflatten(held)))


def _held(matrix: np.ndarray, dtype: Any, is_table: bool) -> Any:
    held = jax.device_put(np.asarray(matrix, dtype))
    # Waiting frees each matrix's first form before the next one is made.
    return ByOutput(jax.block_until_ready(held.T)) if on_cpu() and not is_table else held
