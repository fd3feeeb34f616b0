"""The models of a probe: each list of mixers at each varied setting, with the same head size and matched sizes."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ssmjax import arrays
from ssmjax.errors import UserError
from ssmjax.experiments import folders, grid, matching
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.pool import Pool
from ssmjax.experiments.probe_scoring import tested_lengths
from ssmjax.experiments.tables import Row
from ssmjax.experiments.trials import Study
from ssmjax.models.mixers.options import idle_options, options_for
from ssmjax.models.mixers.registry import MIXERS
from ssmjax.objectives.probes import Probe
from ssmjax.objectives.registry import build_objective
from ssmjax.runs import groups
from ssmjax.runs.safe_files import conform, read_object
from ssmjax.settings import overrides, plugins, recipes
from ssmjax.settings.schema import Settings

_OPTIONS = "model.mixer_options."
_RATE = "optimizer.learning_rate"
_USUAL_MIXERS = [name for name in MIXERS if "window" not in name]  # at a probe's lengths, a window is attention


@dataclasses.dataclass
class Model:
    task: str
    mixers: str
    varied: dict[str, Any]  # only the settings that reach it
    implied: dict[str, Any]
    matched: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return groups.label({"model.mixers": self.mixers} | self.varied)

    def trial(self, seed: int, rate: float) -> Trial:
        name = re.sub(r"[^\w,]+", "_", self.mixers).replace(",", "+")[-(60 if self.varied else 150) :]  # paths are long
        (variant,) = grid.trials({key: [value] for key, value in self.varied.items()}, range(seed, seed + 1))
        settings = {"model.mixers": self.mixers, **self.varied, **self.matched, _RATE: rate}
        place = variant.name if self.varied else f"seed{seed}"
        return Trial(f"{self.task}-{name}-{place}-rate{rate}", settings, seed, self.implied)

    def facts(self, seed: int, rate: float) -> Row:
        facts = {"task": self.task, "mixers": self.mixers, "seed": seed, "learning_rate": rate}
        return facts | {"varied": self.varied, "matched": self.matched}


@dataclasses.dataclass(frozen=True)
class Design:
    """What all the models start from."""

    task: str
    base: Settings
    usual_options: Mapping[str, int]
    lengths: Sequence[int]  # as for `tested_lengths`
    is_fair: bool  # if not, a plug-in keeps its own sizes, and `model.heads` its default

    def models(self, mixers: Any, vary: Mapping[str, Any], fixed: Mapping[str, Any]) -> list[Model]:
        """`fixed` holds the user's settings. A mixer that a varied option does not reach is listed once."""
        entries = mixers if isinstance(mixers, list | tuple) else [mixers]
        stacks = [overrides.plain(entry, "model.mixers") for entry in entries or _USUAL_MIXERS]
        if not all(stacks):
            raise UserError("A list of mixers is empty. Name at least one, such as --mixers attention.")
        plugins.trust({"model.mixers": stacks})
        variants = [trial.settings for trial in grid.trials(vary, range(1), fixed)]
        for key in vary:
            if key == "seed" or key.endswith(_RATE):
                raise UserError(f"A probe varies {key} itself. Use {'--seeds' if key == 'seed' else '--rates'}.")
        for variant in variants:
            self._check(variant, fixed, [name for stack in stacks for name in stack])
        models = [self._model(stack, variant) for stack in stacks for variant in variants]
        return list({model.name: model for model in models}.values())

    def _check(self, variant: Mapping[str, Any], fixed: Mapping[str, Any], mixers: Sequence[str]) -> None:
        settings = recipes.change(self.base, variant)
        stage = settings.stages[0]
        if settings.data.paths or settings.data.validation_paths or stage.paths:
            raise UserError("A probe draws its own data. Leave the paths out.")
        if settings.model.get("mixers") or "model.recurrence" in {*fixed, *variant}:
            raise UserError("A probe takes its mixers from --mixers, and not from the settings. Name them there.")
        if stage.objective["name"] != self.task:
            raise UserError(f"The objective of this probe is {self.task}. Leave that setting out.")
        for length in tested_lengths(stage.seq_len, self.lengths):
            _objective(settings).check_length(length)
        if strangers := idle_options(mixers, settings.model.get("mixer_options", {})):
            raise UserError(f"None of these mixers has {strangers[0]}. Correct it, or leave it out.")

    def _model(self, stack: Sequence[str], variant: Mapping[str, Any]) -> Model:
        varied = {key: value for key, value in variant.items() if _reaches(key, value, stack)}
        settings = recipes.change(self.base, varied)
        model = settings.model
        given = model.get("mixer_options", {})
        usual = dict(self.usual_options)
        trained = settings.stages[0].seq_len
        # Only learned positions tie a run to the lengths that it is tested at.
        reach = max(tested_lengths(trained, self.lengths)) if model["name"] == "gpt" else trained
        implied = {
            "data.tokenizer": f"ids:{_objective(settings).vocabulary_size}",
            "model.context": model.get("context", max(1024, reach)),
            "model.depth": model.get("depth", max(2, len(stack))),
        }
        if self.is_fair and (width := _count(model.get("width"))):
            usual["head_size"] = math.gcd(usual["head_size"], width)
            # Attention and the vector mixers take the size of their heads from the model.
            head_size = math.gcd(_count(given.get("head_size")) or usual["head_size"], width)
            implied["model.heads"] = model.get("heads", width // head_size)
        takers = [name for name in stack if self.is_fair or name in MIXERS]
        implied["model.mixer_options"] = options_for(takers, usual) | options_for(stack, given)
        return Model(self.task, ",".join(stack), varied, implied)


def match_sizes(models: Sequence[Model], study: Study, wish: str, pool: Pool) -> matching.Match | None:
    """Give each model its `matched` size. Returns what the folder is to keep, or None if the pool was stopped.

    Models that differ only in their mixers and those mixers' options are matched with one another.
    """
    kept = conform(read_object(study.out, matching.NAME), matching.Match, None)
    whole = kept if kept and folders.stored_runs(study.out) else matching.Match(wish, {}, {})
    for rivals in groups.by(models, _size_class).values():
        named = {f"{model.name} on {model.task}": model for model in rivals}
        decision = matching.match(study, {name: model.trial(0, 1.0) for name, model in named.items()}, wish, pool)
        if decision is None:
            return None
        for name, model in named.items():
            model.matched = decision.changes.get(name, {})
        if any(model.matched for model in rivals):
            pool.reporter.note("\n".join(decision.lines()))
        if decision.complaint:
            pool.reporter.warn(decision.complaint)
        whole.changes |= decision.changes
        whole.amounts |= decision.amounts
        whole.steps |= decision.steps
        whole.complaint = whole.complaint or decision.complaint
    return whole


def _size_class(model: Model) -> str:
    return groups.label({key: value for key, value in model.varied.items() if not key.startswith(_OPTIONS)})


def _reaches(key: str, value: Any, stack: Sequence[str]) -> bool:
    if not key.startswith(_OPTIONS):
        return True
    return bool(options_for(stack, arrays.unflatten({key.removeprefix(_OPTIONS): value})))


def _objective(settings: Settings) -> Probe:
    return cast(Probe, build_objective(settings.stages[0]))


def _count(value: Any) -> int:
    """A model's setting stays text until the model is built, which refuses one that is no number."""
    return int(value) if str(value).isdecimal() else 0
