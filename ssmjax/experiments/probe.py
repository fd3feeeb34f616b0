"""`probe`: a sweep of mixers on a synthetic task, scored by accuracy at the trained length and beyond it."""

import dataclasses
import json
import re
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

from ssmjax.api.load import load
from ssmjax.callbacks import Callback, Training
from ssmjax.data.counts import HeldOut
from ssmjax.errors import UserError, unknown
from ssmjax.experiments import folders, probe_results
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.pool import Pool, ThisProcess
from ssmjax.experiments.runner import run_trials
from ssmjax.experiments.tables import Row
from ssmjax.experiments.trials import Scorer, Study
from ssmjax.files import write_atomically
from ssmjax.models.contract import LanguageModel
from ssmjax.models.mixers.options import idle_options, options_for
from ssmjax.models.mixers.registry import MIXERS
from ssmjax.objectives.probes import PROBES, Probe
from ssmjax.objectives.registry import build_objective
from ssmjax.objectives.scoring import score
from ssmjax.reporting import Reporter
from ssmjax.settings import overrides, plugins, recipes
from ssmjax.settings.probes import probe_defaults
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import Count, Positive, build
from ssmjax.training.experiment import Experiment
from ssmjax.training.running import Summary
from ssmjax.training.stopping import Stop

_PURPOSES = {"accuracy": 2, "validation_accuracy": 1}  # with the seed, they draw different rows


@dataclasses.dataclass(frozen=True)
class _Grid:
    seeds: Count
    rates: tuple[Positive, ...]
    lengths: tuple[Count, ...]


def probe(
    task: str,
    *,
    mixers: Sequence[Any] = (),
    seeds: int = 1,
    rates: Sequence[float] = (),
    lengths: Sequence[int] = (),
    published: bool = False,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    reporter: Reporter | None = None,
) -> list[Row]:
    """Train each entry of `mixers` on `task`, and return a row with the `accuracy` for each seed and length.

        ssmjax.probe("parity", mixers=["exclusive", "mine.py:Mine,attention"], seeds=3)

    An entry is a value of `model.mixers`, and the default is every built-in mixer. Each seed is reported at the best of
    `rates`, chosen on other rows than the test's. `settings` takes the keys of `--set`. `out` keeps a run for each
    trial, and the same call then goes on where it stopped. A signal takes its usual effect once the trial is saved.
    """
    if task not in PROBES:
        raise unknown("probe", task, PROBES)
    reporter = reporter or Reporter()
    changes = recipes.changes(settings)
    defaults = probe_defaults(task, published)
    base = recipes.load_recipe(defaults.recipe, changes)
    stage = base.stages[0]
    grid = build(_Grid, {"seeds": seeds, "rates": rates, "lengths": lengths})
    rates = list(dict.fromkeys(grid.rates)) or [stage.optimizer.learning_rate]
    lengths = sorted({stage.seq_len, *(grid.lengths or defaults.lengths or (n * stage.seq_len for n in (2, 4, 8)))})
    if base.data.paths or base.data.validation_paths or stage.paths:
        raise UserError("A probe draws its own data. Leave the paths out.")
    if base.model.get("mixers") or "model.recurrence" in changes:
        raise UserError("A probe takes its mixers from --mixers, and not from the settings. Name them there.")
    if stage.objective["name"] != task:
        raise UserError(f"The objective of this probe is {task}. Leave that setting out.")
    objective = cast(Probe, build_objective(stage))
    for length in lengths:
        objective.check_length(length)
    models = _models(base, mixers, defaults.mixer_options, max(lengths))
    scorer = _Accuracy(objective, lengths, keeps_context="context" in base.model)
    recipe = dataclasses.asdict(recipes.change(base, {"data.tokenizer": f"ids:{objective.vocabulary_size}"}))
    recipe["model"].pop("mixer_options", None)  # each model gets those that it has

    with (
        tempfile.TemporaryDirectory() if out is None else nullcontext(out) as folder,
        ThisProcess(Stop(None), reporter) as pool,
    ):
        study = Study(recipe, folders.for_trials(folder), scorer)
        rows = _at_best_rates(study, task, models, range(base.seed, base.seed + grid.seeds), rates, pool)
        stopped_by = pool.stopped_by
    if stopped_by:
        reporter.note(f"Stopped by {stopped_by}." + (" The same command goes on from here." if out else ""))
        signal.raise_signal(signal.Signals[stopped_by])
        raise KeyboardInterrupt  # the caller's handler has returned, and there is no whole result to give
    return rows


def _at_best_rates(
    study: Study, task: str, models: Mapping[str, Row], seeds: range, rates: Sequence[float], pool: Pool
) -> list[Row]:
    """One round for each rate. A model and seed that has got everything right takes no further part."""
    tried: dict[tuple[str, int], list[list[Row]]] = {(mixers, seed): [] for mixers in models for seed in seeds}
    for rate in rates:
        imperfect = [key for key, results in tried.items() if 1 not in map(probe_results.merit, results)]
        trials = [_trial(task, mixers, seed, rate, models[mixers]) for mixers, seed in imperfect]
        for trial, result in run_trials(study, trials, pool) if trials else ():
            if "error" in result:
                raise UserError(result["error"])
            rows = result["rows"]
            mixers = trial.settings["model.mixers"]
            tried[mixers, trial.seed].append(rows)
            scores = ", ".join(f"{row['accuracy']:.3f} at length {row['length']:,}" for row in rows)
            pool.reporter.note(f"{mixers}, seed {trial.seed}, rate {rate}: {scores} (chance {rows[0]['chance']:.3f})")
    return [row for results in tried.values() for row in max(results, key=probe_results.merit, default=[])]


def _trial(task: str, mixers: str, seed: int, rate: float, model: Row) -> Trial:
    name = re.sub(r"[^\w,]+", "_", mixers).replace(",", "+")[-150:]  # a plug-in's path may be long
    varied = {"model.mixers": mixers, "optimizer.learning_rate": rate}
    return Trial(f"{task}-{name}-seed{seed}-rate{rate}", varied, seed, model)


def _models(base: Settings, mixers: Any, usual_options: Mapping[str, Any], longest: int) -> dict[str, Row]:
    """For each list of mixers, the settings that follow from it."""
    entries = mixers if isinstance(mixers, list | tuple) else [mixers]
    stacks = [overrides.plain(entry, "model.mixers") for entry in entries or MIXERS]
    if not all(stacks):
        raise UserError("A list of mixers is empty. Name at least one, such as --mixers attention.")
    plugins.trust({"model.mixers": stacks})
    given = base.model.get("mixer_options", {})
    everyone = [name for stack in stacks for name in stack]
    if strangers := idle_options(everyone, given):
        raise UserError(f"None of these mixers has {strangers[0]}. Correct it, or leave it out.")

    # Only learned positions tie a run to the lengths that it is tested at.
    reach = longest if base.model["name"] == "gpt" else base.stages[0].seq_len
    models = {}
    for stack in stacks:
        built_in = [name for name in stack if name in MIXERS]
        models[",".join(stack)] = {
            "model.context": base.model.get("context", max(1024, reach)),
            "model.depth": base.model.get("depth", max(2, len(stack))),
            "model.mixer_options": options_for(built_in, usual_options) | options_for(stack, given),
        }
    return models


def _reaching(model: Any, length: int) -> LanguageModel:
    return dataclasses.replace(model, context=max(model.context, length)) if "context" in model.adjustable else model


@dataclasses.dataclass(frozen=True)
class _Accuracy(Scorer):
    """Its `rows` have the accuracy at each length. They are kept in the trial's folder."""

    objective: Probe
    lengths: list[int]
    keeps_context: bool  # the user has chosen one, which the lengths must fit in

    def check(self, experiment: Experiment) -> None:
        longest = max(self.lengths)
        model = experiment.model if self.keeps_context else _reaching(experiment.model, longest)
        model.check_window(longest)

    def callbacks(self, run: Path) -> list[Callback]:
        return [_Outdate(run / probe_results.NAME)]

    def score(self, trial: Trial, summary: Summary, reporter: Reporter) -> dict[str, Any]:
        ((task, totals),) = summary.stages.items()
        if skipped := totals["skipped"]:
            reporter.warn(f"{trial.name} withheld {skipped:,} updates that were not finite. Try a lower rate.")
        facts = {"task": task, "mixers": trial.settings["model.mixers"], "seed": trial.seed}
        facts["learning_rate"] = trial.settings["optimizer.learning_rate"]
        with suppress(OSError, UserError):  # they can be worked out again
            rows = probe_results.read(summary.run)
            if [row["length"] for row in rows] == self.lengths:
                return {"rows": [row | facts for row in rows]}

        trained = load(summary.run)
        facts |= {"trained_length": trained.settings.stages[0].seq_len, "chance": self.objective.chance}
        rows = [facts | {"length": length} for length in self.lengths]
        for row in rows:
            model = _reaching(trained.model, row["length"])
            for key, purpose in _PURPOSES.items():
                batches = self.objective.test_batches([trial.seed, purpose], row["length"])
                scores = score(model, self.objective, trained.params, batches, HeldOut(), reporter)
                row[key] = scores["accuracy"]["value"]
        write_atomically(summary.run / probe_results.NAME, json.dumps(rows).encode() + b"\n")
        return {"rows": rows}


class _Outdate(Callback):
    """A trial that is given more steps loses its old results before it takes any."""

    def __init__(self, results: Path) -> None:
        self._results = results

    def needs_weights(self, step: int) -> bool:
        return False

    def on_stage(self, training: Training) -> AbstractContextManager[Any]:
        self._results.unlink(missing_ok=True)
        return nullcontext()
