"""What a user is told as a run begins and ends."""

import math

from ssmjax import arrays
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.snapshots import Progress
from ssmjax.training.experiment import Experiment
from ssmjax.training.stage import Stage


def announce(experiment: Experiment, manifest: Manifest, folder: RunFolder, progress: Progress) -> None:
    device = manifest.device
    reporter = experiment.reporter
    reporter.note(
        f"{manifest.recipe}: {arrays.count(experiment.model.plan()):,} parameters on {device['count']} x "
        f"{device['kind']} in {device['precision']}; {experiment.data}."
    )
    for stage in experiment.stages:
        for note in stage.notes():
            reporter.note(note)
        if not experiment.settings.budget:
            _note_long_stage(stage, reporter)
    if (used := min(stage.placement.device_count for stage in experiment.stages)) < device["count"]:
        reporter.warn(f"Only {used} of the devices will work. Make --batch-size a multiple of {device['count']}.")
    if progress.position:
        reporter.note(f"{folder.path} already holds stage {progress.stage} at step {progress.step:,}.")


def _note_long_stage(stage: Stage, reporter: Reporter) -> None:
    name = stage.settings.name
    steps = stage.settings.steps
    tuned = stage.settings.optimizer.decay_steps
    if (share := stage.decay_factor(steps)) < 0.995:
        reporter.note(f"The weight decay of stage {name} suits {tuned:,} steps, so {steps:,} get {share:.2g} of it.")
    if tuned and steps > tuned and (epochs := steps / stage.feed.steps_an_epoch) > 4:
        reporter.note(f"Stage {name} reads its text {epochs:,.0f} times. More text would help more than more steps.")


def warn_if_worse_than_counting(progress: Progress, reporter: Reporter) -> None:
    scores = [stage["scores"]["next_token"] for stage in progress.stages.values() if "next_token" in stage["scores"]]
    if scores and (unigram := scores[-1]["baselines"].get("unigram")):
        loss = math.nan if scores[-1]["value"] is None else scores[-1]["value"]
        if not loss <= unigram:
            reporter.warn(
                f"The held-out loss, {loss:.3f}, is worse than the unigram baseline, {unigram:.3f}, which only counts "
                "tokens. If the training loss is high too, raise --steps or lower optimizer.learning_rate. "
                "If it is low, the model has memorised its data: give it more."
            )
