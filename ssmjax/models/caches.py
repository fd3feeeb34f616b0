"""States whose caches grow with the text. A state's room is the number of tokens that its caches can hold.

Each room needs programs of its own, so there are few. A state without an `empty_cache` is the same for every room.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ssmjax.arrays import State
from ssmjax.models.contract import LanguageModel
from ssmjax.ops.defaults import on_cpu
from ssmjax.ops.key_cache import Room, cache_room

SMALLEST_ROOM = 1024
_GROWTH = 4


def room_for(tokens: int) -> int:
    room = SMALLEST_ROOM
    while room < tokens:
        room *= _GROWTH
    return room


def fresh_state(model: LanguageModel, batch_size: int, room: int | None) -> State:
    """With caches in the model's precision. A `room` of None is all that the model can use."""
    with cache_room(Room(room, _cache_type(model.precision))):
        return model.initial_state(batch_size)


def state_bytes(model: LanguageModel, room: int) -> int:
    """Of one row."""
    return sum(it.size * it.dtype.itemsize for it in _row(model, room))


def resized(model: LanguageModel, state: State, room: int | None) -> State:
    """The same state with that room, which must hold the tokens that it has read."""
    return _reshaped(state, [it.shape[1:] for it in _row(model, room)])


def grown(model: LanguageModel, state: State, room: int | None) -> State:
    """The same state with at least that room."""
    pairs = zip(_row(model, room), jax.tree.leaves(state), strict=True)
    return _reshaped(state, [max(wanted.shape[1:], held.shape[1:]) for wanted, held in pairs])


def _cache_type(precision: str) -> Any:
    """To write one token into an array of bf16, XLA's CPU runtime converts all of it. float16 is as small."""
    if precision == "fp32":
        return jnp.float32
    return jnp.float16 if on_cpu() else jnp.bfloat16


@functools.lru_cache(256)
def _row(model: LanguageModel, room: int | None) -> list[Any]:
    """The shape and type of each array of one row's state."""
    return jax.tree.leaves(jax.eval_shape(lambda: fresh_state(model, 1, room)))


def _reshaped(state: State, row_shapes: list[tuple[int, ...]]) -> State:
    leaves, structure = jax.tree.flatten(state)
    pairs = zip(leaves, row_shapes, strict=True)
    changed = [it if it.shape[1:] == shape else _padded_or_cut(it, shape) for it, shape in pairs]
    return jax.tree.unflatten(structure, changed)


@functools.partial(jax.jit, static_argnums=1)
def _padded_or_cut(x: jax.Array, row_shape: tuple[int, ...]) -> jax.Array:
    ends = [(0, wanted - held, 0) for wanted, held in zip(row_shape, x.shape[1:], strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *ends])
