"""`new_model`: a recipe's model before any training."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ssmjax.api.load import Source, load
from ssmjax.data.run_data import RunData
from ssmjax.hardware.devices import start_devices
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.parameters import draw
from ssmjax.models.registry import build_model, model_settings
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.runs.manifest import IMPORTED
from ssmjax.settings import recipes
from ssmjax.training.resolving import resolve
from ssmjax.training.warm_start import warm_start


def new_model(
    recipe: recipes.Recipe,
    *,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    init_from: Source | None = None,
    settings: Mapping[str, Any] | None = None,
    reporter: Reporter | None = None,
) -> TrainedModel:
    """The weights, tokenizer and held-out text that `train` would begin with, given the same arguments."""
    reporter = reporter or Reporter()
    start_devices()
    changes = recipes.changes(settings, data, val_data)
    resolved = resolve(recipe, changes, (), reporter, is_new_model=init_from is None).settings
    tokenizer = weights = None
    if init_from is not None:
        source = load(init_from, reporter=reporter)
        resolved, tokenizer, weights = warm_start(resolved, source, changes, reporter, will_train=False)
    reads_text = init_from is None or any(build_objective(stage).reads_text for stage in resolved.stages)
    text = RunData(resolved, tokenizer, reads_text, reporter)
    held_out = text.held_out(2)
    model = build_model(resolved, text.tokenizer.vocabulary_size)
    resolved = dataclasses.replace(resolved, model=model_settings(resolved, model))
    params = draw(model.plan(), resolved.seed, weights)
    origin = {"recipe": IMPORTED, "hashes": text.hashes}
    return TrainedModel(model, params, text.tokenizer, resolved, origin=origin, read_held_out=lambda: held_out)
