"""Checks, trains and scores trials. JAX is imported only where that happens, which may be a child process."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import filelock

import ssmjax
from ssmjax.callbacks import Callback
from ssmjax.errors import RunError, UserError
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.pool import Stopped
from ssmjax.files import RUN_LOCK
from ssmjax.hardware.workers import retire
from ssmjax.reporting import Reporter
from ssmjax.runs import groups
from ssmjax.runs.reader import outline
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

if TYPE_CHECKING:
    from ssmjax.runs.folder import RunFolder
    from ssmjax.training.experiment import Experiment


class Scorer(ABC):
    """What is measured of a trial once it has trained."""

    def check(self, experiment: "Experiment") -> None:  # noqa: B027
        """Raise a UserError if this model could not be scored. No trial has trained yet."""

    def callbacks(self, run: Path) -> list[Callback]:
        return []

    @abstractmethod
    def score(self, trial: Trial, summary: "ssmjax.Summary", reporter: Reporter) -> dict[str, Any]: ...


class Findings(NamedTuple):
    mistakes: dict[str, str]  # by the name of the trial
    platform: str
    devices: int


@dataclasses.dataclass(frozen=True)
class Study:
    """What the trials of a sweep or a probe have in common."""

    recipe: recipes.Recipe
    out: Path
    scorer: Scorer
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stages: Sequence[str] = ()
    init_from: str | Path | None = None
    mixers: Sequence[str] = ()  # of all the trials

    def changes_of(self, trial: Trial) -> dict[str, Any]:
        return {**self.changes, **recipes.changes({**trial.implied, **trial.settings}), "seed": trial.seed}

    def own_changes(self, trial: Trial) -> dict[str, Any]:
        """Without the options of other trials' mixers. This loads them, and so JAX."""
        from ssmjax.models.mixers.options import fit_changes

        return fit_changes(self.changes_of(trial), self.mixers)

    def check(self, trials: Sequence[Trial], reporter: Reporter) -> Findings:
        """Prepare the data, and build each group's model.

        A trial's folder that was begun with other settings, data or code is an error, or the table would mix the two.
        """
        import jax

        from ssmjax.hardware.devices import start_devices
        from ssmjax.runs.folder import RunFolder
        from ssmjax.training import auto
        from ssmjax.training.resolving import resolve

        start_devices()
        mistakes: dict[str, str] = {}
        blank = [folder for trial in trials if (folder := RunFolder(self.out / trial.name)).is_blank()]
        source = None if self.init_from is None else ssmjax.load(self.init_from, reporter=reporter)
        for group in groups.by(trials, lambda trial: groups.label(trial.settings)).values():
            started = {it.seed: folder for it in group if not (folder := RunFolder(self.out / it.name)).is_blank()}
            # New trials get today's recipe, so the others must match that. What `auto` chooses varies from day to day.
            keeps_its_recipe = started and (self.recipe == auto.NAME or not blank)
            try:
                changes = self.own_changes(group[0])
                basis = next(iter(started.values())) if keeps_its_recipe else blank[0]
                request = resolve(self.recipe, changes, self.stages, Reporter(), basis, is_new_model=source is None)
                if len(started) == len(group):  # a fault in code that has trained can no longer be mended
                    request = dataclasses.replace(request, stored=started[group[0].seed].manifest())
                experiment = request.prepare(source, reporter).experiment
                self.scorer.check(experiment)
            except Exception as error:  # the user's own code may raise anything
                cause = str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
                mistakes |= {trial.name: cause for trial in group}
                retire()  # its device may have stalled
                continue
            for seed, folder in started.items():
                experiment.settings = dataclasses.replace(experiment.settings, seed=seed)
                _check_goes_on(folder, experiment)
        device = jax.local_devices()[0]
        platform = next((it for it in ("cuda", "rocm") if it in device.client.platform_version), device.platform)
        return Findings(mistakes, platform, jax.local_device_count())

    def run(self, trial: Trial, reporter: Reporter) -> dict[str, Any]:
        """Train whatever is left of the trial, and return its scores."""
        folder = self.out / trial.name
        _wait_for_other_writers(folder, reporter)
        summary = ssmjax.train(
            self.recipe,
            out=folder,
            stages=self.stages,
            init_from=self.init_from,
            settings=self.own_changes(trial),
            reporter=reporter,
            callbacks=self.scorer.callbacks(folder),
        )
        if reason := summary.signal or summary.stopped_by:
            raise Stopped(reason)
        return self.scorer.score(trial, summary, reporter)


def _check_goes_on(folder: "RunFolder", experiment: "Experiment") -> None:
    from ssmjax.training import budget, resuming

    stored = folder.manifest()
    experiment.data.recognise(stored.hashes, stored.release)
    resuming.check_same_run(folder, experiment.manifest("", stored.parents))
    settings = budget.with_stored_steps(experiment.settings, build(Settings, stored.settings))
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
