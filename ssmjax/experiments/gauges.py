"""What `--match` measures of a model, at its own size and at others."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from ssmjax import arrays
from ssmjax.data.run_data import RunData
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.measuring import state_bytes
from ssmjax.experiments.sizing import Dial
from ssmjax.experiments.trials import Study
from ssmjax.hardware.devices import start_devices
from ssmjax.models.contract import LanguageModel
from ssmjax.models.mixers.plugged_in import PluggedIn
from ssmjax.models.registry import build_model
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Quiet, Reporter
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings
from ssmjax.training.rehearsal import Rehearsal, experiment_to_rehearse
from ssmjax.training.resolving import resolve

_SMALLEST_HEAD = 16  # a matrix mixer's heads shrink to fit an awkward width, which would quietly weaken it
_TURNS = 7
_STEPS_A_TURN = 3
_REHEARSED_STEPS = 100_000  # more than any timing takes

Measure = Callable[[Settings, Tokenizer], float]


class Gauge:
    """One model, and the sizes by which it can be adjusted."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, measure: Measure) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._measure = measure
        self._model = build_model(settings, tokenizer.vocabulary_size)
        self.dial = functools.cache(self._dial)

    def amount(self, changes: Mapping[str, Any]) -> float:
        return self._measure(recipes.change(self._settings, changes), self._tokenizer)

    def change(self, key: str, size: int) -> dict[str, Any]:
        """A dial counts `model.expansion` in channels, so that it is as fine as `model.mlp_width`."""
        return {key: round(size / self._value("model.width"), 6) if key == "model.expansion" else size}

    def _dial(self, key: str) -> Dial | None:
        """None if the model lacks that size, or if it makes no difference."""
        start = self._value(key)
        if key == "model.expansion" and start:
            start = round(start * self._value("model.width"))
        if not isinstance(start, int) or start < 1:
            return None
        dial = Dial(start, functools.cache(functools.partial(self._amount_at, key)))
        others = (dial.amount(size) for size in (2 * start, start // 2) if size)
        return dial if any(amount not in (None, dial.amount(start)) for amount in others) else None

    def _value(self, key: str) -> Any:
        group, _, name = key.rpartition(".")
        if group.startswith("model.mixer_options"):
            kind = group.removeprefix("model.mixer_options").lstrip(".")
            mixers = [it for it in _mixers(self._model) if kind in ("", it.label)]
            mixers = [it.make(parent=None) if isinstance(it, PluggedIn) else it for it in mixers]
            values = [getattr(it, name) for it in mixers if hasattr(it, name)]
            is_unlimited = name == "window" and values[:1] == [0]
            return self._value("model.context") if is_unlimited else next(iter(values), None)
        if group == "model":
            return getattr(self._model, name, None)
        return getattr(self._settings.stages[-1], key, None)

    def _amount_at(self, key: str, size: int) -> float | None:
        with suppress(UserError):
            changes = self.change(key, size)
            if key != "model.width" or self._smallest_head(changes) >= self._smallest_head({}):
                return self.amount(changes)
        return None

    def _smallest_head(self, changes: Mapping[str, Any]) -> int:
        model = build_model(recipes.change(self._settings, changes), self._tokenizer.vocabulary_size)
        return min([_SMALLEST_HEAD, *(getattr(it, "head_size", _SMALLEST_HEAD) for it in _mixers(model))])


@contextmanager
def gauges_for(study: Study, models: Mapping[str, Trial], kind: str, reporter: Reporter) -> Iterator[dict[str, Gauge]]:
    """Without the models that cannot be built."""
    if study.init_from is not None:
        raise UserError("--init-from fixes the model, so --match has nothing to adjust. Leave one of them out.")
    start_devices()
    with closing(_Stopwatch(reporter)) as stopwatch:
        measure: Measure = {"parameters": _parameters, "state": _state, "seconds": stopwatch.seconds}[kind]
        gauges = {}
        mistakes = []
        for name, trial in models.items():
            try:
                settings = resolve(study.recipe, study.own_changes(trial), study.stages, Reporter()).settings
                reads_text = any(build_objective(stage).reads_text for stage in settings.stages)
                gauges[name] = Gauge(settings, RunData(settings, None, reads_text, reporter).tokenizer, measure)
            except UserError as error:
                mistakes.append(error)
        if not gauges:
            raise mistakes[0]
        yield gauges


def _mixers(model: LanguageModel) -> list[Any]:
    return getattr(model, "built_mixers", list)()


def _parameters(settings: Settings, tokenizer: Tokenizer) -> float:
    return arrays.count(build_model(settings, tokenizer.vocabulary_size).plan())


def _state(settings: Settings, tokenizer: Tokenizer) -> float:
    return state_bytes(build_model(settings, tokenizer.vocabulary_size), settings.stages[-1].seq_len)


class _Stopwatch:
    """Times each model's steps in turns with the first model's, so that a drift in the machine's speed cancels."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = Quiet(reporter)
        self._first: Rehearsal | None = None
        self._first_seconds = 0.0
        self._known: dict[str, float] = {}

    def seconds(self, settings: Settings, tokenizer: Tokenizer) -> float:
        """Of all the steps."""
        stage, *others = settings.stages
        if others:
            raise UserError("--match seconds times one stage. Choose it with --stage.")
        if settings.budget or stage.epochs:
            raise UserError("--match seconds needs a number of steps to start from. Give --steps, and no --budget.")
        # Where there is no MLP, noise must not make its size seem to change the time.
        model = build_model(settings, tokenizer.vocabulary_size)
        shapes = {name: weight.shape for name, weight in arrays.flatten(model.plan()).items()}
        rest = dataclasses.replace(settings, model={}, stages=(dataclasses.replace(stage, steps=1),))
        key = repr((settings.model["name"], _options(model), shapes, rest))
        if key not in self._known:
            self._known[key] = self._time(settings)
        return stage.steps * self._known[key]

    def _time(self, settings: Settings) -> float:
        experiment = experiment_to_rehearse(settings, _REHEARSED_STEPS, None, self._reporter, needs_its_data=True)
        rehearsal = Rehearsal(experiment, experiment.stages[0], repeats_first_batch=True)
        rehearsal.take(_STEPS_A_TURN)  # which compiles
        if self._first is None:
            self._first = rehearsal
            self._first_seconds = statistics.median(_turn(rehearsal) for _ in range(_TURNS))
            return self._first_seconds
        with closing(rehearsal):
            return self._first_seconds * statistics.median(_turn(rehearsal) / _turn(self._first) for _ in range(_TURNS))

    def close(self) -> None:
        if self._first:
            self._first.close()


def _options(model: LanguageModel) -> Any:
    """The model's settings, but for the sizes of its MLPs, which the shapes of its weights give."""
    return {key: it for key, it in dataclasses.asdict(model).items() if key not in ("mlp_width", "expansion")}


def _turn(rehearsal: Rehearsal) -> float:
    started = time.perf_counter()
    rehearsal.take(_STEPS_A_TURN)
    return (time.perf_counter() - started) / _STEPS_A_TURN
