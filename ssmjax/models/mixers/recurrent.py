"""A mixer with a vector for its state: a short convolution, a bounded valve, a recurrence's cell and a gate."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ssmjax.arrays import State
from ssmjax.models.layers import rms_norm, sigmoid
from ssmjax.models.mixers.base import Mixer, Stream
from ssmjax.models.parameters import Parameter, log_uniform, taps
from ssmjax.ops.products import scaled
from ssmjax.ops.recurrences import find_recurrence
from ssmjax.ops.segments import Segments

_TAPS = 3


class Recurrent(Mixer):
    recurrence: str

    needs_positions = False  # and so the states that release 1 stored, which hold no count, are whole

    def initial_state(self, batch_size: int) -> State:
        zero = np.zeros((batch_size, self.model.width), np.float32)
        return {"recurrence": zero, "mixer": [zero] * (_TAPS - 1)}

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        width = self.model.width
        with jax.named_scope("mixer"):
            mixed, history = segments.convolve(x, state["mixer"], self.weight("mixer_taps", taps(_TAPS, width)))
            # Time comes first from here on, as the scan wants it. This is where there is least to transpose.
            value, valve, gate = jnp.split(self.dense("input", mixed.swapaxes(0, 1), 3 * width), 3, axis=-1)
            valve = sigmoid(valve.astype(jnp.float32) - 1)  # bf16 could not hold a decay near 1
            forgetting = sigmoid(self.weight("forgetting", Parameter((width,), log_uniform(0.14, 4.5))))
            decay, drive = 1 - scaled(valve, forgetting), valve * value
        with jax.named_scope("scan"):
            states = self._states(state["recurrence"], decay, drive, segments).reshape(gate.shape)
            onward = {"recurrence": segments.last(states.swapaxes(0, 1), state["recurrence"]), "mixer": history}
        with jax.named_scope("output"):
            gated = rms_norm(states).astype(x.dtype) * gate * sigmoid(gate)
            return self.dense("output", gated, width, residual=True).swapaxes(0, 1), onward

    @nn.nowrap
    def _states(self, initial: jax.Array, decay: jax.Array, drive: jax.Array, segments: Segments) -> jax.Array:
        recurrence = find_recurrence(self.recurrence, self.model.scan)
        initial, decay, drive = (it.reshape(*it.shape[:-1], self.model.heads, -1) for it in (initial, decay, drive))
        if segments.forks is None:
            keep = None if segments.resets is None else (~segments.resets.T[..., None, None]).astype(jnp.float32)
            return recurrence(initial, decay, drive, keep)
        inputs = decay.swapaxes(0, 1), drive.swapaxes(0, 1)
        return segments.scan(lambda state, now: (recurrence.cell(state, *now),) * 2, initial, inputs)[1].swapaxes(0, 1)
