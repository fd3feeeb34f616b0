"""How anything watches training: progress bars, the server, the profiler and your own code."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ssmjax.arrays import Params


@dataclass(eq=False)
class SharedWeights:
    """Each training step overwrites the arrays of `params` in place. Another thread holds `lock` while it uses them."""

    params: Params
    lock: threading.Lock = field(default_factory=threading.Lock)
    for_decoding: Callable[[Params], Params] = dict  # makes of `params` what the model takes


@dataclass(eq=False, kw_only=True)
class Training(SharedWeights):
    """A stage under way, as callbacks see it. To keep `params` beyond the call, copy them.

    In a stage with adapters, `params` has them as the part "low_rank_adapters", beside the frozen parts.
    """

    model: Any  # a LanguageModel
    tokenizer: Any
    stage: str
    steps: int  # in the whole stage. A budget corrects it as training goes
    step: int  # the one that `metrics` are of, counted from 1
    totals: dict[str, Any]  # of the stage so far, as in `Summary.stages`
    kept: dict[str, Any]  # arrays and numbers that you put here are saved with each checkpoint, and back on resume
    stop: Callable[[], None]  # saves and stops, so that the run can be resumed
    wait_for_saves: Callable[[], None]
    _merge: Callable[[Params], Params]
    metrics: dict[str, Any] = field(default_factory=dict)  # the step's line in the log; numbers that you add are logged
    program: Any = None  # the compiled step that ran last

    def merged_params(self) -> Params:
        """The weights on the host, with any adapters added in, as `model` takes them."""
        return self._merge(self.params)


class Callback:
    """Subclass it, and pass an instance to `train` in `callbacks`. A plain function there stands for `on_step`.

    def stop_early(training):
        if training.metrics.get("val_loss", 9) < 2:
            training.stop()
    """

    def on_step(self, training: Training) -> None:
        """Called once for each step, after any evaluation of it and before any save."""

    def needs_weights(self, step: int) -> bool:
        """Whether `on_step` must see the weights of exactly this step. It is asked ahead of time.

        Where no callback does, the device starts the next step first, and so never waits for the host.
        """
        return True

    def on_stage(self, training: Training) -> AbstractContextManager[Any]:
        """A context that is entered before the stage's first step, and left after its last."""
        return nullcontext()

    def on_pause(self, training: Training) -> None:
        """Called when the device has finished its steps, before anything else runs on it."""
