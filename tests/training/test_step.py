import jax
import numpy as np
import optax
import pytest

from ssmjax import arrays
from ssmjax.models.dlm.model import DLM
from ssmjax.objectives.language import NextToken
from ssmjax.settings.schema import OptimizerSettings, ScheduleSettings
from ssmjax.training.optimizers import Rates, build_optimizer, orthogonalize_all
from ssmjax.training.schedules import learning_rate_factor
from ssmjax.training.step import StepInput, TrainState, build_step
from tests.support import random_params

pytestmark = pytest.mark.numerical
MODEL = DLM(vocabulary_size=11, width=10, rank=3)
PARAMS = random_params(MODEL)
BASE = {"base": PARAMS["base"]}
TOKENS = np.random.default_rng(0).integers(11, size=(8, 9))
MASK = np.arange(9) < np.array([9, 2, 3, 9, 1, 1, 5, 7])[:, None]


def one_step(pieces=1, manifold=PARAMS["manifold"], **settings):
    """Gradient descent at rate 1, so that the update is the gradient."""
    optimizer = optax.sgd(1.0, momentum=0.9)
    step = jax.jit(build_step(MODEL, NextToken(), lambda rates: optimizer, OptimizerSettings(**settings)))
    batch = {"tokens": TOKENS.reshape(pieces, -1, 9), "mask": MASK.reshape(pieces, -1, 9)}
    inputs = StepInput(batch, np.zeros((pieces, 2), np.uint32), Rates.of(OptimizerSettings()))
    return step(TrainState(BASE, optimizer.init(BASE), None), {"manifold": manifold}, inputs)


def assert_close(ours, theirs, tolerance=1e-6):
    jax.tree.map(lambda left, right: np.testing.assert_allclose(left, right, atol=tolerance), ours, theirs)


@pytest.mark.thorough
def test_accumulation_with_unequal_masks_is_one_batch():
    assert_close(one_step(pieces=4), one_step(pieces=1))


@pytest.mark.thorough
def test_clipping_bounds_the_update_and_reports_the_norm_before():
    (_, free), (state, metrics) = one_step(), one_step(clip=0.01)
    assert optax.tree.norm(optax.tree.sub(state.params, BASE)) == pytest.approx(0.01, rel=1e-3)
    assert metrics["gradient_norm"] == pytest.approx(free["gradient_norm"])
    assert metrics["clipped"] and not free["clipped"] and not free["skipped"]


@pytest.mark.parametrize("cause", [{"skip_above": 0.01}, {"manifold": {"embeddings": np.full((11, 10), np.nan)}}])
def test_a_spike_or_a_nan_changes_nothing(cause):
    state, metrics = one_step(**cause)
    assert metrics["skipped"]
    assert arrays.digest(jax.device_get(state.params)) == arrays.digest(BASE)
    assert optax.tree.norm(state.optimizer) == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muons_direction_is_near_the_polar_factor_from_an_svd(precision):
    chance = np.random.default_rng(0)
    shapes = {"a": (6, 20), "b": (20, 6), "c": (6, 20), "d": (4, 8)}
    gradients = {name: 1e-4 * chance.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    gradients["c"][:3] *= 0.05
    degenerate = {"rank one": np.ones((6, 20), np.float32), "zero": np.zeros((6, 20), np.float32)}
    actual = jax.jit(orthogonalize_all, static_argnums=1)(gradients | degenerate, precision)
    for name, gradient in gradients.items():
        left, _, right = np.linalg.svd(gradient.astype(float), full_matrices=False)
        assert (
            np.linalg.norm(actual[name] / max(1, gradient.shape[1] / gradient.shape[0]) ** 0.5 - left @ right, ord=2)
            < 0.2
        )
    assert 0.8 < np.linalg.norm(actual["rank one"], ord=2) / (20 / 6) ** 0.5 < 1.2
    assert not actual["zero"].any()


def test_muon_leaves_tables_and_vectors_to_adam():
    optimizer = build_optimizer(OptimizerSettings("muon", learning_rate=1.0, adam_learning_rate=0.5), MODEL)
    updates, _ = jax.jit(optimizer.update)(BASE, optimizer.init(BASE), BASE)
    by_adam = {name for name, update in updates["base"].items() if np.allclose(np.abs(update), 0.5, atol=1e-3)}
    assert by_adam == {"a", "vw", "vb", "rw", "rb"}


def test_adamw_matches_optax_and_decays_only_matrices():
    ours = build_optimizer(OptimizerSettings("adamw", learning_rate=0.1, weight_decay=0.3), MODEL)
    theirs = optax.adamw(0.1, weight_decay=0.3, mask=jax.tree.map(lambda x: x.ndim == 2, BASE))
    assert_close(*(jax.jit(it.update)(BASE, it.init(BASE), BASE)[0] for it in (ours, theirs)))


def test_schedules():
    def factors(*settings, **named):
        return [learning_rate_factor(ScheduleSettings(*settings, **named), step, 10) for step in range(1, 11)]

    assert factors("constant", 2) == [0.5] + [1] * 9
    assert factors("wsd", 2, decay_fraction=0.4) == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    cosine = optax.cosine_decay_schedule(1.0, 8, alpha=0.1)
    assert factors("cosine", 2, final_factor=0.1)[2:] == pytest.approx([float(cosine(n)) for n in range(8)], rel=1e-5)


@pytest.mark.parametrize("rate", [0.0, 0.7])
def test_adam_weight_decay_needs_no_adam_learning_rate(rate):
    ours = build_optimizer(OptimizerSettings("adamw", 0.1, weight_decay=0.3, adam_weight_decay=rate), MODEL)
    updates = ours.update(BASE, ours.init(BASE), BASE)[0]["base"]
    for name, decay in {"bu": 0.3, "vw": rate, "vb": 0}.items():
        theirs, x = optax.adamw(0.1, weight_decay=decay), BASE["base"][name]
        assert_close(updates[name], theirs.update(x, theirs.init(x), x)[0])
