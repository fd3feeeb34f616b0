"""Several runs' groups, ranking and probe results, by the code that `compare` uses. A page only formats them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ssmjax.errors import UserError
from ssmjax.runs import groups, probe_results, ranking, reader, scores
from ssmjax.runs.logs import finite_or_none
from ssmjax.runs.ranking import Row
from ssmjax.runs.safe_files import own_file

_ONE_TEXT = "`ssmjax compare RUNS --data TEXT` scores them all on one text."
_REMEDIES = {
    "texts": _ONE_TEXT,
    "cuts": _ONE_TEXT,
    "windows": "`ssmjax compare RUNS --seq-len N` scores them in a common one.",
    "seeds": "`ssmjax sweep --seeds 3` trains three of each.",
}
_OF_A_GROUP = ("group", "seeds", "mean", "scored_on", "at_edge", *ranking.STANDING)
_OF_A_PROBE = ("task", "group", "seeds", "length", "trained_length", "chance", "verdict")
_COSTS = ("parameters", "state_bytes", "training_tokens_per_second", "decoding_tokens_per_second")


def comparison(runs: Mapping[str, Path], by: str | None = None, spell: Callable[[str], str] = str) -> dict[str, Any]:
    """`groups` has each run's, or None for a probe's trial that another rate beat. `spell` may shorten their names."""
    probed, notes = _probe_rows([path for path in runs.values() if own_file(path, probe_results.NAME)])
    others = {name: path for name, path in runs.items() if not own_file(path, probe_results.NAME)}
    rows = [
        scores.stored(path) | facts | {"run": str(path), "finished": reader.outline(path)["state"] == "completed"}
        for path, facts in zip(others.values(), scores.in_groups([*others.items()]), strict=True)
    ]
    _rename([*probed, *rows], spell)
    group_of = {row["run"]: row["group"] for row in [*probed, *rows]}
    if len(others) < len(runs):
        notes += _left_out(len(runs) - len(group_of), "trials of a probe at rates that were not chosen")
        notes += _left_out(len(others), "runs that are not finished trials of a probe")
        rows = []

    terms = _terms([row for row in rows if row["finished"]])
    by = by if by in terms else None
    caveats = ranking.rank(rows, by, lambda row: row["finished"])
    notes += [f"{ranking.CAVEATS[key]} {_REMEDIES.get(key, '')}".rstrip() for key in caveats]
    ranked = groups.by(sorted(rows, key=ranking.order), lambda row: row["group"]).values()
    return {
        "groups": [group_of.get(str(path)) for path in runs.values()],
        "by": by,
        "terms": terms,
        "standings": finite_or_none([_standing(members, spell) for members in ranked]),
        "probes": _accuracies(probed),
        "notes": notes,
    }


def probe_accuracies(run: Path) -> list[Row]:
    """Of one trial. There are none unless it is a probe's and has finished."""
    return _accuracies(_probe_rows([run] if own_file(run, probe_results.NAME) else [])[0])


def _probe_rows(runs: Sequence[Path]) -> tuple[list[Row], list[str]]:
    """With a note for each damaged result, which must not take the others with it."""
    sound = []
    notes = []
    for run in runs:
        try:
            probe_results.read(run)
            sound.append(run)
        except UserError:
            notes.append(f"The {probe_results.NAME} of {run.name} is damaged. Delete it, and run the probe again.")
    rows = probe_results.rows(sound) if sound else []
    if len({row["task"] for row in rows}) > 1:  # or one line would average the losses of different tasks
        rows = [row | {"group": f"{row['task']}: {row['group']}"} for row in rows]
    return rows, notes


def _accuracies(rows: Sequence[Row]) -> list[Row]:
    """A row for each group and length."""
    by_length = sorted(rows, key=lambda row: row["length"])
    firsts = [some[0] for some in groups.by(by_length, lambda row: (row["group"], row["length"])).values()]
    return [
        {key: row.get(key) for key in _OF_A_PROBE}
        | {"accuracy": row["mean"]["accuracy"], "spread": row["spread"]["accuracy"]}
        for row in firsts
    ]


def _rename(rows: Sequence[Row], spell: Callable[[str], str]) -> None:
    """Groups that `spell` makes alike are numbered, so that they stay apart."""
    alike = groups.by(dict.fromkeys(row["group"] for row in rows), spell)
    for row in rows:
        name = spell(row["group"])
        row["group"] = name if len(alike[name]) == 1 else f"{name} ({alike[name].index(row['group']) + 1})"


def _left_out(count: int, what: str) -> list[str]:
    return [f"The accuracies leave out {what}: {count}."] if count else []


def _terms(rows: Sequence[Row]) -> list[str]:
    """Those that the runs can be ranked by. To `ranking`, "loss" is the main score."""
    terms = sorted({term for row in rows for term in row["terms"]} - {"loss"})
    has_bits = any(ranking.value(row, ranking.BITS_PER_BYTE) is not None for row in rows)
    return [*terms, ranking.BITS_PER_BYTE] if has_bits else terms


def _standing(members: Sequence[Row], spell: Callable[[str], str]) -> Row:
    first = next((row for row in members if row["finished"]), members[0])
    term = first["ranked_by"]
    for row in members:
        row["value"] = term and ranking.value(row, term)
    groups.add_statistics(members, ["value", *_COSTS], lambda row: row["finished"])
    return {key: first.get(key) for key in _OF_A_GROUP} | {
        "runs": len(members),
        "score_spread": first["spread"]["value"],
        "higher_is_better": term and ranking.higher_is_better(term),
        "matched": spell(groups.label(first.get("matched", {}))),
        "tuned": spell(groups.label(first.get("tuned", {}))),
    }
