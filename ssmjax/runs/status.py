"""`status.json`: whether a run is training, and what of it a reader without JAX could not work out."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ssmjax.errors import RunError
from ssmjax.files import write_atomically
from ssmjax.hardware.termination import Terminated

NAME = "status.json"
_SECONDS_BETWEEN_BEATS = 2
_SECONDS_UNTIL_DEAD = 20


@contextmanager
def keeping_status(run: Callable[[], Path], facts: dict[str, Any]) -> Iterator[Callable[..., None]]:
    """Mark the run as running. It yields a function that changes keys, such as the final `state`. An error crashes it.

    A killed process can write nothing, so a living one keeps touching the file. `run` gives the folder for each write.
    """
    done = threading.Event()
    status = {"state": "running", "reason": None, "started_at": time.time(), "ended_at": None, **facts}

    def beat() -> None:
        while not done.wait(_SECONDS_BETWEEN_BEATS):
            with suppress(OSError, RunError):
                os.utime(run() / NAME)

    def update(**changes: Any) -> None:
        status.update(changes)
        with suppress(OSError, RunError):  # a full disk or a lost folder has its own error to report
            write_atomically(run() / NAME, json.dumps(status).encode())

    write_atomically(run() / NAME, json.dumps(status).encode())
    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield update
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt | Terminated)
        status |= {"state": "stopped" if interrupted else "crashed", "reason": str(error) or type(error).__name__}
        raise
    finally:
        done.set()
        update(ended_at=time.time())


def settle(status: dict[str, Any], touched_at: float) -> dict[str, Any]:
    """A stored status as it stands now, given the time at which its file was last modified."""
    if status.get("state") == "running" and time.time() - touched_at > _SECONDS_UNTIL_DEAD:
        return status | {"state": "crashed", "reason": "Its process ended without saying why.", "ended_at": touched_at}
    return status
