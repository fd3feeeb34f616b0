"""The one rule by which `sweep`, `probe`, `compare` and the dashboard rank groups of runs. It needs no JAX.

A run is a row with its `group`, the values of its `terms`, and the name of the one that is its `main_score`. It may
also say what it was scored on, as those of `runs.scores` do: `held_out`, `tokenizer`, `bytes_per_token` and `seq_len`.
"""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ssmjax.errors import unknown
from ssmjax.runs import groups

Row = dict[str, Any]

CONFIDENCE = 0.95
NEXT_TOKEN = "next_token"
BITS_PER_BYTE = "bits_per_byte"
STANDING = ("league", "rank", "ranked_by", "score", "difference", "difference_low", "difference_high", "verdict")
# Why a ranking says less than it might. Each command adds a remedy of its own.
CAVEATS = {
    "terms": "These runs' objectives have different main scores, so they are ranked apart.",
    "texts": "These runs hold out different text, so they are ranked apart.",
    "cuts": "These runs' held-out texts are cut at slightly different places, which can move a score a little.",
    "tokenizers": "These runs' tokenizers differ, and this score has no bits per byte, so they are ranked apart.",
    "windows": "These runs were scored in windows of different lengths.",
    "missing": "A group is not ranked if one of its runs diverged, or lacks a finite value of the score.",
    "seeds": "One seed does not show how much a score varies by chance, so its difference is undecided.",
}
_OF_CHOICES = ("accuracy", "log_loss")  # these count answers, whatever tokens spell them
_NEARLY = 0.05  # of a text's length
_ROUNDING = 1e-3  # of a score: two runs that only add their numbers in another order can end this far apart


class _Group(NamedTuple):
    rows: list[Row]  # those that count
    term: str
    values: list[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)


def main_term(declared: str | None, reported: Collection[str]) -> str:
    """The term that an objective `declared` as its main score or, if it `reported` no such term, what it minimises."""
    declared = declared or NEXT_TOKEN
    return "loss" if declared not in reported and "loss" in reported else declared


def higher_is_better(term: str) -> bool:
    return "accuracy" in term or "agreement" in term


def rank(rows: Sequence[Row], by: str | None = None, counts: Callable[[Row], bool] = bool) -> list[str]:
    """Give each row its group's `STANDING`, from the rows for which `counts` holds. Returns keys of `CAVEATS`.

    Groups whose scores compare form a `league`, and are ranked only within it. The `verdict` is "best", "tie", "worse"
    or "undecided". A row's `noise` is the standard error that its test alone gives it, as for an accuracy.
    """
    counted = list(filter(counts, rows))
    check_term(by, counted)
    scored = {name: _scored(members, by) for name, members in groups.by(counted, lambda row: row["group"]).items()}
    diverged = {row["group"] for row in rows if row.get("diverged")}  # the seeds that survived would flatter
    ranked = {name: group for name, group in scored.items() if group and name not in diverged}
    held_out = [group.rows[0].get("held_out") for group in ranked.values()]
    leagues = groups.by(ranked, lambda name: _league(ranked[name], held_out))
    standings: dict[str, Row] = {}
    caveats = {"missing": len(ranked) < len(scored), "windows": False, "cuts": False}
    for number, names in enumerate(leagues.values(), 1):
        league = _in_common_units({name: ranked[name] for name in names})
        standings |= {name: standing | {"league": number} for name, standing in _standings(league).items()}
        is_of_records = (league[names[0]].rows[0].get("held_out") or {}).get("records")  # which are read whole
        caveats["windows"] |= _differ(league, "seq_len") and not is_of_records
        caveats["cuts"] |= _differ(league, "held_out")
    for row in rows:
        row |= dict.fromkeys(STANDING) | standings.get(row["group"], {})

    terms = {term for term, _, _ in leagues}
    texts = {(term, text) for term, text, _ in leagues}
    caveats["terms"] = len(terms) > 1
    caveats["texts"] = len(texts) > len(terms)
    caveats["tokenizers"] = len(leagues) > len(texts)
    caveats["seeds"] = any(it["verdict"] == "undecided" for it in standings.values())
    return [name for name in CAVEATS if caveats[name]]


def check_term(by: str | None, rows: Sequence[Row]) -> None:
    known = dict.fromkeys(term for row in rows for term in row["terms"])
    if any(row.get("bytes_per_token") for row in rows) and NEXT_TOKEN in known:
        known[BITS_PER_BYTE] = None
    if known and by not in (None, "loss", *known):
        raise unknown("term for --by", str(by), known)


def order(row: Mapping[str, Any]) -> tuple[float, float]:
    """Sorts ranked rows by league, with the best group first and the unranked ones last."""
    return row["league"] or math.inf, row["rank"] or math.inf


def value(row: Row, by: str | None) -> float | None:
    """One run's value of a term, if that is finite."""
    found = row["terms"].get(NEXT_TOKEN if by == BITS_PER_BYTE else _term(row, by))
    if found is None or not math.isfinite(found):
        return None
    if by == BITS_PER_BYTE:
        return found / math.log(2) / size if (size := row.get("bytes_per_token")) else None
    return found


def cost(row: Row, by: str | None = None) -> float:
    """A number to minimise, among runs that differ in neither their text nor their tokenizer."""
    if (found := value(row, by)) is None:
        return math.inf
    return -found if higher_is_better(_term(row, by)) else found


def margin(first: Sequence[float], second: Sequence[float], rivals: int, noise: float = 0.0) -> float | None:
    """Half the width of Welch's interval for the difference of two means, widened for every pair among `rivals`.

    The best group is chosen after the fact, so any pair might have been the one that is shown: hence Bonferroni's
    correction for all of them. Runs with the same seed share their batches, which if anything draws their scores
    together, so treating them as independent errs towards a tie.
    """
    from scipy.special import stdtrit  # JAX brings SciPy, whose import is too slow for every command

    fewest = min(len(first), len(second))
    if fewest < 2:
        return None
    # The variance of each mean. Seeds that happen to agree, as accuracies often do, are no surer than their test.
    variances = [max(statistics.variance(values), noise**2) / len(values) for values in (first, second)]
    if not (total := sum(variances)):
        return 0.0
    share = variances[0] / total
    freedom = 1 / (share**2 / (len(first) - 1) + (1 - share) ** 2 / (len(second) - 1))
    # Welch's estimate is too bold when a few seeds agree by chance beside a group of many.
    freedom = min(freedom, 2 * (fewest - 1))
    tail = (1 - CONFIDENCE) / 2 / math.comb(rivals, 2)
    return float(stdtrit(freedom, 1 - tail)) * math.sqrt(total)


def _term(row: Row, by: str | None) -> str:
    """A table's `loss` is the main score."""
    return row["main_score"] if by is None or by == "loss" else by


def _scored(rows: list[Row], by: str | None) -> _Group | None:
    """A seed that diverged must not be averaged away, so it leaves its group without a score."""
    values = [found for row in rows if (found := value(row, by)) is not None]
    return _Group(rows, _term(rows[0], by), values) if len(values) == len(rows) else None


def _league(group: _Group, held_out: Sequence[Row | None]) -> tuple[str, int, str | None]:
    """Equal for groups whose scores compare. `held_out` has every group's text."""
    row = group.rows[0]
    has_bits = group.term in (NEXT_TOKEN, BITS_PER_BYTE) and row.get("bytes_per_token")
    term = f"loss of {row.get('objective')}" if group.term == "loss" else group.term
    text = next(place for place, it in enumerate(held_out) if _is_same_text(it, row.get("held_out")))
    return term, text, None if has_bits or group.term in _OF_CHOICES else row.get("tokenizer")


def _is_same_text(first: Row | None, second: Row | None) -> bool:
    """A share of one text's tokens is held out, so each tokenizer cuts it in a place of its own."""
    if not (first and second):
        return first == second
    return first["ending"] == second["ending"] and math.isclose(first["length"], second["length"], rel_tol=_NEARLY)


def _differ(league: dict[str, _Group], key: str) -> bool:
    first, *others = (group.rows[0].get(key) for group in league.values())
    return any(it != first for it in others)


def _in_common_units(league: dict[str, _Group]) -> dict[str, _Group]:
    if next(iter(league.values())).term != NEXT_TOKEN or not _differ(league, "tokenizer"):
        return league
    return {name: _scored(group.rows, BITS_PER_BYTE) or group for name, group in league.items()}


def _standings(league: dict[str, _Group]) -> dict[str, Row]:
    term = next(iter(league.values())).term
    first, *others = sorted(sorted(league), key=lambda name: league[name].mean, reverse=higher_is_better(term))
    found = {name: _against(league[name], league[first], len(league)) for name in others}
    # The first is called the best only if it beats every other.
    verdicts = {it["verdict"] for it in found.values()}
    shared = next((it for it in ("tie", "undecided") if it in verdicts), "best")
    found = {first: {"difference": 0.0, "verdict": shared if others else None}} | found
    return {
        name: standing | {"rank": place, "ranked_by": term, "score": league[name].mean}
        for place, (name, standing) in enumerate(found.items(), 1)
    }


def _against(group: _Group, best: _Group, rivals: int) -> Row:
    difference = group.mean - best.mean
    noise = max(row.get("noise", 0.0) for row in group.rows + best.rows)
    reach = margin(group.values, best.values, rivals, noise)
    is_tie = abs(difference) <= max(reach or 0.0, _ROUNDING * abs(best.mean))
    if reach is None:
        return {"difference": difference, "verdict": "tie" if is_tie else "undecided"}
    interval = {"difference_low": difference - reach, "difference_high": difference + reach}
    return {"difference": difference, **interval, "verdict": "tie" if is_tie else "worse"}
