"""Gated DeltaNet: a new value replaces what its key already finds. DeltaProduct does that several times a token."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from ssmjax import Segments, UserError, matrix_recurrence
from ssmjax.mixers import Count, MatrixMixer, Natural, State, Stream, scaled, sigmoid, silu, unit


class DeltaNet(MatrixMixer):
    negative_eigenvalues: bool = False
    value_heads: Natural = 0  # 0: as many as fill the model's width
    key_heads: Natural = 0  # 0: one for each value head. With fewer, neighbouring heads share their keys and queries
    key_size: Natural = 0  # 0: head_size, which is a value's size

    label = "deltanet"
    reads_positions = False
    writes = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.keys[0]:
            raise UserError(
                f"model.mixer_options.key_heads is {self.key_heads}, but it must divide {self.heads}, the value heads."
            )

    @property
    def inner_width(self) -> int:
        return self.value_heads * self.head_size or self.host.width

    @property
    def keys(self) -> tuple[int, int]:
        """How many heads of keys there are, and their size."""
        return self.key_heads or self.heads, self.key_size or self.head_size

    @property
    def pieces(self) -> dict[str, int]:
        keys, width, writes = math.prod(self.keys), self.inner_width, self.writes
        mixed = {"query": keys, "key": writes * keys, "value": writes * width}
        return mixed | {"gate": width, "beta": writes * self.heads, "step": self.heads}

    def initial_state(self, batch_size: int) -> State:
        key_heads, key_size = self.keys
        convolved = (1 + self.writes) * key_heads * key_size + self.writes * self.inner_width
        return self.empty_state(batch_size, self.heads, key_size, convolved)

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        writes = self.writes
        key_heads, key_size = self.keys
        with jax.named_scope("mixer"):
            *mixed, gate, beta, step = self.project("input", x, [*self.pieces.values()])
            (query, key, value), history = self.convolve(mixed, state, segments, bias=False)
            # XLA's CPU runtime is slow to sum an array that has an axis of size 1.
            each_write = [writes] * (writes > 1)
            value, beta = (it.reshape(*x.shape[:2], self.heads, *each_write, -1) for it in (value, beta))
            key = unit(key.reshape(*x.shape[:2], key_heads, *each_write, key_size))
            query = unit(query.reshape(*x.shape[:2], key_heads, key_size)) * key_size**-0.5
            beta = sigmoid(beta.astype(jnp.float32)) * (2 if self.negative_eigenvalues else 1)
            self.sow("intermediates", "beta", beta)
            _, log_decay = self.step_and_log_decay(step)
        found, matrices = matrix_recurrence(
            query,
            key,
            scaled(value, beta),
            log_decay,
            erase=scaled(jnp.repeat(key, self.heads // key_heads, axis=2), beta),
            state=state["matrices"],
            segments=segments,
            chunk=self.chunk or None,
        )
        with jax.named_scope("output"):
            found = scaled(self.normalize(found), self.gain(self.head_size)).reshape(gate.shape) * silu(gate)
            output = self.dense("output", found.astype(x.dtype), x.shape[-1], residual=True)
        return output, {"matrices": matrices, "history": history}


class DeltaProduct(DeltaNet):
    """With beta up to 2 a write can reflect the state, and two reflections can turn it."""

    negative_eigenvalues: bool = True
    writes: Count = 2

    label = "deltaproduct"
