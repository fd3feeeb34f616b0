"""Everything that training writes: the logs, and checkpoints in the background, one at a time."""

import copy
import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ssmjax.arrays import Params
from ssmjax.config import SaveSettings
from ssmjax.errors import RunError
from ssmjax.runs.logs import Logs
from ssmjax.runs.snapshots import Progress, Snapshots, checkpointer


class Recorder:
    """Writes nothing. It stands in for the `Saver` in all processes of a run but the first."""

    def write_step(self, line: dict[str, Any]) -> None: ...

    def write_sample(self, sample: dict[str, Any]) -> None: ...

    def start(self, progress: Progress, weights: Params, training_state: dict[str, np.ndarray], prune: bool) -> None:
        """Begin a checkpoint. The arrays must be copies that training will not touch."""

    def warm_up(self) -> None:
        """Import Orbax, which is slow, while the caller has something else to wait for."""

    def check(self) -> None:
        """Raise the failure of a checkpoint, if there has been one."""

    def wait(self) -> None:
        """The same, once the checkpoint under way has ended."""

    def close(self) -> None: ...


class Saver(Recorder):
    def __init__(self, snapshots: Snapshots, progress: Progress, settings: SaveSettings) -> None:
        self._snapshots, self._settings = snapshots, settings
        self._logs = Logs(snapshots.folder.parent, progress.metrics_lines, progress.sample_lines)
        self._worker = ThreadPoolExecutor(1, "save")
        self._pending: Future[None] | None = None

    def write_step(self, line: dict[str, Any]) -> None:
        self._logs.write_step(line)

    def write_sample(self, sample: dict[str, Any]) -> None:
        self._logs.write_sample(sample)

    def start(self, progress: Progress, weights: Params, training_state: dict[str, np.ndarray], prune: bool) -> None:
        self.wait()
        progress = copy.deepcopy(progress)
        progress.metrics_lines, progress.sample_lines = self._logs.flush()
        self._pending = self._worker.submit(self._save, progress, weights, training_state, prune)

    def warm_up(self) -> None:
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
        self._logs.close()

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
