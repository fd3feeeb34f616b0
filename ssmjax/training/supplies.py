"""Loads what each stage of a run trains on, and the hashes by which a resumed run knows it again."""

import dataclasses
import functools
import hashlib
from pathlib import Path

import numpy as np

from ssmjax.config import Settings, StageSettings
from ssmjax.data.corpus import Corpus, load_corpus
from ssmjax.data.counts import Counts
from ssmjax.data.examples import Examples, load_examples
from ssmjax.data.overlap import shared_fraction
from ssmjax.data.tokenizers import Tokenizer, named_tokenizer
from ssmjax.errors import UserError
from ssmjax.formats.streams import reading
from ssmjax.models.contract import LanguageModel
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import HeldOut
from ssmjax.training.objectives.contract import ExampleObjective
from ssmjax.training.objectives.registry import build_objective


class Supplies:
    """The run's own data is text if any stage reads text. Otherwise it is records."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer | None, reporter: Reporter) -> None:
        self._data, self._reporter = settings.data, reporter
        reads_text = any(not isinstance(build_objective(stage), ExampleObjective) for stage in settings.stages)
        self.corpus = corpus = load_corpus(settings.data, reporter, tokenizer) if reads_text else None
        self.tokenizer = corpus.tokenizer if corpus else tokenizer or named_tokenizer(settings.data.tokenizer)
        if not reads_text and settings.data.paths and all(stage.paths for stage in settings.stages):
            reporter.warn(
                "Every stage that runs has its own paths, so --data is not read. Change them with --set paths=FILE."
            )
        self.hashes = {"tokenizer": self.tokenizer.fingerprint}
        if corpus:
            self.hashes |= {"training data": corpus.train_hash, "validation data": corpus.validation_hash}
        self._sizes = (
            [f"{len(corpus.train):,} training and {len(corpus.validation):,} held-out tokens"] if corpus else []
        )

    def __str__(self) -> str:
        return f"{', '.join(self._sizes)} ({self.tokenizer.name})"

    def held_out(self) -> HeldOut:
        if self.corpus is None:
            return HeldOut(np.zeros(0, np.int32), None)
        return HeldOut(self.corpus.validation, Counts.of(self.corpus.train, self.tokenizer.vocabulary_size))

    def of(self, stage: StageSettings, model: LanguageModel) -> Corpus | Examples:
        if isinstance(objective := build_objective(stage), ExampleObjective):
            return self._examples(stage, objective, model)
        assert self.corpus
        if stage.batch_starts:
            with reading(path := Path(stage.batch_starts)):
                self.hashes[f"batch starts of stage {stage.name}"] = hashlib.sha256(path.read_bytes()).hexdigest()
        if not stage.paths:
            return self.corpus
        whole = dataclasses.replace(self._data, paths=stage.paths, validation_paths=(), validation_fraction=0)
        corpus = load_corpus(whole, self._reporter, self.tokenizer)
        if (share := shared_fraction(corpus.train, self.corpus.validation)) >= 0.1:
            self._reporter.warn(
                f"The data of stage {stage.name} holds {share:.0%} of the validation text. Take that out."
            )
        self.hashes[f"data of stage {stage.name}"] = corpus.train_hash
        return corpus

    def _examples(self, stage: StageSettings, objective: ExampleObjective, model: LanguageModel) -> Examples:
        data = self._data if self.corpus is None else dataclasses.replace(self._data, paths=(), validation_paths=())
        data = dataclasses.replace(data, paths=stage.paths or data.paths)
        if not data.paths:
            option = f"--set stages.{stage.name}.paths=FILE" if self.corpus else "--data"
            raise UserError(f"Stage {stage.name} trains on records. Give it a JSONL file with {option}.")
        make = functools.partial(objective.example, tokenizer=self.tokenizer, model=model)
        examples = load_examples(data, self.tokenizer, make, self._reporter)
        self.hashes[f"data of stage {stage.name}"] = examples.digest
        self._sizes.append(f"{len(examples.train):,} training and {len(examples.validation):,} held-out examples")
        return examples
