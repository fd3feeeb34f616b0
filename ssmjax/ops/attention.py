"""Softmax attention in which each query sees a few spans of consecutive keys.

A long input goes a block of queries at a time, and the backward pass computes each block's shares again, so memory is
linear in the length. With a window or a cache, a block visits only the keys that its spans reach, with a running
softmax as in FlashAttention. On a GPU a kernel can do all of that in one launch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ssmjax.hardware.mesh import on_own_rows
from ssmjax.ops.defaults import defaults, on_cpu
from ssmjax.ops.products import activation_type, contract

Queries = Float[Array, "batch heads time size"]
Keys = Float[Array, "batch fewer_heads keys size"]  # or values. Each head serves a group of neighbouring query heads

_CPU_BLOCK, _DEVICE_BLOCK = 128, 512
_FEW_QUERIES = 8  # for a head of keys. A CPU serves so few by plain sums, which read a cache where it lies
_KEYS_FOR_FEW = 64  # in a block
_FEWEST_KEYS = 16  # in a block
_STRETCHES = 4  # of a causal input. Each reads only the keys up to its own end, and is compiled apart
_LONGEST_ROW = 16  # in blocks. Beyond it, the scores of one block of queries for every key take too much memory
_UNSEEN = -1e30  # a finite score, so that a query that sees nothing in a block gives no NaN


class Span(NamedTuple):
    """The keys from `first` to `last`, with both included. It is empty where `last` is the smaller."""

    first: Int[Array, "batch time"]
    last: Int[Array, "batch time"]

    def holds(self, keys: Int[Array, " keys"]) -> Bool[Array, "batch time keys"]:
        return (self.first[..., None] <= keys) & (keys <= self.last[..., None])


class Found(NamedTuple):
    """What queries found in a part of their keys, and how much that part counts beside others."""

    values: Queries  # zeros where the part is empty
    log_total: Float[Array, "batch heads time 1"]  # the log of the sum of exp(score)


class AttentionCall(NamedTuple):
    """What decides the speed of a call, apart from its batch and length. A kernel has a trial for each."""

    size: int
    group: int  # the query heads that share a head of keys
    complete: bool


def attend(
    query: Queries,
    key: Keys,
    value: Keys,
    spans: Sequence[Span],
    precision: str | None = None,
    causal: bool = False,
    fused: Sequence[str] | None = None,
    complete: bool = False,
) -> Queries:
    """A query's spans must not overlap, and must hold at least one key between them.

    `causal` promises that query n sees no key after key n, and `complete` that it also sees all up to that one.
    `fused` has names in `FUSED`, best first. The first that has this precision is used, except for a single token,
    which would leave a kernel's block almost empty. Within a model, it and `precision` follow the run's settings.
    """
    run = defaults.value
    precision = precision or run.precision
    if fused is None:
        run.notice(AttentionCall(query.shape[3], query.shape[1] // key.shape[1], complete))
        fused = [name for name in run.fused_attention if name != "cudnn" or complete]  # cuDNN takes no other mask
    time, keys = query.shape[2], key.shape[2]
    usable = [it for it in fused if it != "cudnn" or precision == "bf16"]
    if usable and time > 1:
        operands = (it.astype(jnp.bfloat16 if precision == "bf16" else jnp.float32) for it in (query, key, value))
        return on_own_rows(FUSED[usable[0]], (0, 0, 0, 0), 0)(*operands, spans).astype(query.dtype)
    block, whole = _block_and_whole(time, keys)
    if whole:
        return _attend_whole(query, key, value, spans, precision)
    if causal and keys <= _LONGEST_ROW * block:
        return attend_causally(query, key, value, spans, precision, block)
    return attend_in_blocks(query, key, value, spans, precision, block).values.astype(query.dtype)


def attend_in_part(query: Queries, key: Keys, value: Keys, spans: Sequence[Span], longest: int) -> Found:
    """As `attend`, for a part that `combine` joins to others. Its spans may be empty, and hold at most `longest`."""
    run, (batch, heads, time, size) = defaults.value, query.shape
    run.notice(AttentionCall(size, heads // key.shape[1], complete=False))
    if "kernel" in run.fused_attention and time > 1:
        from ssmjax.ops.kernels.attention import fused_attention

        operands = (it.astype(jnp.bfloat16 if run.precision == "bf16" else jnp.float32) for it in (query, key, value))
        return Found(*on_own_rows(fused_attention, (0, 0, 0, 0), 0)(*operands, spans))
    block, whole = _block_and_whole(time, key.shape[2])
    if not whole:
        return attend_in_blocks(query, key, value, spans, run.precision, block, longest if on_cpu() else None)
    mask = functools.reduce(jnp.logical_or, (span.holds(jnp.arange(key.shape[2])) for span in spans))
    mask = jnp.tile(mask, (1, heads // key.shape[1], 1))[:, None]
    grouped = (query.astype(jnp.float32) * size**-0.5).reshape(batch, key.shape[1], -1, size)
    scores = jnp.where(mask, contract("bhqd,bhkd->bhqk", grouped, key.astype(jnp.float32), run.precision), _UNSEEN)
    log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    shares = jnp.where(mask, jnp.exp(scores - log_total), 0)
    found = contract("bhqk,bhkd->bhqd", shares, value.astype(jnp.float32), run.precision)
    return Found(found.reshape(query.shape), log_total.reshape(batch, heads, time, 1))


def combine(parts: Sequence[Found]) -> Queries:
    """What one softmax over all the parts would have found, in float32."""
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, (part.log_total for part in parts)))
    shares = [jnp.exp(part.log_total - top) for part in parts]
    total = functools.reduce(jnp.add, shares)
    return functools.reduce(jnp.add, (share / total * part.values for share, part in zip(shares, parts, strict=True)))


def _block_and_whole(time: int, keys: int) -> tuple[int, bool]:
    """How many queries to take at a time, and whether it is quicker to take them all."""
    if on_cpu():
        return _CPU_BLOCK, keys <= 2 * _CPU_BLOCK
    # Each turn of a loop waits for the host, which costs more than reading the empty part of a cache.
    return _DEVICE_BLOCK, time * keys <= (2 * _DEVICE_BLOCK) ** 2


def _attend_with_cudnn(query: Queries, key: Keys, value: Keys, spans: Sequence[Span]) -> Queries:
    """Only for spans that reach from the first key to each query's own."""
    query, key, value = (it.swapaxes(1, 2) for it in (query, key, value))
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn").swapaxes(1, 2)


def _attend_with_kernel(query: Queries, key: Keys, value: Keys, spans: Sequence[Span]) -> Queries:
    from ssmjax.ops.kernels.attention import fused_attention

    return fused_attention(query, key, value, spans)[0]


FUSED = {"cudnn": _attend_with_cudnn, "kernel": _attend_with_kernel}


def _attend_whole(query: Queries, key: Keys, value: Keys, spans: Sequence[Span], precision: str) -> Queries:
    dtype, passes = (jnp.bfloat16, "default") if precision == "bf16" else (jnp.float32, "highest")
    mask = functools.reduce(jnp.logical_or, (span.holds(jnp.arange(key.shape[2])) for span in spans))
    if precision == "bf16" and activation_type(precision) == jnp.float32:
        # A CPU gains nothing from bf16 in products this small, and sums the library's softmax slowly.
        (batch, heads, time, size), group = query.shape, query.shape[1] // key.shape[1]
        scores = (query * size**-0.5).reshape(batch, heads // group, -1, size) @ key.mT
        shares = jax.nn.softmax(jnp.where(jnp.tile(mask, (1, group, 1))[:, None], scores, _UNSEEN))
        return (shares @ value).reshape(batch, heads, time, size)
    with jax.default_matmul_precision(passes):
        queries, keys, values = (it.swapaxes(1, 2).astype(dtype) for it in (query, key, value))
        found = jax.nn.dot_product_attention(queries, keys, values, mask=mask[:, None])
    return found.swapaxes(1, 2).astype(query.dtype)


def attend_causally(
    query: Queries, key: Keys, value: Keys, spans: Sequence[Span], precision: str, block: int
) -> Queries:
    """Its loops have fixed lengths, so a GPU never waits for the host, and it has derivatives of every kind."""

    def stretch(part: slice) -> Queries:
        def answer(given: tuple[Queries, Sequence[Span]]) -> Queries:
            return _attend_whole(given[0], key[:, :, : part.stop], value[:, :, : part.stop], given[1], precision)

        own = [Span(_cut(first[:, part], 1, block), _cut(last[:, part], 1, block)) for first, last in spans]
        found = jax.lax.map(jax.checkpoint(answer), (_cut(queries := query[:, :, part], 2, block), own))
        return _join(found, queries.shape[2])

    stride = block * -(-query.shape[2] // (block * _STRETCHES))
    return jnp.concatenate([stretch(slice(at, at + stride)) for at in range(0, query.shape[2], stride)], axis=2)


def attend_in_blocks(
    query: Queries,
    key: Keys,
    value: Keys,
    spans: Sequence[Span],
    precision: str,
    block: int,
    longest: int | None = None,
) -> Found:
    (batch, heads, time, size), group = query.shape, query.shape[1] // key.shape[1]
    queries = _cut(query.astype(jnp.float32) * size**-0.5, 2, block)
    # The heads of a group lie end to end along time, so that one product serves them all.
    grouped = queries.reshape(len(queries), batch, heads // group, -1, size)
    spans = [
        Span(*(jnp.tile(it, group) for it in (_cut(first, 1, block), _cut(last, 1, block, -1))))
        for first, last in spans
    ]
    most_keys = _KEYS_FOR_FEW if _are_few(grouped, precision) else block
    key_block = min(block, most_keys, key.shape[2], max(longest or block, _FEWEST_KEYS))
    results = _blocked(precision, key_block, grouped, key, value, spans)
    return Found(*(_join(it.reshape(*queries.shape[:-1], -1), time) for it in results))


def _are_few(queries: Array, precision: str) -> bool:
    return on_cpu() and precision == "fp32" and queries.shape[-2] <= _FEW_QUERIES


def _scores(query: Queries, keys: Keys, precision: str) -> Array:
    if _are_few(query, precision):
        return (query[:, :, :, None] * keys[:, :, None]).sum(axis=-1)
    return contract("bhqd,bhkd->bhqk", query, keys, precision)


def _mixed(shares: Array, values: Keys, precision: str) -> Queries:
    if not _are_few(shares, precision):
        return contract("bhqk,bhkd->bhqd", shares, values, precision)
    terms = shares[..., None] * values[:, :, None]
    if terms.shape[3] % 8 == 0:  # the compiler vectorises a sum over rows only if it is short enough to unroll
        terms = terms.reshape(*terms.shape[:3], -1, 8, terms.shape[4])
        terms = jax.lax.optimization_barrier(terms.sum(axis=4))  # or XLA joins the two sums again
    return terms.sum(axis=3)


def _cut(x: Array, axis: int, block: int, fill: int = 0) -> Array:
    """Equal blocks along `axis`, of at most `block`, stacked in front."""
    count = -(-x.shape[axis] // block)
    x = jnp.pad(x, [(0, -x.shape[axis] % count if it == axis else 0) for it in range(x.ndim)], constant_values=fill)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis, 0)


def _join(blocks: Array, time: int) -> Queries:
    return jnp.moveaxis(blocks, 0, 2).reshape(*blocks.shape[1:3], -1, blocks.shape[-1])[:, :, :time]


def _visit(
    precision: str, block: int, query: Array, key: Keys, value: Keys, spans: Sequence[Span], step: Callable, carry: Any
) -> Any:
    """Fold `step(carry, start, scores, keys, values)` over the blocks of keys that one block of queries sees."""
    total = key.shape[2]

    def turn(span: Span, lowest: Array, number: Array, carry: Any) -> Any:
        wanted = lowest + number * block
        start = jnp.minimum(wanted, total - block)  # the last block may overlap the one before it
        places = start + jnp.arange(block)
        keys, values = (jax.lax.dynamic_slice_in_dim(it, start, block, 2).astype(jnp.float32) for it in (key, value))
        seen = (span.holds(places) & (places >= wanted))[:, None]
        scores = jnp.where(seen, _scores(query, keys, precision), -jnp.inf)
        return step(carry, start, scores, keys, values)

    for span in spans:
        filled = span.first <= span.last
        lowest, highest = span.first.min(where=filled, initial=total), span.last.max(where=filled, initial=-1)
        carry = jax.lax.fori_loop(0, (highest - lowest) // block + 1, functools.partial(turn, span, lowest), carry)
    return carry


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _blocked(precision: str, block: int, queries: Array, key: Keys, value: Keys, spans: Sequence[Span]) -> tuple:
    return _forward(precision, block, queries, key, value, spans)[0]


def _forward(
    precision: str, block: int, queries: Array, key: Keys, value: Keys, spans: Sequence[Span]
) -> tuple[tuple, tuple]:
    def add(carry: tuple[Array, ...], start: Array, scores: Array, keys: Keys, values: Keys) -> tuple[Array, ...]:
        before, total, found = carry
        top = jnp.maximum(before, scores.max(axis=-1, keepdims=True))
        shares, shrink = jnp.exp(scores - top), jnp.exp(before - top)
        found = shrink * found + _mixed(shares, values, precision)
        return top, shrink * total + shares.sum(axis=-1, keepdims=True), found

    def answer(given: tuple[Array, Sequence[Span]]) -> tuple[Array, Array]:
        query, spans = given
        zero = jnp.zeros_like(query[..., :1])
        empty = zero + _UNSEEN, zero, jnp.zeros_like(query)
        top, total, found = _visit(precision, block, query, key, value, spans, add, empty)
        total = jnp.maximum(total, 1)  # only padding has less
        return found / total, top + jnp.log(total)

    found, log_totals = jax.lax.map(answer, (queries, spans))
    return (found, log_totals), (queries, key, value, spans, found, log_totals)


def _backward(precision: str, block: int, saved: tuple, pulls: tuple) -> tuple[Array, Keys, Keys, None]:
    cotangents, to_log_totals = pulls
    queries, key, value, spans, found, log_totals = saved
    product = functools.partial(contract, precision=precision)

    def added(whole: Keys, start: Array, part: Keys) -> Keys:
        part += jax.lax.dynamic_slice_in_dim(whole, start, block, axis=2)
        return jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis=2)

    def pull(carry: tuple, given: tuple) -> tuple[tuple, Array]:
        query, spans, log_total, cotangent, mean = given

        def add(carry: tuple[Array, ...], start: Array, scores: Array, keys: Keys, values: Keys) -> tuple[Array, ...]:
            to_query, to_key, to_value = carry
            shares = jnp.exp(scores - log_total)
            to_scores = shares * (product("bhqd,bhkd->bhqk", cotangent, values) - mean)
            return (
                to_query + product("bhqk,bhkd->bhqd", to_scores, keys),
                added(to_key, start, product("bhqk,bhqd->bhkd", to_scores, query)),
                added(to_value, start, product("bhqk,bhqd->bhkd", shares, cotangent)),
            )

        to_query, *onward = _visit(precision, block, query, key, value, spans, add, (jnp.zeros_like(query), *carry))
        return tuple(onward), to_query

    given = queries, spans, log_totals, cotangents, (found * cotangents).sum(axis=-1, keepdims=True) - to_log_totals
    zeros = jnp.zeros_like(key, jnp.float32), jnp.zeros_like(value, jnp.float32)
    (to_key, to_value), to_queries = jax.lax.scan(pull, zeros, given)
    return to_queries, to_key.astype(key.dtype), to_value.astype(value.dtype), None


_blocked.defvjp(_forward, _backward)
