"""The rules for going on from a run's own checkpoint."""

import dataclasses

from ssmjax.errors import UserError
from ssmjax.hardware import hosts
from ssmjax.models.adapters import without_adapters
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.snapshots import Checkpoint, Progress, Snapshots
from ssmjax.settings.schema import Settings, StageSettings
from ssmjax.settings.validation import build
from ssmjax.training.budget import check_budget, settle_ledger
from ssmjax.training.experiment import Experiment
from ssmjax.training.schedules import learning_rate_factor, planned_steps, replanned, shortened_warm_up


def check_same_run(folder: RunFolder, manifest: Manifest) -> None:
    stored = folder.manifest()
    if differences := stored.differences(manifest):
        shown = "; ".join(differences[:4]) + ("; and more" if len(differences) > 4 else "")
        raise UserError(
            f"{folder.path} cannot be resumed: {shown}. Restore that, or choose a new --out "
            "(with --init-from to keep these weights)."
        )
    check_budget(folder.path, build(Settings, stored.settings), build(Settings, manifest.settings))


def check_steps(folder: RunFolder, settings: Settings, position: int) -> list[StageSettings]:
    """Steps may be raised. Returns the stored stages that must keep theirs, since the run has gone past them."""
    stored = build(Settings, folder.manifest().settings)
    past = []
    for place, (stage, before) in enumerate(zip(settings.stages, stored.stages, strict=True), 1):
        if stage.steps != before.steps and place < position:
            past.append(before)
        elif stage.steps < before.steps:
            raise UserError(
                f"{folder.path} cannot be resumed: stages.{before.name}.steps was {before.steps} and is now "
                f"{stage.steps}. Steps can only be raised: add --set stages.{before.name}.steps={before.steps}, "
                "or choose a new --out."
            )
    return past


def last_checkpoint(experiment: Experiment, folder: RunFolder, manifest: Manifest) -> tuple[Experiment, Checkpoint]:
    """The experiment with the claimed run's steps, and where that goes on from, which may be its very start.

    The run's `run.json` is brought up to date.
    """
    if not hosts.is_leader():
        hosts.meet("the folder is ready")
    check_same_run(folder, manifest)
    checkpoint = Checkpoint()
    if was_saved := folder.snapshots.paths() or manifest.parents:
        checkpoint = folder.snapshots.open("latest", experiment.reporter, to_train=True)
        dataclasses.replace(checkpoint, weights=without_adapters(checkpoint.weights)).check_shapes(
            experiment.model.plan()
        )
    stored = build(Settings, folder.manifest().settings)
    stages = _settled_stages(folder, stored, experiment, checkpoint.progress)
    experiment = experiment.with_steps(stages)
    if hosts.is_leader():
        has_new_steps = [stage.steps for stage in stages] != [stage.steps for stage in stored.stages]
        settle_ledger(folder.locked(), stored, experiment.settings, checkpoint.progress, has_new_steps)
        folder.protect_held_out(experiment.settings)
        folder.manifest().continued_as(experiment.manifest(manifest.recipe, manifest.parents)).write(folder.locked())
        if was_saved:
            Snapshots(folder.locked()).set_aside_after(checkpoint)
        hosts.meet("the folder is ready")
    return experiment, checkpoint


def with_stored_warm_ups(settings: Settings, stored: Settings, recipe: Settings) -> Settings:
    """A stage whose epochs shortened its warm-up keeps that one when it is made longer."""
    by_epochs = {stage.name for stage in (*settings.stages, *recipe.stages) if stage.epochs}
    earlier = {stage.name: stage for stage in stored.stages if stage.name in by_epochs}
    stages = []
    for stage in settings.stages:
        if before := earlier.get(stage.name):
            at_first = shortened_warm_up(stage.schedule, planned_steps(before.schedule, 0, before.steps))
            if at_first.warmup_steps == before.schedule.warmup_steps:
                stage = dataclasses.replace(stage, schedule=at_first)
        stages.append(stage)
    return dataclasses.replace(settings, stages=tuple(stages))


def _settled_stages(
    folder: RunFolder, stored: Settings, experiment: Experiment, progress: Progress
) -> list[StageSettings]:
    """Each stage with its stored steps and schedule, and then any steps that the user has added."""
    past = check_steps(folder, experiment.settings, progress.position)
    reporter = experiment.reporter
    stages = []
    for position, (asked, before) in enumerate(zip(experiment.settings.stages, stored.stages, strict=True), 1):
        name = before.name
        stage = dataclasses.replace(asked, steps=before.steps, schedule=before.schedule)
        if before in past:
            reporter.warn(f"Stage {name} stays at {before.steps:,} steps, because later stages were trained on it.")
        elif asked.steps != before.steps:
            done = progress.step if position == progress.position else 0
            stage = replanned(stage, done, asked.steps)
            if done > before.schedule.warmup_steps:
                low, following = (learning_rate_factor(stage.schedule, step, stage.steps) for step in (done, done + 1))
                if low < following:
                    reporter.note(f"Stage {name} had annealed to {low:.0%} of its learning rate, so it warms up again.")
        stages.append(stage)
    return stages
