"""glibc's heap, tuned for training, and other processes for the work that this tuning would slow down."""

import ctypes
import os
import pickle
import platform
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from ssmjax.errors import RunError, UserError
from ssmjax.hardware.children import python_command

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
    for setting, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1), (_ARENA_MAX, 1)):
        ctypes.CDLL(None).mallopt(setting, value)
    _is_tuned = True


@contextmanager
def untuned(function: Callable[[list[str]], T]) -> Iterator[Callable[[list[str]], T]]:
    """`function`, with long texts sent to another process if this one is tuned. Each calling thread gets its own.

    The threads of `tokenizers` allocate so often that they take four times as long when they share a heap.
    """

    @cache
    def child_of(thread: int) -> Any:
        command = python_command(f"from {__name__} import serve; serve()")
        # In a session of its own, so that a Ctrl-C is this process's to answer.
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        stack.callback(process.communicate)
        stack.callback(process.kill)
        _send(function, process.stdin)
        return process

    def call(texts: list[str]) -> T:
        if not _is_tuned or sum(map(len, texts)) + 64 * len(texts) < _LEAST_CHARACTERS:
            return function(texts)
        try:
            child = child_of(threading.get_ident())
            _send(texts, child.stdin)
            answer = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            raise RunError("The tokenizing process ended early. If memory ran out, free some and try again.") from error
        if isinstance(answer, UserError):
            raise answer
        return answer

    with ExitStack() as stack:
        yield call


def serve() -> None:
    """The other process. If this one is killed, it finds its pipes closed and ends."""
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.load(sys.stdin.buffer)
        while True:
            try:
                answer = function(pickle.load(sys.stdin.buffer))
            except UserError as error:
                answer = error
            _send(answer, sys.stdout.buffer)
    os._exit(0)  # an orderly exit would complain of a closed pipe


def _send(message: object, pipe: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
