"""A probe's figures: accuracy against length, or against the state's bytes."""

from collections.abc import Sequence

import numpy as np

from ssmjax.errors import UserError
from ssmjax.experiments.figures import Curve, Panel
from ssmjax.runs import groups
from ssmjax.runs.probe_results import Row, taken_test

KINDS = ("length", "state")
_ACCURACY_LIMITS = (-0.03, 1.03)


def panels(results: Sequence[Row], figure: str = "length") -> list[Panel]:
    """`figure` is one of `KINDS`."""
    tasks = groups.by(results, lambda row: row["task"]).values()
    if figure == "length":
        return [_by_length(some) for some in tasks]
    if not all(row["state_bytes"] is not None for row in results):
        raise UserError("Some of these trials did not record their state's size. Draw them with --figure length.")
    return [_by_state(same) for some in tasks for _, same in sorted(groups.by(some, taken_test).items())]


def _by_length(results: Sequence[Row]) -> Panel:
    members = groups.by(results, lambda row: row["group"])
    curves = {name: _curves(some, "length", "run") for name, some in members.items()}
    trained = tuple({row["trained_length"] for row in results})
    return Panel("Length (tokens)", "Accuracy", curves, results[0]["task"], _chance(results), trained, _ACCURACY_LIMITS)


def _by_state(results: Sequence[Row]) -> Panel:
    """Of one test. A line joins a mixer's sizes, and settings that leave its state as it is get lines of their own."""
    curves: dict[str, list[Curve]] = {}
    for mixers, some in groups.by(results, lambda row: row["mixers"]).items():
        members = groups.by(some, lambda row: row["group"])
        is_one_line = len(members) == len({row["state_bytes"] for row in some}) > 1
        lines = {",".join(it.rpartition(":")[2] for it in mixers.split(",")): some} if is_one_line else members
        curves |= {mixers if name in curves else name: _curves(it, "state_bytes", "seed") for name, it in lines.items()}
    task, length, options = taken_test(results[0])
    title = ", ".join(filter(None, [f"{task} at length {length:,}", options]))
    return Panel(
        "State (bytes)", "Accuracy", curves, title, _chance(results), y_limits=_ACCURACY_LIMITS, x_doubles=True
    )


def _curves(results: Sequence[Row], x: str, seed: str) -> list[Curve]:
    """`x` and `seed` are keys of a row: where it lies, and which curve it belongs to."""
    places = sorted({row[x] for row in results})
    seeds = ({row[x]: row["accuracy"] for row in own} for own in groups.by(results, lambda row: row[seed]).values())
    return [Curve(np.array(places), np.ma.masked_invalid([it.get(n, np.nan) for n in places])) for it in seeds]


def _chance(results: Sequence[Row]) -> dict[str, float]:
    return {"chance": results[0]["chance"]} if len({row["chance"] for row in results}) == 1 else {}
