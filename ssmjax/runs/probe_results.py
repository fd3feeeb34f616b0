"""The results that `probe` leaves in its runs, grouped and ranked. It needs no JAX."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ssmjax.errors import UserError
from ssmjax.runs import groups, ranking, reader
from ssmjax.runs.safe_files import own_file
from ssmjax.settings.validation import Count

Row = dict[str, Any]

NAME = "probe.json"
_USUAL_TEST_ROWS = 256  # for results that do not say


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
    parameters: Count | None = None
    state_bytes: int | None = None  # of one row of this length
    test_rows: Count | None = None
    varied: dict[str, Any] = {}
    matched: dict[str, Any] = {}


def read(run: Path) -> list[Row]:
    """A row for each length."""
    try:
        if (path := own_file(run, NAME)) is None:
            raise ValueError("it is no file of this run")
        results = msgspec.json.decode(path.read_bytes(), type=list[_Result])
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
        named = _named({run: traits[run] for run in best}, [results[run][0] for run in best])
        for run, facts in zip(best, named, strict=True):
            found += [{"run": str(run)} | row | facts for row in results[run]]
    add_statistics(found)
    return found


def _named(traits: dict[Path, groups.Traits], firsts: Sequence[Row]) -> list[Row]:
    """Groups go by what the user varied. What a probe adjusted is named only if nothing else tells two apart."""
    varied = [key for row in firsts for key in row["varied"]]
    adjusted = {"model.heads", "data.tokenizer", *(key for row in firsts for key in row["matched"])} - set(varied)
    brief = {run: {key: it for key, it in own.items() if key not in adjusted} for run, own in traits.items()}
    chosen = brief if _count_groups(brief) == _count_groups(traits) else traits
    return groups.group([(str(run), own) for run, own in chosen.items()], always=["model.mixers", *varied])


def _count_groups(traits: dict[Path, groups.Traits]) -> int:
    return len({frozenset((own | {"seed": ""}).items()) for own in traits.values()})


def add_statistics(results: Sequence[Row]) -> None:
    """Give each row its group's mean and spread, and its standing among the groups that took the same test."""
    for members in groups.by(results, lambda row: (row["task"], row["group"], row["length"])).values():
        groups.add_statistics(members, ["accuracy"], lambda row: True)
    for rivals in groups.by(results, taken_test).values():
        scores = [
            {
                "group": row["group"],
                "main_score": "accuracy",
                "terms": {"accuracy": row["accuracy"]},
                "noise": _noise(row),
            }
            for row in rivals
        ]
        ranking.rank(scores)
        for row, score in zip(rivals, scores, strict=True):
            row |= {key: score[key] for key in ranking.STANDING}


def taken_test(row: Row) -> tuple[str, int, str]:
    """The task, the length, and those of the task's settings that differ among the rows."""
    settings: Row = row["settings"] if "settings" in row else row["varied"]
    return row["task"], row["length"], groups.label({key: it for key, it in settings.items() if "objective." in key})


def _noise(row: Row) -> float:
    """The answers of one test row stand or fall together, so it counts as one draw."""
    count = row["test_rows"] or _USUAL_TEST_ROWS
    share = (min(max(row["accuracy"], 0), 1) * count + 2) / (count + 4)  # even a perfect score leaves some doubt
    return math.sqrt(share * (1 - share) / count)
