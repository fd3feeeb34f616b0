"""How a sweep scores its trials: on their validation data, and the final ones also on a test text."""

import functools
import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

import ssmjax
from ssmjax.callbacks import Callback, Training
from ssmjax.data.corpus import prepare_to_score
from ssmjax.data.overlap import PASSAGE_BYTES, shared_fraction
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import Diverged, UserError
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.trials import Scorer
from ssmjax.reporting import Quiet, Reporter
from ssmjax.runs import ranking, reader, scores, trial_record
from ssmjax.runs.trial_record import TrialRecord
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings

if TYPE_CHECKING:
    from ssmjax.training.experiment import Experiment

_MOST_SHARED = 0.01  # of the test text. Unrelated books share a few quotations and headings
_TOKENS_COMPARED = 1_000_000  # at a time


@dataclass(frozen=True)
class HeldOutScores(Scorer):
    """They are kept in the trial's folder, where `scores.stored` reads them."""

    records: Mapping[str, TrialRecord] = field(default_factory=dict)  # by the name of the trial
    test_data: recipes.Paths = ()
    by: str | None = None
    _checked: set[str] = field(default_factory=set)

    def check(self, experiment: "Experiment") -> None:
        data = experiment.data
        if not self.test_data or (hashes := repr(data.hashes)) in self._checked:
            return
        if not data.sources:
            raise UserError("--test-data is text, and these trials train on none. Leave it out.")
        test = self._tokens(experiment.settings, data.tokenizer, experiment.reporter)
        if len(test) < PASSAGE_BYTES:
            raise UserError(f"The test text has only {len(test)} tokens. Give --test-data at least {PASSAGE_BYTES}.")
        of_stages = [
            it for stage in experiment.stages if stage.objective.reads_text for it in data.text(stage.settings)
        ]
        corpora = {id(it.corpus): it.corpus for it in [*data.sources, *of_stages]}.values()
        for corpus in corpora:
            for name, tokens in [("training", corpus.train), ("validation", corpus.validation)]:
                if (share := _share_in(tokens, test)) > _MOST_SHARED:
                    raise UserError(
                        f"{share:.0%} of the test text is also in the {name} text, so its score would flatter. "
                        "Give --test-data a text that is in neither --data nor --val-data."
                    )
        self._checked.add(hashes)

    def callbacks(self, run: Path) -> list[Callback]:
        return [_OnStart(functools.partial(self._label, run))]

    def score(self, trial: Trial, summary: "ssmjax.Summary", reporter: Reporter) -> dict[str, Any]:
        from ssmjax.experiments.measuring import measure  # which imports JAX

        run = summary.run
        self._label(run)
        if has_diverged(run):
            raise Diverged("Its held-out loss is not finite. Try a lower learning rate.")
        is_final = self.records[trial.name].role == "final"
        # Training scores fewer terms than `eval` does.
        if is_final or ranking.value(scores.stored(run, test=False), self.by) is None:
            measure(run, reporter, validation=not (is_final and self.test_data))
        if is_final and self.test_data:
            self._test(run, reporter)
        return {}

    def _label(self, run: Path) -> None:
        """A search that is gone through again leaves the trials that it chose before as they are, for now."""
        record = self.records[run.name]
        stored = trial_record.read(run)
        if stored is None and (self.test_data or record != TrialRecord(record.group)):
            record.write(run)
        elif stored and record.role == "final":
            tested = {key: getattr(stored, key) for key in ("test", "test_digest", "test_snapshot")}
            msgspec.structs.replace(record, **tested).write(run)

    def _test(self, run: Path, reporter: Reporter) -> None:
        trained = ssmjax.load(run, reporter=reporter)
        tokens = self._tokens(trained.settings, trained.tokenizer, Quiet(reporter))
        text = trained.tokenizer.decode(tokens)
        facts = {
            "test_digest": hashlib.sha256(text.encode(errors="replace")).hexdigest(),
            "test_snapshot": reader.newest_snapshot(run),
        }
        stored = trial_record.read(run) or self.records[run.name]
        if stored != msgspec.structs.replace(stored, **facts):
            result = ssmjax.evaluate(trained, data=self.test_data, reporter=reporter)
            msgspec.structs.replace(stored, test=result, **facts).write(run)

    def _tokens(self, settings: Settings, tokenizer: Tokenizer, reporter: Reporter) -> np.ndarray:
        reading = recipes.change_data(settings, recipes.changes({}, self.test_data))
        return prepare_to_score(reading, reporter, tokenizer).corpus.all_tokens()


def has_diverged(run: Path) -> bool:
    row = scores.stored(run, test=False)
    return bool(row["terms"]) and ranking.value(row, None) is None


def _share_in(tokens: np.ndarray, test: np.ndarray) -> float:
    pieces = np.array_split(test.astype(tokens.dtype), -(-len(test) // _TOKENS_COMPARED))
    return sum(len(piece) * shared_fraction(tokens, piece) for piece in pieces) / len(test)


class _OnStart(Callback):
    """The dashboard should know a trial's part while it still trains."""

    def __init__(self, action: functools.partial) -> None:
        self._action = action

    def needs_weights(self, step: int) -> bool:
        return False

    def on_stage(self, training: Training) -> AbstractContextManager[Any]:
        self._action()
        return nullcontext()
