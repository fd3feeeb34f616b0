"""The search for one setting's best value: halve and double it until the best has a worse neighbour on each side."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

Group = TypeVar("Group")
MOST_EXTENSIONS = 8  # values that a search may add to those that it begins with


@dataclass
class Search:
    first_values: Sequence[float]  # all above 0. If they are whole numbers, so are the others
    allows: Callable[[float], bool] | None = None  # whether the setting can take a value
    perfect: float = -math.inf  # a loss that ends the search at once
    most_extensions: int = MOST_EXTENSIONS
    losses: dict[float, float] = field(default_factory=dict)

    def record(self, value: float, loss: float | None) -> None:
        """Lower is better. A trial that diverged has no loss, and is worse than any other."""
        self.losses[value] = loss if loss is not None and math.isfinite(loss) else math.inf

    @property
    def best(self) -> float:
        """Of equals, the nearest to the first value, so the order in which trials end changes nothing.

        While all have diverged it is the lowest, so the search goes down.
        """
        if not self.has_result:
            return min(self.losses)
        return min(self.losses, key=lambda it: (self.losses[it], abs(math.log(it / self.first_values[0])), it))

    @property
    def has_result(self) -> bool:
        return any(map(math.isfinite, self.losses.values()))

    @property
    def is_at_edge(self) -> bool:
        return self.losses[self.best] > self.perfect and self.best in (min(self.losses), max(self.losses))

    def wanted(self) -> list[float]:
        """The values to try next. There are none once the search is over."""
        if min(self.losses.values(), default=math.inf) <= self.perfect:
            return []
        untried = [value for value in self.first_values if value not in self.losses]
        if untried:
            # A lone value needs both neighbours whatever its loss, unless that can be perfect.
            is_alone = len(self.first_values) == 1 and self.perfect == -math.inf
            return untried + (self._neighbours(untried[0], (0.5, 2)) if is_alone else [])
        factors = [0.5] if self.best == min(self.losses) else []
        if self.best == max(self.losses) and self.has_result:
            factors.append(2)
        return self._neighbours(self.best, factors)

    def _neighbours(self, value: float, factors: Sequence[float]) -> list[float]:
        is_whole = all(isinstance(it, int) for it in self.first_values)
        values = [int(value * factor) if is_whole else value * factor for factor in factors]
        room = self.most_extensions - len(self.losses.keys() - set(self.first_values))
        return [it for it in values if it > 0 and (self.allows is None or self.allows(it))][: max(0, room)]


def rounds(searches: Mapping[Group, Search]) -> Iterator[list[tuple[Group, float]]]:
    """What all the searches want next, round by round. It ends early if the caller leaves a value unrecorded."""
    while wanted := [(group, value) for group, search in searches.items() for value in search.wanted()]:
        yield wanted
        if any(value not in searches[group].losses for group, value in wanted):
            return
