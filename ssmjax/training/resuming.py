"""The rules for going on from earlier work: another run's weights, or this run's own checkpoint."""

import dataclasses
from collections.abc import Collection

from ssmjax.errors import UserError
from ssmjax.hardware import hosts
from ssmjax.objectives.registry import build_objective
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.snapshots import Checkpoint, Progress, Snapshots
from ssmjax.settings.schema import Settings, StageSettings
from ssmjax.settings.validation import build
from ssmjax.training import ledger
from ssmjax.training.budget import awaits_its_steps, budget_seconds
from ssmjax.training.experiment import Experiment
from ssmjax.training.schedules import planned_steps, replanned, shortened_warm_up
from ssmjax.training.stage import trainable_parts


def check_left_out(recipe: Settings, experiment: Experiment, given: Collection[str]) -> None:
    """Leaving a stage out must not freeze random weights, nor quietly outdate the part that it once trained."""
    model, stages = experiment.model, experiment.stages
    running, trained = [stage.settings.name for stage in stages], set(given)
    for stage in stages:
        own = set(trainable_parts(stage.settings, model, stage.objective))
        if stage.settings.adapter_rank and own - trained and not experiment.settings.allow_untrained:
            raise UserError(
                f"Stage {stage.settings.name} puts adapters on {min(own - trained)}, which nothing has trained. "
                "Give --init-from a run that has it, or leave adapter_rank out."
            )
        trained |= own
    for absent in (stage for stage in recipe.stages if stage.name not in running):
        objective = build_objective(absent)
        parts, ready = set(trainable_parts(absent, model, objective)), set(given)
        for stage in stages:
            ready |= set(stage.trainable)
            lacking = parts.intersection(stage.parts) - ready
            if lacking and not experiment.settings.allow_untrained:
                raise UserError(
                    f"Stage {stage.settings.name} builds on {', '.join(sorted(lacking))}, which nothing has trained. "
                    f"Give --init-from a run that has it, add --stage {absent.name}, or --set allow_untrained=true."
                )
        retrained = {part for stage in stages for part in stage.trainable}
        beneath, kept = retrained.intersection(objective.parts(model)), parts.intersection(given) - retrained
        if beneath and kept:
            experiment.reporter.warn(
                f"{', '.join(sorted(kept))} was trained on the old {', '.join(sorted(beneath))} and will no longer "
                f"match. Add --stage {absent.name} to train it again."
            )


def check_same_run(folder: RunFolder, manifest: Manifest) -> None:
    stored = folder.manifest()
    if differences := stored.differences(manifest):
        shown = "; ".join(differences[:4]) + ("; and more" if len(differences) > 4 else "")
        raise UserError(
            f"{folder.path} cannot be resumed: {shown}. Restore that, or choose a new --out "
            "(with --init-from to keep these weights)."
        )
    _check_budget(folder, build(Settings, stored.settings), build(Settings, manifest.settings))


def check_steps(folder: RunFolder, settings: Settings, position: int) -> list[StageSettings]:
    """Steps may be raised. Returns the stored stages that must keep theirs, since the run has gone past them."""
    stored, past = build(Settings, folder.manifest().settings), []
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


def _check_budget(folder: RunFolder, stored: Settings, settings: Settings) -> None:
    if budget_seconds(settings) < budget_seconds(stored):
        remedy = f"A budget can only be raised: give --budget {stored.budget} or more"
    elif settings.budget and not stored.budget:
        remedy = "The run was begun with a number of steps: raise --steps instead"
    else:
        return
    raise UserError(
        f"{folder.path} cannot be resumed: budget was {stored.budget or 'none'} and is now "
        f"{settings.budget or 'none'}. {remedy}, or choose a new --out."
    )


def last_checkpoint(experiment: Experiment, folder: RunFolder, manifest: Manifest) -> Checkpoint:
    """Where the claimed run goes on from, which may be its very start. Its `run.json` is brought up to date."""
    if not hosts.is_leader():
        hosts.meet("the folder is ready")
    check_same_run(folder, manifest)
    checkpoint = Checkpoint()
    if was_saved := folder.snapshots.paths() or manifest.parents:
        checkpoint = folder.snapshots.open("latest", experiment.reporter, to_train=True)
        checkpoint.check_shapes(experiment.model.plan())
    stored = build(Settings, folder.manifest().settings)
    has_new_steps = _settle_steps(folder, stored, experiment, checkpoint.progress)
    if hosts.is_leader():
        _settle_ledger(folder, stored, experiment.settings, checkpoint.progress, has_new_steps)
        folder.manifest().continued_as(experiment.manifest(manifest.recipe, manifest.parents)).write(folder.locked())
        if was_saved:
            Snapshots(folder.locked()).set_aside_after(checkpoint)
        hosts.meet("the folder is ready")
    return checkpoint


def with_stored_steps(settings: Settings, stored: Settings) -> Settings:
    """Once a budget has set a run's steps, the same command goes on with those."""
    steps = {stage.name: stage.steps for stage in stored.stages} if settings.budget else {}
    stages = tuple(dataclasses.replace(it, steps=steps.get(it.name, it.steps)) for it in settings.stages)
    return dataclasses.replace(settings, stages=stages)


def with_stored_warm_ups(settings: Settings, stored: Settings, recipe: Settings) -> Settings:
    """A stage whose epochs shortened its warm-up keeps that one when it is made longer."""
    by_epochs = {it.name for it in (*settings.stages, *recipe.stages) if it.epochs}
    earlier = {it.name: it for it in stored.stages if it.name in by_epochs}

    def kept(stage: StageSettings) -> StageSettings:
        if not (before := earlier.get(stage.name)):
            return stage
        at_first = shortened_warm_up(stage.schedule, planned_steps(before.schedule, 0, before.steps))
        return (
            dataclasses.replace(stage, schedule=at_first)
            if at_first.warmup_steps == before.schedule.warmup_steps
            else stage
        )

    return dataclasses.replace(settings, stages=tuple(map(kept, settings.stages)))


def _settle_steps(folder: RunFolder, stored: Settings, experiment: Experiment, progress: Progress) -> bool:
    """Give each stage its stored plan, and then any steps that the user has added. Returns whether there were any."""
    past, reporter = check_steps(folder, experiment.settings, progress.position), experiment.reporter
    has_new_steps = False
    for position, (stage, before) in enumerate(zip(experiment.stages, stored.stages, strict=True), 1):
        name, steps = before.name, stage.settings.steps
        stage.settings = dataclasses.replace(stage.settings, steps=before.steps, schedule=before.schedule)
        if before in past:
            reporter.warn(f"Stage {name} stays at {before.steps:,} steps, because later stages were trained on it.")
        elif steps != before.steps:
            has_new_steps = True
            done = progress.step if position == progress.position else 0
            stage.settings = replanned(stage.settings, done, steps)
            if done > before.schedule.warmup_steps and (low := stage.lr_factor(done)) < stage.lr_factor(done + 1):
                reporter.note(f"Stage {name} had annealed to {low:.0%} of its learning rate, so it warms up again.")
    experiment.restate_stages()
    return has_new_steps


def _settle_ledger(
    folder: RunFolder, stored: Settings, settings: Settings, progress: Progress, has_new_steps: bool
) -> None:
    """The budget sets the steps for as long as the run has a ledger. Steps that the user gives end that."""
    run, before = folder.locked(), budget_seconds(stored)
    is_raised = budget_seconds(settings) > before
    if has_new_steps and is_raised:
        raise UserError("--budget sets the steps. Leave out either it or --steps.")
    if has_new_steps:
        (run / ledger.NAME).unlink(missing_ok=True)
    elif awaits_its_steps(stored) and not progress.position:
        ledger.Ledger().write(run)
    elif (is_raised or awaits_its_steps(stored)) and not ledger.Ledger.read(run):
        spent = min(before, ledger.total(progress, "seconds"))  # the steps' times may include a suspension
        ledger.Ledger(steps=ledger.total(progress, "steps"), seconds=spent).write(run)
