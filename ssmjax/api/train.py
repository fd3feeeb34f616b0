"""`train` and `resume`: from a recipe, or from a run folder, to trained weights."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax

from ssmjax.api.distilling import TABLE_SHARE, announce_student, with_teacher_table
from ssmjax.api.load import Source, load
from ssmjax.callbacks import Callback
from ssmjax.errors import UserError
from ssmjax.hardware import hosts
from ssmjax.hardware.devices import start_devices
from ssmjax.hardware.peaks import ensure_ceiling
from ssmjax.profiling.profiler import Profiler
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.settings import recipes
from ssmjax.settings.schema import ServeSettings
from ssmjax.training.callback_list import AnyCallback, CallbackList, ProgressBar
from ssmjax.training.clock import WorkClock
from ssmjax.training.resolving import Start, prepare_to_resume, resolve, settings_to_resume
from ssmjax.training.resuming import last_checkpoint
from ssmjax.training.running import Summary, announce, run_stages
from ssmjax.training.stopping import Stop


def train(
    recipe: recipes.Recipe = "dlm",
    *,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    out: str | Path | None = None,
    stages: Sequence[str] = (),
    init_from: Source | None = None,
    teacher: str | Path | None = None,
    swap: str | None = None,
    settings: Mapping[str, Any] | None = None,
    budget: str | float | None = None,
    stop_after: str | float | None = None,
    serve: bool = False,
    reporter: Reporter | None = None,
    callbacks: Sequence[AnyCallback] = (),
) -> Summary:
    """Train a recipe into the folder `out`, or go on with it if that run is already there.

    `settings` takes the keys of `--set`, such as `{"steps": 100, "model.width": 64}`. With `serve`, the run's page
    and the completions endpoint are up for as long as it trains. `callbacks` see each step: see `Callback`.
    A `budget`, in seconds or such as "10m", sets the steps so that this call ends after that long.
    `teacher` and `swap`, such as "deltanet:15", are for the recipe `distill`.
    """
    stop = Stop(stop_after)
    clock = WorkClock()
    reporter = reporter or Reporter()
    callback = CallbackList(callbacks)
    changes = _changes(settings, data, val_data, budget, teacher, swap)
    folder = RunFolder(Path("runs", recipes.name_of(recipe)) if out is None else out)
    start_devices()
    if hosts.is_leader():
        folder.check_writable()
    request = resolve(recipe, changes, stages, reporter, folder, is_new_model=init_from is None)
    with _listen(request.settings.serve) if serve else nullcontext() as server:
        start = request.prepare(None if init_from is None else load(init_from, reporter=reporter), reporter)
        with folder.claim() if hosts.is_leader() else nullcontext():
            if hosts.is_leader():
                start.write(folder)
            start.weights = {}  # training reads them from the checkpoint, and a large model has no room for both
            summary = _run(start, folder, callback, server, stop, clock)
            del start  # and with it the teacher
            return with_teacher_table(summary, folder, reporter)


def resume(
    run: str | Path,
    *,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    teacher: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    budget: str | float | None = None,
    stop_after: str | float | None = None,
    serve: bool = False,
    reporter: Reporter | None = None,
    callbacks: Sequence[AnyCallback] = (),
) -> Summary:
    """Go on from the latest checkpoint. Give `data` or `teacher` only if they have moved. A `budget` may be raised."""
    stop = Stop(stop_after)
    clock = WorkClock()
    reporter = reporter or Reporter()
    callback = CallbackList(callbacks)
    folder = RunFolder(run)
    resumed = settings_to_resume(folder, _changes(settings, data, val_data, budget, teacher))
    with _listen(resumed.serve) if serve else nullcontext() as server:
        start = prepare_to_resume(folder, resumed, reporter)
        with folder.claim() if hosts.is_leader() else nullcontext():
            summary = _run(start, folder, callback, server, stop, clock)
            del start
            return with_teacher_table(summary, folder, reporter)


def _run(start: Start, folder: RunFolder, callback: Callback, server: Any, stop: Stop, clock: WorkClock) -> Summary:
    """Train the claimed folder, with a progress bar, and the profiler and the server if they are asked for."""
    experiment, checkpoint = last_checkpoint(start.experiment, folder, start.manifest)
    announce(experiment, start.manifest, folder, checkpoint.progress)
    if jax.default_backend() == "cpu" and not experiment.settings.peak_tflops:
        ensure_ceiling(experiment.model.precision)  # while nothing else runs
    callbacks = [callback, ProgressBar(experiment.reporter)]
    if experiment.settings.profile.at_step:
        callbacks.append(Profiler(experiment.settings.profile, folder, experiment.reporter))
    if experiment.settings.swap:
        announce_student(experiment)
    kept_back = TABLE_SHARE if experiment.settings.swap else 0.0
    run = functools.partial(run_stages, experiment, folder, checkpoint, stop=stop, clock=clock, kept_back=kept_back)
    if not server:
        return run(CallbackList(callbacks))
    from ssmjax.api.serve import serve_training  # slow to import

    with server:  # it outlives the run's status, so that an open page learns how the run ended
        engine = serve_training(server, experiment, folder.whereabouts)
        summary = run(CallbackList([*callbacks, engine]))
    return dataclasses.replace(summary, served={"tokens": engine.tokens, "seconds": engine.seconds})


def _changes(
    settings: Mapping[str, Any] | None,
    data: recipes.Paths,
    val_data: recipes.Paths,
    budget: str | float | None,
    teacher: str | Path | None,
    swap: str | None = None,
) -> dict[str, Any]:
    if not isinstance(teacher, str | os.PathLike | None):
        raise UserError("A run opens its teacher again to resume, so teacher must be a path. Save the model first.")
    given = {"budget": budget, "objective.teacher": teacher, "swap": swap}
    return recipes.changes(settings, data, val_data) | recipes.changes(
        {key: it for key, it in given.items() if it is not None}
    )


def _listen(settings: ServeSettings) -> Any:
    """Take the port now, so that a mistake shows before any slow work."""
    from ssmjax.web.server import Server  # slow to import

    if jax.process_count() > 1:
        raise UserError("A run of several processes cannot serve. Leave --serve out, and use `ssmjax serve RUN`.")
    return Server(settings.host, settings.port)
