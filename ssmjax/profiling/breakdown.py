"""Divides a step's wall time among its phases, waiting for data, and the idle rest."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from ssmjax.profiling.events import Event
from ssmjax.profiling.phases import Direction, Phase
from ssmjax.profiling.program import Program
from ssmjax.profiling.timeline import timeline


def break_down(
    events: Sequence[Event], program: Program, steps: int, seconds: float, data_seconds: float
) -> dict[str, Any]:
    """`seconds` and `data_seconds` are those of all `steps`. The result describes one."""
    phases = {operation: program.phase(operation) for operation in {event.operation for event in events}}
    spent = _wall_time(events, phases)
    busy = sum(spent.values())
    seconds = max(seconds, busy)  # the host's clock is not the device's
    data = min(data_seconds, seconds - busy)  # a wait costs nothing while the device still has work
    totals = {
        direction: sum(time for phase, time in spent.items() if phase.direction == direction)
        for direction in get_args(Direction)
    }
    totals |= {"data": data, "sync": seconds - busy - data}
    return {
        "steps": steps,
        "step_seconds": seconds / steps,
        "busy_seconds": busy / steps,
        "utilisation": busy / seconds,
        "operations": round(len(events) / steps),
        "shares": {name: time / seconds for name, time in totals.items()},
        "backward_over_forward": totals["backward"] / totals["forward"] if totals["forward"] else None,
        "phases": [
            {"name": phase.name, "direction": phase.direction, "seconds": time / steps, "share": time / seconds}
            for phase, time in sorted(spent.items(), key=lambda item: item[1], reverse=True)
        ],
        "timeline": timeline(events, phases, steps),
    }


def _wall_time(events: Sequence[Event], phases: Mapping[str, Phase]) -> dict[Phase, float]:
    """Operations that run at once split that time equally, so the total is the time when any was running."""
    edges = [(event.start, 1, phases[event.operation]) for event in events]
    edges += [(event.end, -1, phases[event.operation]) for event in events]
    spent: dict[Phase, float] = defaultdict(float)
    running: Counter[Phase] = Counter()
    before = 0.0
    for now, change, changed in sorted(edges):
        if now > before:
            total = running.total()
            for phase, count in running.items():
                spent[phase] += (now - before) * count / total
        running[changed] += change
        if not running[changed]:
            del running[changed]
        before = now
    return spent
