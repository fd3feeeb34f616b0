"""How fast a model decodes on this device."""

import time

import jax
import numpy as np

from ssmjax.inference import decoding
from ssmjax.inference.trained import TrainedModel

_TOKENS_TIMED = 32
_FEWEST_TIMINGS = 3
_SECONDS_TIMED = 0.1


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
        arguments: tuple = (token, state, uniforms, count, greedy, None, None)
        jax.block_until_ready(decoding.draw_tokens(model, trained.tokenizer.vocabulary_size, params, *arguments))
        timings.append(time.perf_counter() - start)
    return count / min(timings[1:])
