"""What the Flax blocks share."""

import functools
import operator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ssmjax.arrays import Params, State


class Layer(nn.Module):
    """A module whose `init` returns a plan of its weights, and leaves drawing them to `parameters.draw`."""

    model: Any

    def weight(self, name: str, plan: Any) -> Any:
        """`plan` is a Parameter, or a dictionary of them."""
        if self.is_initializing():
            self.put_variable("params", name, plan)
            return jax.tree.map(lambda it: jnp.zeros(it.shape), plan, is_leaf=lambda it: hasattr(it, "shape"))
        return self.get_variable("params", name)

    @nn.nowrap
    def plan(self, *example: Any) -> dict[str, Any]:
        return jax.eval_shape(lambda: self.init({}, *example))["params"]


def run_stack(
    block: Layer, params: Params, x: Array, states: list[State], shared: Any, noise: Array | None, recompute: bool
) -> tuple[Array, list[State]]:
    """`x, state = block(x, state, shared, noise)` with the weights of each of the parts block_0, block_1, ..."""
    layers = []
    for n, state in enumerate(states):
        noise = None if noise is None else scramble(noise + 1)
        layers.append((params[f"block_{n}"], state, noise))
    run = functools.partial(_run_block, type(block), block.model, shared)
    if recompute:
        # As a loop. Unrolled, XLA's CPU compiler merges the recomputation away and saves nothing.
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *layers)
        with jax.named_scope("blocks"):
            x, after = jax.lax.scan(jax.checkpoint(run, prevent_cse=False), x, stacked)
        return x, [jax.tree.map(operator.itemgetter(n), after) for n in range(len(layers))]
    onward = []
    for n, layer in enumerate(layers):
        with jax.named_scope(f"block_{n}"):
            x, state = run(x, layer)
        onward.append(state)
    return x, onward


# Jitted so that a block is traced and differentiated once, however deep the stack.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_block(kind: type[Layer], model: Any, shared: Any, x: Array, layer: tuple) -> Any:
    weights, state, noise = layer
    return kind(model).apply({"params": weights}, x, state, shared, noise)


def rms_norm(x: Array) -> Array:
    """Without a gain: the weights that read the result can learn any scale."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def sigmoid(x: Array) -> Array:
    """Through tanh, which needs neither an exponential nor a second saved array for its gradient."""
    return 0.5 + 0.5 * jnp.tanh(0.5 * x)


def scramble(words: Array) -> Array:
    """A hash of uint32 values, with MurmurHash3's mixing constants. Stored n-gram tables depend on it."""
    words = (words ^ words >> 16) * jnp.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * jnp.uint32(0xC2B2AE35)
    return words ^ words >> 16


def dropout(x: Array, rate: float, noise: Array | None) -> Array:
    """`noise` is two random uint32 words, or None for no dropout.

    Hashing each position with them costs a CPU far less, to compile and to run, than JAX's generator.
    """
    if noise is None or rate == 0:
        return x
    positions = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    bits = scramble(scramble(positions + scramble(noise[0])) + noise[1])
    return jnp.where(bits >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)
