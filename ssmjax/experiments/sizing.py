"""Chooses a whole number for each model, so that an amount that grows with it comes out the same for all."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

_MOST_MISFITS = 64  # sizes in a row that make no model, after which there is taken to be none
_FARTHEST = 64  # times the size that a model began with


class Dial(NamedTuple):
    start: int
    amount: Callable[[int], float | None]  # None for a size that makes no model


class Choice(NamedTuple):
    size: int
    amount: float


def spread(amounts: Mapping[str, float]) -> float:
    """By what share the largest exceeds the smallest."""
    least, most = min(amounts.values()), max(amounts.values())
    return 0 if least == most else most / least - 1 if least else math.inf


def agree(dials: Mapping[str, Dial], fixed: Mapping[str, float], tolerance: float) -> dict[str, Choice]:
    """The models that cannot change set the target. Without any, it is the first model that the others can reach."""
    targets = [(min(fixed.values()) + max(fixed.values())) / 2] if fixed else []
    targets = targets or [dial.amount(dial.start) or 0 for dial in dials.values()]
    tried = []
    for target in targets:
        choices = {name: nearest(dial, target, tolerance / 6) for name, dial in dials.items()}
        tried.append((spread({**fixed, **{name: it.amount for name, it in choices.items()}}), choices))
        if tried[-1][0] <= tolerance:
            break
    return min(tried, key=lambda it: it[0])[1]


def nearest(dial: Dial, target: float, tolerance: float) -> Choice:
    """A bisection that tries round sizes first, since they suit heads and run faster. It stops within `tolerance`."""
    low, high = 0, _FARTHEST * dial.start
    best = choice = Choice(dial.start, dial.amount(dial.start) or 0)
    while abs(best.amount - target) > tolerance * target:
        low, high = (choice.size, high) if choice.amount < target else (low, choice.size)
        sizes = itertools.islice(_roundest_first(low, min(high, 2 * max(low, dial.start) + 1)), _MOST_MISFITS)
        found = next((Choice(size, amount) for size in sizes if (amount := dial.amount(size)) is not None), None)
        if found is None:
            break
        choice = found
        best = min(best, choice, key=lambda it: abs(it.amount - target))
    return best


def _roundest_first(low: int, high: int) -> Iterator[int]:
    """The numbers strictly between, by the power of two that divides them."""
    for power in reversed(range(high.bit_length())):
        unit = 2**power
        yield from (size for size in range((low // unit + 1) * unit, high, unit) if size // unit % 2)
