"""A GPT from a headerless file of float32 numbers."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from ssmjax.convert.checks import claimed_model, imported
from ssmjax.convert.naming import FLAT
from ssmjax.convert.vocabulary import ids_only
from ssmjax.data.tokenizers import Tokenizer, bpe_size, named_tokenizer
from ssmjax.errors import UserError
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.gpt import GPT, is_plain_gpt
from ssmjax.reporting import Reporter
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings

_NUMBER = np.dtype("<f4")


def read(
    file: Path, source: recipes.Recipe, changes: Mapping[str, Any], tokenizer: Tokenizer | None, reporter: Reporter
) -> TrainedModel:
    """The file says nothing about itself, so the model is the recipe's, with `changes`."""
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check the path.")
    changes, recipe = recipes.changes(changes), str(source) if isinstance(source, str | Path) else "your recipe"
    recipes.check_groups(changes, "model")
    settings = recipes.load_recipe(recipes.read_recipe(source), changes)
    if settings.model.get("name") != "gpt":
        raise UserError(f"A flat file holds a GPT, which {recipe} is not. Choose another --recipe.")
    if "model.width" in changes and "model.heads" not in changes:
        raise UserError(
            f"model.width is not left to {recipe}, and the file does not show its heads. Add --set model.heads=N."
        )
    if "vocabulary_size" not in settings.model:
        tokenizer = tokenizer or _offline_tokenizer(settings)
        size = tokenizer.vocabulary_size if tokenizer else _learned_size(settings, recipe)
        settings = dataclasses.replace(settings, model=settings.model | {"vocabulary_size": size})
    model = cast(GPT, claimed_model(settings.model, f"The recipe {recipe}"))
    if not is_plain_gpt(model):
        raise UserError("A flat file has no place for mixers other than attention. Leave model.mixers out.")
    shapes = FLAT.shapes(model)
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=object).tolist()
    if (length := file.stat().st_size) != ends[-1] * _NUMBER.itemsize:
        raise UserError(
            f"{file} has the wrong length: {length:,} bytes, where the {ends[-1]:,} float32 parameters of {recipe} "
            f"take {ends[-1] * _NUMBER.itemsize:,}. Copy it again, or give its sizes with --recipe or --set "
            "model.KEY=VALUE."
        )
    pieces = np.split(np.fromfile(file, _NUMBER), ends[:-1])
    tensors = {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
    params = FLAT.read(model, tensors, file)
    return imported("gpt", model, params, tokenizer or ids_only(model.vocabulary_size, file, reporter))


def _offline_tokenizer(settings: Settings) -> Tokenizer | None:
    name = settings.data.tokenizer
    return named_tokenizer(name) if name.partition(":")[0] in ("byte", "ascii", "ids") else None


def _learned_size(settings: Settings, recipe: str | Path) -> int:
    if settings.data.tokenizer.partition(":")[0] != "bpe":
        raise UserError(f"{recipe} does not fix its vocabulary. Give --tokenizer, or --set model.vocabulary_size=N.")
    return bpe_size(settings.data.tokenizer)
