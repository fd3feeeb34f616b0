"""Takes a claimed run folder through its remaining stages, and says how it ended."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from ssmjax import arrays
from ssmjax.callbacks import Callback, Training
from ssmjax.errors import RunError
from ssmjax.hardware import hosts, process
from ssmjax.hardware.devices import explaining_failures
from ssmjax.hardware.peaks import ensure_ceiling
from ssmjax.models.adapters import ADAPTERS
from ssmjax.profiling.profiler import Profiler
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.profiles import save_profile
from ssmjax.runs.snapshots import Progress
from ssmjax.runs.status import keeping_status
from ssmjax.runs.writer import Writer
from ssmjax.training import resuming
from ssmjax.training.budget import Pacer
from ssmjax.training.callback_list import CallbackList, ProgressBar
from ssmjax.training.experiment import Experiment
from ssmjax.training.ledger import Ledger
from ssmjax.training.loop import train_stage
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


def run_stages(
    experiment: Experiment, folder: RunFolder, manifest: Manifest, callback: Callback, stop: Stop, server: Any
) -> Summary:
    """Train from wherever the claimed folder has got to."""
    checkpoint = resuming.last_checkpoint(experiment, folder, manifest)
    settings, reporter, progress = experiment.settings, experiment.reporter, checkpoint.progress
    _announce(experiment, manifest, folder, progress)
    if jax.default_backend() == "cpu" and not settings.peak_tflops:
        ensure_ceiling(experiment.model.precision)  # while nothing else runs
    callbacks, engine = [callback, ProgressBar(reporter), *_profiler(experiment, folder)], None
    with ExitStack() as held:
        # The server outlives the status, so that an open page learns how the run ended.
        if server:
            from ssmjax.api.serve import serve_training  # slow to import

            engine = serve_training(held.enter_context(server), experiment, folder.whereabouts)
            callbacks.append(engine)
        set_status: Callable[..., None] = lambda **changes: None  # noqa: E731
        if hosts.is_leader():
            set_status = held.enter_context(keeping_status(folder.locked, _facts(experiment)))
            # Counted while the step is traced, which leaves the other cores idle.
            held.enter_context(ThreadPoolExecutor(1, "baseline")).submit(folder.keep_baseline, experiment.held_out)
        writer = Writer(folder, checkpoint, settings.save, reporter)

        pacer = _pacer(experiment, folder, progress, writer, stop, set_status)
        with stop.on_signals(), explaining_failures(), closing(writer):
            for position, stage in enumerate(experiment.stages, 1):
                if (progress.position, progress.step) < (position, stage.settings.steps):
                    checkpoint.enter(position, stage.settings.name)
                    if pacer:
                        pacer.begin(stage)
                    if train_stage(experiment, stage, checkpoint, writer, CallbackList(callbacks), stop, pacer):
                        break
            writer.wait()
            if pacer:
                pacer.end()
            hosts.meet("the checkpoint is whole")
        finished = (progress.position, progress.step) == (len(settings.stages), experiment.stages[-1].settings.steps)
        stopped_by = None if finished else stop.reason or "another process"
        set_status(state="completed" if finished else "stopped", reason=stopped_by)
    if pacer and finished and pacer.is_capped:
        reporter.note("The run has read its text as often as most_epochs allows, and so needed less than its budget.")
    if pacer and finished and (late := pacer.lateness()):
        reporter.warn(f"The run ended {late:,.0f} s after its budget. Give more time, or choose a smaller model.")
    if finished:
        _warn_if_worse_than_counting(progress, reporter)
    served = {"tokens": engine.tokens, "seconds": engine.seconds} if engine else None
    seconds = time.monotonic() - stop.started
    return Summary(folder.whereabouts(), stopped_by, seconds, progress.stages, served, stop.signal)


def _pacer(
    experiment: Experiment,
    folder: RunFolder,
    progress: Progress,
    writer: Writer,
    stop: Stop,
    set_status: Callable[..., None],
) -> Pacer | None:
    if not (experiment.settings.budget and (ledger := Ledger.read(folder.path))):
        return None
    hosts.meet("the plan is read")

    def store() -> None:
        writer.write_plans(experiment.settings.stages)
        set_status(**_facts(experiment))
        if hosts.is_leader():
            ledger.write(folder.locked())

    head_start = stop.started - (process.command_started or stop.started)
    return Pacer(experiment, progress, ledger, stop.clock, head_start, store)


def _profiler(experiment: Experiment, folder: RunFolder) -> list[Callback]:
    def deliver(training: Training, profile: dict[str, Any]) -> None:
        save_profile(folder.locked(), training.stage, profile["step"], profile)

    def fail(error: RunError) -> None:
        experiment.reporter.warn(f"{error} Training goes on without a profile.")

    return [Profiler(experiment.settings.profile, deliver, fail)] if experiment.settings.profile.at_step else []


def _facts(experiment: Experiment) -> dict[str, Any]:
    """For `status.json`: what the dashboard could not work out without JAX."""
    plan, stages = experiment.model.plan(), []
    for stage, stored in zip(experiment.stages, experiment.settings.stages, strict=True):
        frozen = [part for part in stage.parts if part not in stage.trainable]
        stages.append({"name": stored.name, "steps": stored.steps, "train": stage.trainable, "frozen": frozen})
    every = {part: weights for stage in experiment.stages for part, weights in stage.plan.items()}
    parts = {part: {name: it.shape for name, it in arrays.flatten(every[part]).items()} for part in every}
    return {"parameters": arrays.count(plan), "parts": parts, "stages": stages}


def _announce(experiment: Experiment, manifest: Manifest, folder: RunFolder, progress: Progress) -> None:
    device, reporter = manifest.device, experiment.reporter
    reporter.note(
        f"{manifest.recipe}: {arrays.count(experiment.model.plan()):,} parameters on {device['count']} x "
        f"{device['kind']} in {device['precision']}; {experiment.data}."
    )
    for stage in (it for it in experiment.stages if it.settings.adapter_rank):
        count, held = arrays.count(stage.plan[ADAPTERS]), "bf16" if stage.holds_bf16 else "fp32"
        reporter.note(
            f"Stage {stage.settings.name} trains {count:,} weights of adapters. The rest are frozen in {held}."
        )
    if (used := min(stage.placement.device_count for stage in experiment.stages)) < device["count"]:
        reporter.warn(f"Only {used} of the devices will work. Make --batch-size a multiple of {device['count']}.")
    for stage in () if experiment.settings.budget else experiment.stages:
        name, steps, tuned = stage.settings.name, stage.settings.steps, stage.settings.optimizer.decay_steps
        if (share := stage.decay_factor(steps)) < 0.995:
            reporter.note(
                f"The weight decay of stage {name} suits {tuned:,} steps, so {steps:,} get {share:.2g} of it."
            )
        if tuned and steps > tuned and (epochs := steps / stage.feed.steps_an_epoch) > 4:
            reporter.note(
                f"Stage {name} reads its text {epochs:,.0f} times. More text would help more than more steps."
            )
    if progress.position:
        reporter.note(f"{folder.path} already holds stage {progress.stage} at step {progress.step:,}.")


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
