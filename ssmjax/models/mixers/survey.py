"""Traces a mixer once, without allocating anything, to find its weights, its use for kernels and its mistakes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Part, State
from ssmjax.errors import UserError
from ssmjax.models.mixers.base import Mixer, Stream
from ssmjax.models.parameters import Parameter
from ssmjax.ops.defaults import Defaults, defaults
from ssmjax.ops.segments import Segments

_ROWS = 2
_TIME = 2  # with one token, a mixer might take its path for decoding


class Survey(NamedTuple):
    plan: Part
    state: dict[str, State]  # only its shapes
    calls: list[Any]  # those that a kernel could serve: each a ScanCall, a MatrixCall or an AttentionCall


class _Uncounted(Segments):
    """For a mixer which says that it reads no positions. In decoding, they would start from 0 at every token."""

    @property
    def positions(self) -> NoReturn:
        raise UserError("It reads segments.positions. Give its class `reads_positions = True`.")


def survey(mixer: Mixer) -> Survey:
    x = jax.ShapeDtypeStruct((_ROWS, _TIME, mixer.host.width), jnp.float32)
    state = jax.eval_shape(lambda: mixer.initial_state(_ROWS))
    if not isinstance(state, dict):
        raise UserError(f"Its state is {_shapes(state)}. Make it a dictionary, whose keys name it in checkpoints.")
    if any(leaf.shape[:1] != (_ROWS,) for leaf in jax.tree.leaves(state)):
        raise UserError(f"Its state for {_ROWS} rows is {_shapes(state)}. Make the batch every first axis.")
    calls: list[Any] = []
    with defaults(Defaults(form="step", notice=lambda call: calls.append(call))):  # the quickest form to trace
        variables = jax.eval_shape(functools.partial(_initialize, mixer), np.uint32(0), x, state)
    if others := sorted(variables.keys() - {"params"}):
        raise UserError(f"It has the Flax variables {others[0]!r}. Keep all but its weights in its state.")
    return Survey(_plan(mixer, variables.get("params", {})), state, calls)


def check_result(result: Any, x: Stream, state: State) -> tuple[Stream, State]:
    """`result` is what a mixer returned for `x` and `state`."""
    if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[0], "shape", None) == x.shape):
        raise UserError(f"It returns {_shapes(result)} for an x of {_shapes(x)}. Return (y, state), y like x.")
    if (after := _shapes(result[1])) != (before := _shapes(state)):
        raise UserError(f"It turns the state {before} into {after}. Return one like that of initial_state.")
    return result


def _initialize(mixer: Mixer, seed: jax.Array, x: Stream, state: State) -> Any:
    segments = (Segments if mixer.reads_positions else _Uncounted)(x.shape[:2])
    result, variables = mixer.init_with_output(jax.random.key(seed), x, state, segments)
    check_result(result, x, state)
    return nn.unbox(variables)


def _plan(mixer: Mixer, params: Part) -> Part:
    """`params` has a Parameter for each weight of `Mixer.weight` or `dense`, and a shape for each of Flax's own."""
    plan = arrays.flatten(params)
    if arrays.unflatten(plan) != params or not all(hasattr(leaf, "shape") for leaf in plan.values()):
        raise UserError("Its weights could not be stored. Make each one array, with no dot in its name.")
    drawn = _flax_weights(mixer)
    for name, leaf in plan.items():
        if not isinstance(leaf, Parameter):
            is_matrix = name.endswith(".kernel") and len(leaf.shape) == 2
            plan[name] = Parameter(leaf.shape, functools.partial(_draw, drawn, name), is_matrix, inner_name=name)
    return arrays.unflatten(plan)


def _flax_weights(mixer: Mixer) -> Callable[[np.uint32], Part]:
    """From a seed to what Flax's initializers draw. A block's weights are asked for in turn, all with one seed."""

    @jax.jit
    def initialize(seed: jax.Array) -> Part:
        x = jnp.ones((_ROWS, 1, mixer.host.width))
        return arrays.flatten(_initialize(mixer, seed, x, mixer.initial_state(_ROWS))["params"])

    return functools.lru_cache(1)(initialize)


def _draw(drawn: Callable[[np.uint32], Part], name: str, random: np.random.Generator, shape: tuple) -> np.ndarray:
    return np.asarray(drawn(random.integers(2**32, dtype=np.uint32))[name])


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree)
