"""The checks that the readers of all formats share."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.arrays import Params
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError, blaming
from ssmjax.formats.tensors import Tensors
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.contract import LanguageModel
from ssmjax.models.registry import build_model, model_settings
from ssmjax.settings.schema import DataSettings, Settings
from ssmjax.settings.validation import build


def imported(
    name: str, model: LanguageModel, params: Params, tokenizer: Tokenizer, option: str = "--tokenizer"
) -> TrainedModel:
    """With every setting written out, or --init-from would take the others from its recipe."""
    if tokenizer.vocabulary_size > model.vocabulary_size:
        raise UserError(
            f"The tokenizer {tokenizer.name} has {tokenizer.vocabulary_size:,} tokens, but the weights only "
            f"{model.vocabulary_size:,}. Give {option} the one that they were trained with."
        )
    settings = Settings({"name": name}, data=DataSettings(tokenizer=tokenizer.name), precision="fp32")
    return TrainedModel(model, params, tokenizer, dataclasses.replace(settings, model=model_settings(settings, model)))


def claimed_model(options: Mapping[str, Any], source: object) -> LanguageModel:
    """The model that `source` describes. Nothing of its size is allocated."""
    with blaming(source):
        return build_model(build(Settings, {"model": options, "precision": "fp32"}), 1)


def require(names: Collection[str], tensors: Tensors, file: Path) -> None:
    if missing := [name for name in names if name not in tensors]:
        raise UserError(f"{file} lacks {_some(missing)}. Check that it is whole, and that the sizes are its own.")


def checked_tensors(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]], file: Path) -> Tensors:
    """The tensors as float32, provided that they are exactly those of `shapes`."""
    check_shapes(tensors, shapes, file)
    return {name: as_floats(tensors[name], name, file).astype(np.float32, copy=False) for name in shapes}


def check_shapes(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]], file: Path) -> None:
    require(shapes, tensors, file)
    if extra := sorted(tensors.keys() - shapes.keys()):
        raise UserError(f"{file} holds {_some(extra)}, for which the model has no place. Check its kind and sizes.")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise UserError(
                f"{file}: the tensor {name} has the shape {list(tensors[name].shape)}, but the model needs "
                f"{list(shape)}. Check that the sizes are this file's."
            )


def as_floats(tensor: np.ndarray, name: str, file: Path) -> np.ndarray:
    """As float32, unless it is in half precision."""
    label = f"{file}: the tensor {name}"
    if "float" not in tensor.dtype.name:
        raise UserError(f"{label} has the type {tensor.dtype}. Save it as F32, F16 or BF16, without quantizing.")
    with np.errstate(all="ignore"):  # An overflow gives an infinity, which is reported below.
        values = tensor if tensor.itemsize == 2 else tensor.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise UserError(f"{label} holds NaN or infinity. Use a checkpoint from before the training diverged.")
    return values


def _some(names: list[str]) -> str:
    if len(names) == 1:
        return f"the tensor {names[0]}"
    return f"the tensors {', '.join(names[:3])}" + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
