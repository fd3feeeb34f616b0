"""What the stages of a run train on, and the hashes by which a resumed run knows it again."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from ssmjax.data import kneser_ney
from ssmjax.data.corpus import load_corpus
from ssmjax.data.counts import COUNTED_TOKENS, Counts, HeldOut, Portion
from ssmjax.data.examples import Examples, fingerprint, load_examples
from ssmjax.data.mixture import Ingredient, load_mixture
from ssmjax.data.overlap import shared_fraction
from ssmjax.data.tokenizers import Tokenizer, named_tokenizer
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.errors import UserError
from ssmjax.formats.streams import reading
from ssmjax.reporting import Quiet, Reporter
from ssmjax.settings.schema import DataSettings, Settings, StageSettings

WasTheSame = Callable[[dict[str, Any], int], bool]  # of a record, and the release that began a run


class RunData:
    """The run's own data is text if any of its stages reads text. Otherwise it is records."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer | None, is_text: bool, reporter: Reporter) -> None:
        self._settings = settings.data
        self.reporter = reporter
        self.strict = settings.data.strict
        self.sources = sources = load_mixture(settings.data, reporter, tokenizer) if is_text else []
        if not (sources or tokenizer):
            tokenizer = with_tokens(named_tokenizer(settings.data.tokenizer), settings.data.add_tokens)
        self.tokenizer = sources[0].corpus.tokenizer if sources else cast(Tokenizer, tokenizer)
        self.hashes, self._sizes = {"tokenizer": self.tokenizer.fingerprint}, []
        self._guessed: dict[str, str | None] = {}
        self._records: dict[str, tuple[DataSettings, WasTheSame]] = {}  # by the name of their examples' hash
        for number, (name, share, corpus) in enumerate(sources, 1):
            which = f" of source {number}" if name else ""
            self.hashes[f"training data{which}"] = corpus.train_hash
            self.hashes[f"validation data{which}"] = corpus.validation_hash
            self.hashes |= {f"weight{which}": f"{share:.12g}"} if name else {}
            size = f"{len(corpus.train):,} training and {len(corpus.validation):,} held-out tokens"
            self._sizes.append(f"{share:.0%} from {name}, of {size}" if name else size)
        if not sources and settings.data.paths and all(stage.paths for stage in settings.stages):
            reporter.warn(
                "Every stage that runs has its own paths, so --data is not read. Change them with --set paths=FILE."
            )

    def __str__(self) -> str:
        return f"{', '.join(self._sizes) or 'data drawn from the seed'} ({self.tokenizer.name})"

    def recognise(self, recorded: dict[str, str], release: int) -> None:
        """Take on the hashes that a stored run recorded, where those stand for the same records in an earlier form."""
        # It may have guessed the encoding that is now named.
        self.hashes |= {name: it for name, it in recorded.items() if it == self._guessed.get(name)}
        for name, (data, was_the_same) in self._records.items():
            if name not in recorded and not data.roles and self._are_the_same(data, was_the_same, release):
                self.hashes.pop(name, None)

    def _are_the_same(self, data: DataSettings, was_the_same: WasTheSame, release: int) -> bool:
        found = load_examples(data, self.tokenizer, lambda record: was_the_same(record, release), Quiet(self.reporter))
        return all(found.train + found.validation)

    def held_out(self, shortest_row: int) -> HeldOut:
        if not self.sources:
            return HeldOut()
        portions, corpora = [], [it.corpus for it in self.sources]
        for name, share, corpus in self.sources:
            size = len(corpus.validation)
            if size < shortest_row and (self._settings.validation_fraction or self._settings.validation_paths):
                self.reporter.warn(
                    f"Evaluation needs at least {shortest_row} held-out tokens and has {size}{name and f' of {name}'}. "
                    "For a score, give more text as --val-data."
                )
            portions.append(Portion(name, share, size, corpus.bytes_from(len(corpus.train) + 1)))
        counted = np.concatenate([it.corpus.train[: round(it.share * COUNTED_TOKENS)] for it in self.sources])
        tokens = np.concatenate([it.validation for it in corpora]) if corpora[1:] else corpora[0].validation
        baseline = kneser_ney.baseline([(it.share, it.corpus) for it in self.sources])
        return HeldOut(tokens, Counts.of(counted, self.tokenizer.vocabulary_size), baseline, tuple(portions))

    def text(self, stage: StageSettings) -> list[Ingredient]:
        if stage.batch_starts:
            with reading(path := Path(stage.batch_starts)):
                self.hashes[f"batch starts of stage {stage.name}"] = hashlib.sha256(path.read_bytes()).hexdigest()
        if not stage.paths:
            return self.sources
        whole = dataclasses.replace(self._settings, paths=stage.paths, validation_paths=(), validation_fraction=0)
        corpus = load_corpus(whole, self.reporter, self.tokenizer)
        if (share := max(shared_fraction(corpus.train, it.corpus.validation) for it in self.sources)) >= 0.1:
            leak = f"The data of stage {stage.name} holds {share:.0%} of the validation text. Take that out"
            if self.strict:
                raise UserError(f"{leak}, or give --val-data other text.")
            self.reporter.warn(f"{leak}.")
        self.hashes[f"data of stage {stage.name}"] = corpus.train_hash
        return [Ingredient("", 1, corpus)]

    def examples(
        self, stage: StageSettings, make: Callable[[dict[str, Any]], Any], was_the_same: WasTheSame
    ) -> Examples:
        """What `make` gives for each of the stage's records."""
        data = dataclasses.replace(self._settings, paths=(), validation_paths=()) if self.sources else self._settings
        data = dataclasses.replace(data, paths=stage.paths or data.paths)
        if data.weights and not self.sources:
            raise UserError(f"data.weights mixes text, and stage {stage.name} trains on records. Leave it out.")
        if not data.paths:
            option = f"--set stages.{stage.name}.paths=FILE" if self.sources else "--data"
            raise UserError(f"Stage {stage.name} trains on records. Give it a JSONL file with {option}.")
        examples = load_examples(data, self.tokenizer, make, self.reporter)
        self.hashes[f"examples of stage {stage.name}"] = fingerprint(examples)
        self._records[f"examples of stage {stage.name}"] = data, was_the_same
        self.hashes[f"data of stage {stage.name}"] = examples.digest
        self._guessed[f"data of stage {stage.name}"] = examples.guessed_digest
        self._sizes.append(f"{len(examples.train):,} training and {len(examples.validation):,} held-out examples")
        return examples
