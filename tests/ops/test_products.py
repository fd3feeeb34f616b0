import jax
import numpy as np
import pytest

from ssmjax.ops.losses import cross_entropy, mean
from ssmjax.ops.products import product
from ssmjax.ops.sinkhorn import sinkhorn
from ssmjax.training.optimizers import orthogonalize_all
from tests.jaxprs import equations

pytestmark = pytest.mark.numerical
CHANCE = np.random.default_rng(0)
X, WEIGHT, COTANGENT = (CHANCE.standard_normal(s, np.float32) for s in [(2, 5, 12), (12, 7), (2, 5, 7)])


def with_gradients(precision):
    result, pull = jax.vjp(lambda x, weight: product(x, weight, precision), X, WEIGHT)
    return result, *pull(COTANGENT)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.06)])
def test_product_and_its_gradients(precision, tolerance):
    x = X.astype(float)
    expected = (x @ WEIGHT, COTANGENT.astype(float) @ WEIGHT.T, np.einsum("bti,bto->io", x, COTANGENT))
    for ours, theirs in zip(with_gradients(precision), expected, strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


def test_all_three_products_take_bf16_operands():
    products = equations(jax.make_jaxpr(lambda: with_gradients("bf16"))(), "dot_general")
    assert [{str(x.aval.dtype) for x in it.invars} for it in products] == [{"bfloat16"}] * 3


def test_cross_entropy_matches_float64():
    targets = CHANCE.integers(12, size=(2, 5))
    probabilities = np.exp(30.0 * X.astype(float))
    probabilities /= probabilities.sum(-1, keepdims=True)
    expected = -np.log(np.take_along_axis(probabilities, targets[..., None], -1))[..., 0]
    np.testing.assert_allclose(cross_entropy(30 * X, targets), expected, atol=1e-4)


def test_mean_ignores_what_is_masked():
    result = mean(np.array([1, np.nan, 3], np.float32), np.array([True, False, True]))
    assert (result.value, result.weight) == (2, 2)


def test_sinkhorn_gives_each_class_its_share():
    shares = np.array([0.5, 0.3, 0.2, 0.0], np.float32)
    scores = CHANCE.standard_normal((50, 4), np.float32) + np.array([0, 0, 3, 3], np.float32)
    assignments = sinkhorn(scores, shares, iterations=30)
    np.testing.assert_allclose(assignments.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(assignments.mean(0), shares, atol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(63, 65, 16), (256, 384, 128), (256, 128, 65)], ids=str)
def test_bf16_gradients_and_muon_run_whichever_way_a_weight_is_turned(shape):
    """XLA's CPU compiler can fold a transposition into a bf16 product that its runtime then refuses."""
    random = np.random.default_rng(0)
    x, weight = random.normal(size=shape[:2]).astype("f"), random.normal(size=shape[1:]).astype("f")

    def results(precision, x, weight):
        to_x, to_weight = jax.grad(lambda x, w: (product(x.T, w.T, precision) ** 2).sum(), (0, 1))(x.T, weight.T)
        return to_x, to_weight, *orthogonalize_all([weight], precision)

    for exact, rounded in zip(
        *(jax.jit(results, static_argnums=0)(it, x, weight) for it in ("fp32", "bf16")), strict=True
    ):
        assert np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
