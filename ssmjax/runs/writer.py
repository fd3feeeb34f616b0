"""Everything that training writes: the logs, and checkpoints in the background, one at a time.

Orbax writes the arrays, on a thread of ours. Its own background save holds the caller for its first third (measured:
25 to 70 ms for 7 MB), which is several steps of a small model. And its CheckpointManager can keep neither of two
promises: the folder names of format 1, and that no checkpoint is deleted before a newer one has been read back.

Where several processes share the arrays, each writes its own shards, and the first then completes the checkpoint. They
learn of each other's progress in the training loop, never on that thread, where waiting for a dead one takes minutes.
"""

import copy
import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax

from ssmjax.errors import RunError
from ssmjax.files import pinned, write_atomically
from ssmjax.hardware import hosts
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.logs import Logs
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.snapshots import Checkpoint, Progress, Snapshots
from ssmjax.runs.writing_arrays import orbax_saver
from ssmjax.settings.schema import SaveSettings, StageSettings


class Writer:
    """The first process of a run has claimed `folder`. The others write only their shards."""

    def __init__(self, folder: RunFolder, progress: Progress, settings: SaveSettings, reporter: Reporter) -> None:
        self._folder = folder
        self._settings = settings
        self._reporter = reporter
        self._held = ExitStack()
        self._logs: Logs | None = None
        if hosts.is_leader():
            self._place = folder.locked()
            self._logs = Logs(self._place, progress.metrics_lines, progress.sample_lines)
            self._manifest = Manifest.read(self._place)
            self._fixed_files = _fixed_files(self._place)
        else:
            self._place = self._held.enter_context(pinned(folder.path))
        self._worker = ThreadPoolExecutor(1, "save")
        self._pending: Future[None] | None = None
        self._incomplete: tuple[Checkpoint, bool] | None = None  # while its shards are being written

    def write_step(self, line: dict[str, Any]) -> None:
        """This is also where a save that has failed in the background is reported."""
        if self._logs:
            self._logs.write_step(line)
        if self._pending is not None and self._pending.done():
            self.wait()

    def write_samples(self, stage: str, step: int, samples: list[tuple[str, str]]) -> None:
        if self._logs:
            for prompt, text in samples:
                self._logs.write_sample({"stage": stage, "step": step, "prompt": prompt, "text": text})

    def write_plans(self, stages: Sequence[StageSettings]) -> None:
        """Put the stages' new steps and schedules into `run.json`."""
        plans = ({"steps": stage.steps, "schedule": dataclasses.asdict(stage.schedule)} for stage in stages)
        stored = [before | plan for before, plan in zip(self._manifest.settings["stages"], plans, strict=True)]
        self._manifest = dataclasses.replace(self._manifest, settings=self._manifest.settings | {"stages": stored})
        self._manifest.write(self._folder.locked())

    def warm_up(self) -> None:
        """Import Orbax, which is slow, while the caller has something else to wait for."""
        if self._logs:
            orbax_saver()

    def save(self, checkpoint: Checkpoint, prune: bool) -> None:
        """Begin to save it. Its arrays must be copies that training will not touch. Every process calls this alike."""
        self.finish()
        progress = copy.deepcopy(checkpoint.progress)
        checkpoint = dataclasses.replace(checkpoint, progress=progress)
        if self._logs:
            progress.metrics_lines, progress.sample_lines = self._logs.flush()
            progress.lost_lines = sum(stage["steps"] for stage in progress.stages.values()) - progress.metrics_lines
        if checkpoint.is_sharded():
            if self._logs:
                Snapshots(self._folder.locked()).begin()
            hosts.meet("the checkpoint is begun")
            self._pending = self._worker.submit(Snapshots(self._place).save_shards, checkpoint, jax.process_index())
            self._incomplete = checkpoint, prune
        elif self._logs:
            self._pending = self._worker.submit(self._save, checkpoint, prune)

    def lacks_shards(self) -> bool:
        return self._incomplete is not None

    def is_idle(self) -> bool:
        return self._pending is None or self._pending.done()

    def await_shards(self) -> None:
        """Wait for all shards, so that the first process needs no other to end the save. Every one calls this alike."""
        if self._incomplete:
            self.wait()
            hosts.meet("the shards are written")
            if self._logs:
                self._pending = self._worker.submit(self._save, *self._incomplete)
            self._incomplete = None

    def finish(self) -> None:
        """Until the save under way has ended. Every process calls this alike."""
        self.await_shards()
        self.wait()

    def wait(self) -> None:
        """Until this process has stopped writing. Raises its failure."""
        pending, self._pending = self._pending, None
        if pending is not None and (error := pending.exception()):
            raise error if isinstance(error, RunError) else self._folder.write_failure(error)

    def close(self) -> None:
        self._worker.shutdown()
        self._held.close()
        if self._logs:
            self._logs.close()

    def _save(self, checkpoint: Checkpoint, prune: bool) -> None:
        assert self._logs
        self._logs.sync()
        self._mend(self._folder.locked())
        Snapshots(self._folder.locked()).save(self._manifest, checkpoint, self._reporter)
        if prune:
            Snapshots(self._folder.locked()).prune(self._settings)

    def _mend(self, run: Path) -> None:
        for name, content in self._fixed_files.items():
            if not (run / name).is_file() or (run / name).read_bytes() != content:
                self._reporter.warn(f"The run's {name} was damaged, so it is written again. Check the disk.")
                (run / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(run / name, content)


def _fixed_files(run: Path) -> dict[Path, bytes]:
    """What is written once, and without which no checkpoint could be opened."""
    return {it.relative_to(run): it.read_bytes() for it in [*run.glob("tokenizer/*.json"), *run.glob("code/*/*.py")]}
