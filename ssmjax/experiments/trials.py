"""What a sweep's child processes do. JAX is imported only there."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from ssmjax.errors import RunError, UserError
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.workers import Stopped, retire
from ssmjax.files import RUN_LOCK
from ssmjax.reporting import Reporter
from ssmjax.runs import groups
from ssmjax.runs.reader import newest_snapshot, outline
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

if TYPE_CHECKING:
    from ssmjax.runs.folder import RunFolder
    from ssmjax.training.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class Plan:
    """What all trials have in common."""

    recipe: recipes.Recipe
    changes: Mapping[str, Any]
    stages: Sequence[str]
    init_from: str | Path | None
    out: Path

    def _changes(self, varied: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.changes, **recipes.changes(varied)}

    def settings(self, written: dict[str, Any], varied: Mapping[str, Any]) -> Settings:
        return recipes.load_recipe(written, self._changes(varied), self.stages)

    def check(self, trials: Sequence[Trial], reporter: Reporter) -> tuple[dict[str, str], str, int]:
        """Prepare the data. Returns the mistake in each trial that has one, the platform, and its number of devices.

        A trial's folder that was begun with other settings, data or code is an error, or the table would mix the two.
        """
        import jax

        from ssmjax.api.load import load
        from ssmjax.api.train import resolve
        from ssmjax.hardware.devices import start_devices
        from ssmjax.runs.folder import RunFolder
        from ssmjax.training import adopting, auto
        from ssmjax.training.experiment import Experiment

        start_devices()
        mistakes, texts = dict[str, str](), set()
        blank = [it for trial in trials if (it := RunFolder(self.out / trial.name)).is_blank()]
        source = None if self.init_from is None else load(self.init_from, reporter=reporter)
        for same in groups.by(trials, lambda trial: groups.label(trial.settings)).values():
            changes = self._changes(same[0].settings)
            begun = {it.seed: run for it in same if not (run := RunFolder(self.out / it.name)).is_blank()}
            # New trials get today's recipe, so the others must match that. What `auto` chooses varies from day to day.
            keeps_its_recipe = begun and (self.recipe == auto.NAME or not blank)
            try:
                basis = next(iter(begun.values())) if keeps_its_recipe else blank[0]
                _, chosen = resolve(self.recipe, basis, changes, self.stages, Reporter(), is_new_model=source is None)
                tokenizer = None
                if source:
                    chosen, tokenizer, _ = adopting.adopt(chosen, source, changes, Reporter())
                experiment = Experiment(chosen, tokenizer, reporter, is_stored=len(begun) == len(same))
            except Exception as error:  # the user's own code may raise anything
                cause = str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
                mistakes |= {trial.name: cause for trial in same}
                retire()  # its device may have stalled
                continue
            texts.add(hash(experiment.data.tokenizer.decode(experiment.held_out.tokens)))
            for seed, folder in begun.items():
                experiment.settings = dataclasses.replace(experiment.settings, seed=seed)
                _check_goes_on(folder, experiment)
        if len(texts) > 1:
            reporter.warn("These trials hold out different text. For losses that compare exactly, give --val-data.")
        device = jax.local_devices()[0]
        platform = next((it for it in ("cuda", "rocm") if it in device.client.platform_version), device.platform)
        return mistakes, platform, jax.local_device_count()

    def run(self, trial: Trial, reporter: Reporter) -> dict[str, Any]:
        """Train whatever is left of the trial, and return its scores."""
        from ssmjax.api.train import train
        from ssmjax.runs.folder import RunFolder

        folder = RunFolder(self.out / trial.name)
        _wait_for_other_writers(folder.path, reporter)
        before, changes = newest_snapshot(folder.path), self._changes(trial.settings) | {"seed": trial.seed}
        summary = train(
            self.recipe,
            out=folder.path,
            stages=self.stages,
            init_from=self.init_from,
            settings=changes,
            reporter=reporter,
        )
        if summary.stopped_by:
            raise Stopped(summary.stopped_by)
        if newest_snapshot(folder.path) != before:
            retire()  # or the next trial would report this one's peak memory

        scores = [*summary.stages.values()][-1]["scores"]
        loss, bits = scores.get("next_token", scores.get("loss", {})).get("value"), None
        if scores and not math.isfinite(math.nan if loss is None else loss):
            raise RunError("Its held-out loss is not finite. Try a lower learning rate.")
        if "next_token" in scores:
            bits = folder.held_out().bits_per_byte(loss, folder.tokenizer().byte_lengths())
        totals = {key: sum(stage[key] for stage in summary.stages.values()) for key in ("tokens", "seconds")}
        parameters = outline(folder.path)["parameters"]
        return {"state": "finished", "loss": loss, "bits_per_byte": bits, "parameters": parameters} | totals


def _check_goes_on(folder: "RunFolder", experiment: "Experiment") -> None:
    from ssmjax.training import resuming

    stored = folder.manifest()
    experiment.data.recognise(stored.hashes)
    resuming.check_same_run(folder, experiment.manifest("", stored.parents))
    settings = resuming.with_stored_steps(experiment.settings, build(Settings, stored.settings))
    reached = sum(stage["done"] > 0 for stage in outline(folder.path)["stages"])
    for stage in resuming.check_steps(folder, settings, reached):
        raise UserError(
            f"{folder.path} trained later stages on {stage.steps:,} steps of {stage.name}, so those cannot change. "
            f"Add --set stages.{stage.name}.steps={stage.steps}, or choose a new --out."
        )


def _wait_for_other_writers(run: Path, reporter: Reporter) -> None:
    """Such as the child of a sweep that has just been killed, which is still saving."""
    if (run / RUN_LOCK).exists():
        with suppress(filelock.Timeout), filelock.FileLock(run / RUN_LOCK, blocking=False):
            return
        reporter.note("Waiting for another process that is writing this trial.")
        with filelock.FileLock(run / RUN_LOCK):
            pass
