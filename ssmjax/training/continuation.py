"""The rules for going on from earlier work: another run's weights, or this run's own checkpoint."""

import dataclasses
from collections.abc import Collection, Sequence

from ssmjax.config import Settings
from ssmjax.errors import UserError
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.contract import LanguageModel
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.snapshots import Progress
from ssmjax.training.objectives.registry import build_objective
from ssmjax.training.stage import Stage, trainable_parts


def adopt(settings: Settings, source: TrainedModel, changed: Collection[str]) -> Settings:
    """Take the model's sizes and the tokenizer from `source`. `changed` holds the keys that the user set."""
    theirs, ours = source._settings, settings.model
    if ours["name"].rpartition(":")[2] != theirs.model["name"].rpartition(":")[2]:
        raise UserError(
            f"--init-from holds a {theirs.model['name']} model, but the recipe trains a {ours['name']} one. "
            "Choose a recipe for that model."
        )
    if "data.tokenizer" in changed and settings.data.tokenizer not in (
        theirs.data.tokenizer,
        source.tokenizer.name,
    ):
        raise UserError(f"--init-from brings its own tokenizer, {source.tokenizer.name}. Leave --tokenizer out.")
    model = dict(theirs.model)
    for name, value in ours.items():
        if name in source.model.adjustable or name not in model:
            model[name] = value
        elif f"model.{name}" in changed and str(value).lower() != str(model[name]).lower():
            raise UserError(f"--init-from fixes model.{name} at {model[name]}. Leave that setting out.")
    data = dataclasses.replace(settings.data, tokenizer=theirs.data.tokenizer)
    return dataclasses.replace(settings, model=model, data=data)


def refuse_untrained(recipe: Settings, stages: Sequence[Stage], model: LanguageModel, given: Collection[str]) -> None:
    """A stage must not freeze random weights only because the stage that trains them was left out."""
    trainers = {part: it.name for it in recipe.stages for part in trainable_parts(it, model, build_objective(it))}
    running, ready = {stage.settings.name for stage in stages}, set(given)
    for stage in stages:
        ready |= set(stage.trainable)
        used = stage.objective.parts(model)
        if lacking := [part for part in used if part not in ready and trainers.get(part, "") not in {"", *running}]:
            raise UserError(
                f"Stage {stage.settings.name} builds on {', '.join(lacking)}, which nothing has trained. Give "
                f"--init-from a run that has them, add --stage {trainers[lacking[0]]}, or --set allow_untrained=true."
            )


def refuse_changes(folder: RunFolder, new: Manifest) -> None:
    if differences := folder.manifest().differences(new):
        shown = "; ".join(differences[:4]) + ("; and more" if len(differences) > 4 else "")
        raise UserError(
            f"{folder.path} cannot be resumed: {shown}. Restore that, or choose a new --out "
            "(with --init-from to keep these weights)."
        )


def settle_steps(folder: RunFolder, settings: Settings, progress: Progress, reporter: Reporter) -> Settings:
    """Steps may be raised, except for a stage that a later one has already built on."""
    stages = []
    stored = [stage["steps"] for stage in folder.manifest().settings["stages"]]
    for position, (stage, steps) in enumerate(zip(settings.stages, stored, strict=True), 1):
        if stage.steps < steps:
            raise UserError(
                f"{folder.path} cannot be resumed: stages.{stage.name}.steps was {steps} and is now {stage.steps}. "
                f"Steps can only be raised: give --steps {steps} or more, use `ssmjax resume`, or choose a new --out."
            )
        if stage.steps > steps and position < progress.position:
            reporter.warn(f"Stage {stage.name} stays at {steps:,} steps, because later stages were trained on it.")
        stages.append(dataclasses.replace(stage, steps=steps) if position < progress.position else stage)
    return dataclasses.replace(settings, stages=tuple(stages))
