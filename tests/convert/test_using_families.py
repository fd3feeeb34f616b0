"""What an imported Qwen or Granite can do here: adapters, chat, the server, evaluation and the kernels."""

import dataclasses

import jax
import numpy as np
import openai
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.models.registry import build_model
from ssmjax.ops.kernels import launching
from ssmjax.settings.schema import Settings
from tests.convert.support import SMALL_GRANITE, SMALL_QWEN3_5, export, make_run
from tests.support import random_params

pytestmark = pytest.mark.slow

MODELS = {
    "granite": SMALL_GRANITE | {"depth": 2, "mixers": ["mamba2", "attention"]},
    "qwen3_5": SMALL_QWEN3_5,
}
ASKED = [{"role": "user", "content": "say cat"}]


@pytest.mark.parametrize("name", MODELS)
def test_an_import_is_tuned_with_adapters_and_then_chats_and_serves(name, chats, tmp_path):
    base = ssmjax.import_hf(export(make_run(tmp_path / "run", MODELS[name]), "hf"), out=tmp_path / "base")
    settings = {"adapter_rank": 4, "steps": 30, "optimizer.learning_rate": 0.02, "batch_size": 3, "precision": "fp32"}
    settings["data.split"] = "end"  # the few kinds of conversation would all fall on one side
    tuned = ssmjax.train("chat", data=chats, out=tmp_path / "tuned", init_from=base, settings=settings).run
    losses = [line["loss"] for line in ssmjax.read_metrics(tuned) if "loss" in line]
    assert losses[-1] < losses[0] - 0.5

    reply = ssmjax.load(tuned).chat(ASKED, temperature=0, max_tokens=6)
    with (
        ssmjax.serve(export(tuned, "hf"), port=0) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        (choice,) = client.chat.completions.create(model="any", messages=ASKED, temperature=0, max_tokens=6).choices
    assert reply and choice.message.content == reply

    (tmp_path / "text.txt").write_text("cat cat dog dog mat mat " * 20)
    before, after = (ssmjax.evaluate(run, data=tmp_path / "text.txt")["loss"] for run in (base, tuned))
    assert after < before


@pytest.mark.numerical
@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_give_the_same_gradients(name, monkeypatch):
    plain = build_model(Settings(MODELS[name], precision="fp32"), 32)
    with_kernels = dataclasses.replace(plain, matrix_kernel=True, fused_attention=("kernel",))
    params, tokens = random_params(plain), np.random.default_rng(0).integers(0, 32, (1, 20))
    launched, run = set(), launching.interpreter.run
    monkeypatch.setattr(launching.interpreter, "run", lambda it, *rest: launched.add(it.__name__) or run(it, *rest))

    def gradients(model):
        found = jax.jit(jax.grad(lambda params: ssmjax.cross_entropy(model(params, tokens)[0], tokens).mean()))(params)
        return arrays.flatten(jax.device_get(found))

    expected, found = gradients(plain), gradients(with_kernels)
    assert launched >= {"attention_to_keys", "gather_gradients"}
    for weight, gradient in expected.items():
        assert gradient.any(), weight
        np.testing.assert_allclose(found[weight], gradient, atol=1e-4 * np.abs(gradient).max() + 1e-7, err_msg=weight)
