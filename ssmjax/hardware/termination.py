"""How a process of ours ends on a signal or after a hang: soon, and without leaving temporary folders."""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

_SECONDS_TO_UNWIND = 6  # with the next, less than the ten that Docker allows
_SECONDS_TO_CLEAN = 3


class Terminated(BaseException):
    """Raised in the main thread, so that every `with` and `finally` runs."""


@contextmanager
def cleaning_up_on(*names: str) -> Iterator[None]:
    """For the whole life of a process: these signals still end it, but only once it has cleaned up.

    Training and servers put handlers of their own in place of this one, for as long as they run.
    """
    received: list[int] = []

    def unwind(number: int, frame: Any) -> None:
        if not received:  # a second one would cut the cleaning short
            received.append(number)
            raise Terminated(signal.Signals(number).name)

    def insist() -> None:
        """Python runs no handler while the main thread is inside XLA, but it does write the signal's number here."""
        while signal.getsignal(number := reader.recv(1)[0]) is not unwind:
            pass
        time.sleep(_SECONDS_TO_UNWIND)
        leave(128 + number)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    threading.Thread(target=insist, name="termination", daemon=True).start()
    try:
        # Windows has no SIGHUP, and nohup has asked for it to be ignored.
        for number in (getattr(signal, it) for it in names if hasattr(signal, it)):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, unwind)
        yield
    finally:
        if received:
            _clean()
            signal.signal(received[0], signal.SIG_DFL)
            signal.raise_signal(received[0])
            os._exit(128 + received[0])  # a container's first process survives its own signal


def leave(status: int) -> NoReturn:
    """Exit without waiting for threads, since a device's may hang."""
    _clean()
    os._exit(status)


def _clean() -> None:
    """What `atexit` holds includes each `TemporaryDirectory` that is still open."""
    cleaner = threading.Thread(target=atexit._run_exitfuncs, daemon=True)
    cleaner.start()
    cleaner.join(_SECONDS_TO_CLEAN)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # closed, or never there
            stream.flush()
