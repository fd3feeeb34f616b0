"""What the page of a folder of runs shows, as JSON values. The dashboard and the report share it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ssmjax.pages.comparison import comparison
from ssmjax.pages.run_view import RunView
from ssmjax.pages.speed import stage_speed
from ssmjax.runs import probe_results, scores, trial_record
from ssmjax.runs.reader import outline, runs_in
from ssmjax.runs.safe_files import modified_at, own_file

_SCORES = (probe_results.NAME, trial_record.NAME, scores.MEASURED)
_BUCKETS = 250  # fewer than in one run's report, because a sweep has dozens of runs


def named_runs(folder: Path) -> dict[str, Path]:
    return {run.relative_to(folder).as_posix(): run for run in runs_in(folder)}


def listing(run: Path) -> dict[str, Any] | None:
    """A run's line of the list. `scored_at` tells a page when to ask for the ranking again."""
    try:
        found = outline(run)
        return found | {
            "tokens_per_second": stage_speed(run, found),
            "is_trial": any(own_file(run, name) for name in (probe_results.NAME, trial_record.NAME)),
            "is_of_a_search": scores.is_of_a_search(run),
            "scored_at": [modified_at(run, name) for name in _SCORES],
        }
    except OSError:  # one run that is being deleted must not take the list with it
        return None


def folder_contents(folder: Path, make_private: Callable[[Any], Any]) -> dict[str, Any]:
    """All that a page needs without a server, which includes the ranking by each term."""
    found = {name: run for name, run in named_runs(folder).items() if listing(run)}
    runs = {name: run for name, run in found.items() if not scores.is_of_a_search(run)} or found
    main = comparison(runs, None, make_private)
    return {
        "name": folder.resolve().name,
        "taken_at": time.time(),
        "runs": [
            {"name": name} | make_private({"outline": listing(run), "contents": RunView(run).contents(_BUCKETS)})
            for name, run in runs.items()
        ],
        "comparisons": [main, *(comparison(runs, by, make_private) for by in main["terms"])],
    }
