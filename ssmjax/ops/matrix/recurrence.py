"""`matrix_recurrence`: checks its arguments, reduces them to the one case of `definition.py`, and picks a form."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.errors import UserError, unknown
from ssmjax.ops.defaults import Form, defaults, on_cpu
from ssmjax.ops.matrix.chunked import chunked
from ssmjax.ops.matrix.definition import Inputs, Matrices, step
from ssmjax.ops.matrix.one_token import step_on_cpu
from ssmjax.ops.obstacles import obstacle
from ssmjax.ops.segments import Segments

# Its exponential is 0 in float32, so raising a log decay to this changes no result. Left at -1e9 or -inf, it would
# swallow the later decays of its chunk in their running sum.
_FORGETS_ALL = -104.0


class MatrixCall(NamedTuple):
    """What decides the speed of a call, apart from its batch and length. A kernel has a trial for each."""

    groups: int
    heads: int
    key_size: int
    value_size: int
    writes: int
    by_channel: bool
    erases: bool
    chunk: int | None
    precision: Literal["fp32", "bf16"] | None = None  # where the call names its own


def matrix_recurrence(
    query: Float[Array, "batch time groups key"],
    key: Float[Array, "batch time groups *writes key"],
    value: Float[Array, "batch time heads *writes value"],
    log_decay: Float[Array, "batch time heads *key"],
    erase: Float[Array, "batch time heads *writes key"] | None = None,
    *,
    state: Matrices | None = None,
    segments: Segments | None = None,
    chunk: int | None = None,
    form: Form | None = None,
    precision: Literal["fp32", "bf16"] | None = None,
) -> tuple[Float[Array, "batch time heads value"], Matrices]:
    """Each token's output, in the type of `value`, and the float32 state after the last. For each head:

        S = diag(exp(log_decay)) S
        for each of the token's writes:   S = S + key (value - S^T erase)^T
        output = S^T query

    `log_decay` is at most 0, for each head or each of its key's channels. `query`, `key` and `erase` may have fewer
    heads than `value`, which neighbouring heads then share. `state` is zeros unless given, and again after a reset.
    Within a model, `form` and `precision` follow the run's settings. Elsewhere they are "chunked" and "fp32".

    Gated DeltaNet, with `beta` of [batch, time, heads, 1]:

        outputs, state = matrix_recurrence(query, key, beta * value, log_decay, beta * key)
    """
    run = defaults.value
    call = _describe(query, key, value, log_decay, erase, chunk)
    if form in (None, "kernel"):
        run.notice(call._replace(precision=precision))
    form, precision = form or run.form, precision or run.precision
    batch, time = value.shape[:2]
    segments = segments or Segments((batch, time))
    state_shape = batch, call.heads, call.key_size, call.value_size
    _check_options(state, state_shape, segments, (batch, time), form, precision)

    state = jnp.zeros(state_shape, jnp.float32) if state is None else jnp.asarray(state, jnp.float32)
    inputs, marks = _one_write_a_token(call, Inputs(query, key, value, log_decay, erase), segments)
    with jax.named_scope("scan"):
        if form == "step" or time <= 1:
            with_float32 = jax.tree.map(lambda it: it.astype(jnp.float32), inputs)
            state, outputs = marks.scan(step_on_cpu if form != "step" and on_cpu() else step, state, with_float32)
        elif form == "kernel" and marks.forks is None:
            state, outputs = _kernel()(state, *_without_padding(inputs, marks), precision)
        else:
            state, outputs = chunked(
                state, *_without_padding(inputs, marks), marks.forks, chunk=chunk, precision=precision
            )
    return outputs[:, call.writes - 1 :: call.writes].astype(value.dtype), state


def _kernel() -> Callable:
    if found := obstacle("matrix"):
        raise UserError(f"The kernel cannot run here: {found.cause}. {found.remedy or 'Leave form out'}.")
    from ssmjax.ops.kernels.matrix import fused_recurrence  # it needs Triton

    return fused_recurrence


def _one_write_a_token(call: MatrixCall, given: Inputs, segments: Segments) -> tuple[Inputs, Segments]:
    """Several writes are a longer sequence. A token decays before its first, and is read after its last."""
    (batch, time), writes = segments.shape, call.writes

    def in_turn(x: Array, heads: int) -> Array:
        x = x.swapaxes(2, 3).reshape(batch, time * writes, x.shape[2], x.shape[4]) if x.ndim == 5 else x
        return jnp.repeat(x, heads // x.shape[2], axis=2)

    def at_first(x: Any) -> Any:
        gaps = [(0, 0, 0), (0, writes - 1, writes - 1), *[(0, 0, 0)] * (x.ndim - 2)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), gaps) if writes > 1 else x

    log_decay = jnp.maximum(given.log_decay, _FORGETS_ALL).astype(jnp.float32)
    inputs = Inputs(
        in_turn(jnp.repeat(given.query, writes, axis=1), call.groups),
        in_turn(given.key, call.groups),
        in_turn(given.value, call.heads),
        at_first(log_decay if call.by_channel else log_decay.reshape(batch, time, call.heads, 1)),
        None if given.erase is None else in_turn(given.erase, call.heads),
    )
    lengths = None if segments.lengths is None else segments.lengths * writes
    return inputs, Segments((batch, time * writes), lengths, *jax.tree.map(at_first, (segments.resets, segments.forks)))


def _without_padding(inputs: Inputs, segments: Segments) -> tuple[Inputs, Array | None]:
    """The inputs and the resets, such that padding neither forgets nor writes."""
    if segments.lengths is None:
        return inputs, segments.resets
    real = segments.real
    inputs = jax.tree.map(lambda x: jnp.where(real[..., None, None], x, 0), inputs)
    return inputs, None if segments.resets is None else segments.resets & real


def _describe(
    query: Array, key: Array, value: Array, log_decay: Array, erase: Array | None, chunk: int | None
) -> MatrixCall:
    def refuse(name: str, x: Array, wanted: str) -> UserError:
        return UserError(f"matrix_recurrence got {list(x.shape)} as the shape of {name}. Give {wanted}.")

    if value.ndim not in (4, 5) or 0 in value.shape[2:]:
        raise refuse("value", value, "[batch, time, heads, value], or [batch, time, heads, writes, value]")
    batch, time, heads, *writes, value_size = value.shape
    key_size = query.shape[-1] if query.ndim else 0
    for name, x, rest in (("query", query, []), ("key", key, writes), ("erase", erase, writes)):
        if x is None:
            continue
        if x.shape[:2] + x.shape[3:] != (batch, time, *rest, key_size) or 0 in x.shape[2:] or heads % x.shape[2]:
            raise refuse(name, x, f"{[batch, time, heads, *rest, key_size]}, or fewer heads that divide {heads}")
    rows = batch, time, heads
    if log_decay.shape not in (rows, (*rows, 1), (*rows, key_size)):
        raise refuse("log_decay", log_decay, f"{list(rows)}, or {[*rows, key_size]} for each channel")
    if chunk is not None and chunk < 1:
        raise UserError(f"matrix_recurrence got a chunk of {chunk}. Give at least 1, or None.")
    return MatrixCall(
        groups=query.shape[2] if query.shape[2] == key.shape[2] else heads,
        heads=heads,
        key_size=key_size,
        value_size=value_size,
        writes=writes[0] if writes else 1,
        by_channel=log_decay.shape[3:] not in ((), (1,)),
        erases=erase is not None,
        chunk=chunk,
    )


def _check_options(
    state: Array | None, state_shape: tuple, segments: Segments, rows: tuple, form: str, precision: str
) -> None:
    if state is not None and state.shape != state_shape:
        raise UserError(
            f"matrix_recurrence got {list(state.shape)} as the shape of state. "
            f"Give [batch, heads, key, value], which is {list(state_shape)}."
        )
    if tuple(segments.shape) != rows:
        raise UserError(
            f"matrix_recurrence got segments of {list(segments.shape)} for inputs of {list(rows)}. "
            "Give inputs that begin with [batch, time], and several writes on an axis of their own."
        )
    if form not in (forms := ("step", "chunked", "kernel")):
        raise unknown("form", form, forms)
    if precision not in (precisions := ("fp32", "bf16")):
        raise unknown("precision", precision, precisions)
