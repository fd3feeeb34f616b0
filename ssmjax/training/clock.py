"""Time that leaves out every suspension of the process: by Ctrl-Z, a scheduler, a paused container or a closed lid."""

import threading
import time
import weakref

_SECONDS_BETWEEN_TICKS = 0.2
_LONGEST_GAP = 1.0


class WorkClock:
    """A suspended process is not told so. It shows as a gap between two ticks in which no processor time was used."""

    def __init__(self) -> None:
        self.suspensions = 0
        self._seconds = 0.0
        self._ticked = time.monotonic(), time.process_time()
        self._lock = threading.Lock()
        threading.Thread(target=_tick, args=(weakref.ref(self),), name="clock", daemon=True).start()

    def seconds(self) -> float:
        """Since the clock was made."""
        with self._lock:
            before, self._ticked = self._ticked, (time.monotonic(), time.process_time())
            gap, used = (now - then for now, then in zip(self._ticked, before, strict=True))
            is_suspension = gap - used > _LONGEST_GAP  # a long call that holds the GIL also leaves a gap, but works
            self.suspensions += is_suspension
            self._seconds += used if is_suspension else gap
            return self._seconds


def _tick(reference: "weakref.ref[WorkClock]") -> None:
    while clock := reference():
        clock.seconds()
        del clock  # so that the thread ends with the clock's last user
        time.sleep(_SECONDS_BETWEEN_TICKS)
