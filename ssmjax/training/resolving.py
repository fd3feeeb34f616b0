"""The one way from a recipe and a user's changes, or from a run folder, to a run that is ready to train.

Each takes two steps. The first is quick and gives the settings, so that a mistake shows before any slow work.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import DataError, UserError, blaming
from ssmjax.hardware.devices import start_devices
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.mixers.options import fit_recipe
from ssmjax.models.registry import build_model, setting_names
from ssmjax.objectives.distillation import load_teacher
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.runs import upgrading
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import NAME as MANIFEST
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.snapshots import Frozen, Snapshots
from ssmjax.settings import recipes
from ssmjax.settings.plugins import Reference
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build
from ssmjax.training import auto, budget, resuming, student, untrained
from ssmjax.training.experiment import Experiment
from ssmjax.training.warm_start import warm_start


@dataclass
class Start:
    """A run that has passed every check, and of which nothing is written yet."""

    experiment: Experiment
    manifest: Manifest
    weights: Params = field(default_factory=dict)  # from --init-from
    part_steps: Mapping[str, int] = field(default_factory=dict)  # that those were trained for

    def write(self, folder: RunFolder) -> None:
        """Fill the claimed folder, or if it has trained, mend what these weights can."""
        experiment = self.experiment
        frozen = experiment.stages[0].stored_once(self.weights)
        if folder.is_blank():
            folder.create(
                self.manifest,
                experiment.settings,
                experiment.data.tokenizer,
                self.weights,
                experiment.held_out,
                self.part_steps,
                frozen=frozen,
            )
            return
        folder.tokenizer()  # training does not read it, but would end in a run that cannot be opened
        if frozen and self.manifest.parents == folder.manifest().parents:
            Snapshots(folder.locked()).keep_frozen(self.weights, Frozen(frozen), experiment.reporter)


@dataclass(frozen=True)
class Request:
    """What a recipe and a user's changes ask for."""

    name: str
    recipe: dict[str, Any]  # as it is written
    is_built_in: bool
    changes: Mapping[str, Any]
    settings: Settings
    stored: Manifest | None  # of the run, if it has trained already

    def prepare(self, source: TrainedModel | None, reporter: Reporter) -> Start:
        """Read the data, build the model and the stages, and take the weights of any `source`."""
        settings = self.settings
        tokenizer = None
        weights: Params = {}
        teacher = load_teacher(student.teacher_path(settings), settings.precision) if settings.swap else None
        if teacher and not source:
            self._check_trust()
            settings, weights = student.new_student(settings, teacher, self.changes, self.stored, reporter)
            tokenizer = teacher.tokenizer
        elif teacher and source:
            if "swap" in self.changes:
                raise UserError("--init-from brings its own mixers. Leave out either it or --swap.")
            settings = student.with_row_lengths(settings, teacher.model, source.model, self.changes)
        if source:
            settings, tokenizer, weights = warm_start(settings, source, self.changes, reporter)
        if teacher:
            settings = student.with_taught_stages(settings, teacher)
        experiment = _experiment(settings, tokenizer, reporter, self.stored)
        if not teacher:
            whole_recipe = recipes.load_recipe(self.recipe, {})
            untrained.check_stages(settings, whole_recipe, experiment.model, tuple(weights), reporter)
        parents = {part: arrays.digest(values) for part, values in weights.items()}
        if teacher and self.stored and not source:  # its first weights were not made again
            parents = self.stored.parents
        manifest = experiment.manifest(self.name, parents)
        manifest = dataclasses.replace(manifest, built_in_recipe=self.recipe if self.is_built_in else None)
        return Start(experiment, manifest, weights, source.progress.part_steps if source else {})

    def _check_trust(self) -> None:
        """A built-in recipe may have come from a stored run, and so from someone else."""
        reference = Reference.parse(student.Swap.parse(self.settings.swap or "").mixer)
        if reference and self.is_built_in and "swap" not in self.changes:
            reference.admit()


def resolve(
    recipe: recipes.Recipe,
    changes: Mapping[str, Any],
    stages: Sequence[str],
    reporter: Reporter,
    folder: RunFolder | None = None,
    is_new_model: bool = True,
) -> Request:
    """A run in `folder` keeps the built-in recipe and the defaults that it began with, so the same command goes on."""
    name = recipes.name_of(recipe)
    is_built_in = str(recipe) in recipes.built_in()
    is_auto = is_built_in and name == auto.NAME
    if is_auto and not is_new_model:
        raise UserError("auto chooses a new model, so it takes no --init-from. Give --budget with another recipe.")
    values = recipes.read_recipe(recipe)
    stored = folder.manifest() if folder and not folder.is_blank() else None
    if folder and stored and is_built_in and stored.recipe == name:
        if stored.built_in_recipe not in (None, values) and not is_auto:
            reporter.note(f"The recipe {name} has changed since {folder.path} began. The run keeps its own settings.")
        values = stored.built_in_recipe or values
    elif is_auto:
        values = auto.fitted_recipe(changes, reporter)
    fits_context = is_new_model and (not stored or upgrading.fits_context(stored.release))
    settings = recipe_settings(values, changes, [stages] if isinstance(stages, str) else stages, fits_context)
    if stored:
        stored_settings = build(Settings, stored.settings)
        settings = upgrading.command(settings, values, changes, stored.release)
        settings = budget.with_stored_steps(settings, stored_settings)
        settings = resuming.with_stored_warm_ups(settings, stored_settings, recipes.load_recipe(values, {}))
    return Request(name, values, is_built_in, changes, settings, stored)


def recipe_settings(
    recipe: dict[str, Any], changes: Mapping[str, Any], stages: Sequence[str] = (), fits_context: bool = True
) -> Settings:
    """With the user's `changes`, and what follows from those for the mixers' options and the context."""
    settings = fit_recipe(recipes.load_recipe(recipe, changes, stages), recipe)
    return _with_trained_context(settings, changes) if fits_context else settings


def settings_to_resume(folder: RunFolder, changes: Mapping[str, Any]) -> Settings:
    stored_settings = folder.settings()
    if folder.is_imported():
        raise UserError(
            f"{folder.path} has no training to go on with. Use `ssmjax train RECIPE --init-from {folder.path}`."
        )
    settings = recipes.change(stored_settings, changes)
    start_devices()
    with blaming(folder.path / MANIFEST):
        build_model(stored_settings, 1)
    return settings


def prepare_to_resume(folder: RunFolder, settings: Settings, reporter: Reporter) -> Start:
    stored = folder.manifest()
    tokenizer = folder.tokenizer() if settings.data.tokenizer == folder.settings().data.tokenizer else None
    experiment = _experiment(settings, tokenizer, reporter, stored)
    return Start(experiment, experiment.manifest(stored.recipe, stored.parents))


def _experiment(
    settings: Settings, tokenizer: Tokenizer | None, reporter: Reporter, stored: Manifest | None
) -> Experiment:
    try:
        experiment = Experiment(settings, tokenizer, reporter)
    except DataError as error:
        if stored and stored.release < upgrading.RELEASE:
            raise UserError(
                f"{error} If that is about data that has not changed, release {stored.release} read it by other "
                "rules. To keep the run's weights, start a new one with --init-from."
            ) from error
        raise
    experiment.check_model(may_refuse=not stored)
    if stored:
        experiment.data.recognise(stored.hashes, stored.release)
    return experiment


def _with_trained_context(settings: Settings, changed: Collection[str]) -> Settings:
    """A new model's context is the window that it is trained on. Beyond that, its text would quietly get worse.

    A context that the user chose stays. So does a recipe's, as long as the recipe's windows do.
    """
    has_new_window = any(key.rpartition(".")[2] == "seq_len" for key in changed)
    if "model.context" in changed or ("context" in settings.model and not has_new_window):
        return settings
    if "name" not in settings.model or not settings.stages:
        return settings
    if not all(build_objective(it).reads_text for it in settings.stages):
        return settings
    if "context" not in setting_names(settings.model["name"]):
        return settings
    window = max(it.seq_len for it in settings.stages)
    if window == settings.model.get("context"):
        return settings
    fitted = dataclasses.replace(settings, model=settings.model | {"context": window})
    return fitted if build_model(fitted, 1).is_limited_by_context() else settings
