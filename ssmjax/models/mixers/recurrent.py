"""A mixer with a vector for its state: a short convolution, a bounded valve, a recurrence's cell and a gate."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import Parameter, Segments
from ssmjax.mixers import Mixer, State, Stream, log_uniform, rms_norm, scaled, sigmoid, taps, vector_recurrence

_TAPS = 3


class Recurrent(Mixer):
    recurrence: str = "exclusive"  # or "linear", or a cell as FILE.py:NAME

    reads_positions = False

    def initial_state(self, batch_size: int) -> State:
        zero = np.zeros((batch_size, self.host.width), np.float32)
        return {"recurrence": zero, "mixer": [zero] * (_TAPS - 1)}

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        width = self.host.width
        with jax.named_scope("mixer"):
            mixed, history = segments.convolve(x, state["mixer"], self.weight("mixer_taps", taps(_TAPS, width)))
            # Time comes first from here on, as the scan wants it. This is where there is least to transpose.
            value, valve, gate = jnp.split(self.dense("input", mixed.swapaxes(0, 1), 3 * width), 3, axis=-1)
            valve = sigmoid(valve.astype(jnp.float32) - 1)  # bf16 could not hold a decay near 1
            forgetting = sigmoid(self.weight("forgetting", Parameter((width,), log_uniform(0.14, 4.5))))
            decay, drive = 1 - scaled(valve, forgetting), valve * value
            self.sow("intermediates", "decay", decay.swapaxes(0, 1))
        with jax.named_scope("scan"):
            initial, decay, drive = map(self.by_head, (state["recurrence"], decay, drive))
            states = vector_recurrence(self.recurrence, initial, decay, drive, segments).reshape(gate.shape)
            onward = {"recurrence": segments.last(states.swapaxes(0, 1), state["recurrence"]), "mixer": history}
        with jax.named_scope("output"):
            gated = rms_norm(states).astype(x.dtype) * gate * sigmoid(gate)
            return self.dense("output", gated, width, residual=True).swapaxes(0, 1), onward

    @nn.nowrap
    def by_head(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.host.heads, -1)
