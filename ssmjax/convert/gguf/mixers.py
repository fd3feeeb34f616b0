"""What llama.cpp needs to know of each mixer, and how its tensors differ from those of transformers."""

import numpy as np

from ssmjax.convert.gguf.draft import Draft, obstacle


def attention(draft: Draft) -> None:
    mixer, size = draft.mixer("attention"), draft.config["head_dim"]
    if mixer.window:
        raise obstacle("mixer_options.window", mixer.window, 0, "would ignore a sliding window")
    draft.sizes |= {
        "attention.head_count_kv": draft.config["num_key_value_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
    }
    if mixer.rope_share:
        draft.sizes |= {"rope.dimension_count": int(size * mixer.rope_share), "rope.freq_base": float(mixer.rope_base)}


def llama_rope(draft: Draft) -> None:
    """This form pairs neighbouring channels, and takes a divisor for each frequency."""
    mixer, size = draft.mixer("attention"), draft.config["head_dim"]
    if not mixer.rope_share:
        return
    for name in draft.named("q_proj.weight", "k_proj.weight"):
        tensor = draft.tensors[name]
        draft.tensors[name] = tensor.reshape(-1, 2, size // 2, draft.model.width).swapaxes(1, 2).reshape(tensor.shape)
    if mixer.rope_factor != 1:
        draft.tensors["rope_freqs.weight"] = mixer.rope_base ** -(np.arange(0, size, 2) / size) / mixer.frequencies()


def qwen_rope(draft: Draft) -> None:
    """This form pairs channels as we do."""
    if (factor := draft.mixer("attention").rope_factor) != 1:
        raise obstacle("mixer_options.rope_factor", factor, 1, "would ignore it in a Qwen")


def mamba2(draft: Draft) -> None:
    mixer, tensors, inner = draft.mixer("mamba2"), draft.tensors, 2 * draft.model.width
    if mixer.inner_expansion != 2:
        raise obstacle(
            "mixer_options.inner_expansion", mixer.inner_expansion, 2, "has only an inner width of twice the width"
        )
    if (state := mixer.state_size) > inner:
        raise obstacle("mixer_options.state_size", state, inner, "needs a state of at most twice the width")
    # llama.cpp needs a state size that divides the inner width. Channels of zeros in B and C change nothing.
    padded = next(size for size in range(state, inner + 1) if inner % size == 0)
    gaps = np.repeat(state * np.arange(1, 2 * mixer.groups + 1), padded - state)
    for prefix in draft.prefixes("A_log"):
        for name, first in (("in_proj.weight", 2 * inner), ("conv1d.weight", inner), ("conv1d.bias", inner)):
            tensors[prefix + name] = np.insert(tensors[prefix + name], first + gaps, 0, axis=0)
        _respell_recurrence(draft, prefix)
        tensors[prefix + "A_log"] = tensors[prefix + "A_log"][:, None]
        tensors[prefix + "D"] = tensors[prefix + "D"][:, None]
        tensors[prefix + "norm.weight"] = tensors[prefix + "norm.weight"].reshape(mixer.groups, -1)
    draft.sizes |= {
        "ssm.time_step_rank": inner // mixer.head_size,
        "ssm.conv_kernel": mixer.taps,
        "ssm.inner_size": inner,
        "ssm.state_size": padded,
        "ssm.group_count": mixer.groups,
    }


def deltanet(draft: Draft) -> None:
    config, tensors = draft.config, draft.tensors
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    size = config["linear_value_head_dim"]
    if config["linear_key_head_dim"] != size:
        raise obstacle(
            "mixer_options.key_size", config["linear_key_head_dim"], size, "has one size for keys and values"
        )
    # Here the heads that share a key are neighbours. In llama.cpp they lie `key_heads` apart.
    order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    channels = np.arange(heads * size).reshape(heads, size)[order].ravel()
    keyed = 2 * key_heads * size  # the queries and keys come before the values
    convolved = np.concatenate([np.arange(keyed), keyed + channels])
    rows = dict.fromkeys(("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), order)
    rows["in_proj_qkv.weight"] = rows["conv1d.weight"] = convolved
    rows["in_proj_z.weight"] = channels
    for prefix in draft.prefixes("A_log"):
        tensors |= {prefix + name: tensors[prefix + name][indices] for name, indices in rows.items()}
        tensors[prefix + "out_proj.weight"] = tensors[prefix + "out_proj.weight"][:, channels]
        _respell_recurrence(draft, prefix)
    draft.sizes |= {
        "ssm.time_step_rank": heads,
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.inner_size": heads * size,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
    }


def _respell_recurrence(draft: Draft, prefix: str) -> None:
    tensors = draft.tensors
    tensors[prefix + "A_log"] = -np.exp(tensors[prefix + "A_log"])
    tensors[prefix + "conv1d.weight"] = tensors[prefix + "conv1d.weight"][:, 0]
    tensors[prefix + "dt_proj.bias"] = tensors.pop(prefix + "dt_bias")
