"""Where trials run: in child processes that share out the machine and stop together, or in this process."""

import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

from ssmjax.errors import RunError, UserError
from ssmjax.hardware.process import tune_process
from ssmjax.hardware.workers import STOP_SIGNALS, Ended, Worker
from ssmjax.reporting import Advance, Reporter
from ssmjax.training.stopping import Stop

_SECONDS_BETWEEN_LOOKS = 0.1


class Stopped(RunError):
    """A call has saved and stopped, for the reason that this names."""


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


def start_worker(place: Place) -> Worker:
    # If the caller can import plug-ins from the current folder, so can the child, after all that is installed.
    last_folders = [os.getcwd()] if os.getcwd() in map(os.path.realpath, sys.path) else []
    worker = Worker(place.variables)
    with suppress(Ended):  # the next call reports it
        worker.call(_settle, place.cores, last_folders)
    return worker


def _settle(cores: tuple[int, ...], last_folders: list[str]) -> None:
    sys.path += last_folders
    if cores:
        os.sched_setaffinity(0, cores)
    tune_process()


class Pool:
    """A context in which a signal or the time limit has every child save and stop. So does a signal to any child."""

    def __init__(self, stop: Stop, reporter: Reporter) -> None:
        self.reporter = reporter
        self._stop = stop
        self._held = ExitStack()
        self._workers: dict[int, Worker] = {}
        self._places: Sequence[Place] = ()
        self._kinds: dict[Worker, str] = {}  # of the work that each has done
        self._said: set[str] = set()
        self._ended_by: str | None = None

    def __enter__(self) -> "Pool":
        self._held.enter_context(self._stop.on_signals())
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._ended_by = self.stopped_by or "the end"
        with self._held:
            self._close(0 if error_type is KeyboardInterrupt else None)

    @property
    def stopped_by(self) -> str | None:
        return self._ended_by or self._stop.reason

    def each(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        places: Sequence[Place],
        kinds: Mapping[str, str] | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """Each argument's name with its result or its error, as they come. Those that are stopped are left out.

        Calls of different `kinds` never share a child, and those without one take any.
        """
        if places != self._places:
            self._close()
            self._places = places
        calls = enumerate(arguments.items(), 1)
        waiting = deque((order, name, argument, (kinds or {}).get(name)) for order, (name, argument) in calls)
        results = queue.SimpleQueue[tuple[str | None, Any]]()
        threads = [
            threading.Thread(target=self._work, args=(number, place, function, waiting, results), daemon=True)
            for number, place in enumerate(places)
        ]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads) or not results.empty():
            for worker in list(self._workers.values()) if self.stopped_by else ():
                worker.stop()
            with suppress(queue.Empty):
                name, result = results.get(timeout=_SECONDS_BETWEEN_LOOKS)
                if name is None:
                    raise result
                yield name, result

    def _work(
        self, number: int, place: Place, function: Callable[..., Any], waiting: deque, results: queue.SimpleQueue
    ) -> None:
        """One place's thread."""
        while not self.stopped_by:
            try:
                order, name, argument, kind = waiting.popleft()
            except IndexError:
                return
            # By number, since a name would leave no room for its progress bar.
            reporter = _Prefixed(self.reporter, name and f"trial {order}: ", self._said)
            try:
                if name:
                    reporter.note(name)
                results.put((name, self._worker(number, place, kind).call(function, argument, reporter=reporter)))
            except (UserError, RunError) as error:
                if reason := _reason_to_stop(error):
                    self._ended_by = self.stopped_by or reason
                else:
                    results.put((name, error))
            except BaseException as error:  # a fault of this process, such as in the caller's reporter
                results.put((None, error))
                return

    def _worker(self, number: int, place: Place, kind: str | None) -> Worker:
        if (last := self._workers.get(number)) and (last.is_spent or (kind and self._kinds.get(last, kind) != kind)):
            self._workers.pop(number).close()
        worker = self._workers[number] = self._workers.get(number) or start_worker(place)
        if kind:
            self._kinds[worker] = kind
        if self.stopped_by:  # while it started
            worker.stop()
        return worker

    def one(self, function: Callable[..., Any], argument: Any) -> Any:
        """A call that has the whole machine. Its error is raised, and it gives None if it was stopped."""
        result = dict(self.each(function, {"": argument}, [Place()])).get("")
        if isinstance(result, Exception):
            raise result
        return result

    def _close(self, seconds: float | None = None) -> None:
        workers, self._workers = list(self._workers.values()), {}
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.close(seconds)


class ThisProcess(Pool):
    """For trials too short to be worth a process each. An error in one is raised, and so ends them all."""

    def __enter__(self) -> "Pool":
        return self  # training answers signals itself, and at any other time there is nothing to save

    def each(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        places: Sequence[Place],
        kinds: Mapping[str, str] | None = None,
    ) -> Iterator[tuple[str, Any]]:
        try:
            for name, argument in arguments.items():
                if not self.stopped_by:
                    yield name, function(argument, reporter=self.reporter)
        except Stopped as stopped:
            self._ended_by = str(stopped)


def _reason_to_stop(error: Exception) -> str | None:
    if isinstance(error, Ended) and error.signal in STOP_SIGNALS:
        return error.signal
    return str(error) if isinstance(error, Stopped) else None


class _Prefixed(Reporter):
    """Says which trial is speaking, and leaves out what another has said already."""

    def __init__(self, reporter: Reporter, prefix: str, said: set[str]) -> None:
        self._reporter = reporter
        self._prefix = prefix
        self._said = said

    def _say(self, say: Callable[[str], None], message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(self._prefix + message)

    def note(self, message: str) -> None:
        self._say(self._reporter.note, message)

    def warn(self, message: str) -> None:
        self._say(self._reporter.warn, message)

    def task(self, description: str, total: int | None, done: int = 0) -> AbstractContextManager[Advance]:  # type: ignore[override]
        return self._reporter.task(self._prefix + description, total, done)
