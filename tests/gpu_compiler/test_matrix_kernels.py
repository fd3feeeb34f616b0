"""Triton compiles the matrix recurrence's kernels for each card, within its registers and shared memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ssmjax
from tests.gpu_compiler.support import assert_fits, compiled_kernels

pytestmark = pytest.mark.gpu_compiler
# Groups, heads, key size, value size, whether each channel decays by itself, and whether it erases.
SHAPES = {
    "mamba2": (1, 24, 128, 64, False, False),
    "deltanet": (12, 12, 64, 64, False, True),
    "kda": (12, 12, 64, 64, True, True),
    "deltanet with shared keys of 128": (16, 32, 128, 128, False, True),
    "kda with heads of 128": (4, 4, 128, 128, True, True),
    "odd gated linear attention": (3, 3, 24, 40, True, False),
}


def kernels_for(card, shape, precision, resets=True, gradient=True):
    groups, heads, key_size, value_size, by_channel, erases = SHAPES[shape]
    rows = 2, 512
    segments = ssmjax.Segments(rows, resets=np.ones(rows, bool) if resets else None)

    def total(*given):
        outputs, state = ssmjax.matrix_recurrence(*given, segments=segments, form="kernel", precision=precision)
        return outputs.sum() + state.sum()

    ends = [(groups, key_size)] * 2 + [(heads, value_size), (heads, key_size if by_channel else 1)]
    given = [jax.ShapeDtypeStruct((*rows, *it), jnp.float32) for it in ends + [(heads, key_size)] * erases]
    return compiled_kernels(card, jax.grad(total) if gradient else total, *given)


# test_cards.py compiles Mamba-2 and DeltaNet for NVIDIA cards, within their models.
@pytest.mark.parametrize(
    ("card", "precision", "shape"),
    [
        *[("rx7600", precision, shape) for precision in ("bf16", "fp32") for shape in SHAPES],
        ("a100", "bf16", "kda"),
        ("a100", "bf16", "deltanet with shared keys of 128"),
        ("a100", "fp32", "kda with heads of 128"),
        ("h100", "bf16", "kda"),
    ],
)
def test_the_kernels_fit(card, precision, shape):
    kernels = kernels_for(card, shape, precision)
    assert len(kernels) == 4
    assert_fits(card, kernels)


@pytest.mark.parametrize("gradient", [True, False])
@pytest.mark.parametrize("shape", ["mamba2", "deltanet"])
@pytest.mark.parametrize("card", ["rx7600", "rx7600 as gfx1100"])  # its preset makes it pass as that
def test_they_fit_the_rx7600_as_plain_training_and_evaluation_call_them(card, shape, gradient):
    assert_fits(card, kernels_for(card, shape, "bf16", resets=False, gradient=gradient))
