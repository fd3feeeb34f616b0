"""glibc's heap, tuned for training, and other processes for the work that this tuning would slow down."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from ssmjax.errors import RunError
from ssmjax.hardware.workers import Ended, Worker

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # glibc's numbers for mallopt's settings
_LEAST_CHARACTERS = 1 << 19  # less is done before a process has started. Each text counts for 64 more

_is_tuned = False
T = TypeVar("T")


def keep_freed_memory() -> None:
    """XLA's CPU runtime frees its scratch memory after every step.

    By default glibc hands that back to the kernel, and the next step faults every page in again. Only the main
    thread's heap can keep a large block, so all threads share it. That cannot be undone.
    """
    global _is_tuned
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    for setting, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1), (_ARENA_MAX, 1)):
        ctypes.CDLL(None).mallopt(setting, value)
    _is_tuned = True


@contextmanager
def untuned(function: Callable[[list[str]], T]) -> Iterator[Callable[[list[str]], T]]:
    """`function`, with long texts sent to another process if this one is tuned. Each calling thread gets its own.

    The threads of `tokenizers` allocate so often that they take four times as long when they share a heap.
    """
    workers: dict[int, Worker] = {}

    def call(texts: list[str]) -> T:
        if not _is_tuned or sum(map(len, texts)) + 64 * len(texts) < _LEAST_CHARACTERS:
            return function(texts)
        if (thread := threading.get_ident()) not in workers:
            workers[thread] = stack.enter_context(Worker(own_session=True))
        try:
            return workers[thread].call(function, texts)
        except Ended as error:
            raise RunError("The tokenizing process ended early. If memory ran out, free some and try again.") from error

    with ExitStack() as stack:
        yield call
