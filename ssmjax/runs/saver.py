"""Writes checkpoints in the background, one at a time, and makes their failures the run's."""

import copy
import re
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ssmjax.arrays import Params
from ssmjax.config import SaveSettings
from ssmjax.errors import RunError
from ssmjax.runs.logs import Logs
from ssmjax.runs.snapshots import Progress, Snapshots, checkpointer


class Saver:
    def __init__(self, snapshots: Snapshots, logs: Logs, settings: SaveSettings) -> None:
        self._snapshots, self._logs, self._settings = snapshots, logs, settings
        self._worker = ThreadPoolExecutor(1, "save")
        self._pending: Future[None] | None = None

    def start(self, progress: Progress, weights: Params, training_state: dict[str, np.ndarray], prune: bool) -> None:
        """The arrays must be copies that training will not touch."""
        self.wait()
        self._pending = self._worker.submit(self._save, copy.deepcopy(progress), weights, training_state, prune)

    def warm_up(self) -> None:
        """Import Orbax, which is slow, while the caller has something else to wait for."""
        checkpointer()

    def check(self) -> None:
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None and (error := pending.exception()):
            raise write_failure(self._snapshots.folder.parent, error) from error

    def close(self) -> None:
        self._worker.shutdown()

    def _save(self, progress: Progress, weights: Params, training_state: dict[str, np.ndarray], prune: bool) -> None:
        self._logs.sync()
        self._snapshots.save(progress, weights, training_state)
        if prune:
            self._snapshots.prune(self._settings)


def write_failure(run: object, error: BaseException) -> RunError:
    # TensorStore wraps the system's few words in a paragraph.
    known = re.search(r"No space left on device|Disk quota exceeded|File too large|Permission denied", str(error))
    cause = known[0] if known else " ".join(str(error).split())
    return RunError(
        f"Could not write to {run}: {cause}. Earlier checkpoints are intact. "
        "Free some space or mend the folder, then run the same command again."
    )
