"""How much each block needs full attention, to recall what lies further back than a window."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Int

from ssmjax.arrays import Params
from ssmjax.inference.blockwise import Blockwise, with_windows
from ssmjax.models.mixers.base import Stream
from ssmjax.models.stack import Stack
from ssmjax.ops.losses import divergence
from ssmjax.reporting import Reporter

_WINDOW = 64
_ROWS = 2
_POSITIONS = 64  # of each row, that get logits


def recall_needs(
    whole: Blockwise, blocks: Sequence[int], text: Int[np.ndarray, "rows time"], reporter: Reporter
) -> dict[int, float]:
    """For each of `blocks`: how far the logits move (KL) on a repeated passage, if that block alone has a window."""
    half = text.shape[1] // 2
    rows = np.tile(text[:: -(-len(text) // _ROWS), :half], 2)
    repeated = slice(half, None, -(-half // _POSITIONS))
    windowed = with_windows(whole, blocks, min(_WINDOW, max(1, half // 4)))
    wanted = whole.features(whole.embed(rows))[:, repeated]
    needs = {}
    with reporter.task("measuring recall", len(blocks)) as advance:
        for number, stream in zip(range(max(blocks) + 1), whole.inputs(rows), strict=False):
            if number in blocks:
                features = whole.features(windowed.block(number, stream), first=number + 1)[:, repeated]
                needs[number] = float(_moved(whole.model, whole.ends, wanted, features))
                advance(1)
    return needs


@functools.partial(jax.jit, static_argnums=0)
def _moved(model: Stack, params: Params, wanted: Stream, features: Stream) -> Array:
    return divergence(model.logits(params, wanted), model.logits(params, features)).mean()
