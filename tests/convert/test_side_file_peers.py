"""Every key of a config, each file of a tokenizer and each kind of adapter, against transformers and PEFT."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers

import ssmjax
from ssmjax.convert.hf.families import FAMILIES, read_model
from ssmjax.convert.hf.tokenizer_files import WORDS
from ssmjax.data.tokenizers.definitions import byte_symbols, over_bytes
from tests.convert.support import (
    SMALL_GPT,
    SMALL_GRANITE,
    SMALL_LLAMA,
    SMALL_MAMBA,
    SMALL_QWEN2,
    SMALL_QWEN3_5,
    export,
    publish,
    sentence_pieces,
    write_files,
)
from tests.convert.test_family_peers import ATTENTION, GRANITE, GROUPED, MAMBA, QWEN3_5, SCALED, one_thread  # noqa: F401
from tests.convert.test_peers import transformers_logits

pytestmark = pytest.mark.peers

TOKENS = np.random.default_rng(0).integers(0, 40, (1, 12))
SIZES = {
    "gpt2": {"n_embd": 8, "n_head": 2, "n_positions": 12, "bos_token_id": 0, "eos_token_id": 0},
    "llama": ATTENTION | {"num_key_value_heads": 2, "rope_parameters": SCALED, "tie_word_embeddings": True},
    "mistral": ATTENTION | {"num_key_value_heads": 2, "sliding_window": 5},
    "mamba2": MAMBA | {"num_heads": 4, "n_groups": 1},
    "qwen2": GROUPED,
    "granitemoehybrid": GRANITE | {"num_hidden_layers": 2, "position_embedding_type": "rope"},
    "qwen3_5_text": QWEN3_5 | {"num_hidden_layers": 2},
}
# Other values for the keys that are neither numbers nor switches, and for some that no saved config has.
CHANGES = {
    "activation_function": ["relu", "gelu", "silu"],
    "architectures": [["LlamaForSequenceClassification"]],
    "dtype": ["bfloat16"],
    "hidden_act": ["gelu", "swish"],
    "id2label": [{"0": "no", "1": "yes"}],
    "label2id": [{"no": 0, "yes": 1}],
    "layer_norm_epsilon": [0.1],
    "layer_types": [["full_attention"]],
    "model_type": ["llama", "mistral", "gemma"],
    "problem_type": ["regression"],
    "rms_norm_eps": [0.1],
    "rope_parameters": [{}, SCALED | {"rope_theta": 9.0}, SCALED | {"factor": 2.0}, SCALED | {"rope_type": "yarn"}],
    "rope_scaling": [{"type": "linear", "factor": 2.0}, SCALED | {"low_freq_factor": 2.0}],
    "summary_activation": ["tanh"],
    "time_step_limit": [[0.0, 0.02]],
    **dict.fromkeys(("sliding_window", "rope_theta", "hidden_size", "attn_logit_softcapping"), (3,)),
    "is_causal": [False],
    "partial_rotary_factor": [0.5],
    "position_embedding_type": ["nope", "alibi"],
}


def saved_model(kind, folder, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{"vocab_size": 40, "num_hidden_layers": 1, **SIZES[kind], **changes})
    model = AutoModelForCausalLM.from_config(config)
    shake(model.parameters())
    model.save_pretrained(folder)
    return model


def shake(weights):
    import torch

    for weight in weights:
        weight.data += 0.3 * torch.randn_like(weight)


@functools.cache
def compiled(model):
    return jax.jit(lambda params: model(params, TOKENS)[0])


def assert_same_logits(ours, theirs, label=""):
    found = compiled(ours.model)(ours.params)
    np.testing.assert_allclose(found, transformers_logits(theirs.eval(), TOKENS), atol=1e-4, err_msg=label)


def other_values(key, value):
    if key in CHANGES:
        return CHANGES[key]
    if isinstance(value, bool):
        return [not value]
    return [value + "x"] if isinstance(value, str) else [2 * value if value else 1]


@pytest.mark.parametrize("kind", [it for it in FAMILIES if it != "qwen3"])  # whose table Qwen2 shares
def test_each_key_of_a_config_gives_the_logits_of_transformers_or_is_refused(kind, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    every_key = saved_model(kind, tmp_path).config.to_dict()
    saved = json.loads((tmp_path / "config.json").read_text())
    every_key = dict.fromkeys([*CHANGES, *FAMILIES[kind].harmless]) | every_key | saved
    if kind.startswith(("qwen", "granite")):  # they read Llama's keys by Llama's table, which has its own turn
        shared = LlamaConfig().to_dict().keys() - {"use_cache", "rms_norm_eps", "vocab_size", *FAMILIES[kind].required}
        every_key = {
            key: it for key, it in every_key.items() if key not in shared or key in ("rope_parameters", "head_dim")
        }
    compared, refused = set(), set()
    loaded = {}  # most keys leave the model as it is, and the weights never change
    for key, value in every_key.items():
        configs = [saved | {key: other} for other in other_values(key, value)]
        if key in saved and key not in (*FAMILIES[kind].harmless, "num_heads"):  # transformers needs that one stated
            configs.append({name: it for name, it in saved.items() if name != key})
        for config in configs:
            write_files(tmp_path, {"config.json": config})
            try:
                family, model = read_model(tmp_path / "config.json")
                if (family.model_type, model) not in loaded:
                    loaded[family.model_type, model] = ssmjax.load(tmp_path)
            except ssmjax.UserError:
                refused.add(key)
                continue
            theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
            theirs.config.return_dict = True  # without which transformers cannot run some of these models
            theirs.config.output_router_logits = False  # nor a Granite that has no experts
            assert_same_logits(loaded[family.model_type, model], theirs, f"{key}: {config.get(key, 'absent')}")
            compared.add(key)
    assert compared >= {"use_cache", "rms_norm_eps" if "rms_norm_eps" in saved else "layer_norm_epsilon"}
    assert refused >= {"vocab_size", "is_causal", "attn_logit_softcapping"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"layers\.0\..*q_proj": 1}}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head"], "modules_to_save": ["input_layernorm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "layers_to_transform": [0]}),
        ("mistral", {"target_modules": r".*\.(k|down)_proj", "use_dora": True}),
        ("mistral", {"modules_to_save": ["embed_tokens", "lm_head"], "rows": 44}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte", "wpe"], "fan_in_fan_out": True, "bias": "all"}),
        ("gpt2", {"target_modules": ["c_proj"], "use_dora": True, "bias": "lora_only"}),
        ("mamba2", {"target_modules": ["in_proj", "embeddings"]}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_gives_the_logits_of_peft(kind, options, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    saved_model(kind, tmp_path / "base")
    base, options = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), dict(options)
    if rows := options.pop("rows", None):
        base.resize_token_embeddings(rows, mean_resizing=False)
    theirs = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=5, **options))
    shake(it for it in theirs.parameters() if it.requires_grad)
    theirs.save_pretrained(tmp_path / "alone")
    assert_same_logits(ssmjax.load(tmp_path / "alone"), theirs)
    shutil.copytree(tmp_path / "alone", tmp_path / "base", dirs_exist_ok=True)
    assert_same_logits(ssmjax.load(tmp_path / "base"), theirs)


def old_pieces():
    """As Llama 2's was first published: the normalizer adds the ▁."""
    inner, steps = tokenizers.Tokenizer.from_str(sentence_pieces().definition), tokenizers.normalizers
    inner.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    return json.loads(inner.to_str()) | {"pre_tokenizer": None}


VOCABULARY = {token: index for index, token in enumerate([*byte_symbols(), "Ġt", "<|endoftext|>", "</s>"])}
MERGES = {"vocab.json": VOCABULARY, "merges.txt": "#version: 0.2\nĠ t\n"}
BYTES = {"tokenizer.json": over_bytes(tokenizers.models.BPE(VOCABULARY, [("Ġ", "t")])).to_str()}
PIECES = {"tokenizer.json": old_pieces()}
LLAMA, FAST = {"tokenizer_class": "LlamaTokenizerFast"}, {"tokenizer_class": "PreTrainedTokenizerFast"}
STRIPPING = {"2": {"content": "</s>", "rstrip": True, "special": True}, "273": {"content": "<jar>", "lstrip": True}}
TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ jar_token }}\n"
FOR_TOOLS = "{% macro name(tool) %}{{ tool.name }}{% endmacro %}\n{{ name(tools[0]) }}{{ pad_token }}\n\n"
LISTED = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": FOR_TOOLS}]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    mistral = SMALL_LLAMA | {"mixer_options": {"window": 5}}
    models = {"gpt2": SMALL_GPT, "llama": SMALL_LLAMA, "mistral": mistral, "mamba2": SMALL_MAMBA}
    models |= {"qwen2": SMALL_QWEN2, "qwen3_5": SMALL_QWEN3_5, "granite": SMALL_GRANITE}
    return {kind: publish(tmp_path_factory.mktemp(kind), it | {"vocabulary_size": 280}) for kind, it in models.items()}


@pytest.mark.parametrize(
    ("kind", "options", "files"),
    [
        ("llama", LLAMA, PIECES),
        ("llama", LLAMA | {"legacy": True, "add_eos_token": True}, PIECES),
        ("llama", LLAMA | {"add_prefix_space": False, "chat_template": LISTED}, PIECES),
        ("llama", LLAMA | {"added_tokens_decoder": STRIPPING}, PIECES),
        ("llama", LLAMA | {"bos_token": "<|endoftext|>", "unk_token": None}, BYTES),
        ("llama", {"legacy": False, "jar_token": "<jar>"}, PIECES),
        ("llama", FAST | {"add_prefix_space": True, "extra_special_tokens": {"jar_token": "<jar>"}}, BYTES),
        (
            "llama",
            FAST | {"eos_token": "<s>"},
            PIECES | {"special_tokens_map.json": {"eos_token": {"content": "</s>"}}},
        ),
        ("llama", FAST | {"added_tokens_decoder": {}}, PIECES | {"special_tokens_map.json": {"bos_token": "<s>"}}),
        (
            "llama",
            FAST,
            PIECES | {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": FOR_TOOLS},
        ),
        ("mistral", LLAMA | {"legacy": False, "eos_token": "</s>"}, PIECES),
        ("gpt2", {"add_prefix_space": True, "additional_special_tokens": ["<jar>"]}, BYTES),
        ("gpt2", {"add_bos_token": True, "eos_token": "</s>"}, MERGES | {"added_tokens.json": {"<jar>": 259}}),
        ("mamba2", {"add_bos_token": True, "pad_token": "<jar>"}, BYTES),
        ("qwen2", {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "</s>", "unk_token": None}, MERGES),
        ("qwen3_5", {"tokenizer_class": "Qwen2Tokenizer", "extra_special_tokens": {"jar_token": "<jar>"}}, BYTES),
        ("granite", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "eos_token": "</s>"}, BYTES),
    ],
)
def test_a_tokenizer_and_its_export_do_as_in_transformers(bases, kind, options, files, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(bases[kind], tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    write_files(folder, files | {"tokenizer_config.json": {"chat_template": TEMPLATE} | options})
    theirs, ours = AutoTokenizer.from_pretrained(folder), ssmjax.load(folder).tokenizer
    again = AutoTokenizer.from_pretrained(export(folder, "hf"))
    for text in ("the cat", " the  cat\n", "the</s> cat <jar>the<|endoftext|>the"):
        ids = [*ours.prompt_start, *ours.encode_each([text], reads_specials=True)[0]]
        assert ids == theirs(text).input_ids == again(text).input_ids
        assert ours.decode(ids) == theirs.decode(ids)
    assert theirs.eos_token_id is None or theirs.eos_token_id in ours.endings
    for tools in (None, [{"name": "count"}]):
        chat = {"conversation": [{"role": "user", "content": "the"}], "tools": tools, "tokenize": False}
        assert again.apply_chat_template(**chat) == theirs.apply_chat_template(**chat)


def test_qwens_classes_split_words_as_in_transformers():
    from transformers.models.qwen2 import tokenization_qwen2
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    theirs = [tokenization_qwen2.PRETOKENIZE_REGEX, tokenization_qwen3_5.PRETOKENIZE_REGEX]
    assert [WORDS["Qwen2Tokenizer"], WORDS["Qwen3_5Tokenizer"]] == theirs
