"""A researcher's own Flax module as a mixer. Its weights and its state are kept under the name `mixer`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.errors import UserError
from ssmjax.models.mixers.base import Mixer, Stream
from ssmjax.models.parameters import Parameter
from ssmjax.ops.segments import Segments


class PluggedIn(Mixer):
    make: Callable[..., Any]  # the module's class, with its fields given

    def initial_state(self, batch_size: int) -> arrays.State:
        return {"mixer": jax.tree.map(jnp.asarray, self.make(parent=None).initial_state(batch_size))}

    def context_limit(self) -> int | None:
        return getattr(self.make(parent=None), "context_limit", lambda: None)()

    @nn.compact
    def __call__(self, x: Stream, state: arrays.State, segments: Segments) -> tuple[Stream, arrays.State]:
        stream, x = x.dtype, x.astype(jnp.float32)  # the module need not know of bf16
        # Without "highest", a GPU rounds float32 operands to tf32 and a TPU to bf16.
        with jax.default_matmul_precision("highest" if self.model.precision == "fp32" else "default"):
            result = self.make(name="mixer")(x, state["mixer"], segments)
        if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "shape", None) == x.shape):
            raise UserError(f"It returns {_shapes(result)} for an x of {_shapes(x)}. Return (y, state), y like x.")
        if (after := _shapes(result[1])) != (before := _shapes(state["mixer"])):
            raise UserError(f"It turns the state {before} into {after}. Return one like that of initial_state.")
        return result[0].astype(stream), {"mixer": result[1]}

    @nn.nowrap
    def plan(self) -> arrays.Part:
        x, state, segments = self.example()
        if any(it.shape[:1] != x.shape[:1] for it in jax.tree.leaves(state)):
            raise UserError(f"Its state for 2 rows is {_shapes(state['mixer'])}. Make the batch every first axis.")

        @jax.jit
        def initialize(seed: jax.Array) -> Any:
            return nn.unbox(self.init(jax.random.key(seed), jnp.ones(x.shape), self.initial_state(2), segments))

        @functools.lru_cache(1)  # a block's weights are asked for in turn, all with one seed
        def weights(seed: np.uint32) -> dict[str, Any]:
            return arrays.flatten(initialize(seed)["params"])

        def parameter(name: str, shape: tuple[int, ...]) -> Parameter:
            def draw(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
                return np.asarray(weights(random.integers(2**32, dtype=np.uint32))[name])

            return Parameter(shape, draw, hidden_matrix=name.endswith(".kernel") and len(shape) == 2, inner_name=name)

        variables = initialize.eval_shape(np.uint32(0))
        if others := sorted(variables.keys() - {"params"}):
            raise UserError(f"It has the Flax variables {others[0]!r}. Keep all but its weights in its state.")
        shapes = arrays.flatten(params := variables.get("params", {}))
        if arrays.unflatten(shapes) != params or not all(hasattr(it, "shape") for it in shapes.values()):
            raise UserError("Its weights could not be stored. Make each one array, with no dot in its name.")
        return arrays.unflatten({name: parameter(name, it.shape) for name, it in shapes.items()})


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree)
