"""The matrix recurrence and its gradient on a GPU, in two launches each. `matrix_programs.py` has the kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import triton
from jaxtyping import Array, Bool

from ssmjax.hardware.mesh import on_own_rows
from ssmjax.ops.kernels import matrix_programs as programs
from ssmjax.ops.kernels.launching import current_target, exact_products, launch
from ssmjax.ops.matrix.definition import Inputs, Matrices
from ssmjax.ops.products import activation_type, stored

_SMALLEST_BLOCK = 16  # that Triton's products take


def fused_recurrence(
    state: Matrices, inputs: Inputs, resets: Bool[Array, "batch time"] | None, precision: str
) -> tuple[Matrices, Array]:
    """What `chunked` computes, without forks."""
    if inputs.log_decay.shape[3] > 1:  # each head's decays then make its keys its own
        query, key = (it.repeat(state.shape[1] // it.shape[2], axis=2) for it in (inputs.query, inputs.key))
        inputs = inputs._replace(query=query, key=key)
    operands = jax.tree.map(lambda it: stored(it.astype(activation_type(precision))), inputs)
    return on_own_rows(_in_whole_chunks, (0, 0, 0), 0)(state, operands._replace(log_decay=inputs.log_decay), resets)


def _in_whole_chunks(state: Matrices, inputs: Inputs, resets: Array | None) -> tuple[Matrices, Array]:
    time, chunk = inputs.value.shape[1], _sizes(inputs).chunk

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -time % chunk), *[(0, 0)] * (x.ndim - 2)])

    def running_sum(x: Array) -> Array:
        """Within each chunk. As a product it takes one launch, where `cumsum` takes several."""
        chunks = x.reshape(-1, chunk, x[0, 0].size).astype(jnp.float32)
        return jnp.einsum("ij,cjh->cih", np.tri(chunk, dtype=np.float32), chunks, precision="highest").reshape(x.shape)

    inputs, resets = jax.tree.map(pad, (inputs, resets))
    texts = None if resets is None else running_sum(resets).astype(jnp.int32)
    state, outputs = _recurrence(state, inputs._replace(log_decay=running_sum(inputs.log_decay)), texts)
    return state, outputs[:, :time]


def _sizes(inputs: Inputs) -> programs.Sizes:
    """The blocks are chosen by what the compiler reports of registers and shared memory. No card has timed them."""
    (_, time, heads, value_size), (groups, key_size) = inputs.value.shape, inputs.key.shape[2:]
    by_channel, backend = inputs.log_decay.shape[3] > 1, current_target().backend
    whole_key, whole_value = (max(_SMALLEST_BLOCK, triton.next_power_of_2(it)) for it in (key_size, value_size))
    is_heavy = inputs.value.dtype == jnp.float32 or whole_key > 128
    if backend == "hip":
        chunk, key_block, value_block = (16, 16, 16) if is_heavy else (32, 16, 32)
    elif backend == "cuda":
        chunk, key_block, value_block = (32, 16, 16) if is_heavy else (64, 16 if by_channel else 32, 32)
    else:  # the interpreter pays for each block, whatever its size
        chunk = key_block = value_block = 64
    return programs.Sizes(
        groups=groups,
        heads=heads,
        key_size=key_size,
        value_size=value_size,
        by_channel=by_channel,
        chunk=chunk,
        chunks=triton.cdiv(time, chunk),
        levels=chunk.bit_length() - 1,
        whole_key=whole_key,
        key_block=min(key_block, whole_key),
        value_block=min(value_block, whole_value),
        exact=exact_products(),
        is_amd=backend == "hip",
    )


@jax.custom_vjp
def _recurrence(state: Matrices, inputs: Inputs, texts: Array | None) -> tuple[Matrices, Array]:
    """Here `log_decay` is summed from the start of each chunk, and `texts` counts the resets since then."""
    return _forward(state, inputs, texts, for_gradient=False)[0]


def _forward(
    state: Matrices, inputs: Inputs, texts: Array | None, for_gradient: bool = True
) -> tuple[tuple[Matrices, Array], tuple]:
    query, key, value, total, erase = inputs
    sizes, rows = _sizes(inputs), len(state)
    scores, inverse = (jax.ShapeDtypeStruct((*it.shape[:3], sizes.chunk), value.dtype) for it in (key, value))
    scores, inverse, *decayed = launch(
        programs.weigh_pairs,
        (rows * sizes.chunks, sizes.groups if erase is None else sizes.heads),
        [query, key, erase, total, texts],
        [scores, None if erase is None else inverse, *([query, key, erase] if sizes.by_channel else [None] * 3)],
        **_options(sizes),
    )
    carrying = [*(decayed if sizes.by_channel else [query, key, erase]), total, texts, scores, inverse]
    states = jax.ShapeDtypeStruct((rows * sizes.chunks, *state.shape[1:]), value.dtype) if for_gradient else None
    outputs, state, states, written = launch(
        programs.carry_state,
        (rows * sizes.heads, triton.cdiv(sizes.value_size, sizes.value_block)),
        [*carrying, value, state],
        [value, state, states, value if for_gradient and erase is not None else None],
        **_options(sizes),
    )
    inputs = inputs if written is None else inputs._replace(value=written)
    return (state, outputs), (inputs, texts, carrying, states)


def _backward(saved: tuple, cotangents: tuple[Matrices, Array]) -> tuple[Matrices, Inputs, None]:
    (inputs, texts, carrying, states), (to_state, to_outputs) = saved, cotangents
    query, key, written, total, erase = inputs
    sizes, rows = _sizes(inputs), len(to_state)
    to_value, to_state, to_states = launch(
        programs.carry_gradient,
        (rows * sizes.heads, triton.cdiv(sizes.value_size, sizes.value_block)),
        [*carrying, to_outputs, to_state],
        [written, to_state, states],
        **_options(sizes),
    )
    key_blocks = triton.cdiv(sizes.key_size, sizes.key_block)
    shares = jax.ShapeDtypeStruct((*total.shape[:3], key_blocks), total.dtype)
    to_query, to_key, to_erase, to_total = launch(
        programs.gather_gradients,
        (rows * sizes.chunks, sizes.groups, key_blocks),
        [query, key, erase, total, texts, written, states, to_outputs, None if erase is None else to_value, to_states],
        [query, key, erase, total if sizes.by_channel else shares],
        **_options(dataclasses.replace(sizes, value_block=sizes.key_block)),  # it has the most to keep in registers
    )
    to_total = to_total if sizes.by_channel else to_total.sum(axis=-1, keepdims=True)
    return to_state, Inputs(to_query, to_key, to_value, to_total, to_erase), None


def _options(sizes: programs.Sizes) -> dict:
    return {"sizes": sizes} | ({"warps": 8, "stages": 1} if sizes.is_amd else {"warps": 4, "stages": 2})


_recurrence.defvjp(_forward, _backward)
