"""What a table needs a loaded model for: the size of its state, how fast it decodes, and every held-out term."""

import dataclasses
import time
from pathlib import Path

import jax
import numpy as np

from ssmjax.api.evaluate import evaluate
from ssmjax.api.load import load
from ssmjax.inference import decoding
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.contract import LanguageModel
from ssmjax.models.mixers.base import Mixer
from ssmjax.reporting import Reporter
from ssmjax.runs import reader
from ssmjax.runs.scores import Measured

_TOKENS_TIMED = 32
_FEWEST_TIMINGS = 3
_SECONDS_TIMED = 0.1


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
    total = decoding.state_bytes(model)
    for mixer in model.built_mixers():
        if isinstance(reach := getattr(mixer, "window", None), int) and reach > window:
            total -= _mixer_bytes(mixer) - _mixer_bytes(mixer.clone(window=window))
    return total


def _mixer_bytes(mixer: Mixer) -> int:
    leaves = jax.tree.leaves(jax.eval_shape(lambda: mixer.initial_state(1)))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


def decoding_speed(trained: TrainedModel) -> float | None:
    """Tokens a second for one row, compiled and warm. The fastest call counts, since a busy machine only slows one."""
    if any(part not in trained.params for part in trained.model.language_parts()):
        return None
    model = trained.model
    params = trained.language_params
    count = min(_TOKENS_TIMED, trained.window)
    uniforms = np.full((count, 1), 0.5, np.float32)
    token = np.zeros(1, np.int32)
    greedy = np.zeros(1, np.float32)
    timings: list[float] = []
    while len(timings) <= _FEWEST_TIMINGS or sum(timings[1:]) < _SECONDS_TIMED:  # the first compiles
        state = jax.block_until_ready(decoding.prefill(model, params, [token[:0]]))
        start = time.perf_counter()
        arguments = (token, state, uniforms, count, greedy, None, None)
        jax.block_until_ready(decoding.draw_tokens(model, trained.tokenizer.vocabulary_size, params, *arguments))
        timings.append(time.perf_counter() - start)
    return count / min(timings[1:])
