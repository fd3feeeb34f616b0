"""A cell for testing the fused scan's translator."""

import jax
import jax.numpy as jnp


def every_operation(state, decay, drive):
    """It and its derivative use every primitive that can be translated, and each term counts in the result."""
    whole = (3 * drive).astype(jnp.int32)
    flag = ((drive > 0) & ~(state >= 1)) | ((whole == 2) != (decay <= 0.7))
    terms = [
        jnp.abs(state) * jnp.sign(drive) - jnp.cos(state) / (2 + jnp.sin(drive)),
        jnp.exp(-decay) + jnp.exp2(decay) + jnp.expm1(decay) + jnp.log(decay) + jnp.log1p(decay),
        jnp.sqrt(decay) + jax.lax.rsqrt(decay) + jnp.square(drive) + drive**3 + decay**-2 + decay**drive,
        jnp.maximum(state, drive) + 2 * jnp.minimum(state, 0.5) + jnp.where(drive < state, decay, 0.25),
        jax.lax.clamp(-decay, drive, decay) + jnp.log2(decay),
        jax.nn.sigmoid(state) + jax.nn.softplus(drive) + jax.nn.relu(state) + jax.nn.gelu(drive) + jax.nn.elu(state),
        jax.lax.select_n(jnp.clip(whole, 0, 2), state, decay, drive) + jax.lax.div(whole, jnp.int32(2)) + flag,
        jax.lax.stop_gradient(drive) * decay + jnp.ones(()).reshape(1) + decay**whole,
        jax.lax.stop_gradient(decay.astype(jnp.float16) + decay.astype(jnp.bfloat16).astype(jnp.float16)),
    ]
    return jnp.tanh(decay * state) + 0.1 * sum(terms)
