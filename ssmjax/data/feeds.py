"""Where a stage's batches come from. Each objective builds its own feed, and most use the `TextFeed`."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ssmjax.arrays import Batch
from ssmjax.data.counts import HeldOut
from ssmjax.data.mixture import Ingredient
from ssmjax.data.orders import Windows, mixed_order, row_length
from ssmjax.errors import UserError
from ssmjax.settings.schema import StageSettings

_MOST_RESIDENT_BYTES = 2**30


class Layout(NamedTuple):
    """How a step is split: into `pieces` that run in turn, of `micro_batch` windows or examples each."""

    pieces: int
    micro_batch: int
    devices: int = 1
    processes: int = 1
    process: int = 0

    def own_rows(self, rows: int) -> np.ndarray:
        """[pieces, some]: those of a step's rows that this process's devices get, and that it alone reads."""
        return np.split(np.arange(self.pieces * rows).reshape(self.pieces, rows), self.processes, 1)[self.process]


class Batches(NamedTuple):
    total: int
    each: Iterator[Batch]

    def at_most(self, count: int | None) -> "Batches":
        """Evenly spaced ones."""
        if count == 0:
            return Batches(0, iter(()))
        stride = max(1, -(-self.total // count)) if count else 1
        return Batches(-(-self.total // stride), itertools.islice(self.each, 0, None, stride))


class Feed(ABC):
    resident: np.ndarray | None = None  # what `expand_on_device` wants to stay there
    steps_an_epoch = math.inf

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

    def expand_on_device(self) -> Callable[[Any, Batch], Batch]:
        """Get ready for several steps a call. The result makes a whole batch of `resident` and what `batch` gives."""
        raise UserError("The steps of a stage that trains on records differ in shape. Leave steps_per_call at 1.")


@dataclass(frozen=True)
class RowFormat:
    length: int
    boundary: int | None  # the token that resets the state

    def batch(self, tokens: Any, mask: Any = None) -> Batch:
        """A document's end-of-text token is the first thing that a fresh state sees, as with an empty prompt."""
        batch = {"tokens": tokens, "mask": np.ones(tokens.shape, bool) if mask is None else mask}
        return batch if self.boundary is None else batch | {"resets": tokens == self.boundary}

    def __call__(self, resident: Any, batch: Batch) -> Batch:
        if resident is None:
            return batch
        return self.batch(resident[batch["starts"][..., None] + np.arange(self.length)].astype(np.int32))


class TextFeed(Feed):
    def __init__(self, settings: StageSettings, sources: list[Ingredient], shortest_row: int, seed: list[int]) -> None:
        self._settings, self._shortest, ending = settings, shortest_row, sources[0].corpus.tokenizer.end_of_text
        self.format = RowFormat(row_length(settings), ending if settings.reset_at_documents else None)
        if (short := shortest_row - self.format.length) > 0:
            raise UserError(f"Stage {settings.name} needs --seq-len {settings.seq_len + short} or more.")
        if settings.reset_at_documents and self.format.boundary is None:
            raise UserError("reset_at_documents needs a tokenizer with an end-of-text token, such as bpe.")
        self._rows = mixed_order(settings, sources, seed)
        tokens = min(len(it.corpus.train) / it.share for it in sources)  # until the scarcest source comes round again
        self.steps_an_epoch = tokens / (settings.batch_size * settings.accumulation * settings.seq_len)

    def batch(self, step: int, layout: Layout) -> Batch:
        rows = layout.own_rows(layout.micro_batch)
        if self.resident is not None and isinstance(self._rows, Windows):
            return {"starts": self._rows.starts(step - 1)[rows].astype(np.int32)}
        return self.format.batch(self._rows(step - 1, rows))

    def counts(self, step: int, layout: Layout) -> dict[str, int]:
        return {"tokens": layout.pieces * layout.micro_batch * self._settings.seq_len}

    def held_out(self, text: HeldOut, layout: Layout) -> Batches:
        return windows(text.tokens, (layout.micro_batch, self._settings.seq_len), self._shortest, self.format.boundary)

    def expand_on_device(self) -> Callable[[Any, Batch], Batch]:
        """Where the tokens can stay on the device, a batch is only where its rows start."""
        if isinstance(self._rows, Windows) and self._rows.tokens.nbytes <= _MOST_RESIDENT_BYTES:
            self.resident = self._rows.tokens
        return self.format


def windows(tokens: np.ndarray, shape: tuple[int, int], shortest_row: int, boundary: int | None) -> Batches:
    """Every token but the first is a target exactly once, in batches of at most `shape`: rows, and the window.

    `mask` is false on the last batch's padding. There are none if a row would be shorter than `shortest_row`.
    """
    seq_len = min(shape[1], len(tokens) - 1)
    if seq_len + 1 < max(2, shortest_row):
        return Batches(0, iter(()))
    rows = min(shape[0], -(-(len(tokens) - 1) // seq_len))
    offsets = np.arange(rows)[:, None] * seq_len + np.arange(seq_len + 1)
    starts = range(0, len(tokens) - 1, rows * seq_len)

    def batch(start: int) -> Batch:
        chosen = np.asarray(tokens[np.minimum(start + offsets, len(tokens) - 1)], np.int32)
        return RowFormat(seq_len + 1, boundary).batch(chosen, start + offsets < len(tokens))

    return Batches(len(starts), map(batch, starts))
