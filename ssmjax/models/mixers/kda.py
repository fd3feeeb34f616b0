"""Kimi Delta Attention: Gated DeltaNet in which each channel of a key fades at a rate of its own."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ssmjax import Segments, matrix_recurrence
from ssmjax.mixers import MatrixMixer, State, Stream, scaled, sigmoid, unit


class KDA(MatrixMixer):
    negative_eigenvalues: bool = False

    label = "kda"
    reads_positions = False

    @property
    def pieces(self) -> dict[str, int]:
        # The gate and the step each pass through a head's size, which keeps their weights few.
        narrow = {"narrow_gate": self.head_size, "narrow_step": self.head_size}
        return dict.fromkeys(("query", "key", "value"), self.inner_width) | narrow | {"beta": self.heads}

    def initial_state(self, batch_size: int) -> State:
        return self.empty_state(batch_size, self.heads, self.head_size, 3 * self.inner_width)

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        width, size = self.inner_width, self.head_size
        with jax.named_scope("mixer"):
            *mixed, gate, step, beta = self.project("input", x, [*self.pieces.values()])
            mixed, history = self.convolve(mixed, state, segments, bias=False)
            query, key, value = map(self.by_head, mixed)
            query, key = unit(query) * size**-0.5, unit(key)
            beta = sigmoid(self.by_head(beta).astype(jnp.float32)) * (2 if self.negative_eigenvalues else 1)
            self.sow("intermediates", "beta", beta)
            _, log_decay = self.step_and_log_decay(self.dense("step", step, width))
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
            gate = sigmoid(self.dense("output_gate", gate, width))
            found = scaled(self.normalize(found), self.gain(size)).reshape(x.shape) * gate
            output = self.dense("output", found.astype(x.dtype), width, residual=True)
        return output, {"matrices": matrices, "history": history}
