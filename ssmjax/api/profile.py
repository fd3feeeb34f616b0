"""`profile`: where the time of a run's or a recipe's training step goes."""

import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ssmjax import arrays
from ssmjax.api.load import load
from ssmjax.callbacks import Training
from ssmjax.convert.folders import is_export
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import RunError, UserError, unknown
from ssmjax.files import local_path
from ssmjax.hardware.devices import explaining_failures, start_devices
from ssmjax.models.registry import build_model
from ssmjax.objectives.registry import build_objective
from ssmjax.profiling.profiler import Profiler
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder, run_at
from ssmjax.runs.profiles import FORMAT_VERSION, save_profile
from ssmjax.runs.snapshots import Checkpoint
from ssmjax.runs.writer import Writer
from ssmjax.settings import recipes
from ssmjax.settings.schema import ProfileSettings, Settings, StageSettings
from ssmjax.training.context import with_trained_context
from ssmjax.training.experiment import Experiment
from ssmjax.training.loop import train_stage
from ssmjax.training.stage import Stage
from ssmjax.training.stopping import Stop

_WARM_UP = 3  # steps: the first ones allocate memory and tune kernels
_MOST_STEPS = 1000  # the profiler holds every event in memory
_RECIPES = {"dlm": "dlm", "ssm": "ssm-small", "gpt": "gpt-nano"}  # whose stages an imported model borrows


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
    reporter, folder, changes = reporter or Reporter(), run_at(source), recipes.changes(settings, data)
    names = [stages] if isinstance(stages, str) else stages
    if not isinstance(steps, int) or not 1 <= steps <= _MOST_STEPS:
        raise UserError(f"Cannot trace {steps!r} steps. Give --steps a whole number from 1 to {_MOST_STEPS:,}.")
    start_devices()
    own, tokenizer = None, None
    if folder:
        own, tokenizer = _of_a_run(folder, names, changes, reporter)
    chosen = recipes.change(own, changes) if own else recipes.load_recipe(recipes.read_recipe(source), changes, names)
    chosen = chosen if own else with_trained_context(chosen, changes)
    # Nothing but steps. Which rows they read does not change their time, so a stage's own files need not be here.
    quiet: dict[str, Any] = {f"{duty}.every_steps": None for duty in ("save", "evaluation", "samples")}
    quiet |= {"save.every_minutes": None, "samples.tokens": 0, "steps_per_call": 1, "batch_starts": None}
    quiet |= {"steps": _WARM_UP + steps + 1, "optimizer.skip_limit": 2 * _MOST_STEPS}
    quiet |= {f"stages.{it.name}.paths": () for it in chosen.stages if build_objective(it).reads_text}
    experiment = _experiment(recipes.change(chosen, quiet), tokenizer, reporter, bool(data) or not own)
    kept = None if trace is None else _writable(local_path(trace))

    profiles: dict[str, Any] = {}
    for stage in experiment.stages:
        name = stage.settings.name
        with explaining_failures(), _current_names(), reporter.task(f"profile {name}", None):
            profiles[name] = _measure(experiment, stage, steps, kept) | {"step": None}
        if own:
            profiles[name]["changed_settings"] = _differences(own, chosen, name)
    if folder and folder.exists():
        _save(folder.path, profiles, reporter)
    return {"format_version": FORMAT_VERSION, "stages": profiles}


def _of_a_run(
    folder: RunFolder, names: Sequence[str], changes: Mapping[str, Any], reporter: Reporter
) -> tuple[Settings, Tokenizer]:
    """Its settings and its tokenizer. No checkpoint is read: a trainer may prune it."""
    if "data.tokenizer" in changes:
        raise UserError(f"{folder.path} brings its own tokenizer. Leave data.tokenizer out, or profile a recipe.")
    if is_export(folder):
        exported = load(folder.path, reporter=reporter)
        settings, tokenizer = exported.settings, exported.tokenizer
    else:
        settings, tokenizer = folder.settings(), folder.tokenizer()
    stages = settings.stages or _borrowed_stages(settings, tokenizer, reporter)
    known = [stage.name for stage in stages]
    if absent := [name for name in names if name not in known]:
        raise unknown("stage", absent[0], known)
    chosen = dataclasses.replace(settings, stages=tuple(stage for stage in stages if stage.name in (names or known)))
    return recipes.change(chosen, {}), tokenizer


def _differences(own: Settings, used: Settings, stage: str) -> dict[str, dict[str, Any]]:
    """The settings of one stage's profile that are not the run's, under the names that `--set` takes."""

    def flat(settings: Settings) -> dict[str, Any]:
        values = json.loads(json.dumps(dataclasses.asdict(settings)))
        stages = {it["name"]: it for it in values.pop("stages")}
        return arrays.flatten(values) | arrays.flatten(stages.get(stage, {}))

    before, after = flat(own), flat(used)
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return {name: {"run": before.get(name), "profile": after.get(name)} for name in changed}


def _borrowed_stages(settings: Settings, tokenizer: Tokenizer, reporter: Reporter) -> Sequence[StageSettings]:
    recipe = _RECIPES.get(settings.model["name"], _RECIPES["gpt"])
    reporter.note(f"This model has no stages of its own, so it is profiled with those of the recipe {recipe}.")
    limit = build_model(settings, tokenizer.vocabulary_size).context_limit()
    stages = recipes.load_recipe(recipe, {}).stages
    return [dataclasses.replace(stage, seq_len=min(stage.seq_len, limit or stage.seq_len)) for stage in stages]


def _experiment(
    settings: Settings, tokenizer: Tokenizer | None, reporter: Reporter, needs_its_data: bool
) -> Experiment:
    try:
        return Experiment(settings, tokenizer, reporter, is_stored=tokenizer is not None)
    except UserError:
        if needs_its_data or tokenizer is None or not all(build_objective(it).reads_text for it in settings.stages):
            raise
    size = max(8 * it.accumulation * it.batch_size * (it.seq_len + 1) for it in settings.stages)  # for every order
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "random.npy")
        np.save(file, np.random.default_rng(0).integers(tokenizer.vocabulary_size, size=size))
        random = {"data.paths": file, "data.validation_paths": (), "data.validation_fraction": 0}
        experiment = Experiment(recipes.change(settings, random), tokenizer, reporter, is_stored=True)
    reporter.note("The run's data cannot be read here, so random tokens take its place.")
    return experiment


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --trace.") from error
    return folder


def _measure(experiment: Experiment, stage: Stage, steps: int, keep: Path | None) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def deliver(training: Training, measured: dict[str, Any]) -> None:
        found.update(measured)
        training.stop()

    def fail(error: RunError) -> None:
        raise error

    # The first batch again and again, because later ones may have other shapes.
    batch = stage.feed.batch
    stage.feed.batch = lambda step, layout: batch(1, layout)  # type: ignore[method-assign]
    checkpoint, profiler = Checkpoint(), Profiler(ProfileSettings(_WARM_UP + 1, steps), deliver, fail, keep)
    checkpoint.enter(1, stage.settings.name)
    train_stage(experiment, stage, checkpoint, Writer(None, checkpoint, experiment.settings.save), profiler, Stop(None))
    return found


@contextmanager
def _current_names() -> Iterator[None]:
    """JAX's cache ignores scopes by default, and would return a program with the names it had when first compiled."""
    option = "jax_compilation_cache_include_metadata_in_key"
    before = getattr(jax.config, option)
    jax.config.update(option, True)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _save(run: Path, profiles: Mapping[str, dict[str, Any]], reporter: Reporter) -> None:
    try:
        for name, measured in profiles.items():
            save_profile(run, name, None, measured)
    except RunError as error:
        reporter.warn(f"{error} The profile is not kept with the run.")
        return
    if changed := sorted({name for it in profiles.values() for name in it.get("changed_settings", ())}):
        reporter.warn(
            f"The run's page now shows this profile, marked as taken with other settings: {', '.join(changed)}."
        )
