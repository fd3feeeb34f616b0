"""Llama, and Mistral, which is Llama with a sliding window."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ssmjax.convert.hf.config import Config, Names, entries
from ssmjax.convert.hf.family import Block, Family
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.stack import Stack

_HEADS: Names = {"key_value_heads": ("num_key_value_heads", 0), "attention_head_size": ("head_dim", 0)}
_SCALING: Names = {
    "rope_factor": ("factor", None),
    "rope_low_frequency_factor": ("low_freq_factor", None),
    "rope_high_frequency_factor": ("high_freq_factor", None),
    "rope_original_context": ("original_max_position_embeddings", None),
}


def read_attention(config: Config, other_rope_keys: Collection[str] = ()) -> dict[str, Any]:
    """The caller answers for `other_rope_keys`."""
    return config.mixer_sizes(_HEADS) | _read_rope(config, other_rope_keys)


def rope_group(config: Config) -> tuple[str, Config]:
    """Its name and its entries. transformers 4 wrote rope_theta and rope_scaling, and 5 writes rope_parameters."""
    stated = {name: config.typed(name, dict, {}) for name in ("rope_scaling", "rope_parameters")}
    name = "rope_scaling" if stated["rope_scaling"] else "rope_parameters"
    return name, Config(stated[name], config.path)


def _read_rope(config: Config, other_keys: Collection[str]) -> dict[str, Any]:
    name, rope = rope_group(config)
    kind = rope.get("rope_type", rope.get("type", "default"))
    scaling = rope.settings(_SCALING) if kind == "llama3" else {}
    base = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    is_whole = "partial_rotary_factor" in other_keys or rope.get("partial_rotary_factor", 1) == 1
    if kind not in ("default", "llama3") or not is_whole or None in scaling.values() or rope.unread(other_keys):
        raise config.lacking(name)
    return {"rope_base": base} | scaling


def write_attention(model: Stack, mixer: Attention) -> dict[str, Any]:
    return {
        "num_key_value_heads": mixer.key_value_heads or model.heads,
        "head_dim": mixer.attention_head_size or model.width // model.heads,
        "rope_theta": mixer.rope_base,  # the older spelling, which transformers 4 and 5 both read
        "rope_scaling": None if mixer.rope_factor == 1 else {"rope_type": "llama3"} | entries(_SCALING, mixer),
    }


def _read_windowed(config: Config) -> dict[str, Any]:
    return read_attention(config) | {"window": config.get("sliding_window", 0)}


def _write_windowed(model: Stack, mixer: Attention) -> dict[str, Any]:
    return write_attention(model, mixer) | {"sliding_window": mixer.window or None}


PROJECTIONS = {
    "self_attn.q_proj": ("num_attention_heads", "head_dim"),
    "self_attn.k_proj": ("num_key_value_heads", "head_dim"),
    "self_attn.v_proj": ("num_key_value_heads", "head_dim"),
}
MLP = {
    "mlp_norm.gain": "post_attention_layernorm.weight",
    "gate": "mlp.gate_proj.weight",
    "up": "mlp.up_proj.weight",
    "down": "mlp.down_proj.weight",
}
NO_MULTIPLIERS = {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_divisor": 1.0}

ATTENTION = Block(
    mixer="attention",
    has_mlp=True,
    options=(*_HEADS, "rope_base", *_SCALING),
    unused_with={"attention_head_size": 64},
    read_options=read_attention,
    write_options=write_attention,
    places={
        "attention_norm.gain": "input_layernorm.weight",
        "qkv": {f"{module}.weight": rows for module, rows in PROJECTIONS.items()},
        "attention_output": "self_attn.o_proj.weight",
        **MLP,
    },
)
_WINDOWED = replace(
    ATTENTION, options=(*ATTENTION.options, "window"), read_options=_read_windowed, write_options=_write_windowed
)

LLAMA = Family(
    model_type="llama",
    architectures=("LlamaForCausalLM", "LlamaModel"),
    model="stack",
    blocks={"full_attention": ATTENTION},
    settings={
        "vocabulary_size": ("vocab_size", 32000),
        "context": ("max_position_embeddings", 2048),
        "width": ("hidden_size", 4096),
        "depth": ("num_hidden_layers", 32),
        "heads": ("num_attention_heads", 32),
        "mlp_width": ("intermediate_size", 11008),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "tied": ("tie_word_embeddings", False),
    },
    exported_with=NO_MULTIPLIERS,
    required={
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
    },
    harmless=("attention_dropout", "pretraining_tp", "is_llama_config", "max_sequence_length"),
    default_ending=2,
    prefix="model.",
    layer="layers.{}.",
    places={"embedding.tokens": "embed_tokens.weight", "head.norm.gain": "norm.weight"},
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architectures=("MistralForCausalLM", "MistralModel"),
    blocks={"sliding_attention": _WINDOWED},
    defaults={
        "max_position_embeddings": 131072,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    obeys_tokenizer_class=False,
)
