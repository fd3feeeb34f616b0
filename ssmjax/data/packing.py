"""Puts examples of unequal length into rows of few lengths, with little padding."""

from collections.abc import Sequence

import numpy as np


def round_up(length: int, sizes_an_octave: int) -> int:
    """To one of a few sizes between each power of two and the next, since each size is compiled by itself."""
    stride = max(4, 2 ** (length.bit_length() - 1) // sizes_an_octave)
    return -(-length // stride) * stride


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
