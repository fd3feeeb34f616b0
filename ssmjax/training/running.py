"""Takes a claimed run folder through its remaining stages, and tells the user how it begins and ends."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ssmjax import arrays
from ssmjax.callbacks import Callback
from ssmjax.hardware import hosts
from ssmjax.hardware.devices import explaining_failures
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.snapshots import Checkpoint, Progress
from ssmjax.runs.status import keeping_status
from ssmjax.runs.writer import Writer
from ssmjax.training.budget import Budget, FixedSteps, Ledger
from ssmjax.training.checkpointer import Checkpointer
from ssmjax.training.clock import WorkClock
from ssmjax.training.experiment import Experiment
from ssmjax.training.fitting import fit_to_memory
from ssmjax.training.loop import train_stage
from ssmjax.training.stage import Stage
from ssmjax.training.stopping import Stop


@dataclass(frozen=True)
class Summary:
    """What `train` and `resume` return."""

    run: Path
    stopped_by: str | None  # a signal's name, "time limit", "a callback" or "another process"; None if it finished
    seconds: float
    stages: dict[str, dict[str, Any]]  # steps, tokens, seconds, skipped, scores, and perhaps samples
    served: dict[str, float] | None = None  # tokens, and the seconds for which a request was open
    signal: str | None = None  # one that came, even if too late to stop the run. A loop over runs should end on it
    teacher_table: dict[str, Any] | None = None  # of a finished student: see docs/distilling.md


def run_stages(
    experiment: Experiment,
    folder: RunFolder,
    checkpoint: Checkpoint,
    callback: Callback,
    stop: Stop,
    clock: WorkClock,
    kept_back: float = 0.0,
) -> Summary:
    settings = experiment.settings
    progress = checkpoint.progress
    with ExitStack() as held:
        set_status: Callable[..., Any] = _keep_no_status
        if hosts.is_leader():
            set_status = held.enter_context(keeping_status(folder.locked, _facts(experiment.stages)))
            # Counted while the step is traced, which leaves the other cores idle.
            held.enter_context(ThreadPoolExecutor(1, "baseline")).submit(folder.keep_baseline, experiment.held_out)
        writer = Writer(folder, progress, settings.save, experiment.reporter)
        with stop.on_signals(), explaining_failures(), closing(writer):
            pace = FixedSteps(experiment, progress)
            if settings.budget and (ledger := Ledger.read(folder.path)):
                hosts.meet("the ledger is read")
                store = functools.partial(_store_steps, folder, writer, set_status)
                pace = Budget(experiment, progress, ledger, clock, store, kept_back)
            _train_stages(experiment, pace, Checkpointer(checkpoint, writer, settings.save, stop), callback, clock)
            writer.wait()
            pace.end()
            hosts.meet("the checkpoint is whole")
        stopped_by = None if pace.is_finished() else stop.reason or "another process"
        set_status(state="stopped" if stopped_by else "completed", reason=stopped_by)
    if not stopped_by:
        _warn_if_worse_than_counting(progress, experiment.reporter)
    seconds = time.monotonic() - stop.started
    return Summary(folder.whereabouts(), stopped_by, seconds, progress.stages, signal=stop.signal)


def _train_stages(
    experiment: Experiment, pace: FixedSteps, checkpointer: Checkpointer, callback: Callback, clock: WorkClock
) -> None:
    checkpoint = checkpointer.checkpoint
    for position in range(max(1, checkpoint.progress.position), len(pace.stages) + 1):
        stage = pace.stages[position - 1]
        if (checkpoint.progress.position, checkpoint.progress.step) >= (position, stage.settings.steps):
            continue
        checkpointer.enter(position, stage)
        stage = fit_to_memory(stage, checkpoint.weights, experiment.settings.memory, experiment.reporter)
        train_stage(experiment, stage, pace.segments(stage), checkpointer, callback, clock)
        if checkpointer.is_stopping:
            return


def _store_steps(
    folder: RunFolder, writer: Writer, set_status: Callable[..., None], stages: Sequence[Stage], ledger: Ledger
) -> None:
    if hosts.is_leader():
        writer.write_plans([stage.settings for stage in stages])
        set_status(**_facts(stages))
        ledger.write(folder.locked())


def _keep_no_status(**changes: Any) -> None:
    """Of several processes, only the first keeps one."""


def _facts(stages: Sequence[Stage]) -> dict[str, Any]:
    """For `status.json`: what the dashboard could not work out without JAX."""
    parts = {}
    described = []
    for stage in stages:
        for part, weights in stage.plan.items():
            parts[part] = {name: weight.shape for name, weight in arrays.flatten(weights).items()}
        settings = stage.settings
        described.append(
            {"name": settings.name, "steps": settings.steps, "train": stage.trainable, "frozen": stage.frozen}
        )
    return {"parameters": arrays.count(stages[0].model.plan()), "parts": parts, "stages": described}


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


def _warn_if_worse_than_counting(progress: Progress, reporter: Reporter) -> None:
    scores = [stage["scores"]["next_token"] for stage in progress.stages.values() if "next_token" in stage["scores"]]
    if scores and (unigram := scores[-1]["baselines"].get("unigram")):
        loss = math.nan if scores[-1]["value"] is None else scores[-1]["value"]
        if not loss <= unigram:
            reporter.warn(
                f"The held-out loss, {loss:.3f}, is worse than the unigram baseline, {unigram:.3f}, which only counts "
                "tokens. If the training loss is high too, raise --steps or lower optimizer.learning_rate. "
                "If it is low, the model has memorised its data: give it more."
            )
