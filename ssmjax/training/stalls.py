"""Turns a device that never answers into an error.

Nothing can interrupt a call that hangs inside XLA. So another thread makes each such call, and the caller, which still
hears signals, gives up on it. Only these calls are timed: never the step's compilation, a save or a callback.
"""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from typing import Any, TypeVar

from ssmjax.errors import RunError
from ssmjax.training.stopping import Stop

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_AFTER_A_SIGNAL = 5
_SECONDS_AT_EXIT = 60
_MARGIN = 10  # how many times slower than expected healthy work may be
_BUSY = 0.05  # of a core


class Watch:
    def __init__(self, name: str, minutes: float, stop: Stop | None = None) -> None:
        """`name` is that of the work, for the error."""
        self._name = name
        self._seconds = 60 * minutes
        self._stop = stop
        self._lanes: dict[int, queue.SimpleQueue] = {}
        self._latest: dict[int, Future] = {}  # each lane's job
        self._advances = 0
        self._longest = 0.0  # of the waits that ended
        self._is_closed = False

    def call(self, function: Callable[..., T], *arguments: Any, is_familiar: bool = False) -> T:
        return self.result(self.start(functools.partial(function, *arguments)), is_familiar)

    def start(self, job: Callable[[], T], lane: int = 0) -> Future[T]:
        """The jobs of a lane run in order. Its thread is a daemon, because Python would wait for an executor's."""
        if lane not in self._lanes:
            self._lanes[lane] = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._lanes[lane],), name="device", daemon=True).start()
        future = self._latest[lane] = Future[T]()
        self._lanes[lane].put((job, future))
        return future

    def result(self, future: Future[T], is_familiar: bool = False) -> T:
        """Work that has not ended once before may be compiling, or just slow, so a busy process gets longer for it."""
        waited = idle = 0.0
        advances, used = self._advances, time.process_time()
        while not wait([future], _SECONDS_BETWEEN_LOOKS).done:
            # Looks are counted, not read off a clock, so that a suspension is only one of them.
            before, used = used, time.process_time()
            is_excused = not is_familiar and used - before > _BUSY * _SECONDS_BETWEEN_LOOKS
            waited += _SECONDS_BETWEEN_LOOKS
            idle += _SECONDS_BETWEEN_LOOKS / (_MARGIN if is_excused else 1)
            if advances != self._advances:
                advances = self._advances
                self._longest = max(self._longest, idle)
                waited = idle = 0.0
            is_signalled = self._stop and self._stop.signal
            patience = min(self._seconds, _SECONDS_AFTER_A_SIGNAL) if is_signalled else self._seconds
            if idle > max(patience, _MARGIN * self._longest):
                self._latest.clear()
                raise RunError(
                    f"{self._name} stalled: the device gave no result for {waited:,.0f} s. Earlier checkpoints are "
                    "intact, and a new process can resume. Look for a hang in the mixer or the driver; if the work "
                    "is really that slow, raise stall_minutes."
                )
        self._longest = max(self._longest, waited if is_familiar else idle)
        self._latest = {lane: it for lane, it in self._latest.items() if not it.done()}
        return future.result()

    def advancing(self, pieces: Iterable[T]) -> Iterator[T]:
        """For a long job: each piece is progress. The job ends here if nobody waits for it any more."""
        for piece in pieces:
            if self._is_closed:
                raise CancelledError
            self._advances += 1
            yield piece

    def close(self) -> None:
        self._is_closed = True
        for jobs in self._lanes.values():
            jobs.put(None)
        if self._latest:
            # After an interruption. Python waits for this thread, and would abort if it ended during a call of XLA.
            threading.Thread(target=wait, args=(list(self._latest.values()), _SECONDS_AT_EXIT)).start()


def _work(jobs: queue.SimpleQueue) -> None:
    for job, future in iter(jobs.get, None):
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        del job, future  # or their arrays would stay on the device until the next job
