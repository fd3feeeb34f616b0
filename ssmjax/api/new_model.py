"""`new_model`: a recipe's model before any training."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ssmjax.data.run_data import RunData
from ssmjax.hardware.devices import start_devices
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.parameters import draw
from ssmjax.models.registry import build_model, model_settings
from ssmjax.reporting import Reporter
from ssmjax.runs.manifest import IMPORTED
from ssmjax.settings import recipes
from ssmjax.training.context import with_trained_context


def new_model(
    recipe: recipes.Recipe,
    *,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    settings: Mapping[str, Any] | None = None,
    reporter: Reporter | None = None,
) -> TrainedModel:
    """The weights, tokenizer and held-out text that `train` would begin with, given the same arguments."""
    changes = recipes.changes(settings, data, val_data)
    chosen = recipes.load_recipe(recipes.read_recipe(recipe), changes)
    start_devices()
    chosen = with_trained_context(chosen, changes)
    text = RunData(chosen, None, True, reporter or Reporter())
    model, held_out = build_model(chosen, text.tokenizer.vocabulary_size), text.held_out(2)
    chosen = dataclasses.replace(chosen, model=model_settings(chosen, model))
    params, origin = draw(model.plan(), chosen.seed), {"recipe": IMPORTED, "hashes": text.hashes}
    return TrainedModel(model, params, text.tokenizer, chosen, origin=origin, read_held_out=lambda: held_out)
