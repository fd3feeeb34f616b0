"""What the stack asks of a mixer."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.arrays import Part, State
from ssmjax.ops.matrix.recurrence import Defaults, MatrixCall, defaults
from ssmjax.ops.segments import Segments

Stream = Float[Array, "batch time width"]


class Mixer(nn.Module):
    """`mixer(x, state, segments) -> (y, state)`. The block normalises `x`, and adds `y` to the stream.

    The weights and the state are dictionaries whose entries sit beside the block's own: `up`, `down`, `mlp...` and
    `..._norm`. A field with a default is the setting `model.mixer_options.NAME`.
    """

    model: Any  # the Stack

    needs_positions: ClassVar[bool] = True  # if any mixer does, the stack counts the tokens that it has read

    def initial_state(self, batch_size: int) -> dict[str, State]:
        raise NotImplementedError

    def context_limit(self) -> int | None:
        return None

    @nn.nowrap
    def weight(self, name: str, plan: Any) -> Any:
        """As `self.param`, for a Parameter or a dictionary of them. `parameters.draw` draws them later, with NumPy."""
        if self.is_initializing():
            self.put_variable("params", name, plan)
            return jax.tree.map(lambda it: jnp.zeros(it.shape), plan, is_leaf=lambda it: hasattr(it, "shape"))
        return self.get_variable("params", name)

    @nn.nowrap
    def dense(self, name: str, x: Array, outputs: int, residual: bool = False) -> Array:
        """A linear map in the model's own style and precision. `residual` marks the one that writes to the stream."""
        return self.model.dense(self.weight(name, self.model.design.linear(x.shape[-1], outputs, residual)), x)

    @nn.nowrap
    def example(self, time: int = 1) -> tuple[Any, State, Segments]:
        """The shapes of a call's arguments, which allocate nothing."""
        x = jax.ShapeDtypeStruct((2, time, self.model.width), jnp.float32)
        return x, jax.eval_shape(lambda: self.initial_state(2)), Segments((2, time))

    @nn.nowrap
    def matrix_calls(self) -> list[MatrixCall]:
        """The calls that it makes to `matrix_recurrence` in training. Tracing finds a plug-in's too."""
        calls: list[MatrixCall] = []
        with defaults(Defaults(notice=lambda call: calls.append(call))):
            jax.eval_shape(lambda *given: self.init(jax.random.key(0), *given), *self.example(time=2))
        return calls

    @nn.nowrap
    def plan(self) -> Part:
        return jax.eval_shape(lambda *arguments: self.init({}, *arguments), *self.example()).get("params", {})
