"""What llama.cpp needs to know of each family, and how its tensors differ from those of transformers."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ssmjax.arrays import Params
from ssmjax.convert.hf.families import family_of, misfit
from ssmjax.convert.hf.layout import write_weights
from ssmjax.formats.tensors import Tensors
from ssmjax.models.contract import LanguageModel
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.stack import Stack

_ENDLESS = 2**20  # the context that llama.cpp's own converter gives a recurrent model


@dataclass(frozen=True)
class Architecture:
    name: str
    sizes: dict[str, Any]
    tensors: Tensors  # under the names of transformers, which the gguf package translates


def architecture(model: LanguageModel, params: Params) -> Architecture:
    family, stack = family_of(model, "gguf")
    if family.model_type not in _ARCHITECTURES:
        raise misfit("has a sliding window" if family.model_type == "mistral" else f"is a {family.model_type}", "gguf")
    return _ARCHITECTURES[family.model_type](stack, family.write_config(stack), write_weights(family, stack, params))


def _sizes(model: Stack) -> dict[str, Any]:
    design = model.design
    return {
        "block_count": model.depth,
        "context_length": model.context,
        "embedding_length": model.width,
        "feed_forward_length": design.mlp_width,
        "attention.head_count": model.heads,
        f"attention.layer_norm{'' if design.norm_centres else '_rms'}_epsilon": float(design.norm_epsilon),
    }


def _gpt2(model: Stack, config: dict[str, Any], tensors: Tensors) -> Architecture:
    if model.design.activation != "gelu_tanh":
        raise misfit(f"has the activation {model.design.activation} in place of gelu_tanh", "gguf")
    # GPT-2 alone keeps its matrices as [in, out].
    return Architecture("gpt2", _sizes(model), {name: it.T if ".c_" in name else it for name, it in tensors.items()})


def _llama(model: Stack, config: dict[str, Any], tensors: Tensors) -> Architecture:
    mixer = cast(Attention, model.built_mixers()[0])
    size = config["head_dim"]
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE pairs neighbouring channels
            tensors[name] = tensor.reshape(-1, 2, size // 2, model.width).swapaxes(1, 2).reshape(tensor.shape)
    if mixer.rope_factor != 1:
        tensors["rope_freqs.weight"] = mixer.rope_base ** -(np.arange(0, size, 2) / size) / mixer.frequencies()
    sizes = _sizes(model) | {"attention.head_count_kv": config["num_key_value_heads"]}
    sizes |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
    return Architecture("llama", sizes | {"rope.freq_base": float(mixer.rope_base)}, tensors)


def _mamba2(model: Stack, config: dict[str, Any], tensors: Tensors) -> Architecture:
    if config["expand"] != 2:
        raise misfit(f"has an inner_expansion of {config['expand']} in place of 2", "gguf")
    inner, state = 2 * model.width, config["state_size"]
    if state > inner:
        raise misfit(f"has a state_size of {state}, more than twice its width", "gguf")
    # llama.cpp needs a state size that divides the inner width. Channels of zeros in B and C change nothing.
    padded = next(size for size in range(state, inner + 1) if inner % size == 0)
    gaps = np.repeat(state * np.arange(1, 2 * config["n_groups"] + 1), padded - state)
    for mixer in (f"backbone.layers.{n}.mixer." for n in range(model.depth)):
        for name, first in (("in_proj.weight", 2 * inner), ("conv1d.weight", inner), ("conv1d.bias", inner)):
            tensors[mixer + name] = np.insert(tensors[mixer + name], first + gaps, 0, axis=0)
        tensors[mixer + "A_log"] = -np.exp(tensors[mixer + "A_log"])[:, None]
        tensors[mixer + "D"] = tensors[mixer + "D"][:, None]
        tensors[mixer + "conv1d.weight"] = tensors[mixer + "conv1d.weight"][:, 0]
        tensors[mixer + "norm.weight"] = tensors[mixer + "norm.weight"].reshape(config["n_groups"], -1)
        tensors[mixer + "dt_proj.bias"] = tensors.pop(mixer + "dt_bias")
    sizes = _sizes(model) | {
        "context_length": _ENDLESS,
        "feed_forward_length": 0,
        "attention.head_count": config["num_heads"],
        "ssm.time_step_rank": config["num_heads"],
        "ssm.conv_kernel": config["conv_kernel"],
        "ssm.inner_size": inner,
        "ssm.state_size": padded,
        "ssm.group_count": config["n_groups"],
    }
    return Architecture("mamba2", sizes, tensors)


_ARCHITECTURES = {"gpt2": _gpt2, "llama": _llama, "mamba2": _mamba2}  # by model_type
