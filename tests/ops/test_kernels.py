"""The kernels inside the models. `test_exclusive.py` checks their numbers against float64."""

import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from ssmjax.models.modern import Modern
from ssmjax.models.registry import build_model, model_settings
from ssmjax.objectives.registry import build_objective
from ssmjax.ops import attention
from ssmjax.settings import recipes
from ssmjax.training.optimizers import build_optimizer
from ssmjax.training.step import StepInput, TrainState, build_step
from tests.jaxprs import equations
from tests.support import SMALL_DLM, SMALL_SSM, random_params

pytestmark = pytest.mark.numerical

RECIPES = {"ssm-tiny": SMALL_SSM | {"model.width": 48, "model.heads": 2, "rematerialize": True}, "dlm": SMALL_DLM}
TOKENS = np.random.default_rng(0).integers(32, size=(3, 12), dtype=np.int32)


def built(recipe, scan, stages=()):
    settings = recipes.load_recipe(recipe, RECIPES[recipe] | {"scan": scan}, stages)
    return settings, build_model(settings, 32)


# The latent stage runs the frozen base forward, and its own scan both ways.
@pytest.mark.parametrize(("recipe", "stage"), [("ssm-tiny", "pretrain"), ("dlm", "latent")])
@pytest.mark.slow
def test_the_training_step_lowers_for_a_tpu_with_the_kernel_in_it(monkeypatch, recipe, stage):
    settings, model = built(recipe, "kernel", [stage])
    (stage,) = settings.stages
    optimizer, weights = build_optimizer(stage.optimizer, model), random_params(model)
    step = build_step(model, build_objective(stage), lambda rates: optimizer, stage.optimizer)
    params = {name: weights.pop(name) for name in (["latent"] if recipe == "dlm" else list(weights))}
    state = TrainState(params, jax.eval_shape(optimizer.init, params), None)
    batch = {"tokens": TOKENS[None], "mask": np.ones((1, *TOKENS.shape), bool)}
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))):
        traced = jax.jit(step).trace(state, weights, StepInput(batch, np.zeros((1, 2), np.uint32), 1.0))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    calls = [line for line in text.splitlines() if "tpu_custom_call" in line]
    assert all(any(f"scan_{direction}" in call for call in calls) for direction in ("forward", "backward"))
    assert "stablehlo.while" not in text  # only a CPU loops over recomputed blocks


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_gives_the_same_logits_and_state_with_either_scan(recipe):
    options = {"resets": TOKENS < 6, "lengths": np.array([12, 5, 1])}
    results, stored = {}, {}
    for scan in ("auto", "kernel"):
        settings, model = built(recipe, scan)
        traced = jax.jit(model.__call__).trace(params := random_params(model), TOKENS, **options)
        assert bool(equations(traced.jaxpr, "pure_callback")) == (scan == "kernel")
        results[scan] = jax.tree.leaves(traced.lower().compile()(params, TOKENS, **options))
        stored[scan] = model_settings(settings, model)
    assert stored["auto"] == stored["kernel"]
    for ours, theirs in zip(results["kernel"], results["auto"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("marks", ["none", "resets", "lengths"])
@pytest.mark.slow
def test_fused_attention_gives_the_same_logits_and_cudnn_gets_only_causal_masks(monkeypatch, marks):
    model = Modern(vocabulary_size=32, depth=1, width=16, heads=2, context=96, precision="bf16")
    tokens, params, used = np.tile(TOKENS, 6), random_params(model), []
    options = {"none": {}, "resets": {"resets": tokens < 2}, "lengths": {"lengths": np.array([72, 5, 70])}}[marks]
    plain = jax.jit(model.__call__)(params, tokens, **options)[0]

    def cudnn(query, key, value, spans):
        used.append("cudnn")
        return jax.nn.dot_product_attention(
            *(it.swapaxes(1, 2) for it in (query, key, value)), is_causal=True
        ).swapaxes(1, 2)

    monkeypatch.setitem(attention.FUSED, "cudnn", cudnn)
    traced = jax.jit(dataclasses.replace(model, fused_attention=("cudnn", "kernel")).__call__).trace(
        params, tokens, **options
    )
    assert (bool(used), bool(equations(traced.jaxpr, "pure_callback"))) == (marks != "resets", marks == "resets")
    real = np.arange(72) < options.get("lengths", np.full(3, 72))[:, None]
    fused = traced.lower().compile()(params, tokens, **options)[0]
    np.testing.assert_allclose(fused[real], plain[real], atol=0.03 * np.abs(plain).max())


@pytest.mark.thorough
@pytest.mark.parametrize("mask", ["window", "cache", "window and cache"])
def test_the_attention_kernel_runs_in_float32_on_a_short_input_with_plain_attentions_logits(mask):
    options = {"key_value_heads": 1, "window": 5 if "window" in mask else 0}
    model = Modern(vocabulary_size=32, depth=1, width=12, heads=2, context=32, mixer_options=options)
    params = random_params(model)
    state = jax.jit(model.__call__)(params, TOKENS[:, :7])[1] if "cache" in mask else None
    plain = jax.jit(model.__call__)(params, TOKENS, state)[0]
    traced = jax.jit(dataclasses.replace(model, fused_attention=("kernel",)).__call__).trace(params, TOKENS, state)
    assert equations(traced.jaxpr, "pure_callback")
    np.testing.assert_allclose(traced.lower().compile()(params, TOKENS, state)[0], plain, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_each_of_two_devices_runs_the_kernels_on_its_own_rows():
    program = """
import jax, numpy as np
from ssmjax.hardware.mesh import Placement
from ssmjax.ops.attention import Span, attend
from ssmjax.ops.exclusive import exclusive_scan
from ssmjax.ops.kernels.scan import fused_scan

x = np.random.default_rng(0).uniform(size=(4, 4, 5, 6)).astype(np.float32)
last = np.tile(np.arange(5), (4, 1))
spans = [Span(np.maximum(0, last - np.arange(4)[:, None]), last)]
placement = Placement(4, "data")
for fused, plain in [
    (lambda x: fused_scan(x[0], x, x), lambda x: exclusive_scan(x[0], x, x, None)),
    (lambda x: attend(x, x, x, spans, fused=["kernel"]), lambda x: attend(x, x, x, spans)),
]:
    with placement.splitting_rows():
        traced = jax.jit(jax.grad(lambda x: (fused(x) ** 2).sum()), in_shardings=placement.everywhere).trace(x)
    assert "shard_map" in str(traced.jaxpr)
    expected = jax.grad(lambda x: (plain(x) ** 2).sum())(x)
    np.testing.assert_allclose(traced.lower().compile()(x), expected, rtol=1e-4, atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, check=True)
