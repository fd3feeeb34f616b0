"""Mamba-3 against its authors' equations, worked a token at a time in float64."""

import jax
import numpy as np
import pytest
from scipy.special import expit

from ssmjax import Segments, UserError
from ssmjax.models.mixers.mamba3 import _running_turns
from ssmjax.models.mixers.registry import build_mixer
from ssmjax.models.modern import Modern
from ssmjax.ops.matrix.recurrence import MatrixCall
from ssmjax.ops.recurrences import ScanCall
from tests.support import random_params

WIDTH, HEADS, HEAD_SIZE, STATE_SIZE, PAIRS = 6, 3, 4, 8, 2


def model_of(**options):
    options = {"head_size": HEAD_SIZE, "state_size": STATE_SIZE, "chunk": 8} | options
    return Modern(vocabulary_size=11, depth=1, width=WIDTH, heads=1, mixers=("mamba3",), mixer_options=options)


def reference(weights, row, epsilon):
    """The step of state-spaces/mamba's tests/ops/triton/test_mamba3_siso.py, inside the layer of modules/mamba3.py."""
    weights = jax.tree.map(np.float64, weights)
    angle = np.zeros((HEADS, PAIRS))
    state = last_write = np.zeros((HEADS, STATE_SIZE, HEAD_SIZE))

    def turned(name, x):
        x = x / np.sqrt(np.mean(x**2) + epsilon) * weights[f"{name}_gain"] + weights[f"{name}_bias"].reshape(HEADS, -1)
        points = (x[:, :PAIRS] + 1j * x[:, PAIRS : 2 * PAIRS]) * np.exp(1j * angle)
        return np.hstack([points.real, points.imag, x[:, 2 * PAIRS :]])

    for token in np.float64(row):
        ends = np.cumsum([2 * WIDTH, 2 * WIDTH, STATE_SIZE, STATE_SIZE, HEADS, HEADS, HEADS])
        z, x, b, c, dt, a, trapezoid, theta = np.split(token @ weights["input"], ends)
        x = x.reshape(HEADS, HEAD_SIZE)
        dt = np.logaddexp(0, dt + weights["step_bias"])
        alpha = np.exp(-dt * [max(1 + it if it >= 0 else 1 / (1 - it), 1e-4) for it in a])
        beta = (1 - expit(trapezoid)) * dt * alpha
        gamma = expit(trapezoid) * dt
        angle = angle + np.pi * np.outer(dt, np.tanh(theta))
        write = np.einsum("hk,hv->hkv", turned("key", b), x)
        state = np.einsum("nh,nhkv->hkv", [alpha, beta, gamma], [state, last_write, write])
        last_write = write
        y = np.einsum("hkv,hk->hv", state, turned("query", c)) + weights["skip"][:, None] * x
        yield (y.ravel() * z * expit(z)) @ weights["output"]


def test_it_follows_the_published_equations_across_calls():
    model = model_of()
    mixer = build_mixer("mamba3", model)
    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda it: np.float32(random.normal(0, 0.7, it.shape)), random_params(model)["block_0"])
    x = np.float32(random.normal(size=(2, 40, WIDTH)))
    call = jax.jit(lambda x, state: mixer.apply({"params": weights}, x, state, Segments(x.shape[:2])))
    first, state = call(x[:, :20], mixer.initial_state(2))
    second, _ = call(x[:, 20:], state)
    expected = np.array([list(reference(weights, row, model.host.norm_epsilon)) for row in x])
    np.testing.assert_allclose(np.hstack([first, second]), expected, atol=1e-5 * np.abs(expected).max())


def test_the_angle_between_tokens_stays_accurate_late_in_a_long_text():
    steps = np.float32(np.random.default_rng(0).uniform(0, 3, (1, 100_000, 1, 2)))
    found = jax.jit(_running_turns)(steps, np.zeros((1, 1, 2), np.float32), Segments(steps.shape[:2]))
    error = np.exp(2j * np.pi * (np.float64(found) - np.float64(steps).cumsum(axis=1)))
    assert np.abs(error - 1).max() < 1e-4  # a plain float32 sum is off by whole turns


def test_both_of_its_recurrences_can_use_a_kernel():
    assert model_of().kernel_calls() == [
        ScanCall("linear", HEADS * PAIRS),
        MatrixCall(HEADS, HEADS, STATE_SIZE, HEAD_SIZE, writes=1, by_channel=False, erases=False, chunk=8),
    ]


@pytest.mark.parametrize("fraction", [0.1, 1.5])
def test_a_share_of_channels_that_cannot_turn_is_refused(fraction):
    with pytest.raises(UserError, match="rope_fraction"):
        model_of(rope_fraction=fraction)
