"""`trial.json`: the part that a run plays in its sweep. It needs no JAX."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from ssmjax.files import write_atomically
from ssmjax.runs.safe_files import conform, read_object

NAME = "trial.json"


class TrialRecord(msgspec.Struct, frozen=True):
    group: str  # its label, without what was matched or tuned
    role: Literal["search", "final"] = "final"  # tables leave out a search's trials, unless it has chosen them
    own: dict[str, Any] = {}  # the settings that only this model was given
    matched: dict[str, Any] = {}  # the size that was adjusted, and its value
    tuned: dict[str, Any] = {}
    at_edge: bool = False  # the search ended before the tuned value had a worse neighbour on each side
    diverged: bool = False  # which leaves its group unranked
    test: dict[str, Any] | None = None  # what `evaluate` returned for the test text
    test_digest: str | None = None  # of that text
    test_snapshot: str | None = None  # the checkpoint that was scored, as `reader.newest_snapshot` names it

    def write(self, run: Path) -> None:
        write_atomically(run / NAME, msgspec.json.encode(self) + b"\n")


def read(run: Path) -> TrialRecord | None:
    return conform(read_object(run, NAME), TrialRecord, None)
