"""The families and GGUF without their programs: round trips, special tokens and refusals."""

import json
import shutil
import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ssmjax
from ssmjax import arrays
from ssmjax.convert.hf.families import FAMILIES
from ssmjax.data.corpus import load_corpus
from ssmjax.data.tokenizers import load_tokenizer, named_tokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.inference.sampling import Row, Sampling
from ssmjax.reporting import Reporter
from ssmjax.serving.completion_request import CompletionRequest
from ssmjax.settings.schema import DataSettings
from tests.convert.support import (
    LLAMA_3,
    MAMBA_OPTIONS,
    SMALL_GRANITE,
    SMALL_LLAMA,
    SMALL_MAMBA,
    SMALL_QWEN2,
    SMALL_QWEN3,
    SMALL_QWEN3_5,
    edit_json,
    export,
    make_run,
    sentence_pieces,
)
from tests.support import SMALL

MODELS = {
    "llama": SMALL_LLAMA | {"mixer_options": LLAMA_3},
    "mistral": SMALL_LLAMA | {"tied": False, "mixer_options": {"window": 5}},
    "mamba2": SMALL_MAMBA | {"mixer_options": MAMBA_OPTIONS | {"groups": 2}},
    "qwen2": SMALL_QWEN2,
    "qwen3": SMALL_QWEN3,
    "granitemoehybrid": SMALL_GRANITE,
    "qwen3_5_text": SMALL_QWEN3_5,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name, model in MODELS.items():
        export(make_run(folder / name, model, sentence_pieces()), "hf")
    return folder


@pytest.fixture(autouse=True)
def here(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in MODELS:
        shutil.copytree(runs / f"{name}-hf", name)


@pytest.fixture
def published():
    """A Llama with a start token and three end tokens."""
    Path("llama/ssmjax_tokenizer.json").unlink()
    Path("llama/tokenizer.json").write_text(sentence_pieces().definition)
    edit_json(Path("llama/config.json"), eos_token_id=[7, 2])
    Path("llama/generation_config.json").write_text(json.dumps({"eos_token_id": [9, 2, 10**6]}))
    return ssmjax.import_hf("llama", out="published")


def as_stored_by(name, params):
    """Qwen3.5 stores most gains less 1, which can round away the last bit of one that is below 0.5."""
    weights = arrays.flatten(params)
    return arrays.unflatten(
        weights | {it: weights[it] - 1 + 1 for it in weights if it.endswith(FAMILIES[name].less_one)}
    )


@pytest.mark.parametrize("name", MODELS)
def test_an_export_opens_as_it_is_and_imports(runs, name):
    before = ssmjax.load(runs / name)
    assert json.loads(Path(name, "config.json").read_text())["model_type"] == name
    for after in (ssmjax.load(name), ssmjax.load(ssmjax.import_hf(name, out="run"))):
        assert arrays.digest(after.params) == arrays.digest(as_stored_by(name, before.params))
        assert after.model.mixer_options.items() >= before.model.mixer_options.items()
        assert after.tokenizer.fingerprint == before.tokenizer.fingerprint


@pytest.mark.parametrize("shift", [0, 1])
def test_a_saved_head_is_tied_only_if_it_is_the_token_table(shift):
    tensors = load_file("llama/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + shift
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    save_file(tensors, "llama/model.safetensors")
    assert ssmjax.load("llama").model.tied == (shift == 0)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": "gemma"}, "model_type 'gemma'"),
        ("llama", {"model_type": ["llama"]}, "model_type"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling"),
        ("llama", {"num_key_value_heads": 3}, "key_value_heads is 3"),
        ("mistral", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("mamba2", {"use_bias": True}, "use_bias"),
        ("mamba2", {"time_step_limit": [0, 1]}, "time_step_limit"),
        ("mamba2", {"state_size": "many"}, "state_size"),
        ("mamba2", {"conv_kernel": 10**30}, "conv_kernel"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"model_type": "qwen3_moe", "num_experts": 128}, r"mixture of experts \(num_experts is 128"),
        ("qwen3", {"model_type": "qwen3_5_moe", "text_config": {"num_experts": 256}}, "mixture of experts"),
        ("granitemoehybrid", {"num_local_experts": 64}, r"mixture of experts \(num_local_experts is 64"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "1 layer_types for 3 layers"),
        ("granitemoehybrid", {"mamba_n_heads": 0}, "mamba_n_heads"),
        ("granitemoehybrid", {"attention_multiplier": 0}, "attention_multiplier"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "key_heads is 4"),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": 0.4}}, "pairs of channels"),
    ],
)
def test_what_we_lack_is_named_before_weights_are_fetched(name, change, message, monkeypatch):
    fetched = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file: fetched.append(file) or f"{name}/{file}")
    edit_json(Path(name, "config.json"), **change)
    with pytest.raises(ssmjax.UserError, match=message):
        ssmjax.import_hf("owner/model", out="run")
    assert fetched == ["config.json"]
    assert not Path("run").exists()


def test_sizes_that_do_not_fit_the_file_are_named():
    edit_json(Path("llama/config.json"), num_key_value_heads=4)
    with pytest.raises(
        ssmjax.UserError, match=r"k_proj.weight has the shape \[16, 24\], but the model needs \[32, 24\]"
    ):
        ssmjax.load("llama")


@pytest.mark.slow
def test_start_and_end_tokens_survive_training_and_exports(published, corpus):
    # This leaves the same vocabulary, without those tokens, in the cache.
    load_corpus(DataSettings(paths=(str(corpus),)), Reporter(), sentence_pieces())
    settings = SMALL | {"steps": 1, "train": ["head"]}
    tuned = ssmjax.train("transformer-small", data=corpus, out="tuned", init_from=published, settings=settings).run
    for source in (published, tuned, export(tuned), export(tuned, "hf")):
        tokenizer = ssmjax.load(source).tokenizer
        assert (tokenizer.prompt_start, tokenizer.endings) == ((1,), (2, 7, 9))
    fields = gguf.GGUFReader(export(tuned, "gguf")).fields
    names = ("add_bos_token", "bos_token_id", "eos_token_id", "eot_token_id", "eom_token_id")
    assert [fields[f"tokenizer.ggml.{name}"].contents() for name in names] == [True, 1, 2, 7, 9]


def test_a_text_prompt_gets_the_start_token_and_any_end_token_stops_its_reply(published):
    tokenizer = ssmjax.load(published).tokenizer
    ids = tokenizer.encode("the cat").tolist()
    for ending in (2, 7, 9):
        row = Row(tokenizer, "the cat", Sampling(), np.random.default_rng(0))
        assert row.window == [1, *ids]
        assert row.text.push(np.array([*ids, ending, *ids])) == " the cat" and row.text.stopped
    for body, window in [
        ({"prompt": "the cat"}, [1, *ids]),
        ({"prompt": "the cat", "add_special_tokens": True}, [1, *ids]),
        ({"prompt": "the cat", "add_special_tokens": False}, ids),
        ({"prompt": ids}, ids),
        ({"prompt": ""}, [1]),
    ]:
        assert CompletionRequest.parse(body, tokenizer).rows[0].window == window


@pytest.mark.parametrize(("saved_as", "on_a_card"), [("bfloat16", "bf16"), ("float16", "fp32"), ("float32", "fp32")])
def test_only_weights_in_bf16_compute_in_it_and_only_on_a_card(saved_as, on_a_card, monkeypatch):
    file = "llama/model.safetensors"
    save_file({name: it.astype(saved_as) for name, it in load_file(file).items()}, file)
    sources = [ssmjax.import_hf("llama", out="run"), "llama"]
    monkeypatch.delenv("SSMJAX_PRECISION", raising=False)
    monkeypatch.setattr("ssmjax.hardware.devices.has_native_bf16", lambda: True)
    assert {ssmjax.load(it).model.precision for it in sources} == {"fp32"}
    monkeypatch.setattr("ssmjax.api.load.on_cpu", lambda: False)
    assert {ssmjax.load(it).model.precision for it in sources} == {on_a_card}
    assert {ssmjax.load(it, precision="fp32").model.precision for it in sources} == {"fp32"}


def test_a_damaged_start_token_is_refused(published):
    edit_json(published / "tokenizer/ssmjax_tokenizer.json", prompt_start=[10**6])
    with pytest.raises(ssmjax.UserError, match=r"damaged.*prompt_start"):
        load_tokenizer(published / "tokenizer")


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_told_which_recipe_does(cli):
    run = make_run(Path("alone/run"), {"name": "ssm", "depth": 1, "width": 16, "ngram_rows": 8})
    for format in ("hf", "gguf"):
        said = cli("export", run, "--format", format, "--out", "alone/out", status=2).err
        assert "SSM" in said and "mamba2-small, transformer-small or gpt-nano" in said
    assert list(run.parent.iterdir()) == [run]


def test_gguf_overwrites_nothing_and_names_its_package(cli, monkeypatch):
    command = ("export", "mamba2", "--format", "gguf", "--out")
    assert cli(*command, "new/model.gguf").out == "new/model.gguf\n"
    content = Path("new/model.gguf").read_bytes()
    assert content.startswith(b"GGUF")
    for taken in ("new/model.gguf", "new"):
        assert "left alone" in cli(*command, taken, status=2).err
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in cli(*command, "new/other.gguf", status=2).err
    assert [file.read_bytes() for file in Path("new").iterdir()] == [content]


def test_a_tokenizer_that_llama_cpp_would_misread_is_refused_and_bare_ids_are_noted(cli):
    lower = json.loads(sentence_pieces().definition) | {"normalizer": {"type": "Lowercase"}}
    make_run(Path("lower"), SMALL_LLAMA, SubwordTokenizer("lower", json.dumps(lower)))
    assert "splits text" in cli("export", "lower", "--format", "gguf", "--out", "a.gguf", status=2).err
    make_run(Path("ids"), SMALL_LLAMA, named_tokenizer("ids:50"))
    assert "has no text" in cli("export", "ids", "--format", "gguf", "--out", "b.gguf").err
