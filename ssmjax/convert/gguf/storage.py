"""The type in which each tensor is stored, by the rules of llama.cpp's own converter."""

import math
from typing import Any

import numpy as np

from ssmjax.convert.gguf.library import library
from ssmjax.errors import UserError, unknown
from ssmjax.formats.tensors import Tensors
from ssmjax.reporting import Reporter

_FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
# These have two axes, but llama.cpp adds them or multiplies by them elementwise, which it does only in float32.
_NOT_MATRICES = ("_norm.weight", "ssm_conv1d.weight", "position_embd.weight")
_Q8_BLOCK = 32
_LARGEST_F16 = float(np.finfo(np.float16).max)
_LARGEST = {"f16": _LARGEST_F16, "q8_0": 127 * _LARGEST_F16}  # a block's scale is a float16


def checked_dtype(dtype: str) -> str:
    if str(dtype).lower() not in _FILE_TYPES:
        raise unknown("dtype", dtype, _FILE_TYPES)
    return dtype.lower()


def write_file(writer: Any, tensors: Tensors, dtype: str, reporter: Reporter) -> None:
    """`writer` has every other entry. The tensors are converted one at a time, so memory holds no second model."""
    gguf = library()
    dtypes = {name: _dtype_of(name, tensor, dtype) for name, tensor in tensors.items()}
    if dtype == "q8_0" and (count := list(dtypes.values()).count("f16")):
        reporter.note(f"Q8_0 needs rows that are a multiple of {_Q8_BLOCK} long. Matrices kept in f16: {count}.")
    kinds = {name: gguf.GGMLQuantizationType[it.upper()] for name, it in dtypes.items()}
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name]))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kinds[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            _check_range(name, tensor, dtypes[name])
            writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(tensor, np.float32), kinds[name]))
    finally:
        writer.close()


def _dtype_of(name: str, tensor: np.ndarray, dtype: str) -> str:
    if tensor.ndim < 2 or not name.endswith(".weight") or name.endswith(_NOT_MATRICES):
        return "f32"
    return "f16" if dtype == "q8_0" and tensor.shape[-1] % _Q8_BLOCK else dtype


def _check_range(name: str, tensor: np.ndarray, dtype: str) -> None:
    if dtype in _LARGEST and (largest := max(tensor.max(), -tensor.min())) > _LARGEST[dtype]:
        raise UserError(f"The tensor {name} holds {largest:.3g}, which is too large for {dtype}. Use --dtype bf16.")
