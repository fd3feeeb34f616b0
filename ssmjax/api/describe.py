"""`describe`: the parts and settings of a run, an export or a recipe."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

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
from ssmjax.runs.folder import RunFolder, run_at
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
    reporter = reporter or Reporter()
    folder = None if isinstance(source, TrainedModel) else run_at(source)
    if folder is None and not isinstance(source, TrainedModel):
        from ssmjax.training.resolving import recipe_settings  # slow to import

        recipe = recipe_settings(recipes.read_recipe(source), recipes.changes(settings))
        return _description(recipe, _vocabulary_size(recipe, reporter))
    if settings:
        raise UserError(f"The settings of the run {source} are fixed. Leave --set out.")
    if folder and not is_export(folder) and not folder.snapshots.paths():  # it has no checkpoint yet
        return describe_plan(folder.path)
    trained = load(folder.path if folder else cast(TrainedModel, source), reporter=reporter)
    description = _description(trained.settings, trained.tokenizer.vocabulary_size, trained.params)
    return description | {"progress": dataclasses.asdict(trained.progress)}


def describe_plan(run: Path) -> dict[str, Any]:
    """What `describe` says of a run that has all its parts, but for its progress. No weight is read."""
    folder = RunFolder(run)
    return _description(folder.settings(), folder.tokenizer().vocabulary_size)


def _description(settings: Settings, vocabulary_size: int, weights: arrays.Params | None = None) -> dict[str, Any]:
    values = dataclasses.asdict(settings)
    parts = {}
    if settings.model:  # some recipes take theirs from --init-from
        model = without_kernels(build_model(settings, vocabulary_size))
        plan = model.plan()
        counted = plan if weights is None else weights
        parts = {name: arrays.count(counted[name]) for name in plan if name in counted}
        values["model"] = model_settings(settings, model)
    for stage, stage_values in zip(settings.stages, values["stages"], strict=True):
        stage_values["objective"] |= dataclasses.asdict(build_objective(stage))
        stage_values["optimizer"] = dataclasses.asdict(stage.optimizer.written_out())
    return {"parts": parts, "parameters": sum(parts.values()), "settings": values}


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
