"""What a table needs a loaded model for: the size of its state, how fast it decodes, and every held-out term."""

import dataclasses
from pathlib import Path

import jax

from ssmjax.api.evaluate import evaluate
from ssmjax.api.load import load
from ssmjax.inference.timing import decoding_speed
from ssmjax.inference.trained import TrainedModel
from ssmjax.models import caches
from ssmjax.models.contract import LanguageModel
from ssmjax.reporting import Reporter
from ssmjax.runs import reader
from ssmjax.runs.scores import Measured


def measure(run: Path, reporter: Reporter, *, validation: bool = True) -> None:
    """Keep with a finished run whatever `scores.stored` still lacks. Training itself scores fewer terms than `eval`."""
    kept = Measured.read(run)
    snapshot = reader.newest_snapshot(run)
    lacks_scores = validation and kept.snapshot != snapshot
    if kept.state_bytes is not None and not lacks_scores:
        return
    trained = load(run, reporter=reporter)
    kept = with_costs(kept, trained, reporter)
    if lacks_scores:
        kept.snapshot = snapshot
        kept.validation = evaluate(trained, reporter=reporter) if len(trained.read_held_out().tokens) > 1 else None
    kept.keep(run)


def with_costs(kept: Measured, trained: TrainedModel, reporter: Reporter) -> Measured:
    """Neither depends on the weights' values, so what was measured once stays."""
    if kept.state_bytes is not None:
        return kept
    try:
        size = state_bytes(trained.model, trained.window)
        speed = decoding_speed(trained)
    except Exception as error:  # a user's model may raise anything, and its scores are still worth having
        reporter.warn(f"The state and decoding speed of {trained} are left out. {type(error).__name__}: {error}")
        return kept
    return Measured(size, speed, jax.local_devices()[0].device_kind, kept.snapshot, kept.validation)


def state_bytes(model: LanguageModel, window: int) -> int:
    """Of one row that has read `window` tokens. A cache counts those, and not the room that it has for more."""
    if "context" in {field.name for field in dataclasses.fields(model)}:
        model = dataclasses.replace(model, context=window)  # type: ignore[call-arg]
    return caches.state_bytes(model, window)
