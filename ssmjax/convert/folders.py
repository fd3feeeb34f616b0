"""Exported folders, which can be used wherever a finished run can."""

from pathlib import Path
from typing import Any

from ssmjax.convert import exported, huggingface
from ssmjax.convert.weights import Weights
from ssmjax.formats.tensors import INDEX, WEIGHTS, read_json
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder

IMPORTED = "imported"  # in place of a recipe's name


def is_export(folder: RunFolder) -> bool:
    return not folder.exists() and any((folder.path / name).is_file() for name in (exported.SIDECAR, WEIGHTS, INDEX))


def open_export(folder: Path, reporter: Reporter) -> Weights:
    if _is_gpt2(folder):
        return huggingface.read(folder, None, reporter)
    return exported.read(folder / WEIGHTS, folder / exported.SIDECAR)


def origin(folder: RunFolder) -> dict[str, Any]:
    """How a run or an export came about: its `recipe` and, where known, its hashes, parents and versions."""
    if not is_export(folder):
        return {key: getattr(folder.manifest(), key) for key in ("recipe", "hashes", "parents", "versions")}
    stored = None if _is_gpt2(folder.path) else read_json(folder.path / exported.SIDECAR).get("provenance")
    return {"recipe": IMPORTED} | (stored if isinstance(stored, dict) else {})


def _is_gpt2(folder: Path) -> bool:
    return (folder / huggingface.CONFIG).is_file() and not (folder / exported.SIDECAR).is_file()
