"""Exported folders, which can be used wherever a finished run can."""

from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.convert import exported, hf
from ssmjax.errors import UserError
from ssmjax.formats.tensors import WEIGHTS, find_weights, read_config
from ssmjax.inference.trained import TrainedModel
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import IMPORTED

_SAFETENSORS = ("*.safetensors", "*.safetensors.index.json")
_SIGNS = (exported.SIDECAR, *_SAFETENSORS, "pytorch_model*.bin", hf.ADAPTER_CONFIG)


def is_export(folder: RunFolder) -> bool:
    """Whether it looks meant as one. Opening it says what is wrong with a near miss."""
    return not folder.exists() and _holds(folder.path, _SIGNS)


def _holds(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(path.match(it) if path.is_file() else any(path.glob(it)) for it in patterns)


def open_export(folder: Path, reporter: Reporter) -> TrainedModel:
    if _is_hf(folder):
        found = hf.read(hf.locate(folder, with_tokenizer=True), None, reporter)
        _widen(found.params)
        return found
    return exported.read(folder / WEIGHTS, folder / exported.SIDECAR)


def _widen(weights: dict[str, Any]) -> None:
    """In place, so that memory never holds all of them in two types."""
    for name, value in weights.items():
        if isinstance(value, dict):
            _widen(value)
        else:
            weights[name] = np.asarray(value, np.float32, order="C")


def source_files(folder: Path) -> list[Path]:
    """What a run or an export is read from. An adapter's base may lie elsewhere. One on the hub is public."""
    is_adapter = is_export(RunFolder(folder)) and (folder / hf.ADAPTER_CONFIG).is_file()
    bases = hf.locate(folder, with_tokenizer=False)[1:] if is_adapter else []
    return [*folder.iterdir(), *(base.folder for base in bases if base.is_local)]


def origin(folder: RunFolder) -> dict[str, Any]:
    """How a run or an export came about: its `recipe` and, where known, its hashes, parents and versions."""
    if not is_export(folder):
        return {key: getattr(folder.manifest(), key) for key in ("recipe", "hashes", "parents", "versions")}
    stored = None if _is_hf(folder.path) else read_config(folder.path / exported.SIDECAR).get("provenance")
    return {"recipe": IMPORTED} | (stored if isinstance(stored, dict) else {})


def _is_hf(folder: Path) -> bool:
    """Whether it is an hf export rather than a safetensors one. Anything else is refused."""
    if (folder / exported.SIDECAR).is_file():
        return False
    if (folder / hf.CONFIG).is_file() or (folder / hf.ADAPTER_CONFIG).is_file():
        return True
    if not _holds(folder, (exported.SIDECAR, *_SAFETENSORS)):
        find_weights(folder)  # which refuses a pickle
    otherwise = "or make a run of another trainer's weights with `ssmjax import safetensors`"
    if folder.is_file():
        raise UserError(f"{folder} is a single file. Give the folder of an export, {folder.parent}, {otherwise}.")
    raise UserError(f"{folder} has neither {exported.SIDECAR} nor {hf.CONFIG}. Restore it, {otherwise}.")
