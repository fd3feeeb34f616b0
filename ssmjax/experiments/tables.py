"""The rows that `sweep` and `compare` return: their statistics, their tables of groups, and their form as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ssmjax.reporting import Reporter
from ssmjax.runs import groups, ranking
from ssmjax.runs.logs import finite_or_none

Row = dict[str, Any]

_COSTS = {  # the key, heading and format of each
    "parameters": ("parameters", ",.0f"),
    "state_bytes": ("state bytes", ",.0f"),
    "training_tokens_per_second": ("training tokens/s", ",.0f"),
    "decoding_tokens_per_second": ("decoding tokens/s", ",.0f"),
    "seconds": ("seconds", ",.1f"),
}
SCORES = ("bits_per_byte", "loss", "tokens", *_COSTS)
_RECALL = "recall_slice"  # the one term that has a column without being asked for
_STANDING_HEADINGS = ["difference", f"{ranking.CONFIDENCE:.0%} interval", "verdict"]
_NUMBER = re.compile(r"-?[0-9.]+(e[-+]?[0-9]+)?")


class Table(NamedTuple):
    """Text to print or to typeset."""

    title: str
    lines: list[Sequence[str]]  # the first has the headings
    alignments: str  # "<" or ">" for each column


def add_statistics(rows: Iterable[Row], has_finished: Callable[[Row], bool], by: str | None = None) -> list[str]:
    """Give each row its group's statistics and standing. Returns the keys of `ranking.CAVEATS` that apply."""
    rows = list(rows)
    caveats = ranking.rank(rows, by, lambda row: has_finished(row) and "terms" in row)
    terms = [term for row in rows for term in row.get("terms", ()) if term in (_RECALL, by)]
    terms = [term for term in dict.fromkeys(terms) if term not in SCORES]
    for row in rows:
        row |= {term: row.get("terms", {}).get(term) for term in terms}
    for members in groups.by(rows, lambda row: row["group"]).values():
        groups.add_statistics(members, [*SCORES, *terms], has_finished)
    return caveats


def explain(caveats: Iterable[str], remedies: Mapping[str, str], reporter: Reporter) -> None:
    for name in caveats:
        tell = reporter.note if name == "seeds" else reporter.warn
        tell(f"{ranking.CAVEATS[name]} {remedies.get(name, '')}".rstrip())


def of_groups(rows: Sequence[Row]) -> list[Table]:
    """A table of scores for each league, best first, then one of what the groups cost, and one of any students."""
    members = groups.by(sorted(rows, key=ranking.order), lambda row: row["group"]).values()
    # A row that has not finished knows less about its group.
    firsts = [max(some, key=lambda row: row.get("loss") is not None) | {"runs": len(some)} for some in members]
    leagues = groups.by(firsts, lambda row: row["league"])
    unranked = leagues.pop(None, [])
    *earlier, last = [*leagues.values()] or [[]]
    found = [*map(_of_scores, [*earlier, last + unranked]), _of_costs(firsts)]
    students = [row for some in members for row in some if "beside_teacher" in row]
    return [*found, _of_students(students)] if students else found


def _of_scores(rows: Sequence[Row]) -> Table:
    first = rows[0]
    terms = [key for key in first["mean"] if key not in SCORES and any(row["mean"][key] is not None for row in rows)]
    has_rivals = first["verdict"] is not None
    headings = ["group", "seeds", "bits/byte", "loss", *terms]
    lines: list[Sequence[str]] = [headings + _STANDING_HEADINGS * has_rivals]
    for row in rows:
        seeds = str(row["seeds"]) if row["seeds"] == row["runs"] else f"{row['seeds']} of {row['runs']}"
        scores = [statistic(row, key, ".4f") for key in ("bits_per_byte", "loss", *terms)]
        lines.append([row["group"], seeds, *scores] + _standing(row) * has_rivals)
    return Table(_title(first), lines, "<" + ">" * (len(headings) - 1) + ">><" * has_rivals)


def _title(row: Row) -> str:
    if not (term := row["ranked_by"]):
        return ""
    direction = "higher" if ranking.higher_is_better(term) else "lower"
    name = {ranking.BITS_PER_BYTE: "bits per byte", row["main_score"]: f"loss ({term})", "loss": "loss"}.get(term, term)
    data = {"test": "the test text", "data": "the given text"}.get(row.get("scored_on", ""), "validation data")
    return f"Ranked by {name} on {data}; {direction} is better"


def _standing(row: Row) -> list[str]:
    difference = "-" if row["rank"] in (None, 1) else f"{row['difference']:+.4f}"
    interval = (
        "-" if row["difference_low"] is None else f"{row['difference_low']:+.4f} to {row['difference_high']:+.4f}"
    )
    return [difference, interval, row["verdict"] or "not ranked"]


def _of_costs(rows: Sequence[Row]) -> Table:
    adjusted = [key for key in ("matched", "tuned") if any(row.get(key) for row in rows)]
    lines: list[Sequence[str]] = [["group", *(heading for heading, _ in _COSTS.values()), *adjusted]]
    for row in rows:
        means = [_number(row["mean"][key], form) for key, (_, form) in _COSTS.items()]
        lines.append([row["group"], *means, *(_adjustment(row, key) for key in adjusted)])
    return Table("", lines, "<" + ">" * len(_COSTS) + "<" * len(adjusted))


def _of_students(rows: Sequence[Row]) -> Table:
    """A loss hides lost recall, and says nothing of what an untrained window would do. A group's seeds are pooled."""
    lengths = sorted({length for row in rows for length in row["beside_teacher"]["student"]["needles"]}, key=int)
    lines: list[Sequence[str]] = [("group", "model", "KL", *(f"needles at {int(length):,}" for length in lengths))]
    for name, members in groups.by(rows, lambda row: row["group"]).items():
        for model in ("teacher", "student", "untrained_window"):
            own = [row["beside_teacher"][model] for row in members]
            kls = [it["kl"] for it in own]
            needles = [[it["needles"][length] for it in own if length in it["needles"]] for length in lengths]
            counts = (f"{sum(n['found'] for n in it)} of {sum(n['of'] for n in it)}" if it else "-" for it in needles)
            kl = _number(None if None in kls else sum(kls) / len(kls), ".4f")
            lines.append((name if model == "teacher" else "", model.replace("_", " "), kl, *counts))
    return Table("Beside the teacher", lines, "<<" + ">" * (len(lines[0]) - 2))


def _adjustment(row: Row, key: str) -> str:
    text = groups.label(row.get(key) or {}) or "-"
    return f"{text} (at the edge)" if key == "tuned" and row.get("at_edge") else text


def of_probes(rows: Sequence[Row]) -> list[Table]:
    """For each task, a table of the accuracy at each length, and one that ranks the groups at the longest."""
    found = []
    for task, of_task in groups.by(rows, lambda row: row["task"]).items():
        found.append(_of_accuracies(task, of_task))
        longest = max(row["length"] for row in of_task)
        if ranked := [row for row in of_task if row["length"] == longest and row.get("verdict")]:
            found.append(_of_probe_standings(longest, ranked))
    return found


def _of_accuracies(task: str, rows: Sequence[Row]) -> Table:
    lengths = sorted({row["length"] for row in rows})
    lines: list[Sequence[str]] = [("group", "seeds", "trained at", *(f"at {it:,}" for it in lengths), "chance")]
    for name, members in groups.by(rows, lambda row: row["group"]).items():
        first = members[0]
        cells = {row["length"]: statistic(row, "accuracy", ".3f") for row in members}
        labels = (name, str(first["seeds"]), f"{first['trained_length']:,}")
        lines.append((*labels, *(cells.get(it, "-") for it in lengths), f"{first['chance']:.3f}"))
    return Table(f"Accuracy on {task} by length", lines, "<" + ">" * (len(lines[0]) - 1))


def _of_probe_standings(length: int, rows: Sequence[Row]) -> Table:
    lines: list[Sequence[str]] = [("group", "parameters", "state bytes", *_STANDING_HEADINGS)]
    for name, (row, *_) in groups.by(sorted(rows, key=ranking.order), lambda row: row["group"]).items():
        sizes = (_number(row.get(key), ",") for key in ("parameters", "state_bytes"))
        lines.append((name, *sizes, *_standing(row)))
    return Table(f"Ranked by accuracy at {length:,}; higher is better", lines, "<>>>><")


def statistic(row: Mapping[str, Any], key: str, form: str) -> str:
    """The group's mean, with its spread if it has one."""
    mean = _number(row["mean"][key], form)
    spread = row["spread"][key]
    return mean if spread is None else f"{mean} ± {spread:{form}}"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A setting gets a column under its own name, and a statistic one such as `loss_mean`."""
    flat = []
    for row in finite_or_none(rows):
        scores = {f"{key}_{kind}": row[kind][key] for key in row["mean"] for kind in ("mean", "spread")}
        plain = {key: value for key, value in row.items() if not isinstance(value, dict)}
        given = row.get("matched", {}) | row.get("tuned", {}) | row["settings"]
        settings = {f"settings.{key}" if key in plain else key: value for key, value in given.items()}
        flat.append(plain | scores | settings)
    columns, text = list(dict.fromkeys(key for row in flat for key in row)), io.StringIO()
    lines = [columns, *([row.get(key) for key in columns] for row in flat)]
    csv.writer(text).writerows(map(_as_text, line) for line in lines)
    return text.getvalue().encode(errors="backslashreplace")


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take some names for formulas, even in quotes. An apostrophe keeps them text."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
