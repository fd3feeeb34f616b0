"""The rounds of a sweep: matching, the search for each group's best value, and the trials that the table shows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from ssmjax import arrays
from ssmjax.errors import Diverged, UserError
from ssmjax.experiments import folders, grid, matching, tables, tuning
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.held_out import HeldOutScores, has_diverged
from ssmjax.experiments.pool import Pool
from ssmjax.experiments.runner import run_trials
from ssmjax.experiments.tables import Row
from ssmjax.experiments.trials import Study
from ssmjax.runs import groups, ranking, reader, scores, trial_record
from ssmjax.runs.trial_record import TrialRecord
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings


@dataclasses.dataclass
class Rounds:
    study: Study
    recipe: dict[str, Any]  # the study's, as plain values
    pool: Pool
    parallel: int
    tuned_key: str | None
    test_data: recipes.Paths
    by: str | None
    matched: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # by group
    searches: dict[str, tuning.Search] = dataclasses.field(default_factory=dict)  # likewise
    searched: list[Row] = dataclasses.field(default_factory=list)  # a row for each trial of the searches

    def group_of(self, trial: Trial) -> str:
        return groups.label({key: it for key, it in trial.settings.items() if key != self.tuned_key}) or "all"

    def match(self, trials: Sequence[Trial], wish: str) -> matching.Match | None:
        """Models that do not agree in parameters are refused, since that is the claim a table would make."""
        models = {name: own[0] for name, own in groups.by(trials, self.group_of).items()}
        if decision := matching.match(self.study, models, wish, self.pool):
            if decision.complaint and matching.read_wish(wish)[0] == "parameters":
                raise UserError(decision.complaint)
            for line in [] if decision.complaint else decision.lines():
                self.pool.reporter.note(line)
            if decision.complaint:
                self.pool.reporter.warn(decision.complaint)
            matching.store(decision, self.study)
            self.matched = decision.changes
        return decision

    def tune(self, trials: Sequence[Trial], given_values: Sequence[Any]) -> list[Trial]:
        """Search on the first seed. Returns the trials at their groups' best values, as far as those are known."""
        first = {name: own[0] for name, own in groups.by(trials, self.group_of).items()}
        for name, trial in first.items():
            starts = [self._at(trial, value) for value in given_values] or [trial]
            values = sorted(tuned_value(self._settings(it), str(self.tuned_key)) for it in starts)
            self.searches[name] = tuning.Search(values, functools.partial(self._allows, trial))
        for wanted in tuning.rounds(self.searches):
            rows = self.run([self._at(first[name], value) for name, value in wanted], "search")
            ranking.check_term(self.by, [row for row in rows if row["state"] == "finished"])
            for (name, value), row in zip(wanted, rows, strict=True):
                if row["state"] != "unfinished":
                    self.searches[name].record(
                        value, ranking.cost(row, self.by) if row["state"] == "finished" else None
                    )
            self.searched += rows
        best = {name: it.best if it.losses else it.first_values[0] for name, it in self.searches.items()}
        if not self.pool.stopped_by:
            self._conclude(best)
        # Group by group, so that each compiles once.
        in_order = [trial for own in groups.by(trials, self.group_of).values() for trial in own]
        return [self._at(trial, best[self.group_of(trial)]) for trial in in_order]

    def finish(self, trials: Sequence[Trial]) -> list[Row]:
        """The table's rows. A group whose search found nothing is not trained again."""
        lost = {name for name, it in self.searches.items() if not it.has_result and not self.pool.stopped_by}
        rows = self.run([trial for trial in trials if self.group_of(trial) not in lost], "final")
        for trial in trials:
            if (name := self.group_of(trial)) in lost:
                cause = next(row["error"] for row in self.searched if row["group"] == name)
                error = f"No value of {self.tuned_key} gave a score. {cause or 'Hold out some text with --val-data.'}"
                rows.append(self._row(trial, "final") | {"state": "failed", "error": error})
        return rows

    def run(self, trials: Sequence[Trial], role: Any) -> list[Row]:
        """A row for each, in their order."""
        out = self.study.out
        trials = folders.in_their_folders(trials, out, folders.stored_runs(out))
        rows = {trial.name: self._row(trial, role) for trial in trials}
        scorer = HeldOutScores({trial.name: self._record(trial, role) for trial in trials}, self.test_data, self.by)
        study = dataclasses.replace(self.study, scorer=scorer)
        sized = [it._replace(implied={**it.implied, **self.matched.get(self.group_of(it), {})}) for it in trials]
        snapshots = {name: reader.newest_snapshot(out / name) for name in rows}
        results = run_trials(study, sized, self.pool, self.parallel, may_all_fail=bool(self.searched)) if rows else ()
        for number, (trial, result) in enumerate(results, 1):
            self._fill(rows[trial.name], trial, result.get("error"), role)
            self._report(f"[{number}/{len(rows)}] {trial.name}", rows[trial.name], role)
        # A signal during a trial's last step ends its process, but the trial has finished all the same.
        for trial in trials:
            run = out / trial.name
            if rows[trial.name]["state"] == "unfinished" and reader.newest_snapshot(run) != snapshots[trial.name]:
                lacks_test = role == "final" and self.test_data and not scores.test_scores(run)
                if reader.outline(run)["state"] == "completed" and not (lacks_test or has_diverged(run)):
                    self._fill(rows[trial.name], trial, None, role)
        return list(rows.values())

    def _fill(self, row: Row, trial: Trial, error: Exception | None, role: str) -> None:
        run = self.study.out / trial.name
        if isinstance(error, Diverged):
            row |= {"state": "diverged" if role == "search" else "failed", "error": str(error), "diverged": True}
            if role == "final":
                msgspec.structs.replace(self._record(trial, role), diverged=True).write(run)
        elif error:
            row |= {"state": "failed", "error": str(error)}
        else:
            stored = scores.stored(run, test=role == "final" and bool(self.test_data))
            row |= stored | self._row_of_record(trial, role) | {"state": "finished"}

    def _report(self, title: str, row: Row, role: str) -> None:
        if row["state"] == "failed":
            self.pool.reporter.warn(f"{title} failed: {row['error']}")
        else:
            text = "test" if row.get("scored_on") == "test" else "held-out"
            self.pool.reporter.note(
                f"{title} {row['state']}" + (f", {text} loss {row['loss']:.4f}" if row["loss"] else "")
            )

    def _conclude(self, best: Mapping[str, float]) -> None:
        """Say what was chosen. What an earlier search chose in its place leaves the table."""
        for name, search in self.searches.items():
            if search.has_result and search.is_at_edge:
                self.pool.reporter.warn(
                    f"{name} did best at {self.tuned_key}={best[name]}, which is at the edge of the values tried. "
                    "To search further, start from that value with --set or --vary."
                )
            elif search.has_result:
                self.pool.reporter.note(f"{name} did best at {self.tuned_key}={best[name]}.")
        if not self.test_data:
            self.pool.reporter.warn(
                f"The table shows the validation data on which {self.tuned_key} was chosen, which flatters a little. "
                "For scores to publish, add --test-data."
            )
        for run in reader.runs_in(self.study.out):
            record = trial_record.read(run)
            if record and record.group in best and record.tuned != {self.tuned_key: best[record.group]}:
                msgspec.structs.replace(record, role="search").write(run)

    def _at(self, trial: Trial, value: Any) -> Trial:
        return grid.trial({**trial.settings, str(self.tuned_key): value}, trial.seed, trial.implied)

    def _settings(self, trial: Trial) -> Settings:
        return recipes.load_recipe(self.recipe, self.study.changes_of(trial), self.study.stages)

    def _allows(self, trial: Trial, value: float) -> bool:
        with suppress(UserError):
            return bool(self._settings(self._at(trial, value)))
        return False

    def _record(self, trial: Trial, role: Any) -> TrialRecord:
        name = self.group_of(trial)
        search = self.searches.get(name)
        return TrialRecord(
            group=name,
            role=role,
            own={key: str(it) if isinstance(it, str) else it for key, it in trial.implied.items()},
            matched=dict(self.matched.get(name, {})),
            tuned={key: it for key, it in trial.settings.items() if key == self.tuned_key},
            at_edge=bool(role == "final" and search and search.has_result and search.is_at_edge),
        )

    def _row_of_record(self, trial: Trial, role: str) -> Row:
        record = self._record(trial, role)
        return {key: getattr(record, key) for key in ("group", "matched", "tuned", "at_edge")}

    def _row(self, trial: Trial, role: str) -> Row:
        settings = {key: it for key, it in trial.settings.items() if key != self.tuned_key}
        facts = {"run": str(self.study.out / trial.name), "seed": trial.seed, "settings": settings}
        blank: Row = {"state": "unfinished", "error": None, "diverged": False, "terms": {}}
        return facts | self._row_of_record(trial, role) | blank | dict.fromkeys(tables.SCORES)


def tuned_value(settings: Settings, key: str) -> float:
    """The setting's value, which must be a number that can be halved and doubled."""
    values = dataclasses.asdict(settings)
    stages = {stage["name"]: stage for stage in values["stages"]}
    value = arrays.flatten(values | values["stages"][-1] | {"stages": stages}).get(key)
    if isinstance(value, str):  # a model's or an objective's option stays text until its class is loaded
        with suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    if key == "seed" or isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise UserError(
            f"--tune halves and doubles a number above 0, and {key} is {'not set' if value is None else repr(value)}. "
            f"Name a setting such as optimizer.learning_rate, or give this one a value to start from with --set."
        )
    return value
