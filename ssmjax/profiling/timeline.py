"""One step's operations, laid out in lanes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ssmjax.profiling.events import Event
from ssmjax.profiling.phases import Phase

LONGEST = 2000  # entries


def timeline(events: Sequence[Event], phases: Mapping[str, Phase], steps: int) -> list[dict[str, Any]]:
    """The step of median length. Operations that overlap get different lanes; `events` are in order."""
    start, end = _median_step(events, steps)
    lanes: list[list[Event]] = []
    for event in (event for event in events if start <= event.start < end):
        free = next((lane for lane in lanes if lane[-1].end <= event.start), None)
        if free is None:
            lanes.append(free := [])
        free.append(event)
    crowded = sum(map(len, lanes)) > LONGEST
    entries: list[dict[str, Any]] = [
        {
            "name": run[0].operation + (f" and {len(run) - 1:,} more" if len(run) > 1 else ""),
            "phase": phases[run[0].operation].name,
            "direction": phases[run[0].operation].direction,
            "lane": number,
            "start": round(run[0].start - start, 9),
            "seconds": round(run[-1].end - run[0].start, 9),
        }
        for number, lane in enumerate(lanes)
        for run in (_runs(lane, phases, (end - start) / LONGEST) if crowded else [[event] for event in lane])
    ]
    longest = sorted(entries, key=lambda entry: entry["seconds"], reverse=True)[:LONGEST]
    return sorted(longest, key=lambda entry: entry["start"])


def _median_step(events: Sequence[Event], steps: int) -> tuple[float, float]:
    """A call may hold many steps, so they are told apart by counting: every step runs an operation equally often."""
    by_operation = defaultdict(list)
    for event in events:
        by_operation[event.operation].append(event)
    regular = [(each, len(each) // steps) for each in by_operation.values() if len(each) % steps == 0]
    if not regular:  # the profiler dropped events
        return events[0].start, events[0].start + (max(event.end for event in events) - events[0].start) / steps
    spans = [
        (
            min(each[step * count].start for each, count in regular),
            max(each[(step + 1) * count - 1].end for each, count in regular),
        )
        for step in range(steps)
    ]
    return sorted(spans, key=lambda span: span[1] - span[0])[(steps - 1) // 2]


def _runs(lane: Sequence[Event], phases: Mapping[str, Phase], gap: float) -> list[list[Event]]:
    """Neighbours of one phase, with no pause between them that would show."""
    runs = [[lane[0]]]
    for event in lane[1:]:
        last = runs[-1][-1]
        if phases[event.operation] == phases[last.operation] and event.start - last.end <= gap:
            runs[-1].append(event)
        else:
            runs.append([event])
    return runs
