"""Averages losses over held-out tokens, in consecutive windows that each start from a fresh state."""

from collections.abc import Callable, Iterator

import numpy as np

from ssmjax.arrays import Batch
from ssmjax.hardware.hosts import to_host
from ssmjax.ops.losses import Mean
from ssmjax.reporting import Reporter


def windows(tokens: np.ndarray, seq_len: int, rows: int) -> Iterator[Batch]:
    """Every token but the first is a target exactly once. `mask` is false on the last batch's padding."""
    offsets = np.arange(rows)[:, None] * seq_len + np.arange(seq_len + 1)
    for start in range(0, len(tokens) - 1, rows * seq_len):
        positions = start + offsets
        chosen = tokens[np.minimum(positions, len(tokens) - 1)]
        yield {"tokens": np.asarray(chosen, np.int32), "mask": positions < len(tokens)}


def average(
    score: Callable[[Batch, int], dict[str, Mean]],
    tokens: np.ndarray,
    seq_len: int,
    rows: int,
    reporter: Reporter,
) -> dict[str, np.ndarray]:
    """The float64 mean of each term that `score(batch, batch number)` returns and that had anything to score."""
    seq_len = min(seq_len, len(tokens) - 1)
    needed = -(-(len(tokens) - 1) // seq_len)
    rows = min(needed, rows)
    sums: dict[str, np.ndarray] = {}
    weights: dict[str, float] = {}
    with reporter.task("evaluating", -(-needed // rows)) as advance:
        for number, batch in enumerate(windows(tokens, seq_len, rows)):
            for name, term in to_host(score(batch, number)).items():
                sums[name] = sums.get(name, 0) + np.asarray(term.value, np.float64) * float(term.weight)
                weights[name] = weights.get(name, 0) + float(term.weight)
            advance(1)
    return {name: sums[name] / weights[name] for name in sums if weights[name]}
