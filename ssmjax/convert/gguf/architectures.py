"""llama.cpp's architecture for each family of transformers, as the steps that lead from one layout to the other."""

from collections.abc import Callable

import numpy as np

from ssmjax.arrays import Params
from ssmjax.convert.gguf import mixers
from ssmjax.convert.gguf.draft import Draft, obstacle
from ssmjax.convert.hf import idle_block
from ssmjax.convert.hf.families import family_of
from ssmjax.convert.hf.layout import write_weights
from ssmjax.models.contract import LanguageModel

_ENDLESS = 2**20  # the context that llama.cpp's own converter gives a recurrent model
_LONG = 2**15  # in its place, where llama.cpp would make a cache of that length for an idle block
_GRANITE_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}


def architecture(model: LanguageModel, params: Params) -> Draft:
    family, stack = family_of(model, "gguf")
    name, steps = _ARCHITECTURES[family.model_type]
    # llama.cpp's hybrids, too, crash without a block of attention.
    stack, params = idle_block.added(family, stack, params)
    draft = Draft(name, stack, family.write_config(stack), write_weights(family, stack, params))
    draft.sizes["context_length"] = model.context_limit() or (_ENDLESS if stack is model else _LONG)
    for step in (_stack, *steps):
        step(draft)
    return draft


def _stack(draft: Draft) -> None:
    model, design = draft.model, draft.model.design
    draft.sizes |= {
        "block_count": model.depth,
        "embedding_length": model.width,
        "feed_forward_length": design.mlp_width,
        "attention.head_count": model.heads,
        f"attention.layer_norm{'' if design.norm_centres else '_rms'}_epsilon": float(design.norm_epsilon),
    }


def _gpt2(draft: Draft) -> None:
    if (activation := draft.model.design.activation) != "gelu_tanh":
        raise obstacle("activation", activation, "gelu_tanh", "has only the tanh form of GELU")
    # GPT-2 alone keeps its matrices as [in, out].
    draft.tensors = {name: it.T if ".c_" in name else it for name, it in draft.tensors.items()}


def _mamba2(draft: Draft) -> None:
    draft.sizes |= {"feed_forward_length": 0, "attention.head_count": draft.config["num_heads"]}


def _qwen2(draft: Draft) -> None:
    model, size = draft.model, draft.config["head_dim"]
    if size * model.heads != model.width:
        raise obstacle("mixer_options.attention_head_size", size, 0, "divides a Qwen2's width among its heads")


def _granite(draft: Draft) -> None:
    config, tensors = draft.config, draft.tensors
    for layer in draft.prefixes("shared_mlp.input_linear.weight"):
        gate, up = np.split(tensors.pop(layer + "shared_mlp.input_linear.weight"), 2)
        tensors[layer + "mlp.gate_proj.weight"] = gate
        tensors[layer + "mlp.up_proj.weight"] = up
        tensors[layer + "mlp.down_proj.weight"] = tensors.pop(layer + "shared_mlp.output_linear.weight")
    draft.sizes |= {ours: float(config[theirs]) for ours, theirs in _GRANITE_SCALES.items()}
    draft.sizes["rope.scaling.finetuned"] = "rope.freq_base" in draft.sizes  # its switch for RoPE
    if not draft.mixer("mamba2"):
        draft.name = "granite"
        return
    mixers.mamba2(draft)
    # A block with no heads for keys is recurrent.
    heads = config["num_key_value_heads"]
    draft.sizes["attention.head_count_kv"] = [heads * (name == "attention") for name in draft.model.block_mixers()]


def _qwen35(draft: Draft) -> None:
    for name in set(draft.named("norm.weight")) - set(draft.named("linear_attn.norm.weight")):
        draft.tensors[name] = draft.tensors[name] + 1  # transformers keeps these gains less 1
    # The pairs of channels go to an image's three axes in turn. A pair in none of those sections would not be turned.
    pairs = draft.sizes["rope.dimension_count"] // 2
    draft.sizes["rope.dimension_sections"] = [*(len(range(axis, pairs, 3)) for axis in range(3)), 0]
    draft.sizes["full_attention_interval"] = _attention_interval(list(draft.model.block_mixers()))


def _attention_interval(names: list[str]) -> int:
    interval = names.index("attention") + 1
    if interval == 1 or any((name == "attention") != (number % interval == 0) for number, name in enumerate(names, 1)):
        rule = "needs a pattern that repeats, of deltanets and then one attention"
        raise obstacle("mixers", ",".join(names), "deltanet,attention", rule)
    return interval


_ARCHITECTURES: dict[str, tuple[str, tuple[Callable[[Draft], None], ...]]] = {  # by model_type
    "gpt2": ("gpt2", (_gpt2,)),
    "llama": ("llama", (mixers.attention, mixers.llama_rope)),
    "mistral": ("llama", (mixers.attention, mixers.llama_rope)),
    "mamba2": ("mamba2", (mixers.mamba2, _mamba2)),
    "qwen2": ("qwen2", (mixers.attention, mixers.qwen_rope, _qwen2)),
    "qwen3": ("qwen3", (mixers.attention, mixers.qwen_rope)),
    "granitemoehybrid": ("granitehybrid", (mixers.attention, mixers.llama_rope, _granite)),
    "qwen3_5_text": ("qwen35", (mixers.attention, mixers.qwen_rope, mixers.deltanet, _qwen35)),
}
