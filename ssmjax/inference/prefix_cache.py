"""The states of recent conversations, so that a new turn reads only what was said since the last one."""

import threading
from collections import deque

import jax
import numpy as np

from ssmjax.arrays import State
from ssmjax.inference.decoding import take_rows


class PrefixCache:
    """A conversation is known by its tokens, so a caller needs no session. The states are of one set of weights."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._kept: deque[tuple[list[int], State]] = deque(maxlen=most)
        self._lock = threading.Lock()

    def recall(self, tokens: list[int]) -> tuple[State, int]:
        """The state after the longest known start of `tokens`, and that length. It is handed over, and not kept."""
        with self._lock:
            starts = [(len(known), n) for n, (known, _) in enumerate(self._kept) if tokens[: len(known)] == known]
            if not starts:
                return None, 0
            length, place = max(starts)
            _, state = self._kept[place]
            del self._kept[place]
        return state, length

    def keep(self, tokens: list[int], state: State) -> None:
        """A copy, because decoding overwrites the state. The oldest make way for it."""
        if self._kept.maxlen and _bytes(state) <= self._most_bytes:
            copy = take_rows(state, np.zeros(1, int))
            with self._lock:
                self._kept.append((tokens, copy))
                while _bytes([kept for _, kept in self._kept]) > self._most_bytes:
                    self._kept.popleft()

    def forget(self) -> None:
        with self._lock:
            self._kept.clear()


def _bytes(state: State) -> int:
    return sum(it.nbytes for it in jax.tree.leaves(state))
