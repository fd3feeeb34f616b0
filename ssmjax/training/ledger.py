"""`budget.json`: how much of its budget a run has spent. A budget run without it keeps the steps that it has."""

from pathlib import Path
from typing import Any

import msgspec

from ssmjax.errors import UserError
from ssmjax.files import write_atomically
from ssmjax.runs.snapshots import Progress
from ssmjax.settings.validation import Natural, NonNegative

NAME = "budget.json"


class Ledger(msgspec.Struct):
    planned_for: NonNegative = 0.0  # the budget, in seconds, that the steps were fitted to
    steps: Natural = 0  # of all stages, when this was written
    seconds: NonNegative = 0.0  # spent by then
    pace: NonNegative = 0.0  # seconds a step

    @classmethod
    def read(cls, run: Path) -> "Ledger | None":
        try:
            return msgspec.json.decode((run / NAME).read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise UserError(f"{run / NAME} is damaged ({error}). Delete it, and the run keeps its steps.") from error

    def write(self, run: Path) -> None:
        write_atomically(run / NAME, msgspec.json.encode(self))

    def move_to(self, progress: Progress) -> None:
        """After a kill, the checkpoint is of another step than the ledger. Work that was lost is not counted."""
        steps = total(progress, "steps")
        self.seconds = max(0.0, self.seconds + (steps - self.steps) * self.pace)
        self.steps = steps


def total(progress: Progress, name: str) -> Any:
    return sum(stage[name] for stage in progress.stages.values())
