"""FlashAttention over spans for CUDA and ROCm, in Triton. No score ever leaves the chip.

One kernel gives the answers, one the gradient of the queries, and one those of the keys and values. A program takes
one block of one head, and visits the blocks on the other side that its spans reach.

The kernels' arrays are [batch, time, heads, size], as a model's products write and read them, so that XLA cancels the
transposes around the call. `ends` is [batch, spans, 2, time]: the first and last key of each span of each query.
Scores are in units of log 2, since a card's own exponential has that base.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from ssmjax.ops.kernels.launching import current_target, exact_products, launch

_UNSEEN = tl.constexpr(-1e30)  # a finite score, so that a query that sees nothing in a block gives no NaN
_LOG2_E = tl.constexpr(math.log2(math.e))


class Tiling(NamedTuple):
    own: int  # queries or keys that a program answers for
    visited: int  # those of the other side that it takes at a time
    depth: int  # channels that a product of queries and keys takes at a time
    warps: int
    stages: int


def fused_attention(
    query: Array, key: Array, value: Array, spans: Sequence[tuple[Array, Array]]
) -> tuple[Array, Array]:
    """What `ssmjax.ops.attention.attend_in_part` computes, for its shapes. The operands are all bf16 or all float32."""
    # The kernels read every key that a span names, so none may reach outside the array.
    clipped = [jnp.stack([jnp.maximum(first, 0), jnp.minimum(last, key.shape[2] - 1)], 1) for first, last in spans]
    ends = jnp.stack(clipped, 1).astype(jnp.int32)
    ends = jnp.broadcast_to(ends, (len(query), *ends.shape[1:]))
    found, log_totals = _attention(*(it.swapaxes(1, 2) for it in (query, key, value)), ends)
    return found.swapaxes(1, 2), log_totals[..., None]


@jax.custom_vjp
def _attention(query: Array, key: Array, value: Array, ends: Array) -> tuple[Array, Array]:
    return _forward(query, key, value, ends)[0]


def _forward(query: Array, key: Array, value: Array, ends: Array) -> tuple[tuple, tuple]:
    batch, time, heads, _ = query.shape
    inputs = query, key, value, ends
    outputs = query, jax.ShapeDtypeStruct((batch, heads, time), jnp.float32)
    found, log_totals = _launch(attention_forward, inputs, outputs)
    return (found, log_totals * math.log(2)), (inputs, found, log_totals)


def _backward(saved: tuple, pulls: tuple) -> tuple[Array, Array, Array, None]:
    cotangent, to_log_totals = pulls
    inputs, found, log_totals = saved
    query, key, value, ends = inputs
    given = *inputs, log_totals, cotangent, found, to_log_totals
    to_query, means = _launch(attention_to_queries, given, (query, log_totals))
    viewers = _viewers(ends, key.shape[1], _tiling(query).own)
    to_key, to_value = _launch(attention_to_keys, (*inputs, log_totals, cotangent, means, viewers), (key, value))
    return to_query, to_key, to_value, None


_attention.defvjp(_forward, _backward)


def _viewers(ends: Array, key_count: int, block: int) -> Array:
    """[batch, spans, 2, blocks of keys]: the first and last query whose span reaches into each block."""
    starts, time = jnp.arange(0, key_count, block)[:, None], jnp.arange(ends.shape[-1], dtype=jnp.int32)
    first, last = ends[:, :, :1], ends[:, :, 1:]
    reaches = (first <= last) & (first < starts + block) & (starts <= last)
    return jnp.stack([jnp.where(reaches, time, len(time)).min(-1), jnp.where(reaches, time, -1).max(-1)], 2)


def _columns(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # the sizes that Triton's products take


def _tiling(query: Array) -> Tiling:
    """Blocks that fit the card's registers, by the compiler's count. An RX 7600's products take the most."""
    backend, size = current_target().backend, query.shape[-1]
    columns = _columns(size)
    is_bf16 = query.dtype == jnp.bfloat16
    if backend == "hip":
        if is_bf16 and size in (16, 32, 64):
            return Tiling(own=32, visited=16, depth=size, warps=4, stages=1)
        return Tiling(own=32 if is_bf16 else 16, visited=16, depth=16, warps=8, stages=1)
    if backend == "cpu" or (is_bf16 and columns <= 128):
        return Tiling(own=64, visited=64 if columns <= 64 else 32, depth=columns, warps=4, stages=2)
    return Tiling(own=32, visited=32, depth=min(columns, 32), warps=4, stages=1)


def _launch(kernel: Any, inputs: Sequence[Array], outputs: Sequence[Any]) -> Sequence[Array]:
    """One program for each block, head and row of the first output."""
    query, key, _, ends = inputs[:4]
    batch, length, heads, size = outputs[0].shape
    tiling = _tiling(query)
    return launch(
        kernel,
        (triton.cdiv(length, tiling.own), heads, batch),
        inputs,
        outputs,
        warps=tiling.warps,
        stages=tiling.stages,
        time=query.shape[1],
        heads=query.shape[2],
        key_count=key.shape[1],
        key_heads=key.shape[2],
        span_count=ends.shape[1],
        size=size,
        columns=_columns(size),
        scale=size**-0.5,
        own=tiling.own,
        visited=tiling.visited,
        depth=tiling.depth,
        precision=exact_products() if query.dtype == jnp.float32 else None,
    )


@triton.jit
def _block(
    head: tl.tensor,
    start: tl.tensor,
    count: tl.constexpr,
    length: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
) -> tuple:
    """Where `count` tokens of one head of this program's row lie: the first, the others from it, and which exist."""
    token = tl.arange(0, count)[:, None]
    origin = ((tl.program_id(2) * length + start) * heads + head) * size
    return origin, token * (heads * size), start + token < length


@triton.jit
def _read(array: tl.tensor, block: tl.tuple, channels: tl.tensor, size: tl.constexpr) -> tl.tensor:
    origin, tokens, exists = block
    return tl.load(array + origin + (tokens + channels), exists & (channels < size), 0)


@triton.jit
def _write(array: tl.tensor, block: tl.tuple, channels: tl.tensor, size: tl.constexpr, values: tl.tensor) -> None:
    origin, tokens, exists = block
    tl.store(array + origin + (tokens + channels), values.to(array.dtype.element_ty), exists & (channels < size))


@triton.jit
def _products(
    left: tl.tensor,
    left_block: tl.tuple,
    right: tl.tensor,
    right_block: tl.tuple,
    size: tl.constexpr,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """Of each token of one block with each of another, `depth` channels at a time.

    If that is all of them, Triton reads each block only once, and keeps a program's own outside the caller's loop.
    """
    total = tl.zeros((left_block[1].shape[0], right_block[1].shape[0]), tl.float32)
    for start in range(0, size, depth):
        channels = start + tl.arange(0, depth)[None, :]
        lefts = _read(left, left_block, channels, size)
        rights = _read(right, right_block, channels, size)
        total = tl.dot(lefts, tl.trans(rights), total, input_precision=precision)
    return total


@triton.jit
def _span(ends: tl.tensor, span: tl.tensor, queries: tl.tensor, time: tl.constexpr, span_count: tl.constexpr) -> tuple:
    """The first and last key of one span of these queries. It is empty for padding."""
    firsts = ends + (tl.program_id(2) * span_count + span) * 2 * time + queries
    return tl.load(firsts, queries < time, 0), tl.load(firsts + time, queries < time, -1)


@triton.jit
def _reach(first: tl.tensor, last: tl.tensor, key_count: tl.constexpr) -> tuple:
    """The range of keys that covers these spans."""
    return tl.min(tl.where(first <= last, first, key_count)), tl.max(tl.where(first <= last, last + 1, 0))


@triton.jit
def attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ends: tl.tensor,
    found: tl.tensor,
    log_totals: tl.tensor,
    time: tl.constexpr,
    heads: tl.constexpr,
    key_count: tl.constexpr,
    key_heads: tl.constexpr,
    span_count: tl.constexpr,
    size: tl.constexpr,
    columns: tl.constexpr,
    scale: tl.constexpr,
    own: tl.constexpr,
    visited: tl.constexpr,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    places = tl.program_id(0) * own + tl.arange(0, own)
    channels = tl.arange(0, columns)[None, :]
    own_block = _block(head, tl.program_id(0) * own, own, time, heads, size)
    top = tl.full((own,), _UNSEEN, tl.float32)
    total = tl.zeros((own,), tl.float32)
    answers = tl.zeros((own, columns), tl.float32)
    for span in range(span_count):
        first, last = _span(ends, span, places, time, span_count)
        lowest, beyond = _reach(first, last, key_count)
        for start in range(lowest, beyond, visited):
            block = _block(head // (heads // key_heads), start, visited, key_count, key_heads, size)
            key_places = start + tl.arange(0, visited)[None, :]
            seen = (first[:, None] <= key_places) & (key_places <= last[:, None])
            scores = _products(query, own_block, key, block, size, depth, precision)
            scores = tl.where(seen, scores * (scale * _LOG2_E), float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            shares = tl.exp2(scores - higher[:, None])
            shrink = tl.exp2(top - higher)
            total = shrink * total + tl.sum(shares, 1)
            answers *= shrink[:, None]
            values = _read(value, block, channels, size)
            answers = tl.dot(shares.to(values.dtype), values, answers, input_precision=precision)
            top = higher
    total = tl.where(total == 0, 1, total)  # padding sees nothing
    _write(found, own_block, channels, size, answers / total[:, None])
    tl.store(log_totals + (tl.program_id(2) * heads + head) * time + places, top + tl.log2(total), places < time)


@triton.jit
def attention_to_queries(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ends: tl.tensor,
    log_totals: tl.tensor,
    cotangent: tl.tensor,
    found: tl.tensor,
    to_log_totals: tl.tensor,
    to_query: tl.tensor,
    means: tl.tensor,
    time: tl.constexpr,
    heads: tl.constexpr,
    key_count: tl.constexpr,
    key_heads: tl.constexpr,
    span_count: tl.constexpr,
    size: tl.constexpr,
    columns: tl.constexpr,
    scale: tl.constexpr,
    own: tl.constexpr,
    visited: tl.constexpr,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """It also leaves the `means` of each query's pulls on its shares, which the keys' kernel needs too."""
    head = tl.program_id(1)
    places = tl.program_id(0) * own + tl.arange(0, own)
    channels = tl.arange(0, columns)[None, :]
    own_block = _block(head, tl.program_id(0) * own, own, time, heads, size)
    each_query = (tl.program_id(2) * heads + head) * time + places
    cotangents = _read(cotangent, own_block, channels, size)
    mean = tl.sum(cotangents.to(tl.float32) * _read(found, own_block, channels, size).to(tl.float32), 1)
    mean -= tl.load(to_log_totals + each_query, places < time, 0)
    tl.store(means + each_query, mean, places < time)
    log_total = tl.load(log_totals + each_query, places < time, 0)
    to_queries = tl.zeros((own, columns), tl.float32)
    for span in range(span_count):
        first, last = _span(ends, span, places, time, span_count)
        lowest, beyond = _reach(first, last, key_count)
        for start in range(lowest, beyond, visited):
            block = _block(head // (heads // key_heads), start, visited, key_count, key_heads, size)
            key_places = start + tl.arange(0, visited)[None, :]
            seen = (first[:, None] <= key_places) & (key_places <= last[:, None])
            scores = _products(query, own_block, key, block, size, depth, precision)
            shares = tl.where(seen, tl.exp2(scores * (scale * _LOG2_E) - log_total[:, None]), 0)
            pulls = _products(cotangent, own_block, value, block, size, depth, precision)
            slopes = shares * (pulls - mean[:, None])
            keys = _read(key, block, channels, size)
            to_queries = tl.dot(slopes.to(keys.dtype), keys, to_queries, input_precision=precision)
    _write(to_query, own_block, channels, size, to_queries * scale)


@triton.jit
def attention_to_keys(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ends: tl.tensor,
    log_totals: tl.tensor,
    cotangent: tl.tensor,
    means: tl.tensor,
    viewers: tl.tensor,
    to_key: tl.tensor,
    to_value: tl.tensor,
    time: tl.constexpr,
    heads: tl.constexpr,
    key_count: tl.constexpr,
    key_heads: tl.constexpr,
    span_count: tl.constexpr,
    size: tl.constexpr,
    columns: tl.constexpr,
    scale: tl.constexpr,
    own: tl.constexpr,
    visited: tl.constexpr,
    depth: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Its scores are [keys, queries]: transposing them afterwards would take more registers."""
    key_places = tl.program_id(0) * own + tl.arange(0, own)[:, None]
    channels = tl.arange(0, columns)[None, :]
    own_block = _block(tl.program_id(1), tl.program_id(0) * own, own, key_count, key_heads, size)
    to_keys = tl.zeros((own, columns), tl.float32)
    to_values = tl.zeros((own, columns), tl.float32)
    for turn in range(heads // key_heads * span_count):  # each span of each head that shares these keys
        head = tl.program_id(1) * (heads // key_heads) + turn // span_count
        span = turn % span_count
        earliest, latest = _span(viewers, span, tl.program_id(0), (key_count + own - 1) // own, span_count)
        for start in range(earliest // visited * visited, latest + 1, visited):
            block = _block(head, start, visited, time, heads, size)
            places = start + tl.arange(0, visited)
            each_query = (tl.program_id(2) * heads + head) * time + places
            first, last = _span(ends, span, places, time, span_count)
            seen = (first[None, :] <= key_places) & (key_places <= last[None, :])
            log_total = tl.load(log_totals + each_query, places < time, 0)
            scores = _products(key, own_block, query, block, size, depth, precision)
            shares = tl.where(seen, tl.exp2(scores * (scale * _LOG2_E) - log_total[None, :]), 0)
            cotangents = _read(cotangent, block, channels, size)
            to_values = tl.dot(shares.to(cotangents.dtype), cotangents, to_values, input_precision=precision)
            pulls = _products(value, own_block, cotangent, block, size, depth, precision)
            slopes = shares * (pulls - tl.load(means + each_query, places < time, 0)[None, :])
            queries = _read(query, block, channels, size)
            to_keys = tl.dot(slopes.to(queries.dtype), queries, to_keys, input_precision=precision)
    _write(to_key, own_block, channels, size, to_keys * scale)
    _write(to_value, own_block, channels, size, to_values)
