"""Puts examples of unequal length into rows of few lengths, with little padding."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np


def round_up(length: int, sizes_an_octave: int) -> int:
    """To one of a few sizes between each power of two and the next, since each size is compiled by itself."""
    stride = max(4, 2 ** (length.bit_length() - 1) // sizes_an_octave)
    return -(-length // stride) * stride


def choose_sizes(lengths: Sequence[int], waste: float = 0.02, most: int = 16) -> list[int]:
    """At most `most` sizes, rising, to pad rows like these to; fewer while that adds under `waste` in padding."""
    rows = Counter(round_up(length, 16) for length in lengths)
    spare = waste * sum(lengths)
    while len(rows) > 1:
        cost, size, larger = min((rows[a] * (b - a), a, b) for a, b in itertools.pairwise(sorted(rows)))
        if (spare := spare - cost) < 0 and len(rows) <= most:
            break
        rows[larger] += rows.pop(size)
    return sorted(rows)


def deal(examples: np.ndarray, lengths: np.ndarray, groups: int) -> np.ndarray:
    """[groups, some]: equally many of `examples`, which index `lengths`, in each group, with nearly equal totals."""
    rounds = examples[np.argsort(-lengths[examples], kind="stable")].reshape(-1, groups)
    totals = np.zeros(groups, int)
    for dealt in rounds:
        dealt[np.argsort(totals, kind="stable")] = dealt.copy()  # the longest to the emptiest
        totals += lengths[dealt]
    return rounds.T


def fill_rows(lengths: Sequence[int], room: int = 512) -> list[tuple[list[int], int]]:
    """Every example's index once, in rows of about `room` tokens, each with its padded length."""
    order, rows = np.argsort(lengths, kind="stable").tolist(), []
    shortest, longest = 0, len(order) - 1
    while shortest <= longest:
        row, total = [order[longest]], lengths[order[longest]]
        longest -= 1
        # The longest that are left for as long as they fit, and then the shortest.
        while shortest <= longest and total + lengths[order[shortest]] <= room:
            fits = total + lengths[order[longest]] <= room
            row.append(order[longest if fits else shortest])
            total += lengths[row[-1]]
            shortest, longest = shortest + (not fits), longest - fits
        rows.append((row, round_up(total, 4)))
    return rows
