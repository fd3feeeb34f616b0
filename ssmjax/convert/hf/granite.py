"""Granite 4.0 without experts: Mamba-2 and attention in any order, each with an MLP, and four constant multipliers."""

from dataclasses import replace
from typing import Any

from ssmjax.convert.hf.config import Config, Names, entries
from ssmjax.convert.hf.family import Block
from ssmjax.convert.hf.llama import ATTENTION, LLAMA, read_attention, write_attention
from ssmjax.convert.hf.mamba2 import MIXER, NO_LIMIT
from ssmjax.errors import UserError
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.mixers.mamba2 import Mamba2
from ssmjax.models.stack import Stack

_MAMBA_OPTIONS: Names = {
    "state_size": ("mamba_d_state", 256),
    "head_size": ("mamba_d_head", "auto"),
    "groups": ("mamba_n_groups", 1),
    "inner_expansion": ("mamba_expand", 2),
    "taps": ("mamba_d_conv", 4),
}


def _read_mamba(config: Config) -> dict[str, Any]:
    options = config.mixer_sizes(_MAMBA_OPTIONS)
    heads = config.typed("mamba_n_heads", int, 128)
    inner_width = config.typed("mamba_expand", int, 2) * config.typed("hidden_size", int, 4096)
    if heads < 1 or inner_width % heads or options["head_size"] not in ("auto", inner_width // heads):
        raise UserError(f"{config.path}: mamba_n_heads x mamba_d_head must be mamba_expand x hidden_size. Correct it.")
    return options | {"head_size": inner_width // heads}


def _write_mamba(model: Stack, mixer: Mamba2) -> dict[str, Any]:
    no_experts = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": model.design.mlp_width}
    return entries(_MAMBA_OPTIONS, mixer) | {"mamba_n_heads": mixer.heads} | no_experts


def _read_attention(config: Config) -> dict[str, Any]:
    config.require({"position_embedding_type": ("nope", "rope")})
    if (scale := config.get("attention_multiplier", 1.0)) == 0:  # here, that would ask for the usual scale
        raise config.lacking("attention_multiplier")
    has_rope = config.get("position_embedding_type") == "rope"
    return read_attention(config) | {"score_scale": scale, "rope_share": float(has_rope)}


def _write_attention(model: Stack, mixer: Attention) -> dict[str, Any]:
    config = write_attention(model, mixer)
    config["attention_multiplier"] = mixer.score_scale or config["head_dim"] ** -0.5
    config["position_embedding_type"] = "rope" if mixer.rope_share else "nope"
    return config


_MLP = {
    "mlp_norm.gain": "post_attention_layernorm.weight",
    "gate": "shared_mlp.input_linear.weight",
    "up": "shared_mlp.input_linear.weight",
    "down": "shared_mlp.output_linear.weight",
}
_MAMBA = Block(
    mixer="mamba2",
    has_mlp=True,
    options=(*_MAMBA_OPTIONS, "chunk"),
    read_options=_read_mamba,
    write_options=_write_mamba,
    places={
        "mamba2_norm.gain": "input_layernorm.weight",
        **{ours: f"mamba.{theirs}" for ours, theirs in MIXER.items()},
        **_MLP,
    },
)
_ATTENTION = replace(
    ATTENTION,
    options=(*ATTENTION.options, "score_scale"),
    allowed={"rope_share": (1.0, 0.0)},
    read_options=_read_attention,
    write_options=_write_attention,
    places={**ATTENTION.places, **_MLP},
)

GRANITE = replace(
    LLAMA,
    model_type="granitemoehybrid",
    architectures=("GraniteMoeHybridForCausalLM", "GraniteMoeHybridModel"),
    blocks={"mamba": _MAMBA, "attention": _ATTENTION},  # the older names, which transformers 4 and 5 both read
    respelled_layers={"linear_attention": "mamba", "full_attention": "attention"},
    settings={
        **LLAMA.settings,
        "mlp_width": ("shared_intermediate_size", 1024),
        "embedding_multiplier": ("embedding_multiplier", 1.0),
        "residual_multiplier": ("residual_multiplier", 1.0),
        "logits_divisor": ("logits_scaling", 1.0),
    },
    exported_with={},
    defaults={"num_local_experts": 8},
    required={
        **LLAMA.required,
        "mamba_conv_bias": (True,),
        "mamba_proj_bias": (False,),
        "time_step_limit": NO_LIMIT,
        "normalization_function": ("rmsnorm",),
    },
    harmless=(
        *("attention_dropout", "mamba_chunk_size", "init_method", "time_step_min", "time_step_max"),
        # Only experts read these.
        *("intermediate_size", "num_experts_per_tok", "router_aux_loss_coef", "output_router_logits"),
    ),
    obeys_tokenizer_class=False,
)
