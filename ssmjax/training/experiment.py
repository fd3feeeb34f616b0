"""Settings made ready to train: the data, the model and the stages. Making one finds mistakes, and writes no run."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import closing

from ssmjax.data.run_data import RunData
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError, blaming_data
from ssmjax.hardware import hosts
from ssmjax.hardware.devices import describe_devices
from ssmjax.models.kernel_choice import with_kernels
from ssmjax.models.registry import build_model, model_settings
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import describe_run
from ssmjax.runs.manifest import Manifest
from ssmjax.settings.plugins import Reference
from ssmjax.settings.schema import Settings, StageSettings
from ssmjax.training.fitting import stage_budget
from ssmjax.training.optimizers import check_optimizer
from ssmjax.training.plugin_checks import faults
from ssmjax.training.stage import build_stage
from ssmjax.training.stalls import Watch


class Experiment:
    def __init__(self, settings: Settings, tokenizer: Tokenizer | None, reporter: Reporter) -> None:
        reads_text = any(build_objective(stage).reads_text for stage in settings.stages)
        self.reporter = reporter
        with blaming_data():
            self.data = RunData(settings, tokenizer, reads_text, reporter)
        model = build_model(settings, self.data.tokenizer.vocabulary_size)
        self.model, self.kernels = with_kernels(model, settings, reporter.note, hosts.least)
        lines = [kernel.line for kernel in self.kernels if kernel.line]
        if settings.precision == "bf16" != model.precision:
            lines.append("This card has no bf16 arithmetic, so the run uses fp32.")
        for line in lines:
            reporter.note(line)
        self.stages = tuple(build_stage(stage, self.model, self.data, settings) for stage in settings.stages)
        for stage, given in zip(self.stages, settings.stages, strict=True):
            stage_budget(stage, settings.memory)
            check_optimizer(given.optimizer, self.model, reporter)
        for prompt in settings.samples.prompts:
            self.data.tokenizer.encode(prompt)
        # With every default written out, as the run stores them.
        stages = tuple(stage.settings for stage in self.stages)
        self.settings = dataclasses.replace(settings, model=model_settings(settings, self.model), stages=stages)
        self.held_out = self.data.held_out(max(stage.objective.shortest_row for stage in self.stages))

    def with_steps(self, stages: Sequence[StageSettings]) -> "Experiment":
        """The same experiment, with stages that differ in their steps and schedules."""
        changed = copy.copy(self)
        changed.stages = tuple(stage.with_settings(new) for stage, new in zip(self.stages, stages, strict=True))
        changed.settings = dataclasses.replace(self.settings, stages=tuple(stages))
        return changed

    def check_model(self, may_refuse: bool) -> None:
        """For faults that would make its results mislead. A run whose code can no longer be mended is only warned."""
        name = self.settings.model["name"]
        found: Iterable[str] = faults(self.model, name, self.reporter)
        if any(map(Reference.parse, [name, *self.model.block_mixers()])):  # checking a plug-in runs it, so it may hang
            with closing(Watch("The check of the model", self.settings.stall_minutes)) as watch:
                found = watch.call(list, found)
        for fault in found:
            if may_refuse:
                raise UserError(fault)
            self.reporter.warn(fault)

    def manifest(self, recipe: str, parents: dict[str, str]) -> Manifest:
        device = describe_devices() | {"precision": self.model.precision}
        manifest = describe_run(recipe, self.settings, self.data.hashes, parents, device)
        return dataclasses.replace(manifest, main_score=self.stages[-1].objective.main_score)
