"""The run folder as a whole: claiming it, filling it, and reading what never changes in it."""

import dataclasses
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import msgspec
import numpy as np

from ssmjax import arrays
from ssmjax.data import kneser_ney
from ssmjax.data.counts import Counts, HeldOut, Portion
from ssmjax.data.tokenizers import Tokenizer, load_tokenizer
from ssmjax.errors import RunError, UserError
from ssmjax.files import RUN_LOCK, is_empty, limit_readers, local_path, pinned, sync, write_atomically
from ssmjax.runs import code, logs, manifest
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.snapshots import FROZEN, Checkpoint, Frozen, Progress, Snapshots
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

_HELD_OUT = "held_out.npz"
_BASELINE = "baseline.json"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)
        self.snapshots = Snapshots(self.path)
        self._claimed: tuple[Path, os.stat_result] | None = None

    def exists(self) -> bool:
        return (self.path / manifest.NAME).exists()

    def manifest(self) -> Manifest:
        return Manifest.read(self.path)

    def settings(self) -> Settings:
        return build(Settings, code.as_runnable(self.path, self.manifest().settings))

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path / "tokenizer")

    def held_out(self) -> HeldOut:
        """It is empty if the run keeps none, or none that this user may read."""
        path = self.path / _HELD_OUT
        if not os.access(path, os.R_OK):
            return HeldOut()
        try:
            with np.load(path) as stored:
                counts = Counts(stored["singles"], stored["adjacent"], stored["skipping"])
                portions = msgspec.json.decode(str(stored.get("portions", "[]")), type=tuple[Portion, ...])
                return HeldOut(stored["tokens"], counts, kneser_ney.read(self.path / _BASELINE).copy, portions)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, msgspec.DecodeError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it, or delete it and give --data.") from error

    def protect_held_out(self, settings: Settings) -> None:
        """Let nobody read the claimed run's held-out tokens who cannot read the text that they came from."""
        if (path := self.locked() / _HELD_OUT).exists():
            limit_readers(path, settings.data.paths + settings.data.validation_paths)

    def keep_baseline(self, held_out: HeldOut) -> None:
        """Apart from `create`, so that training need not wait for the counting."""
        if found := held_out.kneser_ney():
            write_atomically(self.locked() / _BASELINE, json.dumps(found).encode())

    def check_writable(self) -> None:
        """Refuse to write into anything but a run, an empty folder, or a run whose creation was cut short."""
        if self.exists():
            self.manifest()
        elif self.path.is_file() or not (is_empty(self.path) or (self.path / RUN_LOCK).exists()):
            raise UserError(f"{self.path} exists and is not a run, so it is left alone. Choose another --out.")
        elif self.has_trained():
            raise UserError(
                f"{self.path} holds training but no {manifest.NAME}. Restore that, or choose another --out."
            )

    def check_new(self) -> None:
        self.check_writable()
        if self.exists():
            raise UserError(f"{self.path} is already a run, so it is left alone. Choose another --out.")

    def is_imported(self) -> bool:
        """Whether its weights were imported or saved from Python, so that no device ever trained into it."""
        stored = self.manifest()
        return stored.recipe == manifest.IMPORTED and not stored.device

    def has_trained(self) -> bool:
        log = self.path / logs.METRICS
        return any(self.snapshots.folder.glob("[1-9]*")) or (log.exists() and log.stat().st_size > 0)

    def is_blank(self) -> bool:
        """Whether it holds nothing to lose, as after a first step that did not fit in memory."""
        return not self.exists() or not (self.is_imported() or self.has_trained())

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Be the folder's only writer. The system releases the lock however the process ends."""
        self.check_writable()
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                place = held.enter_context(pinned(self.path))
                lock = held.enter_context(ExitStack())
                lock.enter_context(filelock.FileLock(place / RUN_LOCK, blocking=False))
            except filelock.Timeout:
                raise UserError(
                    f"Another process is writing to {self.path}. Stop it, or choose another --out."
                ) from None
            except OSError as error:
                raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from error
            self._claimed = place, (place / RUN_LOCK).stat()
            try:
                yield
            except OSError as error:
                raise self.write_failure(error) from error
            finally:
                # Some versions of filelock delete the file as they release it, but it also marks the folder as a run's.
                with suppress(RunError, OSError):
                    mark = self.locked() / RUN_LOCK
                    lock.close()
                    mark.touch()
                self._claimed = None

    def locked(self) -> Path:
        """Where to write. Ask again for each write: by now `path` may be the name of another run."""
        assert self._claimed, "claim() comes first"
        place, lock = self._claimed
        if not ((place / RUN_LOCK).exists() and os.path.samestat((place / RUN_LOCK).stat(), lock)):
            raise RunError(
                f"{self.path} was deleted or moved out of reach during training, so nothing more can be saved. "
                "If you still have the folder, `ssmjax resume` goes on from its last checkpoint."
            )
        return place

    def whereabouts(self) -> Path:
        """`path`, or the claimed folder's new name if it has been moved."""
        now = self._claimed[0].resolve() if self._claimed else self.path
        return self.path if now == self.path.resolve() else now

    def write_failure(self, error: BaseException) -> RunError:
        # TensorStore wraps the system's few words in a paragraph.
        known = re.search(r"No space left on device|Disk quota exceeded|File too large|Permission denied", str(error))
        cause = known[0] if known else " ".join(str(error).split())
        return RunError(
            f"Could not write to {self.whereabouts()}: {cause}. Earlier checkpoints are intact. "
            "Free some space or mend the folder, then run the same command again."
        )

    def create(
        self,
        description: Manifest,
        settings: Settings,
        tokenizer: Tokenizer,
        weights: arrays.Params,
        held_out: HeldOut | None = None,
        steps: Mapping[str, int] | None = None,
        window: int | None = None,
        frozen: tuple[str, ...] = (),
    ) -> None:
        """Fill a claimed folder. The manifest comes last: until it is there, this can simply be done again."""
        place = self.locked()
        for name in (manifest.NAME, _BASELINE, _HELD_OUT):
            (place / name).unlink(missing_ok=True)
        for folder in (Snapshots(place).folder, place / FROZEN):
            shutil.rmtree(folder, ignore_errors=True)
        (place / "tokenizer").mkdir(exist_ok=True)
        tokenizer.save(place / "tokenizer")
        code.copy_into(place, dataclasses.asdict(settings))
        if held_out is not None and held_out.counts is not None:
            (place / _HELD_OUT).touch()
            self.protect_held_out(settings)  # before it holds anything
            np.savez(
                place / _HELD_OUT,
                tokens=held_out.tokens,
                portions=json.dumps(held_out.portions),
                **vars(held_out.counts),
            )
            sync(place / _HELD_OUT)
        if weights:
            progress = Progress(part_steps=dict(steps or {}), window=window)
            Snapshots(place).save(description, Checkpoint(progress, weights, frozen=Frozen(frozen)))
        description.write(place)


def run_at(source: recipes.Recipe) -> RunFolder | None:
    """For commands that take a run or a recipe: the folder, unless `source` is a recipe."""
    if not isinstance(source, str | os.PathLike):
        return None
    folder = RunFolder(source)
    return folder if folder.exists() or (folder.path.is_dir() and str(source) not in recipes.built_in()) else None


def describe_run(
    recipe: str, settings: Settings, hashes: dict[str, str], parents: dict[str, str], device: dict
) -> Manifest:
    return Manifest(recipe, code.as_stored(dataclasses.asdict(settings)), hashes, parents, device)
