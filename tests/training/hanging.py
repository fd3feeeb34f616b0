"""A mixer that stops answering, as a deadlock in a library does."""

import os
import time

import flax.linen as nn
import jax
import numpy as np

ROWS = 5  # the batch size with which it hangs, which the check of a plug-in does not use


class Hanging(nn.Module):
    width: int
    hangs_while: str = ""  # a file. Once it hangs, it writes to that file

    def initial_state(self, batch_size):
        return np.zeros((batch_size, 1), np.float32)

    @nn.compact
    def __call__(self, x, state, segments):
        def wait(value):
            if os.path.exists(self.hangs_while):
                with open(self.hangs_while, "w") as file:
                    file.write("hanging")
            while os.path.exists(self.hangs_while):
                time.sleep(0.05)
            return np.zeros_like(value)

        if len(x) == ROWS:
            first = jax.lax.stop_gradient(x[0, 0, 0])
            x += jax.pure_callback(wait, jax.ShapeDtypeStruct((), x.dtype), first)
        return nn.Dense(self.width)(x), state
