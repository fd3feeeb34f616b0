"""Gated DeltaNet: a new value replaces what its key already finds. DeltaProduct does that several times a token."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ssmjax import Segments, matrix_recurrence
from ssmjax.mixers import Count, MatrixMixer, State, Stream, scaled, sigmoid, silu, unit


class DeltaNet(MatrixMixer):
    negative_eigenvalues: bool = False

    label = "deltanet"
    reads_positions = False
    writes = 1

    def initial_state(self, batch_size: int) -> State:
        return self.empty_state(batch_size, self.heads, self.head_size, (1 + 2 * self.writes) * self.inner_width)

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        width, writes = self.inner_width, self.writes
        with jax.named_scope("mixer"):
            sizes = [width, writes * width, writes * width, width, writes * self.heads, self.heads]
            *mixed, gate, beta, step = self.project("input", x, sizes)
            (query, key, value), history = self.convolve(mixed, state, segments, bias=False)
            # XLA's CPU runtime is slow to sum an array that has an axis of size 1.
            each_write = (*x.shape[:2], self.heads, *[writes] * (writes > 1), -1)
            key, value, beta = (it.reshape(each_write) for it in (key, value, beta))
            query, key = unit(self.by_head(query)) * self.head_size**-0.5, unit(key)
            beta = sigmoid(beta.astype(jnp.float32)) * (2 if self.negative_eigenvalues else 1)
            self.sow("intermediates", "beta", beta)
            _, log_decay = self.step_and_log_decay(step)
        found, matrices = matrix_recurrence(
            query,
            key,
            scaled(value, beta),
            log_decay,
            erase=scaled(key, beta),
            state=state["matrices"],
            segments=segments,
            chunk=self.chunk or None,
        )
        with jax.named_scope("output"):
            found = scaled(self.normalize(found), self.gain(self.head_size)).reshape(x.shape) * silu(gate)
            output = self.dense("output", found.astype(x.dtype), width, residual=True)
        return output, {"matrices": matrices, "history": history}


class DeltaProduct(DeltaNet):
    """With beta up to 2 a write can reflect the state, and two reflections can turn it."""

    negative_eigenvalues: bool = True
    writes: Count = 2

    label = "deltaproduct"
