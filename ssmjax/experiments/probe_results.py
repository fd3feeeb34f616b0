"""The results that `probe` leaves in its runs, grouped for a table and a figure."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from ssmjax.errors import UserError
from ssmjax.experiments.figures import Curve, Panel
from ssmjax.experiments.tables import Row
from ssmjax.runs import groups, reader
from ssmjax.settings.validation import Count

NAME = "probe.json"


class _Result(msgspec.Struct):
    task: str
    mixers: str
    seed: int
    learning_rate: float
    length: Count
    trained_length: Count
    accuracy: float
    chance: float
    validation_accuracy: float | None = None


def read(run: Path) -> list[Row]:
    """A row for each length."""
    try:
        results = msgspec.json.decode((run / NAME).read_bytes(), type=list[_Result])
        if not results:
            raise ValueError("it is empty")
    except (ValueError, msgspec.DecodeError) as error:
        raise UserError(f"{run / NAME} is damaged ({error}). Delete it, and run the probe again.") from error
    return [msgspec.structs.asdict(it) for it in sorted(results, key=lambda it: it.length)]


def merit(results: Sequence[Row]) -> float:
    """What a seed's best learning rate has the most of."""
    return statistics.fmean(
        row["accuracy"] if row["validation_accuracy"] is None else row["validation_accuracy"] for row in results
    )


def _traits(run: Path, first: Row) -> groups.Traits:
    """Without the rate, of which the best is taken, or the context, which follows from the lengths that are tested."""
    reported = {"model.mixers": first["mixers"], "seed": str(first["seed"]), "seq_len": str(first["trained_length"])}
    stored = reader.traits(run).items()
    return reported | {key: it for key, it in stored if it and key not in ("optimizer.learning_rate", "model.context")}


def rows(runs: Sequence[Path]) -> list[Row]:
    """A row for each length of each seed's best learning rate."""
    results = {run: read(run) for run in runs}
    traits = {run: _traits(run, results[run][0]) for run in runs}
    found: list[Row] = []
    for same_task in groups.by(results, lambda run: results[run][0]["task"]).values():
        rivals = groups.by(same_task, lambda run: frozenset(traits[run].items())).values()
        best = [max(some, key=lambda run: merit(results[run])) for some in rivals]
        named = groups.group([(str(run), traits[run]) for run in best], always=["model.mixers"])
        for run, facts in zip(best, named, strict=True):
            found += [{"run": str(run)} | row | facts for row in results[run]]
    for members in groups.by(found, lambda row: (row["task"], row["group"], row["length"])).values():
        groups.add_statistics(members, ["accuracy"], lambda row: True)
    return found


def _curves(group: Sequence[Row]) -> list[Curve]:
    lengths = sorted({row["length"] for row in group})
    seeds = ({row["length"]: row["accuracy"] for row in run} for run in groups.by(group, lambda it: it["run"]).values())
    return [Curve(np.array(lengths), np.ma.masked_invalid([it.get(n, np.nan) for n in lengths])) for it in seeds]


def panels(results: Sequence[Row]) -> list[Panel]:
    found = []
    for task, some in groups.by(results, lambda row: row["task"]).items():
        curves = {name: _curves(members) for name, members in groups.by(some, lambda row: row["group"]).items()}
        levels = {"chance": some[0]["chance"]} if len({row["chance"] for row in some}) == 1 else {}
        trained = tuple({row["trained_length"] for row in some})
        found.append(Panel("Length (tokens)", "Accuracy", curves, task, levels, trained, (-0.03, 1.03)))
    return found
