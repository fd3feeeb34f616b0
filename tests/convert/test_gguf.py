"""GGUF without llama.cpp: the types of its tensors, and what is refused."""

import gguf
import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from tests.convert.support import (
    SMALL_GPT,
    SMALL_GRANITE,
    SMALL_LLAMA,
    SMALL_MAMBA,
    SMALL_QWEN2,
    SMALL_QWEN3_5,
    with_options,
)


def new_model(model, **options):
    model = with_options(model, **options)
    return ssmjax.new_model({"model": model, "data": {"tokenizer": "byte"}, "stages": [{"name": "pretrain"}]})


@pytest.fixture(scope="module")
def llama():
    return new_model(SMALL_LLAMA | {"width": 32})


def test_matrices_take_the_type_unless_their_rows_do_not_fill_its_blocks(cli, llama, tmp_path):
    said = cli("export", llama.save(tmp_path / "run"), "--format", "gguf", "--dtype", "Q8_0", "--out", tmp_path / "a")
    assert "kept in f16: 2" in said.err
    tensors = {it.name: it for it in gguf.GGUFReader(tmp_path / "a").tensors}
    norm, up, down = (tensors[f"blk.0.ffn_{name}.weight"] for name in ("norm", "up", "down"))
    assert [it.tensor_type.name for it in (norm, up, down)] == ["F32", "Q8_0", "F16"]
    expected = llama.params["block_0"]["up"].T
    np.testing.assert_allclose(gguf.dequantize(up.data, up.tensor_type), expected, atol=np.abs(expected).max() / 200)


def test_an_unknown_type_and_a_weight_that_would_overflow_are_refused(llama, tmp_path):
    large = llama.with_params(arrays.merge(llama.params, {"block_1": {"up": np.full((32, 20), -1e5)}}))
    for dtype, message in {"q4_0": "q8_0", "f16": r"blk.1.ffn_up.weight holds 1e\+05.*bf16"}.items():
        with pytest.raises(ssmjax.UserError, match=message):
            ssmjax.export(large, format="gguf", dtype=dtype, out=tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())
    assert ssmjax.export(large, format="gguf", dtype="bf16", out=tmp_path / "model.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "remedy"),
    [
        (SMALL_GPT | {"activation": "relu"}, {}, "activation=gelu_tanh"),
        (SMALL_LLAMA, {"window": 5}, "mixer_options.window=0"),
        (SMALL_MAMBA, {"state_size": 33}, "mixer_options.state_size=32"),
        (SMALL_GRANITE, {"inner_expansion": 3}, "mixer_options.inner_expansion=2"),
        (SMALL_QWEN2, {}, "mixer_options.attention_head_size=0"),
        (SMALL_QWEN3_5, {}, "mixer_options.key_size=5"),
        (SMALL_QWEN3_5 | {"mixers": ["attention", "deltanet"]}, {"key_size": 0}, "mixers=deltanet,attention"),
        (SMALL_LLAMA, {"query_key_norm": True, "output_gate": True}, "mixers=deltanet,attention"),
    ],
)
def test_a_setting_that_llama_cpp_lacks_is_named_with_a_value_that_travels(model, options, remedy, tmp_path):
    with pytest.raises(ssmjax.UserError, match=f"Trained with model.{remedy}, it would travel"):
        ssmjax.export(new_model(model, **options), format="gguf", out=tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())
