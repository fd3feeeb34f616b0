"""Reasons to stop early, all honoured at the end of a step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ssmjax.settings.durations import parse_duration


class Stop:
    def __init__(self, after: str | float | None) -> None:
        self.started = time.monotonic()  # by the wall, as a scheduler's time limit is
        self._deadline = None if after is None else self.started + parse_duration(after, "--stop-after")
        self._asked_by: str | None = None

    @property
    def reason(self) -> str | None:
        """A signal's name, "a callback", "time limit", or None to go on."""
        late = self._deadline is not None and time.monotonic() >= self._deadline
        return self._asked_by or ("time limit" if late else None)

    @property
    def signal(self) -> str | None:
        return self._asked_by if self._asked_by in signal.Signals.__members__ else None

    def request(self) -> None:
        self._asked_by = self._asked_by or "a callback"

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """Turn SIGINT, SIGTERM and SIGHUP into a request to stop. A second SIGINT interrupts at once."""

        def request(number: int, frame: Any) -> None:
            if self._asked_by == "SIGINT" and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._asked_by = signal.Signals(number).name

        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM]
        # Windows has no SIGHUP, and nohup has asked for it to be ignored.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        earlier = {number: signal.signal(number, request) for number in numbers if in_main_thread}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
