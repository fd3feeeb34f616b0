"""A plain Flax module as a mixer. Its weights and its state are kept under the name `mixer`."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ssmjax.arrays import State
from ssmjax.models.mixers.base import Mixer, Stream
from ssmjax.models.mixers.survey import check_result
from ssmjax.ops.segments import Segments


class PluggedIn(Mixer):
    make: Callable[..., Any]  # the module's class, with its fields given

    def initial_state(self, batch_size: int) -> State:
        return {"mixer": jax.tree.map(jnp.asarray, self.make(parent=None).initial_state(batch_size))}

    def context_limit(self) -> int | None:
        return getattr(self.make(parent=None), "context_limit", lambda: None)()

    @nn.compact
    def __call__(self, x: Stream, state: State, segments: Segments) -> tuple[Stream, State]:
        x = x.astype(jnp.float32)  # the module need not know of bf16
        # Without "highest", a GPU rounds float32 operands to tf32 and a TPU to bf16.
        with jax.default_matmul_precision("highest" if self.host.precision == "fp32" else "default"):
            y, onward = check_result(self.make(name="mixer")(x, state["mixer"], segments), x, state["mixer"])
        return y, {"mixer": onward}
