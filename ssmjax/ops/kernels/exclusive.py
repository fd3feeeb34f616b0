"""The exclusive scan and its gradient, each as one sweep."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.ops.exclusive import exclusive_cell, reverse_cell
from ssmjax.ops.kernels import gpu, tpu


def _platform_sweep(
    step: Callable, initial: Array, inputs: Sequence[Array], output_count: int, reverse: bool
) -> Sequence[Array]:
    """The sweep of the platform that the program is lowered for. A CPU interprets the GPU's."""
    on_gpu, on_tpu = (
        functools.partial(it.sweep, step, output_count=output_count, reverse=reverse) for it in (gpu, tpu)
    )
    interpreted = functools.partial(on_gpu, interpret=True)
    return jax.lax.platform_dependent(initial, inputs, cuda=on_gpu, rocm=on_gpu, tpu=on_tpu, default=interpreted)


@functools.partial(jax.jit, static_argnames="sweep")
def fused_scan(
    initial: Float[Array, "*rows width"],
    decay: Float[Array, "time *rows width"],
    drive: Float[Array, "time *rows width"],
    keep: Float[Array, "time *rows 1"] | None = None,
    *,
    sweep: Callable = _platform_sweep,
) -> Float[Array, "time *rows width"]:
    """What `exclusive_scan` computes."""
    keep = jnp.broadcast_to(1 if keep is None else keep, (*drive.shape[:-1], 1)).astype(drive.dtype)
    sequences = (x.reshape(len(x), -1, x.shape[-1]) for x in (decay, drive, keep))
    return _scan(sweep, initial.reshape(-1, initial.shape[-1]), *sequences).reshape(drive.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(sweep: Callable, initial: Array, decay: Array, drive: Array, keep: Array) -> Array:
    return _forward(sweep, initial, decay, drive, keep)[0]


def _forward(sweep: Callable, initial: Array, decay: Array, drive: Array, keep: Array) -> tuple[Array, tuple]:
    _, states = sweep(_forward_step, initial, (decay, drive, keep), output_count=1, reverse=False)
    return states, (initial, decay, drive, keep, states)


def _backward(sweep: Callable, saved: tuple, cotangents: Array) -> tuple[Array | None, ...]:
    initial, decay, drive, keep, states = saved
    inputs = (cotangents, jnp.concatenate([initial[None], states[:-1]]), decay, drive, keep)
    return *sweep(_backward_step, jnp.zeros_like(initial), inputs, output_count=2, reverse=True), None


def _forward_step(state: Array, decay: Array, drive: Array, keep: Array) -> tuple[Array, Array]:
    state = exclusive_cell(state * keep, decay, drive)
    return state, state


def _backward_step(later: Array, cotangent: Array, before: Array, a: Array, b: Array, keep: Array) -> tuple[Array, ...]:
    """dh, da and db, in the notation of `ssmjax.ops.exclusive`."""
    g, h = later + cotangent, before * keep
    earlier, d = reverse_cell(g, h, a, b)
    return earlier * keep, g * h, g + d * h


_scan.defvjp(_forward, _backward)
