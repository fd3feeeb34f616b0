"""GPT-2."""

from typing import Any

from ssmjax.convert.hf.family import Block, Family
from ssmjax.models.stack import Stack

_ACTIVATIONS = {"gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu": ("gelu",), "relu": ("relu",)}
_SUMMARY = ("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout")


def _write_dropout(model: Stack, mixer: Any) -> dict[str, Any]:
    return {"embd_pdrop": model.dropout, "attn_pdrop": 0.0}


_BLOCK = Block(
    mixer="attention",
    has_mlp=True,
    write_options=_write_dropout,
    places={
        "attention_norm.gain": "ln_1.weight",
        "attention_norm.bias": "ln_1.bias",
        "qkv.weight": "attn.c_attn.weight",
        "qkv.bias": "attn.c_attn.bias",
        "attention_output.weight": "attn.c_proj.weight",
        "attention_output.bias": "attn.c_proj.bias",
        "mlp_norm.gain": "ln_2.weight",
        "mlp_norm.bias": "ln_2.bias",
        "up.weight": "mlp.c_fc.weight",
        "up.bias": "mlp.c_fc.bias",
        "down.weight": "mlp.c_proj.weight",
        "down.bias": "mlp.c_proj.bias",
    },
)

GPT2 = Family(
    model_type="gpt2",
    architectures=("GPT2LMHeadModel", "GPT2Model"),
    model="gpt",
    blocks={"attention": _BLOCK},
    settings={
        "vocabulary_size": ("vocab_size", 50257),
        "context": ("n_positions", 1024),
        "width": ("n_embd", 768),
        "depth": ("n_layer", 12),
        "heads": ("n_head", 12),
        "mlp_width": ("n_inner", 0),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "dropout": ("resid_pdrop", 0.1),
        "tied": ("tie_word_embeddings", True),
    },
    choices={"activation": ("activation_function", _ACTIVATIONS)},
    imported_with={"norm_bias": True, "linear_bias": True},
    exported_with={"norm": "pre", "head_bias": False},
    required={"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,), "n_special": (0,)},
    harmless=("n_ctx", "embd_pdrop", "attn_pdrop", "reorder_and_upcast_attn", "predict_special_tokens", *_SUMMARY),
    default_ending=50256,
    tokenizer_class="GPT2Tokenizer",
    prefix="transformer.",
    layer="h.{}.",
    places={
        "embedding.tokens": "wte.weight",
        "embedding.positions": "wpe.weight",
        "head.norm.gain": "ln_f.weight",
        "head.norm.bias": "ln_f.bias",
    },
    inputs_first=True,
)
