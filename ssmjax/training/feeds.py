"""Where a stage's batches come from: windows of a text, or an objective's own examples."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax.arrays import Batch
from ssmjax.config import StageSettings
from ssmjax.data.corpus import Corpus
from ssmjax.data.examples import Examples
from ssmjax.data.orders import Windows, batch_order, row_length
from ssmjax.data.packing import choose_sizes, deal, fill_rows, round_up
from ssmjax.errors import UserError
from ssmjax.hardware.mesh import Placement
from ssmjax.inference.evaluation import Batches, windows, with_resets
from ssmjax.models.contract import LanguageModel
from ssmjax.runs.folder import HeldOut
from ssmjax.training.objectives.contract import ExampleObjective, Objective

_MOST_RESIDENT_BYTES = 2**30
_STEPS_DEALT_TOGETHER = 64
_STEPS_SURVEYED = 1024  # to choose the lengths that rows are padded to


class Layout(NamedTuple):
    """How a step is split: into `pieces` that run in turn, of `micro_batch` windows or examples each."""

    pieces: int
    micro_batch: int
    placement: Placement


class Feed(ABC):
    resident: np.ndarray | None = None  # what `expand` wants on the device

    @abstractmethod
    def batch(self, step: int, layout: Layout) -> Batch:
        """This process's rows, [pieces, rows, ...], as a pure function of `step`, which counts from 1."""

    @abstractmethod
    def counts(self, step: int, layout: Layout) -> dict[str, int]:
        """For the step's log line: its `tokens`, and anything else."""

    @abstractmethod
    def held_out(self, text: HeldOut, layout: Layout) -> Batches: ...

    def largest(self, layout: Layout) -> Batch:
        return self.batch(1, layout)

    def expand(self, resident: Any, batch: Batch) -> Batch:
        """The whole batch, made on the device."""
        return batch


class TextFeed(Feed):
    """If the corpus is resident, a batch is only where its rows start."""

    def __init__(
        self,
        settings: StageSettings,
        model: LanguageModel,
        objective: Objective,
        corpus: Corpus,
        seed: list[int],
        reside: bool,
    ) -> None:
        self._settings, self._length, self._shortest = settings, row_length(settings), objective.shortest_row
        self._boundary = corpus.tokenizer.end_of_text if settings.reset_at_documents else None
        if (short := self._shortest - self._length) > 0:
            raise UserError(f"Stage {settings.name} needs --seq-len {settings.seq_len + short} or more.")
        if settings.reset_at_documents and self._boundary is None:
            raise UserError("reset_at_documents needs a tokenizer with an end-of-text token, such as bpe.")
        model.check_window(self._length - 1)
        self._rows = batch_order(settings, corpus.train, corpus.tokenizer, seed)
        if reside and isinstance(self._rows, Windows) and corpus.train.nbytes <= _MOST_RESIDENT_BYTES:
            self.resident = corpus.train

    def batch(self, step: int, layout: Layout) -> Batch:
        rows = layout.placement.own_rows(layout.pieces, layout.micro_batch)
        if self.resident is not None and isinstance(self._rows, Windows):
            return {"starts": self._rows.starts(step - 1)[rows].astype(np.int32)}
        return self._of(self._rows(step - 1, rows))

    def counts(self, step: int, layout: Layout) -> dict[str, int]:
        return {"tokens": layout.pieces * layout.micro_batch * self._settings.seq_len}

    def held_out(self, text: HeldOut, layout: Layout) -> Batches:
        return windows(text.tokens, (layout.micro_batch, self._settings.seq_len), self._shortest, self._boundary)

    def expand(self, resident: Any, batch: Batch) -> Batch:
        if resident is None:
            return batch
        return self._of(resident[batch["starts"][..., None] + jnp.arange(self._length)].astype(jnp.int32))

    def _of(self, tokens: Any) -> Batch:
        return with_resets({"tokens": tokens, "mask": np.ones(tokens.shape, bool)}, self._boundary)


class ExampleFeed(Feed):
    """Examples in a new order each epoch, packed into one row for each device."""

    def __init__(
        self, settings: StageSettings, objective: ExampleObjective, examples: Examples, seed: list[int]
    ) -> None:
        self._objective, self._examples, self._seed = objective, examples, seed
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
        self._together = min(_STEPS_DEALT_TOGETHER, len(examples.train) // self._size)
        self._epoch, self._dealt = (functools.lru_cache(2)(it) for it in (self._shuffle, self._deal))

    def batch(self, step: int, layout: Layout) -> Batch:
        return self._pack(self._chosen(step), layout)

    def largest(self, layout: Layout) -> Batch:
        return self._pack(np.argsort(self._lengths)[-self._size :], layout)

    def counts(self, step: int, layout: Layout) -> dict[str, int]:
        chosen = self._chosen(step)
        (rows, length), tokens = self._arrange(chosen, layout), int(self._lengths[chosen].sum())
        examples = [self._examples.train[index] for index in chosen]
        return {"tokens": tokens, **self._objective.counts(examples, len(rows) * length - tokens)}

    def held_out(self, text: HeldOut, layout: Layout) -> Batches:
        examples = self._examples.validation
        # No longer than the rows of training, which are known to fit.
        room = round_up(int(self._lengths.mean() * layout.micro_batch / layout.placement.device_count), 1)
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
        count = layout.pieces * layout.placement.device_count
        if count not in self._sizes:
            steps = range(1, _STEPS_SURVEYED + 1)
            self._sizes[count] = choose_sizes([self._split(self._chosen(step), count)[1] for step in steps])
        rows, length = self._split(chosen, count)
        return rows, next((size for size in self._sizes[count] if size >= length), round_up(length, 2))

    def _pack(self, chosen: np.ndarray, layout: Layout) -> Batch:
        rows, length = self._arrange(chosen, layout)
        batch = self._objective.pack([[self._examples.train[index] for index in row] for row in rows], length)
        own = layout.placement.own_rows(layout.pieces, layout.placement.device_count)
        return jax.tree.map(lambda x: x[own], batch)
