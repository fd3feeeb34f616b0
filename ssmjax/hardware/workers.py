"""Calls functions in a child process, so that a crash or a hang ends nothing else.

The two talk in pickles, through pipes that only they hold. The end of the child's input asks it to save and stop, so
it also does that if the parent is killed.
"""

import itertools
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from ssmjax.errors import RunError, UserError
from ssmjax.hardware import termination
from ssmjax.hardware.children import python_command
from ssmjax.reporting import Advance, Reporter

T = TypeVar("T")

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_SECONDS_TO_END = 5
_SECONDS_BETWEEN_ADVANCES = 0.25
_retired = threading.Event()


class Ended(RunError):
    """The child gave no answer. `how` ends a sentence about it. `signal` names one that ended it, if any did."""

    def __init__(self, how: str, signal: str | None = None, is_late: bool = False) -> None:
        super().__init__(f"Its process {how}.")
        self.how = how
        self.signal = signal
        self.is_late = is_late


class Worker:
    """A child with more environment `variables`.

    With `keeps_log`, what it prints goes to `log()` and not to standard error. With `own_session`, Ctrl-C does not
    reach it. With `seconds`, it is killed if it stays silent for that long during a call.
    """

    def __init__(
        self,
        variables: Mapping[str, str] | None = None,
        *,
        seconds: int | None = None,
        keeps_log: bool = False,
        own_session: bool = False,
    ) -> None:
        self._seconds = seconds
        self._log: Any = tempfile.TemporaryFile() if keeps_log else None  # noqa: SIM115
        self._process = subprocess.Popen(
            python_command(f"from {__name__} import serve; serve({seconds})"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(variables or {})},
            start_new_session=own_session,
        )
        self._channel = Channel(self._process.stdout, self._process.stdin)
        self._last_function: Any = None
        self._is_ready = True

    @property
    def is_spent(self) -> bool:
        """After an error, or once it has retired or died, the next call needs another worker."""
        return not self._is_ready or self._process.poll() is not None

    def call(self, function: Callable[..., T], *arguments: Any, reporter: Reporter | None = None) -> T:
        """`function(*arguments)`, with `reporter=` if there is one. An error comes back as a UserError or a RunError.

        A function that is called again at once is not sent again, since it may hold a whole tokenizer.
        """
        self._channel.send(None if function is self._last_function else function, arguments, reporter is not None)
        self._last_function = function
        self._is_ready = False  # unless it returns, and has not retired
        tasks: dict[int, tuple[ExitStack, Advance]] = {}
        with ExitStack() as shown:
            while True:
                match self._receive():
                    case "result", result, has_retired:
                        self._is_ready = not has_retired
                        return result
                    case "error", error:
                        raise error
                    case "begin", number, *task if reporter:
                        own = shown.enter_context(ExitStack())
                        tasks[number] = own, own.enter_context(reporter.task(*task))
                    case "advance", number, amount, status:
                        tasks[number][1](amount, status)
                    case "end", number:
                        tasks.pop(number)[0].close()
                    case method, message:
                        getattr(reporter, method)(message)

    def _receive(self) -> Any:
        try:
            if message := self._channel.receive(self._seconds):
                return message
        except queue.Empty:
            self.kill()
            raise Ended(f"gave no answer in {self._seconds} s", is_late=True) from None
        self.stop()
        status = self._process.wait()
        name = next((it.name for it in signal.Signals if status in (-it, 128 + it)), None)
        hint = ", perhaps for want of memory" if name == "SIGKILL" else ""
        raise Ended(f"ended with {name or f'exit status {status}'}{hint}", name)

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip()

    def stop(self) -> None:
        """Ask it to save and end."""
        self._channel.close()

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a hung driver can hold on to a killed process
            self._process.wait(_SECONDS_TO_END)

    def close(self, seconds: float | None = None) -> None:
        """Wait until its device is free. After `seconds`, kill it."""
        self.stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self.kill()
        if self._log:
            self._log.close()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self.close(0 if error_type else _SECONDS_TO_END)


class Channel:
    """One end of the two pipes. A thread reads ahead, so the other end is never kept waiting and its end is noticed."""

    def __init__(self, incoming: Any, outgoing: Any, at_end: Callable[[], None] = lambda: None) -> None:
        self._outgoing = outgoing
        self._lock = threading.Lock()
        self._received = queue.SimpleQueue[bytes]()
        threading.Thread(target=self._read, args=(incoming, at_end), daemon=True).start()

    def send(self, *message: Any) -> None:
        # Pickled twice, so that the reading thread handles only bytes, and imports nothing.
        content = pickle.dumps(message)
        with self._lock, suppress(OSError, ValueError):  # the other has ended, which `receive` finds out
            pickle.dump(content, self._outgoing)
            self._outgoing.flush()

    def receive(self, seconds: float | None = None) -> Any:
        """The next message, or None once the other has ended. After `seconds` it raises `queue.Empty`."""
        if content := self._received.get(timeout=seconds):
            return pickle.loads(content)
        self._received.put(b"")  # for the next call
        return None

    def close(self) -> None:
        with suppress(OSError):
            self._outgoing.close()

    def _read(self, incoming: Any, at_end: Callable[[], None]) -> None:
        with incoming, suppress(Exception):  # the end of the pipe, or a message that was cut short
            while True:
                self._received.put(pickle.load(incoming))
        at_end()
        self._received.put(b"")


def retire() -> None:
    """In a child: leave the next call to a fresh process."""
    _retired.set()


def serve(seconds: int | None) -> None:
    """The child's life."""
    incoming = open(os.dup(0), "rb")  # noqa: SIM115
    outgoing = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # what a plug-in prints must stay out of the pipe
    sys.stdout = sys.stderr  # and out of a buffer that a crash would lose
    with termination.cleaning_up_on(*STOP_SIGNALS):
        # Training takes SIGTERM as a request to save. At any other time it is the end.
        channel = Channel(incoming, outgoing, at_end=lambda: signal.raise_signal(signal.SIGTERM))
        _answer_calls(channel, seconds)
        termination.leave(0)


def _answer_calls(channel: Channel, seconds: int | None) -> None:
    reporter = _Forwarding(channel)
    function: Any = None
    for new_function, arguments, reports in iter(channel.receive, None):
        function = new_function or function
        if seconds and hasattr(signal, "alarm"):  # should the parent be killed, a hung call must not keep the card
            signal.alarm(2 * seconds + 1)
        try:
            result = function(*arguments, reporter=reporter) if reports else function(*arguments)
            channel.send("result", result, _retired.is_set())
        except (UserError, RunError) as error:
            channel.send("error", error)
        except KeyboardInterrupt:
            termination.leave(128 + signal.SIGINT)
        except Exception as error:
            traceback.print_exc()  # most likely from the user's own code
            channel.send("error", RunError(f"{type(error).__name__}: {error}"))


class _Forwarding(Reporter):
    """Passes a child's messages and progress on to the reporter of the parent's call."""

    def __init__(self, channel: Channel) -> None:
        self._send = channel.send
        self._numbers = itertools.count()

    def note(self, message: str) -> None:
        self._send("note", message)

    def warn(self, message: str) -> None:
        self._send("warn", message)

    @contextmanager
    def task(self, description: str, total: int | None, done: int = 0) -> Iterator[Advance]:
        number = next(self._numbers)
        unsent = 0
        sent_at = 0.0

        def advance(amount: int, status: str = "") -> None:
            nonlocal unsent, sent_at
            unsent += amount
            if time.monotonic() - sent_at > _SECONDS_BETWEEN_ADVANCES:
                self._send("advance", number, unsent, status)
                unsent = 0
                sent_at = time.monotonic()

        self._send("begin", number, description, total, done)
        try:
            yield advance
        finally:
            self._send("advance", number, unsent, "")
            self._send("end", number)
