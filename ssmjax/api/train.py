"""`train` and `resume`: from a recipe, or from a run folder, to trained weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax

from ssmjax import arrays
from ssmjax.api.load import Source, load
from ssmjax.api.running import Summary, run_stages
from ssmjax.errors import UserError, blaming
from ssmjax.hardware import hosts
from ssmjax.hardware.devices import start_devices
from ssmjax.models.registry import build_model
from ssmjax.reporting import Reporter
from ssmjax.runs import upgrading
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import NAME as MANIFEST
from ssmjax.runs.snapshots import Frozen, Snapshots
from ssmjax.settings import recipes
from ssmjax.settings.schema import ServeSettings, Settings
from ssmjax.settings.validation import build
from ssmjax.training import auto, resuming
from ssmjax.training.adopting import adopt
from ssmjax.training.callback_list import AnyCallback, CallbackList
from ssmjax.training.context import with_trained_context
from ssmjax.training.experiment import Experiment
from ssmjax.training.stopping import Stop


def train(
    recipe: recipes.Recipe = "dlm",
    *,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    out: str | Path | None = None,
    stages: Sequence[str] = (),
    init_from: Source | None = None,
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
    """
    stop, reporter, changes = Stop(stop_after), reporter or Reporter(), _changes(settings, data, val_data, budget)
    name, is_built_in = recipes.name_of(recipe), str(recipe) in recipes.built_in()
    folder, callback = RunFolder(Path("runs", name) if out is None else out), CallbackList(callbacks)
    start_devices()
    if hosts.is_leader():
        folder.check_writable()
    if is_built_in and name == auto.NAME and init_from is not None:
        raise UserError("auto chooses a new model, so it takes no --init-from. Give --budget with another recipe.")
    stages = [stages] if isinstance(stages, str) else stages
    written, chosen = resolve(recipe, folder, changes, stages, reporter, is_new_model=init_from is None)

    with _listen(chosen.serve) if serve else nullcontext() as server:
        source = None if init_from is None else load(init_from, reporter=reporter)
        chosen, tokenizer, weights = adopt(chosen, source, changes, reporter) if source else (chosen, None, {})
        experiment = Experiment(chosen, tokenizer, reporter, is_stored=not folder.is_blank())
        if not folder.is_blank():
            experiment.data.recognise(folder.manifest().hashes)
        resuming.check_left_out(recipes.load_recipe(written, {}), experiment, weights)
        manifest = experiment.manifest(name, {part: arrays.digest(values) for part, values in weights.items()})
        manifest = dataclasses.replace(manifest, built_in_recipe=written if is_built_in else None)
        with folder.claim() if hosts.is_leader() else nullcontext():
            frozen = experiment.stages[0].stored_once(weights)
            if hosts.is_leader() and folder.is_blank():
                steps = source.progress.part_steps if source else {}
                tokenizer, text = experiment.data.tokenizer, experiment.held_out
                folder.create(manifest, experiment.settings, tokenizer, weights, text, steps, frozen=frozen)
            elif hosts.is_leader():
                folder.tokenizer()  # training does not read it, but would end in a run that cannot be opened
                folder.protect_held_out(experiment.settings)
                if frozen and manifest.parents == folder.manifest().parents:
                    Snapshots(folder.locked()).keep_frozen(weights, Frozen(frozen), reporter)
            del source, weights  # training reads them from the checkpoint, and a large model has no room for both
            return run_stages(experiment, folder, manifest, callback, stop, server)


def resolve(
    recipe: recipes.Recipe,
    folder: RunFolder,
    changes: Mapping[str, Any],
    stages: Sequence[str],
    reporter: Reporter,
    is_new_model: bool = True,
) -> tuple[dict[str, Any], Settings]:
    """The recipe as written, and the settings that a command asks of `folder`.

    A run that has begun keeps the built-in recipe and the defaults that it began with, so the same command goes on.
    """
    name, is_built_in = recipes.name_of(recipe), str(recipe) in recipes.built_in()
    written = recipes.read_recipe(recipe)
    stored = None if folder.is_blank() else folder.manifest()
    if stored and is_built_in and stored.recipe == name:
        if stored.built_in_recipe not in (None, written) and name != auto.NAME:
            reporter.note(f"The recipe {name} has changed since {folder.path} began. The run keeps its own settings.")
        written = stored.built_in_recipe or written
    elif is_built_in and name == auto.NAME:
        written = auto.fitted_recipe(changes, reporter)
    settings = recipes.load_recipe(written, changes, stages)
    if is_new_model and (not stored or upgrading.fits_context(stored.release)):
        settings = with_trained_context(settings, changes)
    if stored:
        settings = upgrading.command(settings, written, changes, stored.release)
        begun = build(Settings, stored.settings)
        settings = resuming.with_stored_steps(settings, begun)
        settings = resuming.with_stored_warm_ups(settings, begun, recipes.load_recipe(written, {}))
    return written, settings


def resume(
    run: str | Path,
    *,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    settings: Mapping[str, Any] | None = None,
    budget: str | float | None = None,
    stop_after: str | float | None = None,
    serve: bool = False,
    reporter: Reporter | None = None,
    callbacks: Sequence[AnyCallback] = (),
) -> Summary:
    """Go on from the latest checkpoint. Give `data` only if the files have moved. A `budget` may be raised."""
    stop, folder, callback = Stop(stop_after), RunFolder(run), CallbackList(callbacks)
    stored, own = folder.manifest(), folder.settings()
    if folder.is_imported():
        raise UserError(f"{run} has no training to go on with. Use `ssmjax train RECIPE --init-from {run}`.")
    chosen = recipes.change(own, _changes(settings, data, val_data, budget))
    start_devices()
    with blaming(folder.path / MANIFEST):
        build_model(own, 1)
    with _listen(chosen.serve) if serve else nullcontext() as server:
        tokenizer = folder.tokenizer() if chosen.data.tokenizer == own.data.tokenizer else None
        experiment = Experiment(chosen, tokenizer, reporter or Reporter(), is_stored=True)
        experiment.data.recognise(stored.hashes)
        with folder.claim() if hosts.is_leader() else nullcontext():
            if hosts.is_leader():
                folder.protect_held_out(experiment.settings)
            return run_stages(
                experiment, folder, experiment.manifest(stored.recipe, stored.parents), callback, stop, server
            )


def _changes(
    settings: Mapping[str, Any] | None, data: recipes.Paths, val_data: recipes.Paths, budget: str | float | None
) -> dict[str, Any]:
    changes = recipes.changes(settings, data, val_data)
    return changes if budget is None else changes | recipes.changes({"budget": budget})


def _listen(settings: ServeSettings) -> Any:
    """Take the port now, so that a mistake shows before any slow work."""
    from ssmjax.web.server import Server  # slow to import

    if jax.process_count() > 1:
        raise UserError("A run of several processes cannot serve. Leave --serve out, and use `ssmjax serve RUN`.")
    return Server(settings.host, settings.port)
