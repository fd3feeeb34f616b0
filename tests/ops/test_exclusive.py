import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssmjax.ops.exclusive import exclusive_scan
from ssmjax.ops.kernels import gpu, tpu, translation
from ssmjax.ops.kernels.scan import fused_scan
from ssmjax.ops.recurrences import Recurrence, linear_cell, linear_scan
from ssmjax.ops.scans import scan_cell
from tests.cells import every_operation
from tests.jaxprs import equations

pytestmark = pytest.mark.numerical


def reference(initial, decay, drive, keep):
    """Through a unit vector, as the notebook has it, and differentiated by JAX."""

    def step(state, inputs):
        decay, drive, keep = inputs
        state = state * keep
        direction = state / jnp.sqrt(jnp.sum(state**2, -1, keepdims=True) + 1e-6)
        state = decay * state + drive - jnp.sum(drive * direction, -1, keepdims=True) * direction
        return state, state

    return jax.lax.scan(step, initial, (decay, drive, keep))[1]


def assert_matches_float64(scan, shape, resets, reference=reference):
    """With resets it starts from a random state, and without them from zero."""
    chance = np.random.default_rng(0)
    inputs = (chance.normal(size=shape[1:]) * resets, chance.uniform(0.5, 1, shape), chance.normal(size=shape))
    keep = (chance.random((*shape[:-1], 1)) > (0.3 if resets else 0)).astype(float)
    cotangent = chance.normal(size=shape)

    def everything(scan, dtype, keep):
        states, pull = jax.vjp(lambda *given: scan(*given, keep), *(x.astype(dtype) for x in inputs))
        return [np.asarray(x) for x in (states, *pull(cotangent.astype(dtype)))]

    with jax.enable_x64():
        expected = everything(reference, np.float64, keep)
    actual = everything(scan, np.float32, keep.astype(np.float32) if resets else None)
    assert expected[0].dtype == np.float64
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("shape", [(1, 1, 5), (2, 3, 7), (65, 2, 33), (9, 2, 3, 6)])
@pytest.mark.parametrize("resets", [False, True])
def test_states_and_every_gradient_match_float64(shape, resets):
    assert_matches_float64(exclusive_scan, shape, resets)


# The last shape leaves a part of a group of loads on a GPU, and of a chunk and a block of rows on a TPU.
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "resets"), [((1, 1, 5), True), ((9, 2, 3, 16), False), ((23, 11, 1100), True)], ids=str
)
@pytest.mark.parametrize("back_end", [gpu, tpu], ids=["gpu", "tpu"])
def test_each_kernel_matches_float64(back_end, shape, resets):
    assert_matches_float64(functools.partial(fused_scan, sweep=back_end), shape, resets)


def gated_cell(state, decay, drive):
    """It has no value at a column of zeros, such as the kernel pads a row with."""
    return jnp.where(drive > 0, jnp.tanh(decay * state), jax.nn.sigmoid(state)) + drive * jnp.log(decay)


@pytest.mark.parametrize("cell", [linear_cell, gated_cell])
@pytest.mark.parametrize("back_end", [gpu, tpu], ids=["gpu", "tpu"])
def test_any_elementwise_cell_has_a_kernel(back_end, cell):
    assert Recurrence(cell).has_kernel
    scan = functools.partial(fused_scan, cell=cell, sweep=back_end)
    assert_matches_float64(scan, (11, 2, 3, 6), True, functools.partial(scan_cell, cell))


@pytest.mark.parametrize("cell", [every_operation, lambda h, a, b: b, lambda h, a, b: jnp.ones_like(h)])
def test_a_translated_cell_matches_float64(cell):
    assert Recurrence(cell).has_kernel
    scan = functools.partial(fused_scan, cell=cell, sweep=gpu)
    assert_matches_float64(scan, (3, 3, 21), True, functools.partial(scan_cell, cell))


def test_one_cell_tries_the_whole_table():
    traced = jax.make_jaxpr(lambda x: jax.vjp(every_operation, x, x, x)[1](x))(np.ones(3, np.float32))
    untried = {it for it in translation._ELEMENTWISE | translation._CALLS if not equations(traced, it)}
    assert untried == {it for it in ("log2", "one_minus_square") if not hasattr(jax.lax, it + "_p")}  # in newer JAX


@pytest.mark.parametrize(
    "function",
    [
        jnp.tanh,
        jnp.expm1,
        jnp.log1p,
        jax.nn.sigmoid,
        jnp.sign,
        lambda x: x**3.0,
        lambda x: x**-0.5,
        lambda x: x**0.0,
        lambda x: jnp.maximum(x, 0),
        lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    ],
)
def test_the_kernels_own_functions_keep_their_digits_from_tiny_to_infinite(function):
    sizes = np.concatenate([np.geomspace(1e-9, 80, 500), [0, 1, 1 + 2**-8, 1 + 3 * 2**-8, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes[sizes > 0]]).astype(np.float32)[None, None]
    with jax.enable_x64():
        expected = np.asarray(function(jnp.asarray(x, np.float64)))
    actual = fused_scan(np.zeros_like(x[0]), x, x, cell=lambda h, a, b: function(b), sweep=gpu)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(("platform", "missing"), [("tpu", "triton"), ("cpu", "jax.experimental.pallas")])
@pytest.mark.slow
def test_a_platform_has_its_scan_without_the_other_platforms_compiler(platform, missing):
    program = f"""
import sys
sys.modules[{missing!r}] = None
import jax, numpy as np
from ssmjax.ops.kernels.scan import fused_scan
from ssmjax.ops.recurrences import RECURRENCES
jax.default_backend = lambda: {platform!r}
assert RECURRENCES["linear"].has_kernel
x = np.ones((2, 3, 8), np.float32)
print(jax.make_jaxpr(jax.grad(lambda x: fused_scan(x[0], x, x).sum()))(x))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert printed.stdout.count("pallas_call[" if platform == "tpu" else "pure_callback[") == 2, printed.stderr


@jax.custom_jvp
def exotic_slope(x):
    return x


exotic_slope.defjvps(lambda tangent, result, x: tangent * jax.lax.lgamma(x))


@pytest.mark.parametrize(
    "cell",
    [
        lambda h, a, b: a * h + exotic_slope(b),
        lambda h, a, b: a * h + b * h.sum(),
        lambda h, a, b: a * h + b - h.mean(-1, keepdims=True),
        lambda h, a, b: a * jnp.roll(h, 1, -1) + b,
        lambda h, a, b: a * h + b / h.shape[-1],
        lambda h, a, b: a * h + b * np.linspace(0, 1, h.shape[-1]),
        lambda h, a, b: a * h + (b.reshape(-1, 2) @ np.ones((2, 2))).reshape(b.shape),
    ],
)
def test_a_cell_that_is_not_elementwise_or_cannot_be_translated_has_no_kernel(cell):
    assert not Recurrence(cell).has_kernel


@pytest.mark.parametrize("resets", [False, True])
def test_an_accelerator_scans_the_linear_cell_without_a_loop(monkeypatch, resets):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_matches_float64(jax.jit(linear_scan), (11, 2, 3), resets, functools.partial(scan_cell, linear_cell))
    assert "scan" not in str(jax.make_jaxpr(linear_scan)(np.ones(2), *np.ones((2, 11, 2)), None))


def test_gradients_at_a_zero_vector_are_finite():
    zeros = jnp.zeros((4, 2, 8))
    gradients = jax.grad(lambda *x: exclusive_scan(*x, None).sum(), (0, 1, 2))(zeros[0], zeros + 0.9, zeros)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
