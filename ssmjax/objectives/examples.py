"""Objectives that train on records, and the feed that deals their examples into rows."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ssmjax.arrays import Batch
from ssmjax.data.counts import HeldOut
from ssmjax.data.examples import Examples
from ssmjax.data.feeds import Batches, Feed, Layout
from ssmjax.data.packing import choose_sizes, deal, fill_rows, round_up
from ssmjax.data.run_data import RunData
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.contract import Objective
from ssmjax.settings.schema import StageSettings

_STEPS_DEALT_TOGETHER = 64
_STEPS_SURVEYED = 1024  # to choose the lengths that rows are padded to


@dataclass(frozen=True, kw_only=True)
class ExampleObjective(Objective):
    """An objective whose data is records, not running text. Its `batch` is what its `pack` returns.

    The trainer reads, splits and shuffles the records, and shares each step's examples out among rows.
    """

    follows_state = False
    reads_text = False

    @abstractmethod
    def example(self, record: dict[str, Any], tokenizer: Tokenizer, model: LanguageModel) -> Any:
        """Anything that `length` and `pack` understand, or None to skip it. A `UserError` is shown with its line."""

    @abstractmethod
    def length(self, example: Any) -> int:
        """The tokens that it takes up in a row."""

    @abstractmethod
    def pack(self, rows: Sequence[Sequence[Any]], length: int) -> Batch:
        """NumPy arrays, [len(rows), ...], of rows whose examples fit in `length`. Each new shape is compiled."""

    def counts(self, examples: Sequence[Any], padding: int) -> dict[str, int]:
        """More keys for the log line of a step with these examples, and that many tokens of padding."""
        return {}

    def _was_the_same(self, record: dict[str, Any], release: int, tokenizer: Tokenizer, model: LanguageModel) -> bool:
        """Whether that release, which stored no hash of a run's examples, made the same one of this record."""
        return True

    def feed(self, stage: StageSettings, model: LanguageModel, data: RunData, seed: list[int]) -> Feed:
        make = functools.partial(self.example, tokenizer=data.tokenizer, model=model)
        was_the_same = functools.partial(self._was_the_same, tokenizer=data.tokenizer, model=model)
        return ExampleFeed(stage, self, data.examples(stage, make, was_the_same), seed)


class ExampleFeed(Feed):
    """Examples in a new order each epoch, packed into one row for each device."""

    def __init__(
        self, settings: StageSettings, objective: ExampleObjective, examples: Examples, seed: list[int]
    ) -> None:
        self._objective, self.examples, self._seed = objective, examples, seed
        self._size, self._accumulation = settings.batch_size * settings.accumulation, settings.accumulation
        self._sizes: dict[int, list[int]] = {}  # by the number of rows in a step
        if len(examples.train) < self._size:
            raise UserError(
                f"Stage {settings.name} takes {self._size:,} examples a step and has {len(examples.train):,}. "
                "Give it more data, or lower --batch-size."
            )
        if settings.batch_starts or settings.order != "shuffled":
            raise UserError(f"Stage {settings.name} shuffles its examples. Leave order and batch_starts out.")
        self._lengths = np.array([objective.length(example) for example in examples.train])
        self.steps_an_epoch = len(examples.train) / self._size
        self._together = min(_STEPS_DEALT_TOGETHER, len(examples.train) // self._size)
        self._epoch, self._dealt = (functools.lru_cache(2)(it) for it in (self._shuffle, self._deal))

    def batch(self, step: int, layout: Layout) -> Batch:
        return self._pack(self._chosen(step), layout)

    def largest(self, layout: Layout) -> Batch:
        return self._pack(np.argsort(self._lengths)[-self._size :], layout)

    def counts(self, step: int, layout: Layout) -> dict[str, int]:
        chosen = self._chosen(step)
        (rows, length), tokens = self._arrange(chosen, layout), int(self._lengths[chosen].sum())
        examples = [self.examples.train[index] for index in chosen]
        return {"tokens": tokens, **self._objective.counts(examples, len(rows) * length - tokens)}

    def held_out(self, text: HeldOut, layout: Layout) -> Batches:
        examples = self.examples.validation
        # No longer than the rows of training, which are known to fit.
        room = round_up(int(self._lengths.mean() * layout.micro_batch / layout.devices), 1)
        rows = fill_rows([self._objective.length(example) for example in examples], min(room, 512))

        def pack() -> Iterator[Batch]:
            return (self._objective.pack([[examples[index] for index in row]], length) for row, length in rows)

        return Batches(len(rows), pack())

    def _chosen(self, step: int) -> np.ndarray:
        number, place = divmod(step - 1, self._together)
        return self._dealt(number)[place]

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([*self._seed, 0, epoch]).permutation(len(self._lengths))

    def _deal(self, number: int) -> np.ndarray:
        """The examples of several steps. They are dealt into rows of like length, and alike rows make a step."""
        count = self._together * self._size
        places = (divmod(place, len(self._lengths)) for place in range(number * count, (number + 1) * count))
        examples = np.array([self._epoch(epoch)[index] for epoch, index in places])
        rows = deal(examples, self._lengths, self._together * self._accumulation)
        steps = rows[np.argsort(self._lengths[rows].sum(axis=1), kind="stable")].reshape(self._together, -1)
        return np.random.default_rng([*self._seed, 1, number]).permutation(steps)

    def _split(self, chosen: np.ndarray, count: int) -> tuple[np.ndarray, int]:
        """A step's examples in `count` rows, and the length of the longest."""
        rows = chosen.reshape(self._accumulation, -1)
        rows = np.concatenate([deal(row, self._lengths, count // len(rows)) for row in rows])
        return rows, int(self._lengths[rows].sum(axis=1).max())

    def _arrange(self, chosen: np.ndarray, layout: Layout) -> tuple[np.ndarray, int]:
        count = layout.pieces * layout.devices
        if count not in self._sizes:
            steps = range(1, _STEPS_SURVEYED + 1)
            self._sizes[count] = choose_sizes([self._split(self._chosen(step), count)[1] for step in steps])
        rows, length = self._split(chosen, count)
        return rows, next((size for size in self._sizes[count] if size >= length), round_up(length, 2))

    def _pack(self, chosen: np.ndarray, layout: Layout) -> Batch:
        rows, length = self._arrange(chosen, layout)
        batch = self._objective.pack([[self.examples.train[index] for index in row] for row in rows], length)
        own = layout.own_rows(layout.devices)
        return jax.tree.map(lambda x: x[own], batch)
