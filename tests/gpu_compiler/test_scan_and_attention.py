"""Triton compiles the fused scan and the attention kernel for each card, and they fit it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssmjax.ops.attention import FUSED, Span
from ssmjax.ops.exclusive import exclusive_cell
from ssmjax.ops.kernels.scan import fused_scan
from ssmjax.ops.recurrences import linear_cell
from tests.cells import every_operation
from tests.gpu_compiler.support import CAPABILITIES, assert_fits, compiled_kernels

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.parametrize("card", CAPABILITIES)]


def assert_compiles_with_gradients(card, function, inputs, names):
    kernels = compiled_kernels(card, jax.grad(lambda *given: function(*given).sum(), (0, 1, 2)), *inputs)
    assert [it.name for it in kernels] == names
    assert_fits(card, kernels)


@pytest.mark.parametrize(
    ("cell", "length", "width"),
    [
        (exclusive_cell, 67, 64),
        (exclusive_cell, 128, 512),
        (exclusive_cell, 67, 1101),
        (linear_cell, 67, 96),
        (every_operation, 2, 21),
    ],
)
def test_the_scan_fits(card, cell, length, width):
    inputs = np.ones((3, width), np.float32), *np.ones((2, length, 3, width), np.float32)
    names = ["scan_forward", "scan_backward"]
    assert_compiles_with_gradients(card, lambda *given: fused_scan(*given, cell=cell), inputs, names)


@pytest.mark.parametrize(
    ("dtype", "size", "span_count", "time"),
    [
        ("bfloat16", 64, 1, 1024),
        ("bfloat16", 64, 2, 203),
        ("bfloat16", 128, 2, 203),
        ("bfloat16", 21, 1, 203),
        ("float32", 128, 2, 203),
    ],
)
def test_attention_fits(card, dtype, size, span_count, time):
    def attend(query, key, value):
        last = jnp.tile(jnp.arange(time), (2, 1))
        return FUSED["kernel"](query, key, value, [Span(0 * last, last)] * span_count)

    inputs = [jax.ShapeDtypeStruct((2, heads, time, size), jnp.dtype(dtype)) for heads in (4, 2, 2)]
    names = ["attention_forward", "attention_to_queries", "attention_to_keys"]
    assert_compiles_with_gradients(card, attend, inputs, names)
