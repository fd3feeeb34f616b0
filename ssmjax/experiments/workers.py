"""Calls a function in a child process, so that a crash ends nothing else, and each can have a device of its own.

The two talk in pickles through pipes that only they hold. The end of the child's input asks it to save and stop, so it
also does that if the parent is killed.
"""

import itertools
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from ssmjax.errors import RunError, UserError
from ssmjax.hardware import termination
from ssmjax.hardware.children import python_command
from ssmjax.hardware.process import tune_process
from ssmjax.reporting import Advance, Reporter

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_SECONDS_BETWEEN_ADVANCES = 0.25
_retired = threading.Event()


class Stopped(Exception):
    """The child ended on the signal that this names."""


class Place(NamedTuple):
    """The part of the machine that a child may use. By default, all of it."""

    variables: Mapping[str, str] = {}
    cores: tuple[int, ...] = ()


def places(platform: str, devices: int, parallel: int, environment: Mapping[str, str]) -> list[Place]:
    """A device for each of `parallel` children, of those that `environment` allows; on a CPU, a share of the cores."""
    if platform == "cpu":
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        devices = len(cores) or os.cpu_count() or 1
    if parallel > devices:
        kind = "cores" if platform == "cpu" else f"{platform} devices"
        raise UserError(f"--parallel {parallel} needs as many {kind}, and there are {devices}. Give a smaller number.")
    if platform == "cpu":
        each = devices // parallel
        return [Place({}, tuple(cores[n * each : (n + 1) * each])) for n in range(parallel)]
    names = {
        "cuda": ["CUDA_VISIBLE_DEVICES"],
        "rocm": ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],  # HIP reads both, and counts within ROCR's choice
        "tpu": ["TPU_VISIBLE_CHIPS"],
    }.get(platform)
    if names is None:
        raise UserError(f"ssmjax cannot share out {platform} devices. Leave --parallel out.")
    allowed = next((environment[it].split(",") for it in names if environment.get(it)), range(devices))
    alone = dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1") if platform == "tpu" else {}
    return [Place(dict.fromkeys(names, str(device)) | alone) for device in allowed[:parallel]]


class Worker:
    def __init__(self, place: Place) -> None:
        # If the caller can import plug-ins from the current folder, so can the child, after all that is installed.
        own = [os.getcwd()] if os.getcwd() in map(os.path.realpath, sys.path) else []
        command = python_command(f"from {__name__} import serve; serve({place.cores!r}, {own!a})")
        variables = os.environ | dict(place.variables)
        self.process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
        self.is_spent = False

    def call(self, function: Callable[..., Any], reporter: Reporter, *arguments: Any) -> Any:
        """`function(*arguments, reporter)`. Any error that is not a `UserError` comes back as a `RunError`."""
        with suppress(OSError, ValueError):  # it has ended, which the read below finds out
            self.process.stdin.write(pickle.dumps((function, arguments)))
            self.process.stdin.flush()
        self.is_spent = True  # unless it returns, and has not retired
        tasks: dict[int, tuple[ExitStack, Advance]] = {}
        with ExitStack() as shown:
            while True:
                match self._receive():
                    case "result", result, has_retired:
                        self.is_spent = has_retired
                        return result
                    case "error", error:
                        raise error
                    case "begin", number, *task:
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
            return pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self.process.wait()
        cause = next((it.name for it in signal.Signals if status in (-it, 128 + it)), f"exit status {status}")
        if cause in _STOP_SIGNALS:
            raise Stopped(cause)
        raise RunError(f"Its process ended with {cause}{', perhaps for want of memory' * (cause == 'SIGKILL')}.")

    def stop(self) -> None:
        with suppress(OSError):
            self.process.stdin.close()

    def close(self) -> None:
        """Wait until its device is free."""
        self.stop()
        self.process.stdout.close()
        self.process.wait()


def retire() -> None:
    """In a child: leave the next call to a fresh process."""
    _retired.set()


class _Parent(Reporter):
    """The child's end of the pipe."""

    def __init__(self) -> None:
        self._pipe, self._lock, self._numbers = open(os.dup(1), "wb"), threading.Lock(), itertools.count()  # noqa: SIM115
        os.dup2(2, 1)  # what a plug-in prints must stay out of the pipe
        sys.stdout = sys.stderr  # and out of a buffer that a crash would lose

    def send(self, *message: Any) -> None:
        with self._lock, suppress(OSError):  # the work is saved even if nobody is left to hear of it
            self._pipe.write(pickle.dumps(message))
            self._pipe.flush()

    def note(self, message: str) -> None:
        self.send("note", message)

    def warn(self, message: str) -> None:
        self.send("warn", message)

    @contextmanager
    def task(self, description: str, total: int | None, done: int = 0) -> Iterator[Advance]:
        number, unsent, sent_at = next(self._numbers), 0, 0.0

        def advance(amount: int, status: str = "") -> None:
            nonlocal unsent, sent_at
            unsent += amount
            if time.monotonic() - sent_at > _SECONDS_BETWEEN_ADVANCES:
                self.send("advance", number, unsent, status)
                unsent, sent_at = 0, time.monotonic()

        self.send("begin", number, description, total, done)
        try:
            yield advance
        finally:
            self.send("advance", number, unsent, "")
            self.send("end", number)


def _listen(calls: queue.SimpleQueue) -> None:
    try:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
    except Exception:  # a call's module cannot be imported, and the parent would wait for ever
        traceback.print_exc()
        termination.leave(1)
    signal.raise_signal(signal.SIGTERM)  # training takes it as a request to save; at any other time it is the end
    calls.put(None)


def serve(cores: tuple[int, ...], last_folders: list[str]) -> None:
    """The child's life."""
    sys.path += last_folders
    if cores:
        os.sched_setaffinity(0, cores)
    tune_process()
    with termination.cleaning_up_on(*_STOP_SIGNALS):
        _answer_calls()
        termination.leave(0)


def _answer_calls() -> None:
    parent, calls = _Parent(), queue.SimpleQueue[Any]()
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    for function, arguments in iter(calls.get, None):
        try:
            parent.send("result", function(*arguments, parent), _retired.is_set())
        except (UserError, RunError, Stopped) as error:
            parent.send("error", error)
        except KeyboardInterrupt:
            parent.send("error", Stopped("SIGINT"))
        except Exception as error:
            traceback.print_exc()  # most likely from the user's own code
            parent.send("error", RunError(f"{type(error).__name__}: {error}"))
