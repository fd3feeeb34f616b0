"""Settings made ready to train: the data, the model and the stages. Making one finds mistakes, and writes no run."""

import dataclasses
from contextlib import closing

from ssmjax.data.run_data import RunData
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.hardware import hosts
from ssmjax.hardware.devices import describe_devices
from ssmjax.models.kernel_choice import with_kernels
from ssmjax.models.registry import build_model, model_settings
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import describe_run
from ssmjax.runs.manifest import Manifest
from ssmjax.settings.schema import Settings
from ssmjax.training.fitting import stage_budget
from ssmjax.training.optimizers import check_optimizer
from ssmjax.training.plugin_checks import faults
from ssmjax.training.stage import Stage
from ssmjax.training.stalls import Watch
from ssmjax.training.stopping import Stop


class Experiment:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer | None, reporter: Reporter, is_stored: bool = False
    ) -> None:
        """A run that `is_stored` goes on in spite of faults in its model, since its code can no longer be mended."""
        reads_text = any(build_objective(stage).reads_text for stage in settings.stages)
        self.reporter, self.data = reporter, RunData(settings, tokenizer, reads_text, reporter)
        model = build_model(settings, self.data.tokenizer.vocabulary_size)
        self.model, self.kernels = with_kernels(model, settings, reporter.note, hosts.least)
        lines = [it.line for it in self.kernels if it.line]
        if settings.precision == "bf16" != model.precision:
            lines.append("This card has no bf16 arithmetic, so the run uses fp32.")
        for line in lines:
            reporter.note(line)
        self.stages = [Stage(stage, self.model, self.data, settings) for stage in settings.stages]
        for stage, given in zip(self.stages, settings.stages, strict=True):
            stage_budget(stage, settings.memory)
            check_optimizer(given.optimizer, self.model, reporter)
        for prompt in settings.samples.prompts:
            self.data.tokenizer.encode(prompt)
        # With every default written out, as the run stores them.
        self.settings = dataclasses.replace(settings, model=model_settings(settings, self.model))
        self.restate_stages()
        self.held_out = self.data.held_out(max(stage.objective.shortest_row for stage in self.stages))
        with closing(Watch("The check of the model", settings.stall_minutes, Stop(None))) as watch:
            found: list[str] = watch.call(list, faults(self.model, self.settings.model["name"], reporter))
        for fault in found:
            if not is_stored:
                raise UserError(fault)
            reporter.warn(fault)

    def restate_stages(self) -> None:
        """Bring `settings` up to date with the stages' own."""
        self.settings = dataclasses.replace(self.settings, stages=tuple(stage.settings for stage in self.stages))

    def manifest(self, recipe: str, parents: dict[str, str]) -> Manifest:
        device = describe_devices() | {"precision": self.model.precision}
        return describe_run(recipe, self.settings, self.data.hashes, parents, device)
