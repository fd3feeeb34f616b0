"""Mamba-2."""

import math
from typing import Any

from ssmjax.convert.hf.config import Config, Names, entries
from ssmjax.convert.hf.family import Block, Family
from ssmjax.convert.hf.llama import NO_MULTIPLIERS
from ssmjax.models.mixers.mamba2 import Mamba2
from ssmjax.models.stack import Stack

_OPTIONS: Names = {
    "state_size": ("state_size", 128),
    "head_size": ("head_dim", 64),
    "groups": ("n_groups", 8),
    "inner_expansion": ("expand", 2),
    "taps": ("conv_kernel", 4),
}
NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # as transformers 4 and 5 write it


def _read_options(config: Config) -> dict[str, Any]:
    # flash-linear-attention saves this model_type too, with keys of its own that transformers ignores.
    allowed = {"dt_limit": NO_LIMIT, "norm_eps": (config.get("layer_norm_epsilon", 1e-5),)}
    # Only there does this key count. Older versions of transformers wrote it as true, and never read it.
    allowed["norm_before_gate"] = (False,) if config.get("norm_eps") else (False, True)
    config.require(allowed)
    return config.mixer_sizes(_OPTIONS)


def _write_options(model: Stack, mixer: Mamba2) -> dict[str, Any]:
    return entries(_OPTIONS, mixer) | {"num_heads": mixer.heads, "pad_token_id": None}


MIXER = {
    "input": "in_proj.weight",
    "taps": "conv1d.weight",
    "taps_bias": "conv1d.bias",
    "step_bias": "dt_bias",
    "log_rate": "A_log",
    "skip": "D",
    "output_gain": "norm.weight",
    "output": "out_proj.weight",
}

_BLOCK = Block(
    mixer="mamba2",
    has_mlp=False,
    options=(*_OPTIONS, "chunk"),
    read_options=_read_options,
    write_options=_write_options,
    places={"mamba2_norm.gain": "norm.weight"} | {ours: f"mixer.{theirs}" for ours, theirs in MIXER.items()},
)

MAMBA2 = Family(
    model_type="mamba2",
    architectures=("Mamba2ForCausalLM", "Mamba2Model"),
    model="stack",
    blocks={"linear_attention": _BLOCK},
    settings={
        "vocabulary_size": ("vocab_size", 32768),
        "width": ("hidden_size", 4096),
        "depth": ("num_hidden_layers", 64),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "tied": ("tie_word_embeddings", False),
    },
    imported_with={"heads": 1},  # those are attention's, and 1 divides any width
    exported_with=NO_MULTIPLIERS,
    required={
        "hidden_act": ("silu", "swish"),
        "use_bias": (False,),
        "use_conv_bias": (True,),
        "time_step_limit": NO_LIMIT,
        "rms_norm": (True,),
        "rmsnorm": (True,),
        "D_has_hdim": (False,),
    },
    harmless=(
        # How the first weights were drawn.
        *("time_step_min", "time_step_max", "time_step_floor", "time_step_init_scheme", "time_step_scale"),
        *("dt_min", "dt_max", "dt_init_floor", "A_init_range", "conv_init", "rescale_prenorm_residual"),
        # How the same sums are computed, and sizes that nothing reads.
        *("chunk_size", "residual_in_fp32", "fuse_norm", "fuse_cross_entropy", "fuse_linear_cross_entropy"),
        *("use_l2warp", "time_step_rank", "intermediate_size"),
    ),
    default_ending=2,
    tokenizer_class="GPTNeoXTokenizer",
    prefix="backbone.",
    layer="layers.{}.",
    places={"embedding.tokens": "embeddings.weight", "head.norm.gain": "norm_f.weight"},
    respelled={"embedding.weight": "embeddings.weight"},  # as in the authors' own checkpoints
)
