"""The gated delta rule and the DeltaNet and KDA mixers, against those of transformers' Qwen3.5 and Kimi Linear."""

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax.models.mixers.registry import build_mixer
from ssmjax.models.modern import Modern
from ssmjax.ops.segments import Segments
from tests.support import random_params

pytestmark = pytest.mark.peers


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("reference", ["torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"])
def test_the_delta_rule_gives_the_same_outputs_state_and_gradients(reference):
    import torch
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    chance, rows = np.random.default_rng(0), (2, 70, 3)
    query, key = chance.normal(size=(2, *rows, 16))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    gates = -np.exp(chance.normal(-3, 1, rows)), chance.uniform(0, 2, rows)
    given = [
        np.float32(it) for it in (chance.normal(size=(2, 3, 16, 8)), query, key, chance.normal(size=(*rows, 8)), *gates)
    ]

    def ours(state, query, key, value, log_decay, beta):
        query, beta = query / 16**0.5, beta[..., None]  # theirs scales the query itself
        found = ssmjax.matrix_recurrence(query, key, beta * value, log_decay, beta * key, state=state)
        return sum(jax.numpy.sin(it).sum() for it in found), found

    gradients, found = jax.jit(jax.grad(ours, range(6), has_aux=True))(*given)
    tensors = [torch.tensor(it, requires_grad=True) for it in given]
    outputs, state = getattr(qwen, reference)(*tensors[1:], initial_state=tensors[0], output_final_state=True)
    (outputs.sin().sum() + state.sin().sum()).backward()
    for pair in zip((*found, *gradients), (outputs, state, *(it.grad for it in tensors)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("length", [1, 70])
def test_the_mixer_gives_the_same_outputs(length):
    import torch
    from transformers.models.qwen3_5 import Qwen3_5TextConfig
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    model = Modern(vocabulary_size=4, depth=1, width=24, mixers=("deltanet",), mixer_options={"head_size": 8})
    mixer, weights = build_mixer("deltanet", model), random_params(model)["block_0"]
    sizes = {f"linear_{it}_head_dim": 8 for it in ("key", "value")} | {
        f"linear_num_{it}_heads": 3 for it in ("key", "value")
    }
    theirs = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=24, rms_norm_eps=model.norm_epsilon, **sizes), 0)
    projections = zip(("qkv", "z", "b", "a"), np.split(weights["input"].T, [72, 96, 99]), strict=True)
    named = {f"in_proj_{name}.weight": it for name, it in projections} | {
        "conv1d.weight": weights["taps"][::-1].T[:, None],
        "dt_bias": weights["step_bias"],
        "A_log": weights["log_rate"],
        "norm.weight": weights["output_gain"],
        "out_proj.weight": weights["output"].T,
    }
    theirs.load_state_dict({name: torch.tensor(it.copy()) for name, it in named.items()})
    x = np.random.default_rng(0).standard_normal((2, length, 24), np.float32)
    found, _ = jax.jit(mixer.apply)({"params": weights}, x, mixer.initial_state(2), Segments(x.shape[:2]))
    assert_close(found, theirs(torch.tensor(x)))


@pytest.mark.parametrize("length", [1, 70])
def test_kda_gives_the_outputs_of_kimi_linear(length):
    import torch
    from transformers.models.kimi_linear import KimiLinearConfig
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

    model = Modern(vocabulary_size=4, depth=1, width=24, mixers=("kda",), mixer_options={"head_size": 8})
    mixer, weights = build_mixer("kda", model), random_params(model)["block_0"]
    config = KimiLinearConfig(hidden_size=24, rms_norm_eps=model.norm_epsilon, linear_head_dim=8, linear_num_heads=3)
    theirs = KimiLinearDeltaAttention(config, 0)
    pieces = np.split(weights["input"].T, [24, 48, 72, 80, 88])
    projections = zip(("q", "k", "v", "g_a", "forget_gate.f_a", "b"), pieces, strict=True)
    named = {f"{name}_proj.weight": it for name, it in projections} | {
        "conv1d.weight": weights["taps"][::-1].T[:, None],
        "forget_gate.f_b_proj.weight": weights["step"].T,
        "forget_gate.dt_bias": weights["step_bias"],
        "forget_gate.A_log": weights["log_rate"].reshape(1, 1, 3, 1),
        "g_b_proj.weight": weights["output_gate"].T,
        "o_norm.weight": weights["output_gain"],
        "o_proj.weight": weights["output"].T,
    }
    theirs.load_state_dict({name: torch.tensor(it.copy()) for name, it in named.items()})
    x = np.random.default_rng(0).standard_normal((2, length, 24), np.float32)
    found, _ = jax.jit(mixer.apply)({"params": weights}, x, mixer.initial_state(2), Segments(x.shape[:2]))
    assert_close(found, theirs(torch.tensor(x)))
