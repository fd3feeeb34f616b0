"""Averages losses over held-out batches. Those of a text are consecutive windows, each from a fresh state."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ssmjax.arrays import Batch
from ssmjax.hardware.hosts import to_host
from ssmjax.ops.losses import Mean
from ssmjax.reporting import Reporter


class Batches(NamedTuple):
    total: int
    each: Iterator[Batch]


def with_resets(batch: Batch, boundary: int | None) -> Batch:
    """A document's end-of-text token is the first thing that a fresh state sees, as with an empty prompt."""
    return batch if boundary is None else batch | {"resets": batch["tokens"] == boundary}


def windows(tokens: np.ndarray, shape: tuple[int, int], shortest_row: int, boundary: int | None) -> Batches:
    """Every token but the first is a target exactly once, in batches of at most `shape`: rows, and the window.

    `mask` is false on the last batch's padding. There are none if a row would be shorter than `shortest_row`.
    """
    seq_len = min(shape[1], len(tokens) - 1)
    if seq_len + 1 < max(2, shortest_row):
        return Batches(0, iter(()))
    rows = min(shape[0], -(-(len(tokens) - 1) // seq_len))
    offsets, starts = (
        np.arange(rows)[:, None] * seq_len + np.arange(seq_len + 1),
        range(0, len(tokens) - 1, rows * seq_len),
    )

    def batch(start: int) -> Batch:
        chosen = tokens[np.minimum(start + offsets, len(tokens) - 1)]
        return with_resets({"tokens": np.asarray(chosen, np.int32), "mask": start + offsets < len(tokens)}, boundary)

    return Batches(len(starts), map(batch, starts))


def average(
    score: Callable[[Batch, int], dict[str, Mean]], batches: Batches, reporter: Reporter
) -> dict[str, np.ndarray]:
    """The float64 mean of each term that `score(batch, batch number)` returns and that had anything to score."""
    sums: dict[str, np.ndarray] = {}
    weights: dict[str, float] = {}
    with reporter.task("evaluating", batches.total) as advance:
        for number, batch in zip(range(batches.total), batches.each, strict=False):
            for name, term in to_host(score(batch, number)).items():
                sums[name] = sums.get(name, 0) + np.asarray(term.value, np.float64) * float(term.weight)
                weights[name] = weights.get(name, 0) + float(term.weight)
            advance(1)
    return {name: sums[name] / weights[name] for name in sums if weights[name]}
