"""`profile`: where the time of a run's or a recipe's training step goes."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ssmjax.api.load import load
from ssmjax.convert.folders import is_export
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.files import local_path
from ssmjax.hardware.devices import explaining_failures, start_devices
from ssmjax.profiling import stored_runs
from ssmjax.profiling.recording import Recording, current_scope_names, writable
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder, run_at
from ssmjax.runs.profiles import FORMAT_VERSION
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings
from ssmjax.training.rehearsal import Rehearsal, experiment_to_rehearse
from ssmjax.training.resolving import resolve

_WARM_UP = 3  # steps: the first ones allocate memory and tune kernels
_MOST_STEPS = 1000  # the profiler holds every event in memory


def profile(
    source: recipes.Recipe,
    *,
    stages: Sequence[str] = (),
    steps: int = 10,
    data: recipes.Paths = (),
    settings: Mapping[str, Any] | None = None,
    trace: str | Path | None = None,
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """Trace `steps` training steps of each stage, on fresh weights. The result has the form of `profile.json`.

    A run gets it in that file, and is not changed otherwise. `trace` is a folder to keep the raw traces in.
    """
    reporter = reporter or Reporter()
    folder = run_at(source)
    changes = recipes.changes(settings, data)
    names = [stages] if isinstance(stages, str) else stages
    if not isinstance(steps, int) or not 1 <= steps <= _MOST_STEPS:
        raise UserError(f"Cannot trace {steps!r} steps. Give --steps a whole number from 1 to {_MOST_STEPS:,}.")
    start_devices()
    own, tokenizer = _of_a_run(folder, names, changes, reporter) if folder else (None, None)
    used = recipes.change(own, changes) if own else resolve(source, changes, names, reporter).settings
    experiment = experiment_to_rehearse(used, _WARM_UP + steps, tokenizer, reporter, bool(data) or not own)
    experiment.check_model(may_refuse=not own)
    traces = None if trace is None else writable(local_path(trace))

    profiles: dict[str, Any] = {}
    for stage in experiment.stages:
        name = stage.settings.name
        with explaining_failures(), current_scope_names(), reporter.task(f"profile {name}", None):
            profiles[name] = _trace(Rehearsal(experiment, stage, repeats_first_batch=True), steps, traces)
        if own:
            profiles[name]["changed_settings"] = stored_runs.changed_settings(own, used, name)
    if folder and folder.exists():
        stored_runs.save_profiles(folder.path, profiles, reporter)
    return {"format_version": FORMAT_VERSION, "stages": profiles}


def _of_a_run(
    folder: RunFolder, names: Sequence[str], changes: Mapping[str, Any], reporter: Reporter
) -> tuple[Settings, Tokenizer]:
    """Its settings and its tokenizer. No checkpoint is read: a trainer may prune it."""
    if "data.tokenizer" in changes:
        raise UserError(f"{folder.path} brings its own tokenizer. Leave data.tokenizer out, or profile a recipe.")
    exported = load(folder.path, reporter=reporter) if is_export(folder) else None
    settings = exported.settings if exported else folder.settings()
    tokenizer = exported.tokenizer if exported else folder.tokenizer()
    return stored_runs.with_stages(settings, names, tokenizer, reporter), tokenizer


def _trace(rehearsal: Rehearsal, steps: int, traces: Path | None) -> dict[str, Any]:
    with closing(rehearsal):
        rehearsal.take(_WARM_UP)
        with closing(Recording(traces and traces / rehearsal.stage.settings.name)) as recording:
            lines = rehearsal.take(steps)
            seconds = sum(line["seconds"] for line in lines)
            data_seconds = sum(line["data_seconds"] for line in lines)
            return recording.finish(rehearsal.train_step.program, steps, seconds, data_seconds)
