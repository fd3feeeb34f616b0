"""The one contract of mixers, whether built in or a user's."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.arrays import State
from ssmjax.models.design import Linear
from ssmjax.models.layers import cut, dense
from ssmjax.ops.defaults import on_cpu
from ssmjax.ops.products import Stored, plain

Stream = Float[Array, "batch time width"]


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a mixer may know of the model that it is in."""

    width: int
    heads: int
    depth: int
    context: int
    precision: Literal["fp32", "bf16"]
    learned_positions: bool
    norm_epsilon: float
    linear: Linear


class Mixer(nn.Module):
    """`mixer(x, state, segments) -> (y, state)`. The block normalises `x`, and adds `y` to the stream.

    The weights and the state are dictionaries, whose entries are stored beside the block's own.
    A field with a default is the setting `model.mixer_options.MIXER.NAME`.
    """

    host: Host

    label: ClassVar[str] = "mixer"  # its norm is stored as LABEL_norm, and `model.without_mlp` knows it by this too
    reads_positions: ClassVar[bool] = True  # if no mixer does, the model's state holds no count of its tokens

    def initial_state(self, batch_size: int) -> dict[str, State]:
        raise NotImplementedError("A mixer needs the method initial_state(batch_size)")

    def context_limit(self) -> int | None:
        return None

    @nn.nowrap
    def options(self) -> dict[str, Any]:
        """The value of each of its settings."""
        return {field.name: getattr(self, field.name) for field in option_fields(type(self))}

    @nn.nowrap
    def weight(self, name: str, plan: Any) -> Any:
        """As `self.param`, for a Parameter or a dictionary of them. It is float32, however it is stored."""
        return plain(self._as_stored(name, plan))

    @nn.nowrap
    def dense(self, name: str, x: Array, outputs: int, residual: bool = False) -> Array:
        """A linear map in the model's own style and precision. `residual` marks the one that writes to the stream."""
        return dense(self._as_stored(name, self.host.linear(x.shape[-1], outputs, residual)), x, self.host.precision)

    @nn.nowrap
    def project(self, name: str, x: Array, sizes: Sequence[int]) -> list[Array]:
        """The pieces of one `dense`. A CPU copies what it cuts up, so it cuts the weights if they are smaller."""
        weights = self._as_stored(name, self.host.linear(x.shape[-1], sum(sizes), False))
        leaves = jax.tree.leaves(weights, is_leaf=lambda leaf: isinstance(leaf, Stored))
        are_arrays = not any(isinstance(leaf, Stored) for leaf in leaves)
        if are_arrays and on_cpu() and math.prod(x.shape[:-1]) > x.shape[-1]:
            return [dense(piece, x, self.host.precision) for piece in cut(weights, sizes)]
        return cut(dense(weights, x, self.host.precision), sizes)

    @nn.nowrap
    def _as_stored(self, name: str, plan: Any) -> Any:
        """Initialising leaves the plan where the weight will be. `parameters.draw` draws it later, with NumPy."""
        if self.is_initializing():
            self.put_variable("params", name, plan)
            return jax.tree.map(lambda it: jnp.zeros(it.shape), plan, is_leaf=lambda it: hasattr(it, "shape"))
        return self.get_variable("params", name)


def own_fields(module: Any) -> list[dataclasses.Field]:
    """Those of a Flax module's class, without the two that Flax adds."""
    return [field for field in dataclasses.fields(module) if field.name not in ("parent", "name")]


def option_fields(module: Any) -> list[dataclasses.Field]:
    """Those that have a default."""
    return [field for field in own_fields(module) if not field.default is field.default_factory is dataclasses.MISSING]
