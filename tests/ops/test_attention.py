import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssmjax.ops.attention import FUSED, Span, attend, attend_causally, attend_in_blocks
from ssmjax.ops.kernels import attention as kernel

pytestmark = pytest.mark.numerical


def reference(query, key, value, seen, cotangent):
    """The result and the three gradients in float64, with a whole mask."""
    group, scale = query.shape[1] // key.shape[1], query.shape[-1] ** -0.5
    keys, values = (np.repeat(it, group, axis=1) for it in (key, value))
    scores = np.where(seen[:, None], scale * query @ keys.swapaxes(2, 3), -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)
    to_shares = cotangent @ values.swapaxes(2, 3)
    to_scores = scale * shares * (to_shares - (shares * to_shares).sum(-1, keepdims=True))
    shared = (to_scores.swapaxes(2, 3) @ query, shares.swapaxes(2, 3) @ cotangent)
    return (
        shares @ values,
        to_scores @ keys,
        *(it.reshape(*key.shape[:2], group, *key.shape[2:]).sum(2) for it in shared),
    )


def assert_matches(function, inputs, cotangent, wanted, tolerance, dtype=np.float32):
    @jax.jit
    def results(cotangent, *inputs):
        found, pull = jax.vjp(function, *inputs)
        return found, *pull(cotangent)

    for ours, expected in zip(results(*(it.astype(dtype) for it in (cotangent, *inputs))), wanted, strict=True):
        np.testing.assert_allclose(np.float32(ours), expected, atol=tolerance * np.abs(expected).max())


def scattered_example(time, keys, loudness, size=4):
    """Two spans anywhere for each query."""
    random = np.random.default_rng(0)
    query, cotangent = random.normal(size=(2, 2, 6, time, size))
    key, value = random.normal(size=(2, 2, 2, keys, size))
    query *= loudness
    a, b, c, d = np.sort(random.integers(keys, size=(4, 2, time)), axis=0)
    spans = [Span(a, np.where(random.random((2, time)) < 0.3, -1, b - 1)), Span(c, d)]  # the first is often empty
    seen = sum((it.first[..., None] <= np.arange(keys)) & (np.arange(keys) <= it.last[..., None]) for it in spans) > 0
    return (query, key, value), spans, cotangent, reference(query, key, value, seen, cotangent)


@pytest.mark.parametrize(
    ("time", "keys", "block", "loudness", "precision", "tolerance"),
    [
        (23, 37, 8, 1, "fp32", 1e-5),
        (1, 37, 8, 1, "fp32", 1e-5),
        (23, 5, 8, 100, "fp32", 1e-4),  # scores that overflow an exponential
        (23, 37, 8, 1, "bf16", 3e-2),
    ],
)
def test_blocks_match_a_float64_reference_with_every_gradient(time, keys, block, loudness, precision, tolerance):
    inputs, spans, cotangent, wanted = scattered_example(time, keys, loudness)
    assert_matches(
        lambda *given: attend_in_blocks(*given, spans, precision, block)[0], inputs, cotangent, wanted, tolerance
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("time", "keys", "size", "loudness", "tolerance"),
    [(35, 53, 21, 1, 1e-5), (2, 37, 16, 1, 1e-5), (23, 5, 4, 100, 1e-4)],
)
def test_the_kernel_matches_float64_for_any_spans_and_unequal_blocks(
    monkeypatch, time, keys, size, loudness, tolerance
):
    monkeypatch.setattr(kernel, "_tiling", lambda query: kernel.Tiling(own=32, visited=16, depth=16, warps=4, stages=1))
    inputs, spans, cotangent, wanted = scattered_example(time, keys, loudness, size)
    assert_matches(lambda *given: FUSED["kernel"](*given, spans), inputs, cotangent, wanted, tolerance)


def causal_example(time):
    """Two spans for each query, as a branch has: its own stretch, and a trunk that is sometimes empty."""
    random, place = np.random.default_rng(0), np.tile(np.arange(time), (2, 1))
    (query, cotangent), (key, value) = random.normal(size=(2, 2, 6, time, 4)), random.normal(size=(2, 2, 2, time, 4))
    start = np.maximum(0, place - [[5], [70]])
    spans = [Span(0 * place, np.minimum(start - 1, 9)), Span(start, place)]
    seen = sum((it.first[..., None] <= place[0]) & (place[0] <= it.last[..., None]) for it in spans) > 0
    return (query, key, value), spans, cotangent, reference(query, key, value, seen, cotangent)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "dtype", "time", "tolerance"),
    [
        (lambda *given: attend_causally(*given, "fp32", 4), np.float32, 37, 1e-5),
        (FUSED["kernel"], np.float32, 133, 1e-5),
        (FUSED["kernel"], jnp.bfloat16, 64, 3e-2),
    ],
    ids=["causal blocks", "kernel", "kernel in bf16"],
)
def test_the_causal_forms_match_float64_with_every_gradient(form, dtype, time, tolerance):
    inputs, spans, cotangent, wanted = causal_example(time)
    assert_matches(lambda *given: form(*given, spans), inputs, cotangent, wanted, tolerance, dtype)


@pytest.mark.parametrize(
    ("precision", "time", "expected"),
    [("bf16", 2, [("cudnn", "bfloat16")]), ("fp32", 2, [("kernel", "float32")]), ("bf16", 1, [])],
)
def test_a_fused_form_runs_for_all_but_a_single_token_and_cudnn_only_in_bf16(monkeypatch, precision, time, expected):
    used = []
    for name in FUSED:
        monkeypatch.setitem(FUSED, name, lambda query, *_, name=name: used.append((name, query.dtype.name)) or query)
    inputs, spans, *_ = causal_example(time)
    jax.eval_shape(lambda *given: attend(*given, spans, precision, True, ("cudnn", "kernel")), *inputs)
    assert used == expected


def test_causal_blocks_have_a_forward_derivative():
    (query, key, value), spans, cotangent, wanted = causal_example(13)
    forward = jax.jit(lambda x: jax.jvp(lambda it: attend_causally(it, key, value, spans, "fp32", 4), [x], [x])[1])
    assert np.vdot(forward(query), cotangent) == pytest.approx(np.vdot(wanted[1], query), rel=1e-4)


def test_keys_that_no_query_of_a_block_sees_are_never_read():
    """A masked NaN would still spoil a product, so this shows that the work for a token stays within its window."""
    time = np.arange(32)[None]
    x = np.ones((1, 1, 32, 4), np.float32)
    spoiled = np.where((time < 8) | (time >= 29), np.nan, 1)[:, None, :, None] * x
    found = attend_in_blocks(x, spoiled, spoiled, [Span(np.maximum(time - 3, 0), time)], "fp32", 4)[0]
    np.testing.assert_allclose(found[0, 0, 12:24], 1, rtol=1e-6)


def test_the_kernel_visits_only_the_blocks_that_a_window_reaches():
    time = np.arange(384)[None]
    x = np.ones((1, 1, 384, 4), np.float32)
    spoiled = np.where((time < 32) | (time >= 320), np.nan, 1)[:, None, :, None] * x
    found, pull = jax.vjp(lambda *it: FUSED["kernel"](*it, [Span(np.maximum(time - 3, 0), time)]), x, spoiled, spoiled)
    to_query, to_key, to_value = pull(x)
    for ours, expected in [(found, 1), (to_query, 0), (to_key, 0), (to_value, 1)]:
        np.testing.assert_allclose(ours[0, 0, 128:192], expected, atol=1e-5)


@pytest.mark.parametrize("held", [np.float32, np.float16])
def test_one_token_reads_a_long_cache_in_either_type(held):
    chance, last = np.random.default_rng(0), np.array([[0], [64], [299]])
    query = chance.normal(size=(3, 6, 1, 8)).astype(np.float32)
    key, value = chance.normal(size=(2, 3, 2, 300, 8)).astype(held)
    found = jax.jit(attend)(query, key, value, [Span(0 * last, last)])
    key, value = (it.astype(np.float64).repeat(3, axis=1) for it in (key, value))
    shares = np.exp(query @ key.swapaxes(2, 3) / 8**0.5) * (np.arange(300) <= last)[:, None, None]
    np.testing.assert_allclose(found, shares @ value / shares.sum(axis=-1, keepdims=True), atol=1e-5)
