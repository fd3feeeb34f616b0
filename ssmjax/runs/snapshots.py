"""Checkpoints. The folder is `snapshots` because Jupyter cannot open one named `checkpoints`.

Each is written under a temporary name and renamed when whole, and lists a checksum for each of its files.
"""

import dataclasses
import json
import re
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax import arrays
from ssmjax.config import SaveSettings
from ssmjax.errors import UserError, unknown
from ssmjax.files import sync
from ssmjax.reporting import Reporter
from ssmjax.runs.logs import finite_or_none
from ssmjax.validation import Count

_RECORD = "progress.json"
_NAME = re.compile(r"(\d+)-\w+-(\d+)")


@dataclass
class Progress:
    """How far a run has come. Position 0 is before the first stage."""

    position: int = 0
    stage: str = "start"
    step: int = 0
    val_loss: float | None = None  # of exactly these weights, if they were evaluated
    metrics_lines: int = 0
    sample_lines: int = 0
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)  # the totals and scores of each so far
    part_steps: dict[str, int] = field(default_factory=dict)  # how many steps each part has been trained for
    window: Count | None = None  # the seq_len of weights that have left their stages behind, in an export or import


@dataclass(frozen=True)
class Snapshot:
    path: Path
    progress: Progress

    def weights(self) -> arrays.Params:
        return arrays.unflatten(checkpointer().restore(self.path.absolute() / "weights"))

    def training_state(self) -> dict[str, np.ndarray]:
        return checkpointer().restore(self.path.absolute() / "training")


class Snapshots:
    def __init__(self, run: Path) -> None:
        self.folder = run / "snapshots"

    def paths(self) -> list[Path]:
        """Newest first."""
        matches = {path: _NAME.fullmatch(path.name) for path in self.folder.glob("*")}
        places = {path: (int(match[1]), int(match[2])) for path, match in matches.items() if match}
        return sorted(places, key=places.__getitem__, reverse=True)

    def save(self, progress: Progress, weights: arrays.Params, training_state: dict[str, np.ndarray]) -> None:
        partial = self.folder.absolute() / "partial"
        shutil.rmtree(partial, ignore_errors=True)  # what a killed save left
        try:
            partial.mkdir(parents=True)
            for name, tree in (("weights", arrays.flatten(weights)), ("training", training_state)):
                if tree:
                    checkpointer().save(partial / name, tree)
            files = [path for path in partial.rglob("*") if path.is_file()]
            checksums = {path.relative_to(partial).as_posix(): _checksum(path) for path in files}
            record = {**finite_or_none(dataclasses.asdict(progress)), "checksums": checksums}
            (partial / _RECORD).write_text(json.dumps(record, indent=2))
            for path in [*partial.rglob("*"), partial]:
                sync(path)
            partial.rename(self.folder / f"{progress.position}-{progress.stage}-{progress.step:07d}")
            sync(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, settings: SaveSettings) -> None:
        paths = self.paths()
        for path in set(paths[settings.keep :]) - set(self._best() if settings.keep_best else ()):
            # Renamed first, so that a kill cannot leave half a checkpoint under a proper name.
            shutil.rmtree(path.rename(self.folder / "partial"))

    def open(self, which: str, reporter: Reporter) -> Snapshot:
        """The `latest` whole checkpoint, the `best` of the latest stage, or the one of that name."""
        paths = self.paths()
        if not paths:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Let it train until it has saved one.")
        if which == "best":
            paths = self._best()[:1]
            if not paths:
                raise UserError(f"No checkpoint of {self.folder.parent} has a validation loss. Use the latest.")
        elif which != "latest":
            if self.folder / which not in paths:
                raise unknown("checkpoint", which, ["latest", "best", *(path.name for path in paths)])
            paths = [self.folder / which]
        for path in paths:
            try:
                return Snapshot(path, _read_progress(path, verify=True))
            except _DAMAGE as error:
                reporter.warn(f"The checkpoint {path} is damaged ({error}), so it is passed over.")
        raise UserError(f"{self.folder} has no whole checkpoint to use. Restore one from a copy.")

    def set_aside_after(self, snapshot: Snapshot) -> None:
        """Free the names of the damaged checkpoints that `open` passed over, without deleting them."""
        paths = self.paths()
        for path in paths[: paths.index(snapshot.path)]:
            shutil.rmtree(aside := path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(aside)

    def _best(self) -> list[Path]:
        """Each stage's checkpoint of lowest validation loss, latest stage first."""
        best: dict[int, tuple[float, Path]] = {}
        for path in self.paths():
            try:
                progress = _read_progress(path, verify=False)
            except _DAMAGE:
                continue
            if progress.val_loss is not None:
                candidate = (progress.val_loss, path)
                best[progress.position] = min(candidate, best.get(progress.position, candidate))
        return [path for _, path in best.values()]


_DAMAGE = (OSError, ValueError, KeyError, TypeError)


def _read_progress(path: Path, verify: bool) -> Progress:
    record = json.loads((path / _RECORD).read_bytes())
    for name, checksum in record["checksums"].items() if verify else ():
        if not (path / name).is_file() or _checksum(path / name) != checksum:
            raise ValueError(f"{name} is missing or altered")
    record = {"window": None} | record  # earlier checkpoints have none
    return Progress(**{item.name: record[item.name] for item in dataclasses.fields(Progress)})


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def checkpointer() -> Any:
    import jax
    import orbax.checkpoint as orbax

    # Of a run's processes one saves, and each restores by itself, so Orbax must wait for no other.
    own = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    return orbax.Checkpointer(
        orbax.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )
