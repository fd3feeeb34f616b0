"""A run's adapters in PEFT's format."""

import dataclasses
import json
import warnings

import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.models.adapters import ADAPTERS, adapter_plan
from ssmjax.models.storage import large_matrices
from ssmjax.runs.folder import RunFolder, describe_run
from tests.convert.support import (
    SMALL_GPT,
    SMALL_GRANITE,
    SMALL_LLAMA,
    SMALL_MAMBA,
    SMALL_QWEN2,
    SMALL_QWEN3_5,
    edit_json,
    export,
    logits,
    make_run,
    with_options,
)
from tests.support import SMALL

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 10))
MODELS = {
    "gpt2": SMALL_GPT,
    "mamba2": SMALL_MAMBA,
    "qwen2": SMALL_QWEN2 | {"tied": False},
    "granite": SMALL_GRANITE,
    "qwen3.5": SMALL_QWEN3_5,
    "qwen3.5 without a gate": with_options(SMALL_QWEN3_5, output_gate=False),
}


def with_adapters(base, leaving_out=()):
    """A run of the same weights, with random adapters as large as the weights."""
    trained, chance = ssmjax.load(base), np.random.default_rng(1)
    matrices = {name: it for name, it in large_matrices(trained.model).items() if name not in leaving_out}
    plan = arrays.flatten(adapter_plan(matrices, 3))
    factors = {name: 0.2 * chance.standard_normal(it.shape, np.float32) for name, it in plan.items()}
    folder = RunFolder(base.with_name("adapted"))
    with folder.claim():
        manifest = describe_run("test", trained.settings, {}, {}, {})
        weights = trained.params | {ADAPTERS: arrays.unflatten(factors)}
        folder.create(manifest, trained.settings, trained.tokenizer, weights)
    return folder.path


def their_logits(model):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor(TOKENS), use_cache=False).logits.numpy()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A base as transformers saves it, and a run with adapters on that."""
    base = make_run(tmp_path_factory.mktemp("peft") / "base", with_options(SMALL_LLAMA, key_value_heads=2))
    return export(base, "hf"), with_adapters(base)


@pytest.mark.peers
@pytest.mark.parametrize("name", MODELS)
def test_peft_computes_what_the_run_does_before_and_after_its_merge(name, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = make_run(tmp_path / "base", MODELS[name])
    run, saved = with_adapters(base, leaving_out=["block_1.gate"]), export(base, "hf")
    ssmjax.export(run, format="peft", out=tmp_path / "adapter", base=saved)
    expected, plain = logits(run, TOKENS), AutoModelForCausalLM.from_pretrained(saved)
    assert np.abs(their_logits(plain) - expected).max() > 0.1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tied weights
        model = PeftModel.from_pretrained(plain, tmp_path / "adapter")
        np.testing.assert_allclose(their_logits(model), expected, atol=1e-4, rtol=0)
        np.testing.assert_allclose(their_logits(model.merge_and_unload()), expected, atol=1e-4, rtol=0)


@pytest.mark.peers
def test_transformers_opens_trained_adapters_with_the_weights_beside_them(llama, corpus, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    settings = SMALL | {"steps": 4, "adapter_rank": 2, "optimizer": "adamw", "optimizer.learning_rate": 0.1}
    run = ssmjax.train("transformer-small", data=corpus, out=tmp_path / "run", init_from=llama[0], settings=settings)
    saved, expected = export(run.run, "peft"), logits(run.run, TOKENS)
    assert np.abs(logits(llama[0], TOKENS) - expected).max() > 0.01
    np.testing.assert_allclose(their_logits(AutoModelForCausalLM.from_pretrained(saved)), expected, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(saved).encode("a") == [97]


@pytest.mark.parametrize("names_its_base", [False, True])
def test_an_export_opens_here_with_the_runs_weights(cli, llama, names_its_base, tmp_path):
    base, run = llama
    cli("export", run, "--format", "peft", "--out", tmp_path, *["--base", base] * names_its_base)
    assert (tmp_path / "model.safetensors").exists() != names_its_base
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 3
    found = arrays.flatten(ssmjax.load(tmp_path).params)
    for name, weight in arrays.flatten(ssmjax.load(run).params).items():
        np.testing.assert_allclose(found[name], weight, atol=1e-6)


def test_a_base_with_other_weights_or_settings_is_refused(llama, tmp_path):
    base, run = llama
    ssmjax.export(run, format="hf", out=tmp_path / "merged")
    ssmjax.export(base, format="hf", out=tmp_path / "turned")
    edit_json(tmp_path / "turned/config.json", rope_theta=50.0)
    for other, cause in {"merged": "embed_tokens", "turned": "rope_theta"}.items():
        with pytest.raises(ssmjax.UserError, match=f"not trained on .*: its .*{cause}.* differs"):
            ssmjax.export(run, format="peft", out=tmp_path / "adapter", base=tmp_path / other)
    assert not (tmp_path / "adapter").exists()


def test_weights_without_adapters_and_options_of_other_formats_are_refused(llama, tmp_path):
    base, run = llama
    for source, options, message in [
        (base, {"format": "peft"}, "has no adapters"),
        (base.with_name("base"), {"format": "peft"}, "has no adapters"),
        (dataclasses.replace(ssmjax.load(run)), {"format": "peft"}, "has no adapters"),
        (run, {"format": "hf", "base": base}, "Leave --base out"),
        (run, {"format": "peft", "dtype": "bf16"}, "Leave --dtype out"),
    ]:
        with pytest.raises(ssmjax.UserError, match=message):
            ssmjax.export(source, out=tmp_path / "out", **options)
