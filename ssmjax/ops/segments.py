"""Where the rows of a batch end, reset and fork, and ways to look back in time that respect all three."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ssmjax.arrays import State
from ssmjax.ops.forks import Forest
from ssmjax.ops.products import scaled


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """A mixer that looks back only through `scan`, `delay` and `convolve` needs none of the fields.

    Each array is None where it has nothing to say, so that plain training compiles no masks.
    """

    shape: tuple[int, ...] = field(metadata={"static": True})  # (batch, time)
    lengths: Int[Array, " batch"] | None = None  # the rest of each row is padding
    resets: Bool[Array, "batch time"] | None = None  # a new text begins with this token
    forks: Bool[Array, "batch time"] | None = None  # see `Forest`. It comes with resets, and never with lengths
    earlier: Int[Array, " batch"] | None = None  # how many tokens of its text each row read in earlier calls

    def scan(
        self, step: Callable[[State, Any], tuple[State, Any]], state: State, inputs: Any, fresh: State = None
    ) -> tuple[State, Any]:
        """`lax.scan` of `step(state, inputs at one time) -> (state, outputs)` over arrays of `[batch, time, ...]`.

        Padding leaves the state alone. A reset puts it back to `fresh`, which is zeros unless given.
        """
        fresh = jax.tree.map(jnp.zeros_like, state) if fresh is None else fresh
        real, in_trunk = None if self.lengths is None else self.real, self.forest and self.forest.in_trunk

        def advance(carry: tuple[State, State], now: tuple) -> tuple[tuple[State, State], Any]:
            (before, at_trunk), (given, real, reset, fork, in_trunk) = carry, now
            state = before if fork is None else _where(fork, at_trunk, before)
            state, outputs = step(state if reset is None else _where(reset, fresh, state), given)
            state = state if real is None else _where(real, state, before)
            return (state, None if fork is None else _where(in_trunk, state, at_trunk)), outputs

        marked = _swap((inputs, real, self.resets, self.forks, in_trunk))
        (state, _), outputs = jax.lax.scan(advance, (state, None if self.forks is None else state), marked)
        return state, _swap(outputs)

    def delay(self, x: Array, before: Array) -> tuple[Array, Array]:
        """`x` one token late, with zeros where a text begins, and the `before` of the next call: `[batch, ...]`."""
        if self.forest is None:
            delayed = jnp.concatenate([before[:, None].astype(x.dtype), x[:, :-1]], axis=1)
        else:
            delayed = _at(x, self.forest.parents)
        return delayed if self.resets is None else _where(self.resets, jnp.zeros_like(x), delayed), self.last(x, before)

    def convolve(
        self, x: Float[Array, "batch time width"], history: Sequence[Array], taps: Float[Array, "taps width"]
    ) -> tuple[Float[Array, "batch time width"], list[Array]]:
        """`taps[0] * x[t] + taps[1] * x[t - 1] + ...`, and the next `history`: a list of one frame fewer than taps."""
        delays, onward = [x], []
        for before in history:
            delayed, last = self.delay(delays[-1], before)
            delays.append(delayed)
            onward.append(last)
        # A GPU would write each delay out. It reads a padded `x` where it lies, and so takes all taps in one launch.
        if jax.default_backend() == "gpu" and self.forest is None and len(history) < x.shape[1]:
            delays[1:] = [self._shifted(x, history[: n + 1]) for n in range(len(history))]
        terms = [scaled(delayed, tap) for delayed, tap in zip(delays, taps, strict=True)]
        return sum(terms[1:], terms[0]).astype(x.dtype), onward

    def _shifted(self, x: Float[Array, "batch time width"], history: Sequence[Array]) -> Array:
        """What one `delay` for each frame of `history` gives."""
        count, time = len(history), x.shape[1]
        late = jnp.pad(x[:, :-count], [(0, 0), (count, 0), (0, 0)])
        for place, before in enumerate(reversed(history)):
            late += jnp.pad(before[:, None], [(0, 0), (place, time - 1 - place), (0, 0)])
        if self.resets is None:
            return late
        began = jax.lax.cummax(jnp.where(self.resets, self._time, -time), axis=1)
        return jnp.where((self._time - began < count)[..., None], 0, late)

    def last(self, x: Array, before: Array) -> Array:
        """`x` at each row's last real token, or `before` where the row has none."""
        if self.lengths is None:
            return x[:, -1].astype(jnp.result_type(x, before))
        return _where(self.lengths > 0, _at(x, jnp.maximum(self.lengths - 1, 0)[:, None])[:, 0], before)

    @property
    def real(self) -> Bool[Array, "batch time"]:
        """False on padding."""
        return jnp.ones(self.shape, bool) if self.lengths is None else self._time < self.lengths[:, None]

    @property
    def positions(self) -> Int[Array, "batch time"]:
        """Each token's place in its own text, from 0. Padding is at 0."""
        if self.forest is not None:
            root, trunk_end, start = self.forest.landmarks
            return self._time - jnp.maximum(start, trunk_end + 1) + trunk_end + 1 - root
        return jnp.where(self.real, self._time - self.origins, 0)

    @property
    def visible(self) -> Bool[Array, "batch time time"]:
        """For each token, the tokens of this call that it may depend on: itself, and earlier ones of its text."""
        if self.forest is not None:
            return self.forest.ancestry
        return (self._time <= self._time[:, None]) & (self._time >= self.origins[..., None])

    @property
    def origins(self) -> Int[Array, "batch time"]:
        """When each token's text began. It is negative if that was in an earlier call."""
        origins = jnp.broadcast_to(0 if self.earlier is None else -self.earlier[:, None], self.shape)
        if self.resets is None:
            return origins
        return jax.lax.cummax(jnp.where(self.resets & self.real, self._time, origins), axis=1)

    @property
    def total(self) -> Int[Array, " batch"]:
        """The `earlier` of the next call."""
        return ((self.shape[1] if self.lengths is None else self.lengths) - self.origins[:, -1]).astype(jnp.int32)

    @property
    def is_plain(self) -> bool:
        """Whether every row is one whole text from its start."""
        return self.lengths is None and self.resets is None and self.earlier is None

    @property
    def forest(self) -> Forest | None:
        return None if self.forks is None or self.resets is None else Forest(self.resets, self.forks)

    @property
    def _time(self) -> Int[Array, " time"]:
        return jnp.arange(self.shape[1])


def _where(marks: Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` for trees of arrays whose first axes are those of `marks`."""
    return jax.tree.map(lambda x, y: jnp.where(_widened(marks, y), x, y), chosen, other)


def _at(x: Array, times: Int[Array, "batch count"]) -> Array:
    return jnp.take_along_axis(x, _widened(times, x), axis=1, mode="promise_in_bounds")


def _widened(x: Array, like: Array) -> Array:
    return x.reshape(*x.shape, *[1] * (like.ndim - x.ndim))


def _swap(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
