"""Token counts from the training data: the baselines that a model has to beat."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

COUNTED_TOKENS = 4_000_000


@dataclass(frozen=True)
class Counts:
    singles: np.ndarray  # [vocab]
    adjacent: np.ndarray  # [2, distinct pairs]: first * vocab + second in rising order, and how often
    skipping: np.ndarray  # the same for tokens two apart

    @classmethod
    def of(cls, tokens: np.ndarray, vocabulary_size: int) -> "Counts":
        head = np.asarray(tokens[:COUNTED_TOKENS], np.int64)
        pairs = (np.stack(np.unique(head[:-gap] * vocabulary_size + head[gap:], return_counts=True)) for gap in (1, 2))
        return cls(np.bincount(head, minlength=vocabulary_size), *pairs)

    def of_pairs(self, first: np.ndarray, second: np.ndarray, gap: int = 1) -> np.ndarray:
        """How often each of `second` came `gap` places (1 or 2) after its `first`."""
        keys, counts = self.adjacent if gap == 1 else self.skipping
        wanted = first.astype(np.int64) * len(self.singles) + second
        if not len(keys):
            return np.zeros_like(wanted)
        place = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[place] == wanted, counts[place], 0)

    def baselines(self, tokens: np.ndarray, offset: int) -> dict[str, float]:
        """Nats for guessing the token `offset` places (-1, 1 or 2) from each of `tokens`."""
        size, gap = len(self.singles), abs(offset)
        tokens = np.asarray(tokens[:COUNTED_TOKENS], np.int64)
        first, second = tokens[:-gap], tokens[gap:]
        given, target = (first, second) if offset > 0 else (second, first)
        # Both estimates are smoothed, so that something unseen in training costs a finite amount.
        unigram = (self.singles[target] + 1) / (self.singles.sum() + size)
        bigram = (self.of_pairs(first, second, gap) + unigram) / (self.singles[given] + 1)
        return {
            "uniform": math.log(size),
            "unigram": float(-np.log(unigram).mean()),
            "bigram": float(-np.log(bigram).mean()),
        }


class Portion(NamedTuple):
    """One source's stretch of the held-out tokens."""

    name: str
    share: float
    tokens: int
    text_bytes: int | None  # of all but its first token, which is not scored. None: as the tokens' lengths say


@dataclass(frozen=True)
class HeldOut:
    """The validation tokens and the training data's counts: all that evaluation needs of the data."""

    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    counts: Counts | None = None
    kneser_ney: Callable[[], dict[str, float]] = dict  # that baseline's name and loss, which may take seconds
    portions: tuple[Portion, ...] = ()  # none: all of it is one

    def each(self) -> Iterator[tuple[Portion, "HeldOut"]]:
        start = 0
        for portion in self.portions or [Portion("", 1, len(self.tokens), None)]:
            yield portion, replace(self, tokens=self.tokens[start : (start := start + portion.tokens)], portions=())

    def bits_per_byte(self, loss: float | None, lengths: np.ndarray | None) -> float | None:
        """`loss` is in nats a token, and `lengths` are the bytes of each id."""
        if loss is None or lengths is None:
            return None
        sizes = [
            (it.share, (it.text_bytes or int(lengths[own.tokens[1:]].sum())) / (it.tokens - 1))
            for it, own in self.each()
            if it.tokens > 1
        ]
        size = sum(share * size for share, size in sizes)
        return loss * sum(share for share, _ in sizes) / size / math.log(2) if size else None
