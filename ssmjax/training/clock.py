"""Time that leaves out every suspension of the process: by Ctrl-Z, a scheduler, a paused container or a closed lid."""

import threading
import time
import weakref

from ssmjax.hardware import process

_SECONDS_BETWEEN_TICKS = 0.2
_LONGEST_GAP = 1.0


class WorkClock:
    """A suspended process is not told so. It shows as a gap between two ticks in which no processor time was used."""

    def __init__(self) -> None:
        # The seconds for which the command had already run, such as to import JAX.
        self.head_start = time.monotonic() - process.command_started if process.command_started else 0.0
        self._seconds = 0.0
        self._wall = time.perf_counter()
        self._used = time.process_time()
        self._lock = threading.Lock()
        threading.Thread(target=_tick, args=(weakref.ref(self),), name="clock", daemon=True).start()

    def seconds(self) -> float:
        """Since the clock was made."""
        with self._lock:
            gap = time.perf_counter() - self._wall
            used = time.process_time() - self._used
            self._wall += gap
            self._used += used
            is_suspension = gap - used > _LONGEST_GAP  # a long call that holds the GIL also leaves a gap, but works
            self._seconds += used if is_suspension else gap
            return self._seconds


def _tick(reference: "weakref.ref[WorkClock]") -> None:
    while clock := reference():
        clock.seconds()
        del clock  # so that the thread ends with the clock's last user
        time.sleep(_SECONDS_BETWEEN_TICKS)
