"""A mixer with weights of its own and a matrix for its state: a gated delta rule.

ssmjax check examples/delta_mixer.py:Delta
ssmjax train ssm-tiny --set model.mixers=examples/delta_mixer.py:Delta --set model.mixer_options.head_size=8
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import ssmjax


class Delta(nn.Module):
    width: int  # no default, so it is the model's
    head_size: int = 16  # the setting model.mixer_options.Delta.head_size

    def initial_state(self, batch_size: int) -> Any:
        memory = jnp.zeros((batch_size, self.width // self.head_size, self.head_size, self.head_size))
        return {"memory": memory, "recent": [jnp.zeros((batch_size, self.width))] * 2}

    @nn.compact
    def __call__(self, x: jax.Array, state: Any, segments: ssmjax.Segments) -> tuple[jax.Array, Any]:
        heads = self.width // self.head_size
        taps = self.param("taps", nn.initializers.constant(0.5), (3, self.width))
        x, recent = segments.convolve(x, state["recent"], taps)
        query, key, value = (nn.Dense(self.width, name=name)(x).reshape(*x.shape[:2], heads, -1) for name in "qkv")
        key *= jax.lax.rsqrt(jnp.sum(key * key, axis=-1, keepdims=True) + 1e-6)
        rate = nn.sigmoid(nn.Dense(heads, name="rate")(x))
        decay = nn.sigmoid(nn.Dense(heads, name="decay")(x) + 3)

        def step(memory: jax.Array, now: tuple) -> tuple[jax.Array, jax.Array]:
            query, key, value, rate, decay = now  # of one token in each row
            memory *= decay[..., None, None]
            error = value - jnp.einsum("bhkv,bhk->bhv", memory, key)
            memory += jnp.einsum("bh,bhk,bhv->bhkv", rate, key, error)
            return memory, jnp.einsum("bhkv,bhk->bhv", memory, query)

        memory, found = segments.scan(step, state["memory"], (query, key, value, rate, decay))
        output = nn.Dense(self.width, kernel_init=nn.initializers.zeros, name="output")
        return output(nn.RMSNorm()(found).reshape(x.shape)), {"memory": memory, "recent": recent}
