"""Qwen2 and Qwen3, which are Llama with biases or with norms in attention, and the text model of Qwen3.5."""

from dataclasses import replace
from typing import Any

from ssmjax.convert.hf.config import Config, Names, entries
from ssmjax.convert.hf.family import Block
from ssmjax.convert.hf.llama import ATTENTION, LLAMA, MLP, PROJECTIONS, read_attention, rope_group, write_attention
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.mixers.deltanet import DeltaNet
from ssmjax.models.stack import Stack

_BIASED = replace(
    ATTENTION,
    always={"qkv_bias": True},
    places={**ATTENTION.places, "qkv_bias": {f"{module}.bias": rows for module, rows in PROJECTIONS.items()}},
)
_NORMED = replace(
    ATTENTION,
    always={"query_key_norm": True},
    places={**ATTENTION.places, "query_gain": "self_attn.q_norm.weight", "key_gain": "self_attn.k_norm.weight"},
)
_SIZES = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "num_key_value_heads": 32}

QWEN3 = replace(
    LLAMA,
    model_type="qwen3",
    architectures=("Qwen3ForCausalLM", "Qwen3Model"),
    blocks={"full_attention": _NORMED},
    defaults=_SIZES | {"head_dim": 128},
    required={**LLAMA.required, "use_sliding_window": (False,)},
    harmless=("attention_dropout", "sliding_window", "max_window_layers"),  # the last two need use_sliding_window
    default_ending=None,
    tokenizer_class="Qwen2Tokenizer",
)

QWEN2 = replace(
    QWEN3,
    model_type="qwen2",
    architectures=("Qwen2ForCausalLM", "Qwen2Model"),
    blocks={"full_attention": _BIASED},
    defaults=_SIZES,
    required={**QWEN3.required, "attention_bias": (False, True), "use_mrope": (False,)},  # it has biases either way
    forces_tokenizer_class=True,
)

_DELTANET_OPTIONS: Names = {
    "value_heads": ("linear_num_value_heads", 32),
    "head_size": ("linear_value_head_dim", 128),
    "key_heads": ("linear_num_key_heads", 16),
    "key_size": ("linear_key_head_dim", 128),
    "taps": ("linear_conv_kernel_dim", 4),
}
# These share RoPE's pairs among a picture's time, height and width. For text, all three are the token's position.
_FOR_PICTURES = ("mrope_section", "mrope_interleaved")


def _write_deltanet(model: Stack, mixer: DeltaNet) -> dict[str, Any]:
    key_heads, key_size = mixer.keys
    sizes = {"linear_num_value_heads": mixer.heads, "linear_num_key_heads": key_heads, "linear_key_head_dim": key_size}
    return entries(_DELTANET_OPTIONS, mixer) | sizes


def _read_gated(config: Config) -> dict[str, Any]:
    _, rope = rope_group(config)
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 0.25))
    return read_attention(config, ("partial_rotary_factor", *_FOR_PICTURES)) | {"rope_share": share}


def _write_gated(model: Stack, mixer: Attention) -> dict[str, Any]:
    config, pairs = write_attention(model, mixer), len(mixer.frequencies())
    rope = config.pop("rope_scaling") or {"rope_type": "default"}
    rope |= {"rope_theta": config.pop("rope_theta"), "partial_rotary_factor": mixer.rope_share}
    rope |= {"mrope_section": [len(range(axis, pairs, 3)) for axis in range(3)], "mrope_interleaved": True}
    return config | {"rope_parameters": rope}


def _usual_layers(config: Config) -> list[str]:
    interval = config.typed("full_attention_interval", int, 4)
    if not 0 < interval <= 2**16:
        raise config.lacking("full_attention_interval")
    return ["linear_attention"] * (interval - 1) + ["full_attention"]


_DELTANET = Block(
    mixer="deltanet",
    has_mlp=True,
    options=(*_DELTANET_OPTIONS, "chunk"),
    read_options=lambda config: config.mixer_sizes(_DELTANET_OPTIONS),
    write_options=_write_deltanet,
    places={
        "deltanet_norm.gain": "input_layernorm.weight",
        "input": {
            "linear_attn.in_proj_qkv.weight": (),
            "linear_attn.in_proj_z.weight": ("linear_num_value_heads", "linear_value_head_dim"),
            "linear_attn.in_proj_b.weight": ("linear_num_value_heads",),
            "linear_attn.in_proj_a.weight": ("linear_num_value_heads",),
        },
        "taps": "linear_attn.conv1d.weight",
        "step_bias": "linear_attn.dt_bias",
        "log_rate": "linear_attn.A_log",
        "output_gain": "linear_attn.norm.weight",
        "output": "linear_attn.out_proj.weight",
        **MLP,
    },
)
_GATED = replace(
    _NORMED,
    options=(*_NORMED.options, "rope_share", "output_gate"),
    always={"query_key_norm": True, "output_gate": True},
    read_options=_read_gated,
    write_options=_write_gated,
    places={**_NORMED.places, "attention_gate": "self_attn.q_proj.weight"},
    interleaved={"self_attn.q_proj.weight": "num_attention_heads"},
    gates={"attention_gate": "attention_output"},
)

QWEN3_5 = replace(
    QWEN3,
    model_type="qwen3_5_text",
    architectures=("Qwen3_5ForCausalLM", "Qwen3_5TextModel", "Qwen3_5ForConditionalGeneration", "Qwen3_5Model"),
    blocks={"linear_attention": _DELTANET, "full_attention": _GATED},
    usual_layers=_usual_layers,
    defaults={
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "max_position_embeddings": 32768,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
    required={
        "hidden_act": ("silu", "swish"),
        "output_gate_type": ("silu", "swish"),
        "attention_bias": (False,),
        "attn_output_gate": (True,),
        "mlp_only_layers": ([],),
    },
    harmless=(
        *("attention_dropout", "mamba_ssm_dtype", "full_attention_interval"),
        *("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),  # a layer that drafts later tokens
        *("vision_config", "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
        "language_model_only",
    ),
    tokenizer_class="Qwen3_5Tokenizer",
    less_one=("norm.gain", "query_gain", "key_gain"),
    ignored=("visual.", "mtp."),
)
