"""`describe`: the parts and settings of a run, an export or a recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ssmjax import arrays
from ssmjax.api.load import load
from ssmjax.convert.folders import is_export
from ssmjax.data.mixture import load_mixture
from ssmjax.data.tokenizers import bpe_size, is_learned, named_tokenizer
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.errors import UserError
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.kernel_choice import without_kernels
from ssmjax.models.registry import build_model, model_settings
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import run_at
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings


def describe(
    source: recipes.Recipe | TrainedModel,
    *,
    settings: Mapping[str, Any] | None = None,
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """`parts` (parameters in each), `parameters` and `settings`; for a run, also its `progress`.

    A recipe's weights are counted without being made.
    """
    reporter, trained = reporter or Reporter(), None
    if isinstance(source, TrainedModel):
        trained = source
    elif (folder := run_at(source)) is None:
        chosen, settings = recipes.load_recipe(recipes.read_recipe(source), settings or {}), None
        size = _vocabulary_size(chosen, reporter)
    elif is_export(folder) or folder.snapshots.paths():
        trained = load(folder.path, reporter=reporter)
    else:  # a run that has no checkpoint yet
        chosen, size = folder.settings(), folder.tokenizer().vocabulary_size
    if settings:
        raise UserError(f"The settings of the run {source} are fixed. Leave --set out.")
    if trained:
        chosen, size = trained.settings, trained.tokenizer.vocabulary_size
    # Some recipes take their model from --init-from.
    model = without_kernels(build_model(chosen, size)) if chosen.model else None
    plan = model.plan() if model else {}
    weights = trained.params if trained else plan
    parts = {name: arrays.count(weights[name]) for name in plan if name in weights}
    values: dict[str, Any] = dataclasses.asdict(chosen) | {"model": model_settings(chosen, model) if model else {}}
    for stage, written in zip(chosen.stages, values["stages"], strict=True):
        written["objective"] |= dataclasses.asdict(build_objective(stage))
        written["optimizer"] = dataclasses.asdict(stage.optimizer.written_out())
    progress = {} if trained is None else {"progress": dataclasses.asdict(trained.progress)}
    return {"parts": parts, "parameters": sum(parts.values()), "settings": values, **progress}


def _vocabulary_size(settings: Settings, reporter: Reporter) -> int:
    """Without reading the data, where the tokenizer's name is enough."""
    name = settings.data.tokenizer
    if "vocabulary_size" in settings.model:
        return 1  # the model pads to its own size, so no tokenizer has to be downloaded
    if name == "char":
        return load_mixture(settings.data, reporter)[0].corpus.tokenizer.vocabulary_size
    added = settings.data.add_tokens
    return (
        bpe_size(name) + len(added) if is_learned(name) else with_tokens(named_tokenizer(name), added).vocabulary_size
    )
