"""The families of the `stack` model against real transformers."""

import json

import jax
import numpy as np
import pytest

import ssmjax
from tests.convert.support import (
    LLAMA_3,
    MAMBA_OPTIONS,
    SMALL_GRANITE,
    SMALL_LLAMA,
    SMALL_MAMBA,
    SMALL_QWEN2,
    SMALL_QWEN3,
    SMALL_QWEN3_5,
    export,
    make_run,
    sentence_pieces,
)
from tests.convert.test_peers import assert_close, transformers_logits

pytestmark = pytest.mark.peers

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 37))
ATTENTION = {"hidden_size": 24, "num_attention_heads": 4, "intermediate_size": 20, "max_position_embeddings": 64}
SCALED = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
SCALED |= {"low_freq_factor": 0.5, "high_freq_factor": 3.0}
MAMBA = {"hidden_size": 16, "head_dim": 8, "state_size": 4, "chunk_size": 16}
GROUPED = ATTENTION | {"num_key_value_heads": 2}
GRANITE = GROUPED | {"num_local_experts": 0, "shared_intermediate_size": 28, "layer_types": ["mamba", "attention"]}
GRANITE |= {"mamba_n_heads": 6, "mamba_d_state": 5, "mamba_chunk_size": 16, "attention_multiplier": 0.3}
GRANITE |= {"embedding_multiplier": 3, "residual_multiplier": 0.6, "logits_scaling": 1.5}
QWEN3_5 = GROUPED | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
SWAPPED_LLAMA = SMALL_LLAMA | {"depth": 4, "mixers": ["attention", "mamba2", "mamba2", "attention"], "without_mlp": []}
SWAPPED_LLAMA |= {"mixer_options": LLAMA_3 | MAMBA_OPTIONS | {"groups": 2}}
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 24, "patch_size": 2}
TOWER |= {"num_position_embeddings": 4}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """With models this small, PyTorch's threads would mostly wait for each other."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def assert_same_logits(run, theirs, atol=1e-4):
    """Over a whole sequence, and token by token through our state."""
    trained, expected = ssmjax.load(run), transformers_logits(theirs, TOKENS)

    def step(state, tokens):
        logits, state = trained.model(trained.params, tokens[:, None], state)
        return state, logits[:, 0]

    @jax.jit
    def both(tokens):
        _, one_by_one = jax.lax.scan(step, trained.model.initial_state(len(tokens)), tokens.T)
        return trained.model(trained.params, tokens)[0], one_by_one.swapaxes(0, 1)

    for found in both(TOKENS):
        assert_close(np.asarray(found), expected, atol=atol)


def shaken(model, dtype="float32"):
    import torch

    for weight in model.parameters():
        weight.data = (weight.data + 0.3 * torch.randn_like(weight)).to(getattr(torch, dtype))
    return model


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        ("llama", ATTENTION | {"tie_word_embeddings": True}, "float32"),
        ("llama", ATTENTION | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": SCALED}, "bfloat16"),
        ("mistral", ATTENTION | {"num_key_value_heads": 1, "sliding_window": 5}, "float32"),
        ("mamba2", MAMBA | {"num_heads": 4, "n_groups": 1, "tie_word_embeddings": True}, "float32"),
        ("mamba2", MAMBA | {"num_heads": 6, "n_groups": 3, "expand": 3, "conv_kernel": 3}, "bfloat16"),
        ("qwen2", GROUPED | {"tie_word_embeddings": True}, "bfloat16"),
        ("qwen3", GROUPED | {"head_dim": 10}, "float32"),
        ("granitemoehybrid", GRANITE | {"position_embedding_type": "nope", "tie_word_embeddings": True}, "bfloat16"),
        ("granitemoehybrid", GRANITE | {"position_embedding_type": "rope", "mamba_n_groups": 3}, "float32"),
        ("qwen3_5_text", QWEN3_5 | {"linear_conv_kernel_dim": 3}, "bfloat16"),
    ],
)
def test_what_transformers_saved_gives_its_logits(kind, options, dtype, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=256, num_hidden_layers=2, **options)
    model = shaken(AutoModelForCausalLM.from_config(config), dtype)
    model.save_pretrained(tmp_path / "saved", max_shard_size="8KB")
    assert (tmp_path / "saved/model.safetensors.index.json").is_file()
    run = ssmjax.import_hf(tmp_path / "saved", out=tmp_path / "run")
    assert_same_logits(run, model.float().eval())


@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_5_leaves_its_vision_tower_and_its_drafting_layer_behind(tied, cli, tmp_path):
    import torch
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    torch.manual_seed(0)
    text = QWEN3_5 | {"vocab_size": 256, "num_hidden_layers": 2, "eos_token_id": 9, "mtp_num_hidden_layers": 1}
    config = Qwen3_5Config(text_config=text, vision_config=TOWER, tie_word_embeddings=tied)
    model = shaken(Qwen3_5ForConditionalGeneration(config)).eval()
    weights = model.state_dict() | {"mtp.fc.weight": torch.ones(24, 48)}
    model.save_pretrained(tmp_path / "saved", state_dict=weights, max_shard_size="20KB")
    assert "vision tower" in cli("import", "hf", tmp_path / "saved", "--out", tmp_path / "run").err
    assert_same_logits(tmp_path / "run", model, atol=5e-4)
    trained = ssmjax.load(tmp_path / "run")
    assert trained.model.tied == tied and 9 in trained.tokenizer.endings


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("llama", SMALL_LLAMA),
        ("llama", SMALL_LLAMA | {"tied": False, "norm_epsilon": 1e-3, "mixer_options": LLAMA_3}),
        ("mistral", SMALL_LLAMA | {"mixer_options": {"window": 5}}),
        ("mamba2", SMALL_MAMBA),
        ("mamba2", SMALL_MAMBA | {"tied": False, "norm_epsilon": 1e-3, "mixer_options": MAMBA_OPTIONS | {"groups": 2}}),
        ("qwen2", SMALL_QWEN2),
        ("qwen3", SMALL_QWEN3),
        ("granitemoehybrid", SMALL_GRANITE),
        ("granitemoehybrid", SWAPPED_LLAMA),
        ("granitemoehybrid", SMALL_MAMBA | {"without_mlp": []}),
        ("qwen3_5_text", SMALL_QWEN3_5 | {"tied": False}),
        ("qwen3_5_text", SMALL_LLAMA | {"mixers": ["deltanet"], "heads": 8}),
    ],
)
def test_transformers_loads_an_export(kind, model, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = make_run(tmp_path / "run", model)
    folder = export(run, "hf")
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert theirs.config.model_type == kind and not any(report.values())
    assert_same_logits(run, theirs)
    greedy = theirs.generate(torch.tensor(TOKENS[:1]), max_new_tokens=4, do_sample=False)  # through its cache
    assert transformers_logits(theirs, greedy.numpy())[0, -5:-1].argmax(axis=-1).tolist() == greedy[0, -4:].tolist()
    assert AutoTokenizer.from_pretrained(folder)("a é\n").input_ids == list("a é\n".encode())


@pytest.mark.parametrize(
    ("template", "options", "start"),
    [
        ("<s> $A", {"tokenizer_class": "LlamaTokenizer"}, [1]),
        ("<s> $A", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, [1]),
        (None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}, []),
        ("<s> $A", {"tokenizer_class": "PreTrainedTokenizerFast"}, [1]),
        ("<s> $A", {"tokenizer_class": "GPTNeoXTokenizer"}, []),
        ("merges", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}, [1]),
    ],
)
def test_a_prompt_gets_the_start_token_that_transformers_gives_it(template, options, start, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    pieces = sentence_pieces(None if template == "merges" else template)
    folder = export(make_run(tmp_path / "run", SMALL_LLAMA, pieces), "hf")
    assert AutoTokenizer.from_pretrained(folder)("the cat").input_ids == pieces.encode("the cat").tolist()
    for file in folder.glob("*tokenizer*"):
        file.unlink()
    if template == "merges":
        pieces._inner.model.save(str(folder))
    else:
        (folder / "tokenizer.json").write_text(pieces.definition)
    (folder / "tokenizer_config.json").write_text(json.dumps(options | {"bos_token": "<s>"}))
    GenerationConfig(eos_token_id=[2, 7]).save_pretrained(folder)
    run = ssmjax.import_hf(folder, out=tmp_path / "imported")
    ours = ssmjax.load(run).tokenizer
    assert ours.encode_prompt("").tolist() == AutoTokenizer.from_pretrained(folder)("").input_ids == start
    again = export(run, "hf")
    assert AutoTokenizer.from_pretrained(again)("cat").input_ids == ours.encode_prompt("cat").tolist()
    config = json.loads((again / "config.json").read_text())
    assert config["eos_token_id"] == [2, 7]


def test_smollm2_gives_the_same_greedy_text(cli, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, run = "HuggingFaceTB/SmolLM2-135M", tmp_path / "run"
    prompt = "The capital of France, as every child knows, is"
    cli("import", "hf", name, "--out", run)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    inputs = tokenizer(prompt, return_tensors="pt")
    theirs = tokenizer.decode(model.generate(**inputs, max_new_tokens=30, do_sample=False)[0])
    assert cli("sample", run, "--prompt", prompt, "--max-tokens", 30, "--temperature", 0).out == theirs + "\n"
