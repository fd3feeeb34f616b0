"""Prepares batches ahead of the device."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Key = TypeVar("Key")
T = TypeVar("T")


def prefetch(prepare: Callable[[Key], T], steps: Iterable[Key], depth: int = 2) -> Generator[T, None, None]:
    """`map(prepare, steps)`, run up to `depth` steps ahead on another thread."""
    with ThreadPoolExecutor(1, "prefetch") as worker:
        ahead: deque[Future[T]] = deque()
        for step in steps:
            ahead.append(worker.submit(prepare, step))
            if len(ahead) > depth:
                yield ahead.popleft().result()
        for future in ahead:
            yield future.result()
