"""Mamba-2: each head's matrix fades and is added to, and a group of heads shares its keys and queries."""

import flax.linen as nn
import jax

from ssmjax import Parameter, Segments, UserError, matrix_recurrence
from ssmjax.mixers import Count, MatrixMixer, State, Stream, constant, scaled, silu, stored


class Mamba2(MatrixMixer):
    state_size: Count = 128
    groups: Count = 1
    inner_expansion: Count = 2

    label = "mamba2"
    reads_positions = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.groups:
            raise UserError(f"model.mixer_options.groups is {self.groups}, but it must divide {self.heads}, the heads.")

    @property
    def inner_width(self) -> int:
        return self.inner_expansion * self.host.width

    @property
    def pieces(self) -> dict[str, int]:
        inner, keys = self.inner_width, self.groups * self.state_size
        return {"gate": inner, "value": inner, "key": keys, "query": keys, "step": self.heads}

    def initial_state(self, batch_size: int) -> State:
        convolved = self.inner_width + 2 * self.groups * self.state_size
        return self.empty_state(batch_size, self.groups, self.state_size, convolved)

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        inner = self.inner_width
        with jax.named_scope("mixer"):
            gate, *mixed, step = self.project("input", x, [*self.pieces.values()])
            (value, key, query), history = self.convolve(mixed, state, segments, bias=True)
            query, key = (it.reshape(*x.shape[:2], self.groups, -1) for it in (query, key))
            value = self.by_head(value)
            step, log_decay = self.step_and_log_decay(step)
            written = scaled(value, step).astype(value.dtype)
        # Checkpoints hold a group's matrices side by side, as [batch, groups, key, its heads' values].
        side_by_side = state["matrices"].shape
        matrices = state["matrices"].reshape(*side_by_side[:3], -1, self.head_size).swapaxes(2, 3)
        found, after = matrix_recurrence(
            query,
            key,
            written,
            log_decay,
            state=matrices.reshape(len(x), self.heads, self.state_size, self.head_size),
            segments=segments,
            chunk=self.chunk or None,
        )
        onward = {"matrices": after.reshape(matrices.shape).swapaxes(2, 3).reshape(side_by_side), "history": history}
        with jax.named_scope("output"):
            found += self.weight("skip", Parameter((self.heads,), constant(1)))[:, None] * value
            found = stored(found.reshape(gate.shape).astype(x.dtype)) * silu(gate)
            found = self.normalize(found.reshape(-1, inner // self.groups)).reshape(gate.shape)
            found = scaled(found, self.gain(inner)).astype(x.dtype)
            return self.dense("output", found, x.shape[-1], residual=True), onward
