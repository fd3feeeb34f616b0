"""The mixers `sliding_window` and `window_state`."""

import jax
import numpy as np
import pytest

from ssmjax import Segments, UserError
from ssmjax.models.caches import state_bytes
from ssmjax.models.modern import Modern
from tests.support import random_params

WIDTH, HEADS, SHARED, SIZE, WINDOW, SINKS, CONTEXT = 16, 4, 2, 4, 5, 2, 12


def small(mixer="window_state", precision="fp32", fused_attention=(), **options):
    options = {"key_value_heads": SHARED, "window": WINDOW, "sinks": SINKS, "state_features": 6} | options
    sizes = {"vocabulary_size": 50, "depth": 1, "width": WIDTH, "heads": HEADS, "context": CONTEXT}
    return Modern(**sizes, mixers=(mixer,), mixer_options=options, precision=precision, fused_attention=fused_attention)


def stream(*shape):
    return np.random.default_rng(0).standard_normal((*shape, WIDTH), np.float32)


def reference(weights, x):
    """One text in float64, as a weighted mean over the tokens that have left the window."""
    weights = jax.tree.map(lambda it: np.asarray(it, np.float64), weights)
    query, key, value = np.split((x @ weights["qkv"]).reshape(len(x), -1, SIZE), [HEADS, HEADS + SHARED], axis=1)

    def rotated(vector, position):
        turned = (vector[:2] + 1j * vector[2:]) * np.exp(1j * position * 10000.0 ** -(np.arange(2) / 2))
        return np.r_[turned.real, turned.imag]

    def features(vector, matrix):
        exponentials = np.exp(np.r_[vector @ matrix, -vector @ matrix])
        return exponentials / exponentials.sum()

    def sigmoid(logit):
        return 1 / (1 + np.exp(-logit))

    found = np.zeros_like(query)
    for time, head in np.ndindex(len(x), HEADS):
        own, asked = head * SHARED // HEADS, query[time, head]
        near = [it for it in range(time + 1) if it < SINKS or it > time - WINDOW]
        seems_at = [min(time, CONTEXT - 1) if it < SINKS else time for it in near]
        scores = [rotated(asked, at) @ rotated(key[it, own], it) for it, at in zip(near, seems_at, strict=True)]
        shares = np.exp(np.array(scores) / SIZE**0.5)
        found[time, head] = shares @ value[near, own] / shares.sum()
        if (far := list(range(SINKS, time - WINDOW + 1))) and "log_rate" in weights:
            sought = features(asked, weights["query_features"][head])
            likeness = np.array([sought @ features(key[it, own], weights["key_features"][own]) for it in far])
            written = sigmoid(0.1 * key[far, own] @ weights["write_key"][own, 0])
            faded = np.exp(-np.exp(3 * weights["log_rate"][own] - 6.5) * (far[-1] - np.array(far)))
            shares = likeness * written * faded
            logit = 3 * weights["gate_bias"][head] - 2 + 0.1 * asked @ weights["gate_query"][head, 0]
            gate = sigmoid(logit + (0.5 + weights["gate_total"][head]) * np.log(shares.sum()))
            found[time, head] += gate * (shares @ value[far, own] / shares.sum() - found[time, head])
    return found.reshape(len(x), -1) @ weights["attention_output"]


def lively_params(model):
    """With a gate that is open and a state that fades, so that a fault in either shows."""
    params = random_params(model)
    if "log_rate" in params["block_0"]:
        params["block_0"]["gate_bias"] += 1
        params["block_0"]["log_rate"] += 1.3
    return params


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("model", "length", "tolerance"),
    [
        (small(), 30, 1e-5),
        pytest.param(small("sliding_window"), 30, 1e-5, marks=pytest.mark.thorough),
        pytest.param(small(), 270, 1e-5, marks=pytest.mark.slow),
        pytest.param(small(precision="bf16"), 30, 3e-2, marks=pytest.mark.thorough),
        pytest.param(small(fused_attention=("kernel",)), 30, 1e-5, marks=pytest.mark.slow),
    ],
)
def test_a_text_longer_than_the_context_matches_float64(model, length, tolerance):
    params, x = lively_params(model), stream(1, length)
    found, _ = jax.jit(lambda params: model.mix(params, 0, x))(params)
    np.testing.assert_allclose(found[0], reference(params["block_0"], x[0]), atol=tolerance)


@pytest.mark.numerical
@pytest.mark.slow
def test_padded_pieces_with_resets_and_then_single_tokens_match_float64():
    model = small()
    params, x = lively_params(model), stream(2, 60)
    resets = np.zeros((2, 60), bool)
    resets[0, 16] = resets[1, 1] = True
    call = jax.jit(lambda x, state, segments: (*model.mix(params, 0, x, state, segments), segments.total))
    state, earlier, done, found = None, np.zeros(2, np.int32), np.zeros(2, int), [[], []]
    for lengths in [(12, 3), (12, 0), (2, 12), (12, 12), *[(1, 1)] * 8]:
        places = np.arange(2)[:, None], done[:, None] + np.arange(max(lengths))
        segments = Segments(resets[places].shape, np.array(lengths), resets[places], earlier=earlier)
        y, state, earlier = call(x[places], state, segments)
        for row, length in enumerate(lengths):
            found[row].extend(np.asarray(y)[row, :length])
        done += lengths
    for row, length in enumerate(done):
        texts = np.split(x[row, :length], np.flatnonzero(resets[row]))
        expected = np.concatenate([reference(params["block_0"], text) for text in texts])
        np.testing.assert_allclose(found[row], expected, atol=1e-5)


@pytest.mark.numerical
@pytest.mark.slow
def test_branches_match_their_texts_read_alone():
    model = small()
    params, x = lively_params(model), stream(1, 40)
    resets, forks = np.zeros((2, 1, 40), bool)
    resets[0, 0] = forks[0, [10, 22, 25]] = True
    found, _ = jax.jit(lambda: model.mix(params, 0, x, segments=Segments((1, 40), resets=resets, forks=forks)))()
    for text in (np.r_[:22], np.r_[:10, 22:25], np.r_[:10, 25:40]):
        np.testing.assert_allclose(found[0, text], reference(params["block_0"], x[0, text]), atol=1e-5)


@pytest.mark.numerical
@pytest.mark.slow
@pytest.mark.parametrize(("length", "fused"), [(20, ()), (260, ()), (20, ("kernel",))])
def test_the_gradient_through_the_joined_parts_is_that_of_float64_differences(length, fused):
    model = small(fused_attention=fused)
    params, x = lively_params(model), stream(1, length)
    direction = np.random.default_rng(1).standard_normal(x.shape)
    gradient = jax.jit(jax.grad(lambda x: jax.numpy.sin(model.mix(params, 0, x)[0]).sum()))(x)
    ends = [np.sin(reference(params["block_0"], (x + step * direction)[0])).sum() for step in (1e-5, -1e-5)]
    np.testing.assert_allclose(np.vdot(gradient, direction), (ends[0] - ends[1]) / 2e-5, rtol=1e-3, atol=1e-4)


def test_its_state_does_not_grow():
    numbers = 2 * SHARED * (WINDOW + SINKS) * SIZE + SHARED * 6 * (SIZE + 1)
    assert state_bytes(small(), 1000) == state_bytes(small(), 32_000) == 4 * numbers + 4  # and the count of tokens


@pytest.mark.parametrize(("options", "words"), [({"window": 0}, "needs a window"), ({"state_features": 5}, "even")])
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(UserError, match=words):
        small(**options)
