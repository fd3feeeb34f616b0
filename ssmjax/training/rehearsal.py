"""Real steps of a stage on fresh weights, to time or trace them. Nothing is evaluated or written."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.runs.snapshots import Progress
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings
from ssmjax.training.clock import WorkClock
from ssmjax.training.compiling import CompiledSteps
from ssmjax.training.experiment import Experiment
from ssmjax.training.fitting import fit_to_memory
from ssmjax.training.loop import timed_batches
from ssmjax.training.stage import Stage
from ssmjax.training.stalls import Watch
from ssmjax.training.step_log import Line, Metrics


class Rehearsal:
    def __init__(self, experiment: Experiment, stage: Stage, repeats_first_batch: bool = False) -> None:
        """Repeating the first batch keeps to one program, where later batches may have other shapes."""
        settings = experiment.settings
        self._weights = stage.enter({})
        self.stage = fit_to_memory(stage, self._weights, settings.memory, experiment.reporter)
        self._state, self._frozen = self.stage.start(self._weights, {})
        self._watch = Watch(f"Stage {stage.settings.name}", settings.stall_minutes)
        self.train_step = CompiledSteps(self.stage, self._watch)
        progress = Progress()
        progress.enter(1, stage.settings.name)
        self._metrics = Metrics(self.stage, progress, settings, self._watch, WorkClock())
        steps = itertools.repeat(1) if repeats_first_batch else range(1, stage.settings.steps + 1)
        self._batches = timed_batches(self.stage, (range(step, step + 1) for step in steps), self._metrics)

    def take(self, steps: int) -> list[Line]:
        """The log's lines for that many more of the stage's steps. The device is idle before and after."""
        metrics = self._metrics
        lines = []
        metrics.restart_clock()
        for _, inputs in itertools.islice(self._batches, steps):
            if not self.train_step.is_ready_for(inputs):
                lines += metrics.take()
                self.train_step.prepare(self._weights, inputs)
                metrics.restart_clock()
            self._state, outputs = self.train_step(self._state, self._frozen, inputs)
            metrics.add(self.stage, 1, outputs, self.train_step.operations)
            lines += metrics.take(leave=1)
        return lines + metrics.take()

    def close(self) -> None:
        self._watch.close()
        self._batches.close()
        self.stage.close()


def experiment_to_rehearse(
    settings: Settings, steps: int, tokenizer: Tokenizer | None, reporter: Reporter, needs_its_data: bool
) -> Experiment:
    """Which text a step reads does not change its time, so a stored run, which has a `tokenizer`, needs none."""
    of_text = [stage.name for stage in settings.stages if build_objective(stage).reads_text]
    changes: dict[str, Any] = {"steps": steps, "steps_per_call": 1, "batch_starts": None}
    settings = recipes.change(settings, changes | {f"stages.{name}.paths": () for name in of_text})
    try:
        return Experiment(settings, tokenizer, reporter)
    except UserError:
        if needs_its_data or tokenizer is None or len(of_text) < len(settings.stages):
            raise
    tokens_a_step = max(stage.accumulation * stage.batch_size * (stage.seq_len + 1) for stage in settings.stages)
    tokens = np.random.default_rng(0).integers(tokenizer.vocabulary_size, size=8 * tokens_a_step)  # for every order
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder, "random.npy"), tokens)
        changes = {"data.paths": file, "data.validation_paths": (), "data.validation_fraction": 0}
        experiment = Experiment(recipes.change(settings, changes), tokenizer, reporter)
    reporter.note("The run's data cannot be read here, so random tokens take its place.")
    return experiment
