"""The run folder as a whole: claiming it, filling it, and reading what never changes in it."""

import dataclasses
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np

from ssmjax import arrays
from ssmjax.config import Settings
from ssmjax.data.counts import Counts
from ssmjax.data.tokenizers import Tokenizer, load_tokenizer
from ssmjax.errors import UserError
from ssmjax.files import RUN_LOCK, sync
from ssmjax.runs import code, logs, manifest
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.saver import write_failure
from ssmjax.runs.snapshots import Progress, Snapshots
from ssmjax.validation import build

_HELD_OUT = "held_out.npz"


@dataclass(frozen=True)
class HeldOut:
    """The validation tokens and the training data's counts: all that evaluation needs of the data."""

    tokens: np.ndarray
    counts: Counts | None


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.snapshots = Snapshots(self.path)

    def exists(self) -> bool:
        return (self.path / manifest.NAME).exists()

    def manifest(self) -> Manifest:
        return Manifest.read(self.path)

    def settings(self) -> Settings:
        return build(Settings, code.as_runnable(self.path, self.manifest().settings))

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path / "tokenizer")

    def held_out(self) -> HeldOut:
        path = self.path / _HELD_OUT
        if not path.exists():
            return HeldOut(np.zeros(0, np.int32), None)
        try:
            with np.load(path) as stored:
                return HeldOut(stored["tokens"], Counts(stored["singles"], stored["adjacent"], stored["skipping"]))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it, or delete it and give --data.") from error

    def check_writable(self) -> None:
        """Refuse to write into anything but a run, an empty folder, or a run whose creation was cut short."""
        if self.exists():
            self.manifest()
        elif self.path.is_file() or (any(self.path.glob("*")) and not (self.path / RUN_LOCK).exists()):
            raise UserError(f"{self.path} exists and is not a run, so it is left alone. Choose another --out.")
        elif self.has_trained():
            raise UserError(
                f"{self.path} holds training but no {manifest.NAME}. Restore that, or choose another --out."
            )

    def has_trained(self) -> bool:
        log = self.path / logs.METRICS
        return any(self.snapshots.folder.glob("[1-9]*")) or (log.exists() and log.stat().st_size > 0)

    def is_blank(self) -> bool:
        """Whether it holds nothing to lose, as after a first step that did not fit in memory."""
        return not self.exists() or (bool(self.manifest().settings["stages"]) and not self.has_trained())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Be the folder's only writer. The system releases the lock however the process ends."""
        self.check_writable()
        lock = filelock.FileLock(self.path / RUN_LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is writing to {self.path}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from error
        try:
            yield
        except OSError as error:
            raise write_failure(self.path, error) from error
        finally:
            lock.release()

    def create(
        self,
        description: Manifest,
        settings: Settings,
        tokenizer: Tokenizer,
        weights: arrays.Params,
        held_out: HeldOut | None = None,
        steps: Mapping[str, int] | None = None,
        window: int | None = None,
    ) -> None:
        """Fill a claimed folder. The manifest comes last: until it is there, this can simply be done again."""
        (self.path / manifest.NAME).unlink(missing_ok=True)
        shutil.rmtree(self.snapshots.folder, ignore_errors=True)
        (self.path / "tokenizer").mkdir(exist_ok=True)
        tokenizer.save(self.path / "tokenizer")
        code.copy_into(self.path, dataclasses.asdict(settings))
        if held_out is not None and held_out.counts is not None:
            np.savez(self.path / _HELD_OUT, tokens=held_out.tokens, **vars(held_out.counts))
            sync(self.path / _HELD_OUT)
        if weights:
            self.snapshots.save(Progress(part_steps=dict(steps or {}), window=window), weights, {})
        description.write(self.path)


def describe_run(
    recipe: str, settings: Settings, hashes: dict[str, str], parents: dict[str, str], device: dict
) -> Manifest:
    return Manifest(recipe, code.as_stored(dataclasses.asdict(settings)), hashes, parents, device)
