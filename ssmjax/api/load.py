"""`load`: a run or an export as a `TrainedModel`."""

import dataclasses
import functools
from contextlib import suppress
from pathlib import Path

from ssmjax.convert.folders import is_export, open_export, origin
from ssmjax.data.counts import HeldOut
from ssmjax.data.run_data import RunData
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError, blaming
from ssmjax.hardware.devices import resolve_precision, start_devices
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.adapters import merged
from ssmjax.models.kernel_choice import for_stored_run, without_kernels
from ssmjax.models.registry import build_model
from ssmjax.ops.defaults import on_cpu
from ssmjax.reporting import Quiet, Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import NAME as MANIFEST
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

Source = str | Path | TrainedModel


def load(
    run: Source, *, checkpoint: str = "latest", precision: str | None = None, reporter: Reporter | None = None
) -> TrainedModel:
    """Open a run. `checkpoint` is "latest", "best", or the name of a folder in its `snapshots`.

    `run` may also be the path of such a folder, a safetensors or hf export, or a model that is already loaded.
    A run's adapters are merged into its weights.
    """
    reporter = reporter or Reporter()
    if isinstance(run, TrainedModel):
        if checkpoint != "latest":
            raise UserError("A loaded model holds one checkpoint. Give `checkpoint` to `load` instead.")
        if precision is None:
            return run
        settings = _with_precision(run.settings, precision)
        model = dataclasses.replace(run.model, precision=resolve_precision(settings.precision))
        # A verdict holds for one precision.
        return dataclasses.replace(run, model=for_stored_run(model, settings, reporter.note), settings=settings)
    folder = RunFolder(run)
    if is_export(folder):
        if checkpoint != "latest":
            raise UserError(f"{run} is an export, which holds one checkpoint. Leave --checkpoint out.")
        start_devices()
        found = open_export(folder.path, reporter)
        settings = _with_precision(found.settings, precision)
        model = for_stored_run(build_model(settings, found.tokenizer.vocabulary_size), settings, reporter.note)
        return TrainedModel(model, found.params, found.tokenizer, settings, found.progress, origin(folder), folder.path)
    if folder.path.parent.name == "snapshots" and not folder.exists():
        folder, checkpoint = RunFolder(folder.path.parent.parent), folder.path.name
    settings, tokenizer = _with_precision(folder.settings(), precision), folder.tokenizer()
    saved = folder.snapshots.open(checkpoint, reporter)
    start_devices()
    with blaming(folder.path / MANIFEST):
        model = without_kernels(build_model(settings, tokenizer.vocabulary_size))
    saved.weights = merged(saved.weights)
    saved.check_shapes(model.plan())
    model = for_stored_run(model, settings, reporter.note)
    held_out = functools.partial(_held_out, RunFolder(folder.path.absolute()), settings, tokenizer, reporter)
    return TrainedModel(
        model, saved.weights, tokenizer, settings, saved.progress, origin(folder), folder.path, held_out
    )


def _held_out(folder: RunFolder, settings: Settings, tokenizer: Tokenizer, reporter: Reporter) -> HeldOut:
    """The run's own copy. Without one, it is read from the run's data, if that is still there and unchanged."""
    stored = folder.held_out()
    hashes = folder.manifest().hashes if stored.counts is None else {}
    if any(name.startswith("validation data") for name in hashes):
        with suppress(UserError):
            data = RunData(settings, tokenizer, True, Quiet(reporter))
            if data.hashes.items() <= hashes.items():
                return data.held_out(2)
    return stored


def _with_precision(settings: Settings, precision: str | None) -> Settings:
    """An import of bf16 weights has `auto`, so that it fits a small card. On a CPU it stays exact unless asked."""
    if precision is None and settings.precision == "auto" and not settings.stages:
        start_devices()
        precision = "fp32" if on_cpu() else None
    return settings if precision is None else build(Settings, dataclasses.asdict(settings) | {"precision": precision})
