"""transformers' cache fails in a hybrid family without any attention, so such a model gets a last block of zeros.

That block adds nothing to the stream, and an import takes it off again.
"""

import dataclasses

import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.convert.hf.family import Family
from ssmjax.models.mixers.options import options_for
from ssmjax.models.stack import Stack

_ATTENTION = "attention"


def added(family: Family, model: Stack, params: Params) -> tuple[Stack, Params]:
    mixers = model.block_mixers()
    block = next((block for block in family.blocks.values() if block.mixer == _ATTENTION), None)
    if block is None or _ATTENTION in mixers:
        return model, params
    options = options_for(mixers, model.mixer_options) | {_ATTENTION: {**block.unused_with, **block.always}}
    longer = dataclasses.replace(model, depth=model.depth + 1, mixers=(*mixers, _ATTENTION), mixer_options=options)
    part = f"block_{model.depth}"
    zeros = {name: np.zeros(it.shape, np.float32) for name, it in arrays.flatten(longer.plan()[part]).items()}
    return longer, params | {part: arrays.unflatten(zeros)}


def removed(model: Stack, params: Params) -> tuple[Stack, Params]:
    *mixers, last = model.block_mixers()
    part = f"block_{len(mixers)}"
    if last != _ATTENTION or len(set(mixers)) != 1 or _ATTENTION in mixers:
        return model, params
    if any(weight.any() for weight in arrays.flatten(params[part]).values()):
        return model, params
    options = options_for(mixers, model.mixer_options)
    shorter = dataclasses.replace(model, depth=len(mixers), mixers=(mixers[0],), mixer_options=options)
    return shorter, {name: weights for name, weights in params.items() if name != part}
