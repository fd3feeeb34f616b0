"""`train` and `resume`: from a recipe, or from a run folder, to trained weights."""

import dataclasses
import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ssmjax import arrays, recipes
from ssmjax.config import Settings
from ssmjax.data.corpus import Corpus, load_corpus
from ssmjax.data.counts import Counts
from ssmjax.data.overlap import shared_fraction
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.hardware import hosts
from ssmjax.hardware.devices import describe_devices, explaining_failures, start_devices
from ssmjax.hardware.memory import memory_budget
from ssmjax.hardware.peaks import peak_operations
from ssmjax.inference.trained import load
from ssmjax.models.registry import build_model, model_settings, with_fastest_scan
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import HeldOut, RunFolder, describe_run
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.saver import Recorder, Saver
from ssmjax.runs.snapshots import Progress
from ssmjax.training import continuation
from ssmjax.training.loop import Run, StageLoop
from ssmjax.training.stage import Stage
from ssmjax.training.stopping import Stop


@dataclass(frozen=True)
class Summary:
    run: Path
    stopped_by: str | None  # "SIGINT", "SIGTERM", "time limit" or "another process"; None if every stage finished
    seconds: float
    stages: dict[str, dict[str, Any]]  # steps, tokens, seconds, skipped, scores, and perhaps samples


def train(
    recipe: str | Path = "dlm",
    *,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    out: str | Path | None = None,
    stages: Sequence[str] = (),
    init_from: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    stop_after: str | float | None = None,
    reporter: Reporter | None = None,
) -> Summary:
    """Train a recipe into the folder `out`, or go on with it if that run is already there.

    `settings` takes the keys of `--set`, such as `{"steps": 100, "model.width": 64}`.
    """
    stop, reporter, changes = (Stop(stop_after), reporter or Reporter(), recipes.changes(settings, data, val_data))
    name = Path(recipe).stem
    folder = RunFolder(Path("runs", name) if out is None else out)
    start_devices()
    if hosts.is_leader():
        folder.check_writable()
    chosen = recipes.load_recipe(recipe, changes, [stages] if isinstance(stages, str) else stages)
    source = None if init_from is None else load(init_from, reporter=reporter)
    if source is not None:
        chosen = continuation.adopt(chosen, source, changes)
    job = _Job(folder, chosen, source.tokenizer if source else None, stop, reporter)
    weights = source.params if source else {}
    continuation.check_left_out(recipes.load_recipe(recipe, {}), chosen, job.stages, weights, reporter)
    manifest = job.describe(name, {part: arrays.digest(values) for part, values in weights.items()})
    with folder.claim() if hosts.is_leader() else nullcontext():
        if hosts.is_leader() and folder.is_blank():
            steps = source._progress.part_steps if source else {}
            folder.create(manifest, job.settings, job.corpus.tokenizer, weights, job.held_out, steps)
        return job.run(manifest)


def resume(
    run: str | Path,
    *,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    settings: Mapping[str, Any] | None = None,
    stop_after: str | float | None = None,
    reporter: Reporter | None = None,
) -> Summary:
    """Go on with a run from its latest checkpoint. Give `data` only if the files have moved."""
    stop, folder = Stop(stop_after), RunFolder(run)
    stored, chosen = (folder.manifest(), recipes.change(folder.settings(), recipes.changes(settings, data, val_data)))
    if not chosen.stages:
        raise UserError(f"{run} was imported and has no stages. Use `ssmjax train RECIPE --init-from {run}`.")
    start_devices()
    same_tokenizer = chosen.data.tokenizer == stored.settings["data"]["tokenizer"]
    job = _Job(folder, chosen, folder.tokenizer() if same_tokenizer else None, stop, reporter or Reporter())
    with folder.claim() if hosts.is_leader() else nullcontext():
        return job.run(job.describe(stored.recipe, stored.parents))


class _Job:
    """A run's data, model and stages. Making one finds the mistakes before anything is written."""

    def __init__(
        self, folder: RunFolder, settings: Settings, tokenizer: Tokenizer | None, stop: Stop, reporter: Reporter
    ) -> None:
        self.folder, self.stop, self.reporter, self._started = folder, stop, reporter, time.monotonic()
        self.corpus = corpus = load_corpus(settings.data, reporter, tokenizer)
        self._hashes = {
            "tokenizer": corpus.tokenizer.fingerprint,
            "training data": corpus.train_hash,
            "validation data": corpus.validation_hash,
        }
        self._budget = memory_budget(settings.memory)
        self.model, reason = with_fastest_scan(build_model(settings, corpus.tokenizer.vocabulary_size), settings)
        if reason:
            reporter.note(reason)
        self.stages = [
            Stage(stage, self.model, self._corpus_of(stage.name, stage.paths, settings), settings)
            for stage in settings.stages
        ]
        for stage in (stage for stage in settings.stages if stage.batch_starts):
            content = Path(str(stage.batch_starts)).read_bytes()
            self._hashes[f"batch starts of stage {stage.name}"] = hashlib.sha256(content).hexdigest()
        stages = tuple(stage.settings for stage in self.stages)
        self.settings = dataclasses.replace(settings, model=model_settings(settings, self.model), stages=stages)
        self.held_out = HeldOut(corpus.validation, Counts.of(corpus.train, corpus.tokenizer.vocabulary_size))
        for prompt in settings.samples.prompts:
            corpus.tokenizer.encode(prompt)
        shortest = max(stage.objective.shortest_row for stage in self.stages)
        if len(corpus.validation) < shortest and (settings.data.validation_fraction or settings.data.validation_paths):
            reporter.warn(f"Evaluation needs at least {shortest} held-out tokens and has {len(corpus.validation)}.")

    def _corpus_of(self, stage: str, paths: tuple[str, ...], settings: Settings) -> Corpus:
        if not paths:
            return self.corpus
        whole = dataclasses.replace(settings.data, paths=paths, validation_paths=(), validation_fraction=0)
        corpus = load_corpus(whole, self.reporter, self.corpus.tokenizer)
        if (share := shared_fraction(corpus.train, self.corpus.validation)) >= 0.1:
            self.reporter.warn(f"The data of stage {stage} holds {share:.0%} of the validation text. Take that out.")
        self._hashes[f"data of stage {stage}"] = corpus.train_hash
        return corpus

    def describe(self, recipe: str, parents: dict[str, str]) -> Manifest:
        device = describe_devices() | {"precision": self.model.precision}
        return describe_run(recipe, self.settings, self._hashes, parents, device)

    def run(self, manifest: Manifest) -> Summary:
        """Train from wherever the claimed folder has got to."""
        folder, reporter, leader = self.folder, self.reporter, hosts.is_leader()
        if not leader:
            hosts.meet("the folder is ready")
        continuation.refuse_changes(folder, manifest)
        snapshot = folder.snapshots.open("latest", reporter) if folder.snapshots.paths() or manifest.parents else None
        progress = snapshot.progress if snapshot else Progress()
        settings = self.settings = continuation.settle_steps(folder, self.settings, progress, reporter)
        if leader:
            folder.manifest().continued_as(self.describe(manifest.recipe, manifest.parents)).write(folder.path)
            if snapshot is not None:
                folder.snapshots.set_aside_after(snapshot)
            hosts.meet("the folder is ready")
        self._announce(manifest, progress)

        peak = settings.peak_tflops * 1e12 if settings.peak_tflops else peak_operations(self.model.precision)
        saver = Saver(folder.snapshots, progress, settings.save) if leader else Recorder()
        with self.stop.on_signals(), explaining_failures(), closing(saver):
            weights = snapshot.weights() if snapshot else {}
            tokenizer = self.corpus.tokenizer
            run = Run(
                settings, tokenizer, self.held_out, saver, self.stop, reporter, weights, progress, self._budget, peak
            )
            for position, (stage, wanted) in enumerate(zip(self.stages, settings.stages, strict=True), 1):
                if (progress.position, progress.step) < (position, wanted.steps):
                    saved = snapshot.training_state() if snapshot and progress.position == position else None
                    if StageLoop(run, stage, position, saved).train():
                        break
            saver.wait()
            hosts.meet("the checkpoint is whole")
        finished = (progress.position, progress.step) == (len(self.stages), settings.stages[-1].steps)
        stopped_by = None if finished else self.stop.reason or "another process"
        return Summary(folder.path, stopped_by, time.monotonic() - self._started, progress.stages)

    def _announce(self, manifest: Manifest, progress: Progress) -> None:
        corpus, device = self.corpus, manifest.device
        self.reporter.note(
            f"{manifest.recipe}: {arrays.count(self.model.plan()):,} parameters on {device['count']} x "
            f"{device['kind']} in {device['precision']}; {len(corpus.train):,} training and "
            f"{len(corpus.validation):,} held-out tokens ({corpus.tokenizer.name})."
        )
        if (used := min(stage.placement.device_count for stage in self.stages)) < device["count"]:
            self.reporter.warn(
                f"Only {used} of the devices will work. Make --batch-size a multiple of {device['count']}."
            )
        if progress.position:
            self.reporter.note(f"{self.folder.path} already holds stage {progress.stage} at step {progress.step:,}.")
