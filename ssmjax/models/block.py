"""One block of a stack: a mixer and perhaps an MLP, each with a norm before it and a sum after it."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Part, State
from ssmjax.errors import UserError
from ssmjax.models.design import ACTIVATIONS, Design
from ssmjax.models.layers import Noise, dense, dropout, sown_values
from ssmjax.models.mixers.base import Mixer, Stream
from ssmjax.models.mixers.survey import Survey, survey
from ssmjax.models.parameters import taps, with_role
from ssmjax.ops.defaults import Defaults, defaults, on_cpu
from ssmjax.ops.matrix.recurrence import MatrixCall
from ssmjax.ops.products import keeping_bf16, plain, stored
from ssmjax.ops.segments import Segments

Sown = dict[str, Any]  # what a mixer gave to `self.sow("intermediates", name, value)`


class Layer(NamedTuple):
    """What differs between the blocks of one kind."""

    weights: Part
    state: State
    noise: Noise


@dataclass(frozen=True, kw_only=True)
class Block:
    mixer: Mixer
    design: Design
    has_mlp: bool
    dropout: float
    defaults: Defaults

    @functools.cached_property
    def survey(self) -> Survey:
        return survey(self.mixer)

    @functools.cached_property
    def plan(self) -> Part:
        norm = self.design.norm_plan(f"{self.mixer.label}_norm", self.mixer.host.width)
        mlp = self._mlp_plan() if self.has_mlp else {}
        if taken := sorted(self.survey.plan.keys() & (norm | mlp).keys()):
            raise UserError(f"It has a weight named {taken[0]}, as the block does. Give it another name.")
        if "mlp" in self.survey.state:
            raise UserError("Its state has an entry named mlp, as the block's does. Give it another name.")
        return norm | with_role("mixer", self.survey.plan) | mlp

    def initial_state(self, batch_size: int) -> State:
        history = [np.zeros((batch_size, self.mixer.host.width), np.float32)] * (self.design.mlp_taps - 1)
        return self.mixer.initial_state(batch_size) | ({"mlp": history} if self.has_mlp else {})

    def __call__(self, x: Stream, layer: Layer, segments: Segments, watch: bool = False) -> tuple[Stream, State, Sown]:
        """Nothing is sown unless it is to `watch`."""
        y, state, sown = self.mix(self.mixer_input(x, layer.weights), layer, segments, watch)
        x = self._add(self.mixer.label, x, y, layer.weights, layer.noise)
        if not self.has_mlp:
            return x, state, sown
        y, history = self._mlp(self._input("mlp", x, layer.weights), layer, segments)
        x = self._add("mlp", x, y, layer.weights, None if layer.noise is None else ~layer.noise)
        return x, state | {"mlp": history}, sown

    def mixer_input(self, x: Stream, weights: Part) -> Stream:
        return self._input(self.mixer.label, x, weights)

    def mix(self, x: Stream, layer: Layer, segments: Segments, watch: bool = False) -> tuple[Stream, State, Sown]:
        mix = functools.partial(self._mix, layer, segments, watch)
        has_kernel = self.defaults.form == "kernel" and any(isinstance(it, MatrixCall) for it in self.survey.calls)
        return keeping_bf16(mix)(x) if has_kernel and x.dtype == jnp.bfloat16 else mix(x)

    def _mix(self, layer: Layer, segments: Segments, watch: bool, x: Stream) -> tuple[Stream, State, Sown]:
        weights = self._plain_for_flax(layer.weights)
        state = {name: value for name, value in layer.state.items() if name != "mlp"}
        keys = {} if layer.noise is None else {"dropout": jax.random.wrap_key_data(layer.noise, impl="threefry2x32")}
        mutable = ["intermediates"] if watch else []
        with defaults(self.defaults):
            (y, state), variables = self.mixer.apply(
                {"params": weights}, x, state, segments, rngs=keys, mutable=mutable
            )
        sown = {name.removeprefix("mixer."): value for name, value in sown_values(variables).items()}
        return y.astype(x.dtype), state, sown

    def _plain_for_flax(self, weights: Part) -> Part:
        """Flax's layers do their own arithmetic, so they get float32 arrays, however those are stored."""
        if all(getattr(weight, "dtype", None) == jnp.float32 for weight in arrays.flatten(weights).values()):
            return weights  # without tracing the mixer for its plan
        of_flax = {name.partition(".")[0] for name, it in arrays.flatten(self.survey.plan).items() if it.inner_name}
        return weights | {name: plain(weights[name]) for name in sorted(of_flax)}

    def _mlp_plan(self) -> Part:
        design, width = self.design, self.mixer.host.width
        plan: Part = {}
        if design.mlp_taps > 1:
            plan["mlp_taps"] = taps(design.mlp_taps, width)
        if design.mlp_gate:
            plan["gate"] = design.linear(width, design.mlp_width, False)
        plan["up"] = design.linear(width, design.mlp_width, False)
        plan["down"] = design.linear(design.mlp_width, width, True)
        return design.norm_plan("mlp_norm", width) | with_role("mlp", plan)

    @jax.named_scope("mlp")
    def _mlp(self, x: Stream, layer: Layer, segments: Segments) -> tuple[Stream, State]:
        weights, precision = layer.weights, self.defaults.precision
        history: State = []
        if self.design.mlp_taps > 1:
            x, history = segments.convolve(x, layer.state["mlp"], weights["mlp_taps"])
        activation = ACTIVATIONS[self.design.activation]
        up = dense(weights["up"], x, precision)
        hidden = activation(dense(weights["gate"], x, precision)) * up if self.design.mlp_gate else activation(up)
        return dense(weights["down"], hidden, precision), history

    def _input(self, label: str, x: Stream, weights: Part) -> Stream:
        with jax.named_scope(label):
            return x if self.design.post_norm else self.design.normalize(weights.get(f"{label}_norm"), x)

    def _add(self, label: str, x: Stream, y: Stream, weights: Part, noise: Noise) -> Stream:
        with jax.named_scope(label):
            if self.design.residual_multiplier != 1:  # in bf16, the multiplier itself would be rounded
                y = (y.astype(jnp.float32) * self.design.residual_multiplier).astype(y.dtype)
            x = stored(x + dropout(y, self.dropout, noise, self.design.noise_by_time))
            return self.design.normalize(weights.get(f"{label}_norm"), x) if self.design.post_norm else x


@jax.named_scope("blocks")
def recomputing(pattern: Sequence[Callable], x: Stream, layers: list[Layer]) -> tuple[Stream, list[State]]:
    """Run the blocks so that the backward pass computes each again. `pattern` is the blocks that repeat.

    On a CPU the repeats are a loop: unrolled, its compiler merges the recomputation away and saves nothing.
    Elsewhere they are unrolled, because a loop needs a stacked copy of all the weights.
    """
    period = len(pattern)

    def repeat(x: Stream, group: list[Layer]) -> tuple[Stream, list[State]]:
        states = []
        for run, layer in zip(itertools.cycle(pattern), group, strict=False):
            x, state, _ = jax.checkpoint(run, prevent_cse=period > 1 or not on_cpu())(x, layer)
            states.append(state)
        return x, states

    if not on_cpu():
        return repeat(x, layers)
    groups = [layers[start : start + period] for start in range(0, len(layers) - period + 1, period)]
    x, stacked = jax.lax.scan(repeat, x, jax.tree.map(lambda *each: jnp.stack(each), *groups))
    states = [state for n in range(len(groups)) for state in jax.tree.map(operator.itemgetter(n), stacked)]
    x, rest = repeat(x, layers[len(states) :])
    return x, states + rest
