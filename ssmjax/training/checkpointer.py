"""Decides when a run saves and stops, and keeps its checkpoint up to date.

Several processes must pause, save and stop at the same step, so they vote. Every process calls these methods alike.
"""

import math
import time

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.hardware import hosts
from ssmjax.runs.snapshots import Checkpoint, Frozen
from ssmjax.runs.writer import Writer
from ssmjax.settings.schema import SaveSettings
from ssmjax.training.stage import Stage
from ssmjax.training.step import TrainState
from ssmjax.training.step_log import StepLog
from ssmjax.training.stopping import Stop


class Checkpointer:
    def __init__(self, checkpoint: Checkpoint, writer: Writer, settings: SaveSettings, stop: Stop) -> None:
        self.checkpoint = checkpoint
        self.writer = writer
        self.stop = stop
        self.is_stopping = False  # as all processes have agreed
        self._settings = settings
        self._is_overdue = False  # likewise
        self._saved_at = time.monotonic()
        self._calls = 0  # of this stage's compiled step, by this process

    def enter(self, position: int, stage: Stage) -> None:
        """Move the checkpoint on to a stage, unless it is there already, and give it the weights that this needs."""
        checkpoint = self.checkpoint
        if checkpoint.progress.position == position:
            checkpoint.weights = stage.complete(checkpoint.weights)
        else:
            checkpoint.progress.enter(position, stage.settings.name)
            checkpoint.weights = stage.enter(checkpoint.weights)
            checkpoint.training_state = {}
        checkpoint.frozen = Frozen(stage.stored_once(checkpoint.weights))
        self._calls = 0

    def leave(self, state: TrainState) -> None:
        """Gather the trained weights whole, since the next stage splits them in its own way."""
        self.checkpoint.weights = arrays.merge(self.checkpoint.weights, hosts.to_host(state.params))

    def merged(self, stage: Stage, params: Params) -> Params:
        return stage.merged(self.checkpoint.weights, params)

    def vote_to_pause(self, log: StepLog) -> bool:
        """After each call of the step: whether any process wants to stop, or has gone too long without a save."""
        self._calls += 1
        if self.writer.lacks_shards() and hosts.unanimous(self._calls, self.writer.is_idle()):
            self.writer.await_shards()
        is_overdue = time.monotonic() - self._saved_at >= 60 * (self._settings.every_minutes or math.inf)
        self.is_stopping, self._is_overdue = hosts.agree(self._calls, self._wants_to_stop(log), is_overdue)
        return self.is_stopping or self._is_overdue

    def maybe_save(self, state: TrainState, log: StepLog, is_due: bool) -> None:
        """In a pause. Training waits only for the arrays to be copied, and for any save that is still under way."""
        if not self.is_stopping:  # a callback may have asked since the vote
            (self.is_stopping,) = hosts.agree(self._calls, self._wants_to_stop(log))
        if not (is_due or self.is_stopping or self._is_overdue or (log.is_best and self._settings.keep_best)):
            return
        checkpoint = self.checkpoint
        with log.timing("save_seconds"):
            self.writer.finish()
            trained, checkpoint.training_state = Stage.to_host(state)
            checkpoint.weights = arrays.merge(checkpoint.weights, trained)
            checkpoint.kept = hosts.to_host(log.training.kept)
        log.write_paused_step()  # a checkpoint counts the log's lines
        self._saved_at = time.monotonic()
        # Weights whose updates are being withheld may have diverged, so they displace no older checkpoint.
        self.writer.save(checkpoint, prune=not (log.skipped_in_a_row or log.gave_up))

    def _wants_to_stop(self, log: StepLog) -> bool:
        return bool(self.stop.reason or log.gave_up)
