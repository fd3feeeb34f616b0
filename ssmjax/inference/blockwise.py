"""Runs a stack one block at a time. Each kind of block is compiled once, so many variants of a model cost little."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ssmjax import arrays
from ssmjax.arrays import Params, Part
from ssmjax.models.mixers.base import Stream, option_fields
from ssmjax.models.mixers.window import SlidingWindow
from ssmjax.models.stack import Stack
from ssmjax.models.storage import in_bf16
from ssmjax.ops.segments import Segments


@dataclass(frozen=True, eq=False)
class Blockwise:
    model: Stack
    stored: Params  # on the host
    sharing: "Blockwise | None" = None  # any weight that equals one of that model's is on the device only once
    forgetful: Collection[int] = ()  # the blocks that remember nothing from one token to the next

    @functools.cached_property
    def params(self) -> Params:
        """On the device."""
        own, same = arrays.flatten(self.stored), {}
        if self.sharing:
            theirs = arrays.flatten(self.sharing.stored)
            placed = arrays.flatten(self.sharing.params)
            same = {name: placed[name] for name in own.keys() & theirs if np.array_equal(own[name], theirs[name])}
        rest = arrays.split(self.stored, same)[1]
        rest = in_bf16(self.model, rest) if self.model.precision == "bf16" else rest
        return arrays.merge(jax.device_put(rest), arrays.unflatten(same))

    def embed(self, tokens: Int[np.ndarray, "batch time"]) -> Stream:
        return _embed(self.model, self.params["embedding"], tokens)

    def block(self, number: int, x: Stream, segments: Segments | None = None) -> Stream:
        if number in self.forgetful:
            segments = Segments(x.shape[:2], resets=jnp.ones(x.shape[:2], bool))
        weights = self.params[f"block_{number}"]
        return _block(self.model, self.model.first_block_like(number), weights, x, segments)

    def inputs(self, tokens: Int[np.ndarray, "batch time"], segments: Segments | None = None) -> Iterator[Stream]:
        """What each block reads, and then what the last one gives."""
        yield (x := self.embed(tokens))
        for number in range(self.model.depth):
            yield (x := self.block(number, x, segments))

    def features(self, x: Stream, first: int = 0) -> Stream:
        """What `logits` reads, if the block `first` reads `x`."""
        for number in range(first, self.model.depth):
            x = self.block(number, x)
        return _final_norm(self.model, self.params["head"], x)

    @property
    def ends(self) -> Params:
        """The weights that `logits` needs."""
        return {part: self.params[part] for part in ("embedding", "head")}


def with_windows(
    running: Blockwise, blocks: Collection[int], window: int, sinks: int = SlidingWindow.sinks
) -> Blockwise:
    """The same weights, with a plain window in place of the attention of `blocks`, of whatever kind that is."""
    model = running.model
    own = model.built_mixers()[min(blocks)].options()
    options = {field.name: own[field.name] for field in option_fields(SlidingWindow)} | {
        "window": window,
        "sinks": sinks,
    }
    names = tuple("sliding_window" if number in blocks else name for number, name in enumerate(model.block_mixers()))
    windowed = dataclasses.replace(model, mixers=names, mixer_options=model.mixer_options | {"sliding_window": options})
    return Blockwise(windowed, arrays.split(running.stored, arrays.flatten(windowed.plan()))[0], sharing=running)


@functools.partial(jax.jit, static_argnums=0)
def _embed(model: Stack, weights: Part, tokens: Array) -> Stream:
    return model.embed({"embedding": weights}, tokens)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _block(model: Stack, number: int, weights: Part, x: Stream, segments: Segments | None) -> Stream:
    return model.block({f"block_{number}": weights}, number, x, segments=segments)[0]


@functools.partial(jax.jit, static_argnums=0)
def _final_norm(model: Stack, weights: Part, x: Stream) -> Stream:
    return model.final_norm({"head": weights}, x)
