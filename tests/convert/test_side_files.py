"""The files beside a model's weights are honoured, or refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ssmjax
from ssmjax.convert.hf import families
from ssmjax.data.chat import prompt_ids, read_messages
from ssmjax.data.corpus import load_corpus
from ssmjax.data.tokenizers import load_tokenizer, named_tokenizer
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import DataSettings
from tests.convert.support import (
    SMALL_LLAMA,
    edit_json,
    export,
    publish,
    sentence_pieces,
    write_files,
)
from tests.support import SMALL

PIECES = 273  # the size of `sentence_pieces`
SAMPLING = {"do_sample": True, "temperature": 0.3, "top_p": 0.9, "repetition_penalty": 2.0, "max_length": 64}
LORA = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["o_proj"], "base_model_name_or_path": "model"}
ADAPTED = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("published"), SMALL_LLAMA | {"vocabulary_size": PIECES + 2})


@pytest.fixture
def model(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(published, "model"))


def test_the_tokenizers_own_end_token_ends_a_reply_too(model):
    chat = with_tokens(sentence_pieces(), ["<|im_end|>"], special=True)
    write_files(model, {"tokenizer.json": chat.definition, "tokenizer_config.json": {"eos_token": "<|im_end|>"}})
    assert ssmjax.load(model).tokenizer.endings == (2, PIECES)


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens.json": {"<jar>": PIECES, "</jar>": PIECES + 1}},
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {PIECES: {"content": "<jar>"}, PIECES + 1: {"content": "</jar>"}}
            }
        },
    ],
)
def test_added_tokens_are_read_and_exported(model, files):
    write_files(model, files)
    for source in (model, export(model, "hf")):
        assert ssmjax.load(source).tokenizer.encode("<jar>a</jar>").tolist() == [PIECES, 260, PIECES + 1]


def test_a_token_without_weights_and_an_unknown_option_are_named(model, cli):
    write_files(model, {"added_tokens.json": {"[PAD]": PIECES + 2}, "tokenizer_config.json": {"do_shout": True}})
    said = cli("import", "hf", model, "--out", "run").err
    assert "[PAD]" in said and "do_shout" in said


@pytest.mark.parametrize(("legacy", "after"), [(False, [260]), (True, [259, 260])])
def test_only_a_legacy_llama_puts_a_space_after_a_special_token(model, legacy, after):
    options = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    write_files(
        model, {"tokenizer_config.json": options, "chat_template.jinja": "{{ eos_token + messages[0].content }}"}
    )
    messages = read_messages([{"role": "user", "content": "a"}])
    assert prompt_ids(ssmjax.load(model).tokenizer, messages).tolist() == [2, *after]


def test_the_tokens_of_special_tokens_map_reach_the_template(model):
    names = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    write_files(model, {"special_tokens_map.json": names, "chat_template.jinja": "{{ bos_token }}"})
    for source in (model, export(model, "hf")):
        assert ssmjax.load(source).tokenizer.chat_template.tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_an_end_token_that_is_only_the_class_default_ends_nothing(model):
    definition = json.loads(sentence_pieces(None).definition)
    vocabulary = definition["model"]["vocab"]
    vocabulary["</s>"], vocabulary["é"] = vocabulary["é"], vocabulary["</s>"]
    definition["added_tokens"][2]["id"] = vocabulary["</s>"]
    write_files(model, {"tokenizer.json": definition})
    assert json.loads((model / "config.json").read_text())["eos_token_id"] == vocabulary["é"] == 2
    assert ssmjax.load(model).tokenizer.endings == (vocabulary["</s>"],)


def documents(tokenizer, *texts, **settings):
    Path("notes.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    corpus = load_corpus(DataSettings(paths=("notes.jsonl",), validation_fraction=0, **settings), Reporter(), tokenizer)
    return corpus.train.tolist()


def test_a_document_starts_as_a_prompt_does(model):
    run = ssmjax.import_hf(model, out="run")
    tokenizer = ssmjax.load(export(run, "hf")).tokenizer
    assert named_tokenizer("run").fingerprint == tokenizer.fingerprint
    cat, hat = (tokenizer.encode_prompt(text).tolist() for text in ("cat", "hat"))
    assert cat[0] == 1 and documents(tokenizer, "cat", "hat") == [*cat, 2, *hat, 2]
    assert documents(tokenizer, "<s>cat", "hat", special_tokens="tokens").count(1) == 2

    # A run that was stored without this keeps the tokens that it was trained on.
    edit_json(run / "tokenizer/ssmjax_tokenizer.json", starts_documents=False)
    assert documents(load_tokenizer(run / "tokenizer"), "cat", "hat") == [*cat[1:], 2, *hat[1:], 2]


def test_a_token_that_both_starts_and_ends_comes_once_between_documents(model):
    write_files(model, {"tokenizer.json": sentence_pieces("</s> $A").definition})
    assert [it for it in documents(ssmjax.load(model).tokenizer, "a", "a") if it != 259] == [2, 260, 2, 260, 2]


@pytest.mark.slow
def test_sampling_settings_survive_training_and_exports(model, corpus):
    write_files(model, {"generation_config.json": SAMPLING | {"eos_token_id": 2, "num_beams": 1, "use_cache": False}})
    settings = SMALL | {"steps": 1, "train": ["head"], "data.add_tokens": ["<jar>"]}
    tuned = ssmjax.train("transformer-small", data=corpus, out="tuned", init_from=model, settings=settings).run
    shared = export(tuned, "hf")
    for source in (tuned, export(tuned), shared):
        tokenizer = ssmjax.load(source).tokenizer
        assert tokenizer.generation == SAMPLING and tokenizer.starts_documents
    written = json.loads((shared / "generation_config.json").read_text())
    assert written == SAMPLING | {"bos_token_id": 1, "eos_token_id": 2}


def test_config_json_holds_the_sampling_settings_only_if_they_have_no_file(model):
    edit_json(model / "config.json", repetition_penalty=1.5, do_sample=False, top_k=50, num_beams=1)
    assert ssmjax.load(model).tokenizer.generation == {"repetition_penalty": 1.5}
    write_files(model, {"generation_config.json": {"top_k": 3}})
    assert ssmjax.load(model).tokenizer.generation == {"top_k": 3}


def write_adapter(folder, **changes):
    """Returns what it adds to the weight that it adapts."""
    down, up = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((2, 24), (24, 2)))
    write_files(folder, {"adapter_config.json": LORA | changes})
    named = {f"base_model.model.{ADAPTED}.lora_{name}.weight": it for name, it in (("A", down), ("B", up))}
    save_file(named, folder / "adapter_model.safetensors")
    return 3 * up @ down


@pytest.mark.parametrize("folder", ["model", "alone"])
def test_an_adapter_is_merged_into_its_base(model, folder):
    expected = load_file(model / "model.safetensors")
    expected[f"{ADAPTED}.weight"] += write_adapter(Path(folder))
    (model / "model.safetensors").chmod(0o600)
    run = ssmjax.import_hf(folder, out="run")
    assert not run.stat().st_mode & 0o077
    found = load_file(export(run, "hf") / "model.safetensors")
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-5)


def test_what_an_adapter_brings_of_a_tokenizer_is_not_passed_over(model):
    write_files(model, {"tokenizer_config.json": {"eos_token": "</s>", "chat_template": "the base's"}})
    write_adapter(adapter := Path("alone"))
    write_files(adapter, {"chat_template.jinja": "its own"})
    template = ssmjax.load(adapter).tokenizer.chat_template
    assert (template.text, template.tokens["eos_token"]) == ("its own", "</s>")
    write_files(adapter, {"tokenizer.model": ""})
    with pytest.raises(ssmjax.UserError, match=r"alone has its tokenizer only as tokenizer\.model"):
        ssmjax.load(adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_dora": True}, "lacks the tensor .*lora_magnitude_vector"),
        ({"r": 4}, r"lora_A.weight has the shape \[2, 24\]"),
        ({"r": "two"}, "wrong kind of value for r"),
        ({"rank_pattern": {"(": 2}}, "bad rank, alpha or pattern"),
        ({"target_modules": ["q_proj"]}, "adapts .*o_proj, which adapter_config.json leaves out"),
        ({"layers_to_transform": [0]}, "adapts .*o_proj, which adapter_config.json leaves out"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "base model that .* names: There is no folder"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(model, change, message):
    write_adapter(Path("alone"), **change)
    with pytest.raises(ssmjax.UserError, match=message):
        ssmjax.import_hf("alone", out="run")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"adapter_config.json": LORA, "adapter_model.bin": "a pickle"}, "never opens a pickle"),
        ({"adapter_model.safetensors": ""}, "no adapter_config.json"),
        ({"generation_config.json": {"num_beams": 4, "no_repeat_ngram_size": 3}}, "num_beams to 4 and no_repeat"),
        ({"generation_config.json": {"top_z": 1}}, "top_z"),
        ({"generation_config.json": {"temperature": -1}}, "generation_config.json.*temperature"),
        ({"tokenizer_config.json": {"tokenizer_class": "T5TokenizerFast"}}, "T5Tokenizer.*--tokenizer"),
        ({"tokenizer_config.json": {"split_special_tokens": True}}, "split_special_tokens"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"x": 1}}}, "damaged added token"),
        ({"added_tokens.json": {"<jar>": PIECES + 1}}, f"'<jar>' as id {PIECES + 1}"),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused(model, files, message):
    write_files(model, files)
    with pytest.raises(ssmjax.UserError, match=message):
        ssmjax.import_hf(model, out="run")
    if "--tokenizer" in message:
        ssmjax.import_hf(model, out="run", tokenizer=str(model))


def test_a_tokenizer_in_a_form_that_we_cannot_read_is_named(model):
    (model / "tokenizer.json").rename(model / "tokenizer.model")
    with pytest.raises(ssmjax.UserError, match=r"only as tokenizer\.model"):
        ssmjax.load(model)


# The keys of well-known checkpoints, beyond their sizes.
LLAMA_3_ROPE = {"factor": 32.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0, "rope_type": "llama3"}
QWEN3_5_ROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}
COMMON = {"bos_token_id": 1, "initializer_range": 0.02, "torch_dtype": "bfloat16", "transformers_version": "4.45.0"}
PUBLISHED = [
    {"model_type": "llama", "attention_bias": False, "attention_dropout": 0.0, "mlp_bias": False, "pretraining_tp": 1}
    | {"rope_scaling": LLAMA_3_ROPE | {"original_max_position_embeddings": 8192}, "rope_theta": 5e5, "use_cache": True},
    {"model_type": "llama", "_name_or_path": "a/b", "is_llama_config": True, "rope_interleaved": False}
    | {"rope_scaling": None, "transformers.js_config": {"kv_cache_dtype": {}}},
    {"model_type": "mistral", "sliding_window": None, "hidden_act": "silu", "attention_dropout": 0.0},
    {"model_type": "gpt2", "_num_labels": 1, "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "n_ctx": 1024}
    | {"summary_type": "cls_index", "task_specific_params": {"text-generation": {"do_sample": True}}},
    {"model_type": "mamba2", "chunk_size": 256, "intermediate_size": 8192, "norm_before_gate": True, "num_heads": 128}
    | {"rms_norm": True, "time_step_init_scheme": "random", "time_step_limit": [0.0, float("inf")]},
    {"model_type": "mamba2", "norm_eps": 1e-5, "dt_limit": [0.0, float("inf")], "rmsnorm": True, "fuse_norm": True},
    {"model_type": "qwen2", "max_window_layers": 24, "sliding_window": 32768, "use_sliding_window": False}
    | {"use_mrope": False, "rope_theta": 1e6, "attention_dropout": 0.0},
    {"model_type": "qwen3", "max_window_layers": 28, "sliding_window": None, "use_sliding_window": False}
    | {"attention_bias": False, "head_dim": 128, "rope_scaling": None, "rope_theta": 1000000},
    {"model_type": "granitemoehybrid", "num_local_experts": 0, "num_experts_per_tok": 0, "router_aux_loss_coef": 0.01}
    | {"init_method": "mup", "normalization_function": "rmsnorm", "position_embedding_type": "nope"}
    | {"layer_types": ["mamba"] * 10 + ["attention"] + ["mamba"] * 21, "output_router_logits": False}
    | {"mamba_chunk_size": 256, "mamba_conv_bias": True, "mamba_proj_bias": False, "mamba_d_head": 64}
    | {"embedding_multiplier": 12, "logits_scaling": 3, "residual_multiplier": 0.246, "attention_multiplier": 0.015625}
    | {"intermediate_size": 2048, "shared_intermediate_size": 2048, "rope_theta": 10000, "pad_token_id": 100256},
    {"model_type": "qwen3_5_text", "attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": []}
    | {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "mamba_ssm_dtype": "float32"}
    | {"rope_parameters": QWEN3_5_ROPE | {"rope_theta": 10000000, "partial_rotary_factor": 0.25}},
]


@pytest.mark.parametrize("config", PUBLISHED)
def test_a_published_config_is_read_and_a_key_that_nobody_has_seen_is_refused(config, tmp_path):
    write_files(tmp_path, {"config.json": COMMON | config})
    assert families.read_model(tmp_path / "config.json")[0].model_type == config["model_type"]
    edit_json(tmp_path / "config.json", logit_scale=0.5, unset=None)
    with pytest.raises(ssmjax.UserError, match=r"sets logit_scale to 0\.5, which"):
        families.read_model(tmp_path / "config.json")


def test_the_keys_of_flash_linear_attention_are_not_dropped(tmp_path):
    write_files(tmp_path, {"config.json": {"model_type": "mamba2", "dt_limit": [0.0, 0.02], "norm_eps": 1e-6}})
    with pytest.raises(ssmjax.UserError, match=r"dt_limit .* and norm_eps"):
        families.read_model(tmp_path / "config.json")
