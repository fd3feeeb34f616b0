"""Scores a probe's trial: its accuracy at each length, on rows that choose its rate and on rows that are reported."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

from ssmjax import arrays
from ssmjax.api.load import load
from ssmjax.callbacks import Callback, Training
from ssmjax.data.counts import HeldOut
from ssmjax.errors import UserError
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.measuring import state_bytes
from ssmjax.experiments.tables import Row
from ssmjax.experiments.trials import Scorer
from ssmjax.files import write_atomically
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.probes import Probe
from ssmjax.objectives.registry import build_objective
from ssmjax.objectives.scoring import score
from ssmjax.reporting import Reporter
from ssmjax.runs import probe_results
from ssmjax.training.experiment import Experiment
from ssmjax.training.running import Summary

_PURPOSES = {"accuracy": 2, "validation_accuracy": 1}  # with the seed, they draw different rows


def tested_lengths(trained: int, others: Sequence[int]) -> list[int]:
    return sorted({trained, *(others or (factor * trained for factor in (2, 4, 8)))})


@dataclasses.dataclass(frozen=True)
class Accuracy(Scorer):
    """Its `rows` have the accuracy at each length. They are kept in the trial's folder."""

    lengths: Sequence[int]  # as for `tested_lengths`
    keeps_context: bool  # the user has chosen one, which the lengths must fit in
    facts: Mapping[str, Row]  # for the rows of each trial, by its name

    def check(self, experiment: Experiment) -> None:
        longest = max(tested_lengths(experiment.settings.stages[0].seq_len, self.lengths))
        model = experiment.model if self.keeps_context else _reaching(experiment.model, longest)
        model.check_window(longest)

    def callbacks(self, run: Path) -> list[Callback]:
        return [_Outdate(run / probe_results.NAME)]

    def score(self, trial: Trial, summary: Summary, reporter: Reporter) -> dict[str, Any]:
        (totals,) = summary.stages.values()
        if skipped := totals["skipped"]:
            reporter.warn(f"{trial.name} withheld {skipped:,} updates that were not finite. Try a lower rate.")
        facts = self.facts[trial.name]
        with suppress(OSError, UserError):  # they can be worked out again
            rows = probe_results.read(summary.run)
            if [row["length"] for row in rows] == tested_lengths(rows[0]["trained_length"], self.lengths):
                return {"rows": [row | facts for row in rows]}
        rows = [facts | row for row in self._measure(summary.run, reporter)]
        write_atomically(summary.run / probe_results.NAME, json.dumps(rows).encode() + b"\n")
        return {"rows": rows}

    def _measure(self, run: Path, reporter: Reporter) -> list[Row]:
        trained = load(run)
        stage = trained.settings.stages[0]
        objective = cast(Probe, build_objective(stage))
        common = {"trained_length": stage.seq_len, "chance": objective.chance, "test_rows": objective.test_rows}
        common["parameters"] = arrays.count(trained.model.plan())
        rows = []
        for length in tested_lengths(stage.seq_len, self.lengths):
            model = _reaching(trained.model, length)
            row = common | {"length": length, "state_bytes": state_bytes(model, length)}
            for key, purpose in _PURPOSES.items():
                batches = objective.test_batches([trained.settings.seed, purpose], length)
                row[key] = score(model, objective, trained.params, batches, HeldOut(), reporter)["accuracy"]["value"]
            rows.append(row)
        return rows


def _reaching(model: Any, length: int) -> LanguageModel:
    return dataclasses.replace(model, context=max(model.context, length)) if "context" in model.adjustable else model


class _Outdate(Callback):
    """A trial that is given more steps loses its old results before it takes any."""

    def __init__(self, results: Path) -> None:
        self._results = results

    def needs_weights(self, step: int) -> bool:
        return False

    def on_stage(self, training: Training) -> AbstractContextManager[Any]:
        self._results.unlink(missing_ok=True)
        return nullcontext()
