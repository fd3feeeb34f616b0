"""Causal attention over new tokens and a cache of earlier ones: who sees whom, and where keys are kept."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Heads = Float[Array, "batch time heads size"]
Cache = tuple[Heads, Heads]  # keys and values, with the context in place of time


class View(NamedTuple):
    """What each new token attends to. With neither mask, it is the new tokens up to itself."""

    new: Bool[Array, "batch time time"] | None
    cached: Bool[Array, "batch time context"] | None  # if `new` is None, of the cache with the new tokens in it
    slots: Int[Array, "batch time"] | None = None  # where each is cached; past the end if it is not


def look_back(
    shape: tuple[int, ...], cached: Int[Array, " batch"], context: int, lengths: Array | None, resets: Array | None
) -> tuple[Int[Array, "batch time"], View, Int[Array, " batch"]]:
    """The new tokens' positions, their view, and how many tokens each row's cache holds afterwards."""
    # An initial state is a constant while tracing, so training compiles no look at its empty cache.
    fresh = isinstance(cached, np.ndarray) and not cached.any()
    time = jnp.arange(shape[1])[None]
    if fresh and lengths is None and resets is None:
        return time, View(None, None, time), jnp.full(shape[0], shape[1], jnp.int32)
    ends = jnp.full((shape[0], 1), shape[1]) if lengths is None else lengths[:, None]
    real = time < ends
    origins = jnp.broadcast_to(-cached[:, None], shape)  # when each token's document began
    if resets is not None:
        origins = jax.lax.cummax(jnp.where(resets & real, time, origins), axis=1)
    positions = jnp.where(real, time - origins, 0)
    slots = jnp.where(real & (origins == origins[:, -1:]), positions, context)
    length = (ends[:, 0] - origins[:, -1]).astype(jnp.int32)
    if resets is None:
        return positions, View(None, None if fresh else jnp.arange(context) <= positions[..., None], slots), length
    new = (time[..., None, :] <= time[..., None]) & (time[..., None, :] >= origins[..., None])
    return positions, View(new, None if fresh else jnp.arange(context) < -origins[..., None], slots), length


def attend(
    query: Heads, key: Heads, value: Heads, cache: Cache | None, view: View, precision: str
) -> tuple[Heads, Cache | None]:
    """What the queries find, and the cache with the new keys and values in it."""
    seen, mask, onward = (key, value), view.new, cache
    if cache is not None:
        place = (jnp.arange(len(key))[:, None], view.slots)
        onward = jax.tree.map(lambda old, new: jnp.asarray(old).at[place].set(new, mode="drop"), cache, seen)
        if view.cached is not None and view.new is None:
            seen, mask = onward, view.cached  # decoding, which must not copy the cache
        elif view.cached is not None and view.new is not None:
            seen = jax.tree.map(lambda old, new: jnp.concatenate([old, new], axis=1), cache, seen)
            mask = jnp.concatenate([view.cached, view.new], axis=-1)
    dtype, passes = (jnp.bfloat16, "default") if precision == "bf16" else (jnp.float32, "highest")
    query, key, value = (it.astype(dtype) for it in (query, *seen))
    with jax.default_matmul_precision(passes):
        found = jax.nn.dot_product_attention(
            query, key, value, mask=None if mask is None else mask[:, None], is_causal=mask is None
        )
    return found.astype(jnp.float32), onward
