"""How much each block needs its attention, above all to recall what it has read."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Int

from ssmjax.arrays import Params
from ssmjax.inference.blockwise import Blockwise
from ssmjax.models.mixers.base import Stream
from ssmjax.models.stack import Stack
from ssmjax.ops.losses import divergence
from ssmjax.reporting import Reporter

_ROWS = 2
_POSITIONS = 128  # of each row, that get logits


def recall_needs(
    whole: Blockwise, changed: Blockwise, blocks: Sequence[int], text: Int[np.ndarray, "rows time"], reporter: Reporter
) -> dict[int, float]:
    """By block: how far the logits move (KL) on a passage and its repetition, if it alone is `changed`."""
    half = text.shape[1] // 2
    rows = np.tile(text[:: -(-len(text) // _ROWS), :half], 2)
    some = slice(1, None, -(-rows.shape[1] // _POSITIONS))
    wanted = whole.features(whole.embed(rows))[:, some]
    needs = {}
    with reporter.task("measuring recall", len(blocks)) as advance:
        for number, stream in zip(range(max(blocks) + 1), whole.inputs(rows), strict=False):
            if number in blocks:
                features = whole.features(changed.block(number, stream), first=number + 1)[:, some]
                needs[number] = float(_moved(whole.model, whole.ends, wanted, features))
                advance(1)
    return needs


@functools.partial(jax.jit, static_argnums=0)
def _moved(model: Stack, params: Params, wanted: Stream, features: Stream) -> Array:
    return divergence(model.logits(params, wanted), model.logits(params, features)).mean()
