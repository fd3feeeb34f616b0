"""Runs with random weights, made without training."""

import json

import jax
import numpy as np
import tokenizers

import ssmjax
from ssmjax import arrays
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.models.registry import build_model, model_settings
from ssmjax.runs.folder import RunFolder, describe_run
from ssmjax.settings.schema import DataSettings, Settings, StageSettings
from tests.support import random_params

# No two sizes are equal, so a matrix that is the wrong way round cannot fit.
SMALL_GPT = {"name": "gpt", "depth": 2, "width": 8, "heads": 2, "context": 12, "mlp_width": 20}
SMALL_LLAMA = {"name": "stack", "depth": 2, "width": 24, "heads": 4, "context": 64, "mlp_width": 20}
MAMBA_OPTIONS = {"state_size": 4, "head_size": 8}
SMALL_MAMBA = {"name": "stack", "depth": 2, "width": 16, "mixers": ["mamba2"], "mixer_options": MAMBA_OPTIONS}
LLAMA_3 = {"key_value_heads": 2, "attention_head_size": 8, "rope_base": 500.0, "rope_factor": 8.0}
LLAMA_3 |= {"rope_low_frequency_factor": 0.5, "rope_high_frequency_factor": 3.0, "rope_original_context": 32}
GROUPED = {"key_value_heads": 2, "attention_head_size": 8, "rope_base": 500.0}
SMALL_QWEN2 = SMALL_LLAMA | {"mixer_options": GROUPED | {"qkv_bias": True}}
SMALL_QWEN3 = SMALL_LLAMA | {"mixer_options": GROUPED | {"query_key_norm": True}}
SMALL_GRANITE = SMALL_LLAMA | {
    "depth": 3,
    "mixers": ["mamba2", "mamba2", "attention"],
    "without_mlp": [],
    "mixer_options": MAMBA_OPTIONS | {"key_value_heads": 2, "rope_share": 0.0, "score_scale": 0.3},
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_divisor": 1.5,
}
DELTANET_OPTIONS = {"value_heads": 6, "key_heads": 2, "head_size": 5, "key_size": 7}
SMALL_QWEN3_5 = SMALL_LLAMA | {
    "mixers": ["deltanet", "attention"],
    "mixer_options": GROUPED | DELTANET_OPTIONS | {"query_key_norm": True, "output_gate": True, "rope_share": 0.5},
}
BIASED = {"norm_bias": True, "linear_bias": True}
FOREIGN_SIZES = {"dim": 8, "max_seq_len": 12, "n_heads": 2, "n_layers": 2, "vocab_size": 256}
FOREIGN_DESIGN = {"norm_first": True, "activation": "gelu", "layer_norm_eps": 1e-5}


def with_options(model, **options):
    return model | {"mixer_options": model.get("mixer_options", {}) | options}


def make_run(path, model=SMALL_GPT, tokenizer=None):
    tokenizer = tokenizer or named_tokenizer("byte")
    settings = Settings(model, precision="fp32")
    built = build_model(settings, tokenizer.vocabulary_size)
    stage, data = StageSettings("pretrain", seq_len=10), DataSettings(tokenizer=tokenizer.name)
    settings = Settings(model_settings(settings, built), (stage,), data, precision="fp32")
    folder = RunFolder(path)
    with folder.claim():
        folder.create(describe_run("test", settings, {}, {}, {}), settings, tokenizer, random_params(built))
    return path


def sentence_pieces(template="<s> $A"):
    """A tokenizer like Llama 2's, in which <s> is 1 and </s> is 2."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acehté"]
    merges = [("a", "t"), ("h", "e"), ("t", "h"), ("▁", "t"), ("c", "a"), ("▁t", "he"), ("▁", "c")]
    vocabulary = {token: index for index, token in enumerate(tokens + ["".join(pair) for pair in merges])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    inner.add_special_tokens(tokens[:3])
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    if template:
        inner.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 1), ("</s>", 2)])
    return SubwordTokenizer("pieces", inner.to_str())


def export(run, format="safetensors"):
    out = run.with_name(f"{run.name}-{format}")
    ssmjax.export(run, format=format, out=out)
    return out


def publish(folder, model):
    """A model as another program would save it: its weights, a config.json and a tokenizer.json like Llama 2's."""
    saved = export(make_run(folder / "run", model, sentence_pieces()), "hf")
    for name in ("ssmjax_tokenizer.json", "tokenizer_config.json"):
        (saved / name).unlink()
    (saved / "tokenizer.json").write_text(sentence_pieces().definition)
    return saved


def write_files(folder, files):
    """Each holds its text, or else its value as JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_model(left, right):
    left, right = ssmjax.load(left), ssmjax.load(right)
    assert left.model == right.model
    assert arrays.digest(left.params) == arrays.digest(right.params)
    assert left.tokenizer.fingerprint == right.tokenizer.fingerprint


def logits(run, tokens):
    trained = ssmjax.load(run)
    return np.asarray(jax.jit(lambda params, tokens: trained.model(params, tokens)[0])(trained.params, tokens))
