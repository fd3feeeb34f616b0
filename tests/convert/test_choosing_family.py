"""Which family a model travels as, what stands in for the weights that it lacks, and what is said if none fits."""

import json

import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.convert.hf.families import fit
from ssmjax.models.registry import build_model
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings
from tests.convert.support import (
    SMALL_GPT,
    SMALL_GRANITE,
    SMALL_LLAMA,
    SMALL_MAMBA,
    SMALL_QWEN2,
    SMALL_QWEN3,
    SMALL_QWEN3_5,
    export,
    logits,
    make_run,
    with_options,
)

HYBRID = SMALL_LLAMA | {"mixers": ["deltanet", "attention"]}
TOKENS = np.random.default_rng(0).integers(0, 256, (1, 9))


@pytest.mark.parametrize("size", ["small", "base"])
@pytest.mark.parametrize(
    ("recipe", "kind"),
    [("hybrid", "qwen3_5_text"), ("deltanet", "qwen3_5_text"), ("mamba2", "mamba2"), ("transformer", "llama")],
)
def test_the_recipes_travel_as_they_come(recipe, size, kind):
    settings = recipes.load_recipe(recipes.read_recipe(f"{recipe}-{size}"), {})
    assert fit(build_model(settings, 256)).family.model_type == kind


@pytest.mark.parametrize(
    ("model", "obstacle", "change", "kind"),
    [
        (HYBRID, "attention.query_key_norm=false", "attention.query_key_norm=true", "qwen3_5_text"),
        (
            with_options(SMALL_QWEN3_5, negative_eigenvalues=True),
            "eigenvalues=true",
            "eigenvalues=false",
            "qwen3_5_text",
        ),
        (with_options(SMALL_GRANITE, window=4), "attention.window=4", "attention.window=0", "granitemoehybrid"),
        (with_options(SMALL_GRANITE, rope_share=0.4), "rope_share=0.4", "rope_share=1.0", "granitemoehybrid"),
        (with_options(SMALL_LLAMA, window=4, sinks=2), "sinks=2", "sinks=0", "mistral"),
        (SMALL_QWEN3 | {"logits_divisor": 2.0}, "model.logits_divisor=2.0", "model.logits_divisor=1.0", "qwen3"),
        (with_options(SMALL_GPT, key_value_heads=1), "key_value_heads=1", "key_value_heads=0", "gpt2"),
    ],
)
def test_a_misfit_is_told_the_setting_in_its_way_and_a_value_that_travels(model, obstacle, change, kind):
    settings = Settings(model, precision="fp32")
    family, reason, remedy = fit(build_model(settings, 256))
    assert family is None and obstacle in reason and change in remedy and kind in remedy
    name, value = remedy.split()[2].rstrip(",").split("=")
    changed = recipes.change(settings, {name: json.loads(value)})
    assert fit(build_model(changed, 256)).family.model_type == kind


@pytest.mark.parametrize(
    ("model", "words"),
    [(HYBRID, "query_key_norm=true, it would travel"), (HYBRID | {"mixers": ["kda"]}, "deltanet with attention")],
)
def test_a_refused_export_says_why_and_writes_nothing(model, words, cli, tmp_path):
    run = make_run(tmp_path / "run", model)
    said = " ".join(cli("export", run, "--format", "hf", "--out", tmp_path / "out", status=2).err.split())
    assert words in said and "--format safetensors" in said
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize(
    "model",
    [
        with_options(HYBRID, query_key_norm=True),
        SMALL_MAMBA | {"mixers": ["mamba2", "attention"]},
        SMALL_LLAMA | {"without_mlp": ["attention"]},
    ],
    ids=["gate", "some MLPs", "all MLPs"],
)
def test_weights_of_zeros_stand_in_for_what_a_model_lacks(model, tmp_path):
    run = make_run(tmp_path / "run", model)
    folder = export(run, "hf")
    assert arrays.count(ssmjax.load(folder).params) > arrays.count(ssmjax.load(run).params)
    np.testing.assert_allclose(logits(folder, TOKENS), logits(run, TOKENS), atol=1e-5)


def test_a_model_without_attention_gets_an_idle_block_and_comes_back_without_it(tmp_path):
    run = make_run(tmp_path / "run", with_options(SMALL_MAMBA, window=3) | {"without_mlp": []})
    folder = export(run, "hf")
    assert json.loads((folder / "config.json").read_text())["layer_types"] == ["mamba", "mamba", "attention"]
    back = ssmjax.load(folder)
    assert back.model.context_limit() is None
    assert arrays.digest(back.params) == arrays.digest(ssmjax.load(run).params)


def test_a_qwen2_whose_tokenizer_transformers_would_replace_is_warned(cli, tmp_path):
    run = make_run(tmp_path / "run", SMALL_QWEN2)
    assert "PreTrainedTokenizerFast" in cli("export", run, "--format", "hf", "--out", tmp_path / "out").err
