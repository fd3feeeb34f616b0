"""Checkpoints. The folder is `snapshots` because Jupyter cannot open one named `checkpoints`.

Each is written under a temporary name and renamed when whole. It lists a checksum for each of its files, and holds a
copy of `run.json`, which ties it to its run. Weights that stay frozen under adapters are not in it: it names a folder
in the run's `frozen`, which all of the stage's checkpoints share.
"""

import dataclasses
import json
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
import numpy as np

from ssmjax import arrays
from ssmjax.errors import UserError, unknown
from ssmjax.files import sync, write_atomically
from ssmjax.reporting import Reporter
from ssmjax.runs import shards
from ssmjax.runs.logs import finite_or_none
from ssmjax.runs.manifest import NAME as MANIFEST
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.stored_arrays import UNREADABLE, read_arrays, snapshot_paths
from ssmjax.runs.writing_arrays import write_arrays
from ssmjax.settings.schema import SaveSettings
from ssmjax.settings.validation import Count

FROZEN = "frozen"
_RECORD = "progress.json"
_CHECKSUMS = "checksums.json"  # of a folder of frozen weights
_COPY = "run-copy.json"  # under its own name, it would make a checkpoint look like a run


@dataclass
class Progress:
    """How far a run has come. Position 0 is before the first stage."""

    position: int = 0
    stage: str = "start"
    step: int = 0
    val_loss: float | None = None  # of exactly these weights, if they were evaluated
    metrics_lines: int = 0
    lost_lines: int = 0  # steps that the log lacks, because it was cut short or did not survive with the checkpoint
    sample_lines: int = 0
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)  # the `Totals` of each so far
    part_steps: dict[str, int] = field(default_factory=dict)  # how many steps each part has been trained for
    window: Count | None = None  # the seq_len of weights that have left their stages behind, in an export or import

    @property
    def name(self) -> str:
        return f"{self.position}-{self.stage}-{self.step:07d}"

    def enter(self, position: int, stage: str) -> None:
        """Move on to the start of a stage."""
        self.position = position
        self.stage = stage
        self.step = 0
        self.stages[stage] = {"steps": 0, "tokens": 0, "seconds": 0.0, "skipped": 0, "scores": {}}


class Score(TypedDict):
    value: float | None
    baselines: dict[str, float | None]


class Totals(TypedDict):
    steps: int
    tokens: int
    seconds: float
    skipped: int
    scores: dict[str, Score]
    data_seconds: NotRequired[float]
    mfu: NotRequired[float | None]
    best_val_loss: NotRequired[float]
    last_terms: NotRequired[dict[str, float | None]]  # the objective's, on the last step's batch
    samples: NotRequired[list[str]]


@dataclass
class Frozen:
    """The weights that a stage's checkpoints store outside themselves. All of those checkpoints share this object."""

    names: tuple[str, ...] = ()  # of parts, or of single weights
    folder: str = ""  # known from the first save on, so that later ones need not hash the weights again


@dataclass
class Checkpoint:
    """All that a run needs to go on, as NumPy arrays. One that several processes are saving may hold `Shards`."""

    progress: Progress = field(default_factory=Progress)
    weights: arrays.Params = field(default_factory=dict)
    training_state: dict[str, np.ndarray] = field(default_factory=dict)  # the optimizer's, and the carried state
    kept: dict[str, Any] = field(default_factory=dict)  # by callbacks
    path: Path = Path()  # where it was read from
    frozen: Frozen = field(default_factory=Frozen)

    def folders(self) -> dict[str, dict[str, Any]]:
        """The named arrays for each folder of a saved checkpoint."""
        _, own = arrays.split(self.weights, self.frozen.names)
        trees: dict[str, dict] = {"weights": own, "training": self.training_state, "kept": self.kept}
        return {name: arrays.flatten(tree) for name, tree in trees.items() if tree}

    def is_sharded(self) -> bool:
        return any(isinstance(x, arrays.Shards) for named in self.folders().values() for x in named.values())

    def check_shapes(self, plan: dict[str, Any]) -> None:
        """A run may lack whole groups of its model's weights, such as a DLM's later parts, but never some of one."""
        found = arrays.flatten(self.weights)
        planned = arrays.flatten(plan)
        groups = {name.rpartition(".")[0] for name in found}
        for name in [*found, *(name for name in planned if name.rpartition(".")[0] in groups)]:
            if not (name in found and name in planned and planned[name].accepts(found[name].shape)):
                ours, theirs = (getattr(it.get(name), "shape", "none") for it in (planned, found))
                raise mismatch(self.path, f"by its model's settings {name} has the shape {ours}, not {theirs}")


class Snapshots:
    def __init__(self, run: Path) -> None:
        self.folder = run / "snapshots"

    def paths(self) -> list[Path]:
        """Newest first."""
        return snapshot_paths(self.folder)

    def begin(self) -> None:
        """Make the temporary folder, without what a killed save left in it."""
        shutil.rmtree(self.folder / "partial", ignore_errors=True)
        (self.folder / "partial").mkdir(parents=True)

    def save_shards(self, checkpoint: Checkpoint, process: int) -> None:
        for name, named in checkpoint.folders().items():
            shards.write(self.folder / "partial" / name, named, process)

    def save(self, manifest: Manifest, checkpoint: Checkpoint, reporter: Reporter | None = None) -> None:
        """A sharded one needs `begin` first, and then `save_shards` in every process."""
        partial, is_sharded = self.folder / "partial", checkpoint.is_sharded()
        try:
            if not is_sharded:
                self.begin()
            manifest.write(partial, _COPY)
            for name, named in checkpoint.folders().items():
                (shards.join if is_sharded else write_arrays)(partial / name, named)
            record = {**finite_or_none(dataclasses.asdict(checkpoint.progress)), "checksums": _checksums(partial)}
            if (frozen := checkpoint.frozen).names:
                self.keep_frozen(checkpoint.weights, frozen, reporter or Reporter())
                record[FROZEN] = frozen.folder
            (partial / _RECORD).write_text(json.dumps(record | {"checksum": _own_checksum(record)}, indent=2))
            for path in [*partial.rglob("*"), partial]:
                sync(path)
            partial.rename(self.folder / checkpoint.progress.name)
            sync(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def keep_frozen(self, weights: arrays.Params, frozen: Frozen, reporter: Reporter) -> None:
        """Write the frozen parts of `weights`, unless they are there and whole. No checkpoint opens without them."""
        weights, _ = arrays.split(weights, frozen.names)
        was_written = bool(frozen.folder)
        frozen.folder = frozen.folder or arrays.digest(weights)[:16]
        folder = self.folder.with_name(FROZEN) / frozen.folder
        try:
            _check_frozen(folder)
        except UNREADABLE:
            if was_written or folder.exists():
                reporter.warn(f"The run's {FROZEN}/{folder.name} was damaged, so it is written again. Check the disk.")
            shutil.rmtree(folder.parent / "partial", ignore_errors=True)
            write_arrays(partial := folder.parent / "partial", arrays.flatten(weights))
            write_atomically(partial / _CHECKSUMS, json.dumps(_checksums(partial)).encode())
            for path in [*partial.rglob("*"), partial]:
                sync(path)
            shutil.rmtree(folder, ignore_errors=True)
            sync(partial.rename(folder).parent)

    def prune(self, settings: SaveSettings) -> None:
        paths = self.paths()
        for path in set(paths[settings.keep :]) - set(self._best() if settings.keep_best else ()):
            # Renamed first, so that a kill cannot leave half a checkpoint under a proper name.
            shutil.rmtree(path.rename(self.folder / "partial"))

    def open(self, which: str, reporter: Reporter, to_train: bool = False) -> Checkpoint:
        """The run's `latest` whole checkpoint, the `best` of the latest stage, or the one of that name."""
        faults: dict[Path, str] = {}
        while path := next((path for path in self._candidates(which) if path not in faults), None):
            try:
                snapshot = _read(path, to_train)
            except UNREADABLE as error:
                if path.exists():  # or else training has just replaced it with a newer one
                    faults[path] = f"The checkpoint {path} is damaged ({error})"
                continue
            for fault in faults.values():
                reporter.warn(f"{fault}, so it is passed over.")
            return snapshot
        first = next(iter(faults.values()))
        again = ", or repeat the `train` command, whose --init-from has those weights" * ("frozen weights" in first)
        raise UserError(f"{first}, and there is no whole checkpoint to use instead. Restore one from a copy{again}.")

    def _candidates(self, which: str) -> list[Path]:
        paths = self.paths()
        if not paths:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Let it train until it has saved one.")
        if which == "best":
            if not (best := self._best()[:1]):
                raise UserError(f"No checkpoint of {self.folder.parent} has a validation loss. Use the latest.")
            return best
        if which != "latest" and self.folder / which not in paths:
            raise unknown("checkpoint", which, ["latest", "best", *(path.name for path in paths)])
        return paths if which == "latest" else [self.folder / which]

    def set_aside_after(self, snapshot: Checkpoint) -> None:
        """Free the names of the damaged checkpoints that `open` passed over, without deleting them."""
        paths = self.paths()
        for path in paths[: paths.index(self.folder / snapshot.path.name)]:
            shutil.rmtree(aside := path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(aside)

    def _best(self) -> list[Path]:
        """Each stage's checkpoint of lowest validation loss, latest stage first."""
        best: dict[int, tuple[float, Path]] = {}
        for path in self.paths():
            try:
                progress = _read_record(path)[0]
            except UNREADABLE:
                if not path.exists():  # training has replaced it, perhaps with a better one
                    return self._best()
                continue
            if progress.val_loss is not None:
                candidate = (progress.val_loss, path)
                best[progress.position] = min(candidate, best.get(progress.position, candidate))
        return [path for _, path in best.values()]


def _read(path: Path, to_train: bool) -> Checkpoint:
    manifest, (progress, checksums, frozen) = Manifest.read(path.parents[1]), _read_record(path)
    _check_files(path, checksums)
    saved_by = dataclasses.replace(manifest, identity="")  # a checkpoint without a copy predates identities
    if _COPY in checksums:
        saved_by = Manifest.parse((path / _COPY).read_bytes(), path / _COPY)
    if saved_by.identity != manifest.identity:
        raise ValueError(f"it belongs to another run than the one that {MANIFEST} describes")
    stages = [("start", 0), *((stage["name"], stage["steps"]) for stage in manifest.settings["stages"])]
    faults = saved_by.differences(manifest)
    if not any((progress.position, progress.stage) == (n, name) for n, (name, _) in enumerate(stages)):
        faults.append(f"it has no stage {progress.stage} in that place")
    elif progress.step > (steps := stages[progress.position][1]):
        faults.append(f"stages.{progress.stage}.steps is only {steps:,}")
    if faults:
        raise mismatch(path, faults[0])
    state, kept = (
        dict(read_arrays(path / name)) if to_train and f"{name}/_METADATA" in checksums else {}
        for name in ("training", "kept")
    )
    weights: dict[str, np.ndarray] = {}
    if frozen:
        _check_frozen(folder := path.parents[1] / FROZEN / frozen)
        weights |= read_arrays(folder)
    if not frozen or "weights/_METADATA" in checksums:
        weights |= read_arrays(path / "weights")
    return Checkpoint(progress, arrays.unflatten(weights), state, arrays.unflatten(kept), path)


def _check_frozen(folder: Path) -> None:
    try:
        _check_files(folder, msgspec.json.decode((folder / _CHECKSUMS).read_bytes(), type=dict[str, int]))
    except (*UNREADABLE, msgspec.DecodeError) as error:
        raise ValueError(f"its frozen weights, {folder}, are missing or altered") from error


def _check_files(folder: Path, checksums: dict[str, int]) -> None:
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            raise ValueError(f"{name} is missing or altered")


def mismatch(snapshot: Path, cause: str) -> UserError:
    remedy = f"Restore it from {snapshot / _COPY}" if (snapshot / _COPY).exists() else "Restore it from a copy"
    return UserError(
        f"{snapshot.parents[1] / MANIFEST} does not match the checkpoint {snapshot.name}: {cause}. {remedy}."
    )


def _read_record(path: Path) -> tuple[Progress, dict[str, int], str]:
    """The progress, the files' checksums, and the name of any frozen weights."""
    try:
        record = msgspec.json.decode((path / _RECORD).read_bytes(), type=dict)
        progress, checksums = msgspec.convert(record, Progress), msgspec.convert(record["checksums"], dict[str, int])
        totals = msgspec.convert(progress.stages, dict[str, Totals])
        frozen = msgspec.convert(record.get(FROZEN, ""), Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")])
    except (msgspec.DecodeError, KeyError, RecursionError) as error:
        raise ValueError(f"{_RECORD}: {error}") from error
    taken = {name: stage["steps"] for name, stage in totals.items()}
    if progress.name != path.name or taken.get(progress.stage, 0) != progress.step:
        raise ValueError(f"{_RECORD} disagrees with the folder's name about the stage or the step")
    if progress.metrics_lines + progress.lost_lines != sum(taken.values()):
        raise ValueError(f"{_RECORD} has a metrics_lines that is not the number of steps taken")
    if record.pop("checksum", None) not in (None, _own_checksum(record)):
        raise ValueError(f"{_RECORD} has been altered")
    return progress, checksums, frozen


def _own_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _checksums(folder: Path) -> dict[str, int]:
    return {it.relative_to(folder).as_posix(): _checksum(it) for it in folder.rglob("*") if it.is_file()}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
