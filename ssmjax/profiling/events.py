"""The operations that one program ran on one device, from the planes of a `jax.profiler.ProfileData`."""

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ssmjax.profiling.program import Program

_ACCELERATOR = re.compile(r"/device:(GPU|TPU):\d+")


class Event(NamedTuple):
    start: float  # in seconds
    end: float
    operation: str


def read_events(planes: Iterable[Any], program: Program) -> list[Event]:
    """In order of their start. Devices share a step equally, so the first that took part stands for all."""
    by_name = {plane.name: plane for plane in planes}
    accelerators = sorted(filter(_ACCELERATOR.fullmatch, by_name))
    # An accelerator's host also has events for operations, but those only time their launch.
    for name in accelerators or by_name.keys() & {"/host:CPU"}:
        read = _on_a_gpu if "GPU" in name else _on_a_tpu if "TPU" in name else _on_a_cpu
        if events := sorted(read(by_name[name], program)):
            traced = {event.operation for event in events}
            enclosing = {operation for operation in traced if program.encloses(operation, traced)}
            return [event for event in events if event.operation not in enclosing]
    return []


def _on_a_cpu(plane: Any, program: Program) -> Iterator[Event]:
    begun, ends = [], {}
    for line in plane.lines:
        for event in line.events:
            if event.name.startswith("Thread"):  # most of a trace: the thread pool's own bookkeeping
                continue
            details = dict(event.stats)
            if details.get("hlo_module") == program.module and "hlo_op" in details:
                begun.append((_timed(event, details["hlo_op"]), details.get("_p"), details.get("device_ordinal", 0)))
            elif event.name.startswith("end: ") and "_c" in details:
                ends[details["_c"]] = event.start_ns / 1e9
    first = min((device for _, _, device in begun), default=0)
    # An operation that is shared out among threads outlasts its event. Whichever thread ends it leaves a mark,
    # whose `_c` (consumer) is the event's `_p` (producer).
    marked = sorted((event, ends.get(link, 0)) for event, link, device in begun if device == first)
    limits = _latest_ends([event for event, _ in marked], program)
    for (event, mark), limit in zip(marked, limits, strict=True):
        yield event._replace(end=max(event.end, min(mark, limit)))


def _latest_ends(events: list[Event], program: Program) -> Iterator[float]:
    """A thread may run what follows an operation before it marks its end, so a mark can be far too late.

    An operation is over once anything that reads its result has started, or the next round of its loop.
    """
    starts: dict[str, list[float]] = defaultdict(list)
    rounds: dict[tuple[str | None, int], float] = {}
    for event in events:
        rounds.setdefault((program.computation(event.operation), len(starts[event.operation])), event.start)
        starts[event.operation].append(event.start)
    readers = {operation: program.waiting_for(operation, starts) for operation in starts}
    for event in events:
        number = bisect.bisect_right(starts[event.operation], event.start)
        limit = rounds.get((program.computation(event.operation), number), math.inf)
        for later in (starts[reader] for reader in readers[event.operation]):
            if (place := bisect.bisect_right(later, event.start)) < len(later):
                limit = min(limit, later[place])
        yield limit


def _on_a_gpu(plane: Any, program: Program) -> Iterator[Event]:
    for line in (line for line in plane.lines if line.name.startswith("Stream")):  # other lines repeat these
        for event in line.events:
            details = dict(event.stats)
            if details.get("hlo_module") == program.module:
                operation = details.get("hlo_op", event.name)
                if operation.startswith("command_buffer"):  # a CUDA graph, whose kernels all carry its name
                    operation = program.of_kernel(event.name) or event.name
                yield _timed(event, operation)


def _on_a_tpu(plane: Any, program: Program) -> Iterator[Event]:
    """Programs, named like `jit_step(123)`, have a line of their own. An operation's name may be its whole text."""
    lines = {line.name: line.events for line in plane.lines}
    calls = sorted(_timed(event, event.name.partition("(")[0]) for event in lines.get("XLA Modules", ()))
    starts = [call.start for call in calls]
    for written in lines.get("XLA Ops", ()):
        event = _timed(written, written.name.partition(" = ")[0].lstrip("%"))
        place = bisect.bisect_right(starts, event.start) - 1
        if place >= 0 and calls[place].operation == program.module and event.start <= calls[place].end:
            yield event


def _timed(event: Any, operation: str) -> Event:
    return Event(event.start_ns / 1e9, (event.start_ns + event.duration_ns) / 1e9, operation)
