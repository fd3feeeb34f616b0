"""Safetensors files, whole or in shards, and the JSON files that go with them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
import safetensors
import safetensors.numpy

from ssmjax.errors import UserError
from ssmjax.files import write_atomically

Tensors = dict[str, np.ndarray]

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_PARAMETER = re.compile(r".+\.\w*(weight|bias)")


def find_weights(source: Path) -> Path:
    """The safetensors file, or the index of shards, that `source` is or holds."""
    if not source.exists():
        raise UserError(f"There is no file or folder {source}. Check the path.")
    files = [source] if source.is_file() else sorted(source.iterdir())
    for pattern in (WEIGHTS, "*.safetensors.index.json", "*.safetensors"):
        found = [file for file in files if file.match(pattern)]
        if len(found) > 1:
            raise UserError(f"{source} holds {', '.join(file.name for file in found)}. Give one of those files.")
        if found:
            return found[0]
    if pickles := [file for file in files if file.suffix in _PICKLES]:
        raise UserError(
            f"{pickles[0]} is named like a pickle, which can run code, so ssmjax never opens one. "
            "Save the weights with safetensors.torch.save_model."
        )
    if source.is_dir():
        raise UserError(f"{source} has no {WEIGHTS}, nor any other .safetensors file. Check the path.")
    return source


def shard_names(index: Path) -> list[str]:
    places = read_config(index).get("weight_map")
    if not isinstance(places, dict) or not all(re.fullmatch(r"\w[\w.-]*", str(name)) for name in places.values()):
        raise UserError(f"{index} has no weight_map of files in its own folder. Copy or download it again.")
    return sorted(set(map(str, places.values())))


def read_tensors(path: Path) -> Tensors:
    """Every tensor of a file, or of the shards that an index lists, in the type it was saved in."""
    files = [path.with_name(name) for name in shard_names(path)] if path.name.endswith(".index.json") else [path]
    return {name: tensor for file in files for name, tensor in _read_file(file).items()}


def _read_file(path: Path) -> Tensors:
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy or download it again.")
    try:
        # A mapped file would count toward the process's memory, beside the copies that are made of it.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            tensors = {name: _read_tensor(file, name, path) for name in file.offset_keys()}
            notes = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). Copy or download it again."
        ) from error
    # PyTorch's save_model keeps one name of a shared tensor, and notes the others among any free-form metadata.
    shared = {alias: tensors[name] for alias, name in notes.items() if name in tensors and _PARAMETER.fullmatch(alias)}
    return shared | tensors


def _read_tensor(file: Any, name: str, path: Path) -> np.ndarray:
    try:
        return file.get_tensor(name)
    except (TypeError, AttributeError) as error:  # NumPy lacks the type
        kind = file.get_slice(name).get_dtype()
        raise UserError(f"{path}: the tensor {name} has the type {kind}. Save it as F32, F16 or BF16.") from error


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    # The library writes an array's memory as it lies, which would scramble a transposed one.
    in_rows = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(in_rows, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path.name}: {error}") from error
    path.chmod(mode)  # the library's own temporary file is readable by its owner alone


def read_config(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, it allows UTF-16 and a byte order mark
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy or download it again.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is truncated or not JSON ({error}). Correct it, or copy it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Correct it, or copy it again.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")
