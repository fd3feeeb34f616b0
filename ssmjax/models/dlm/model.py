"""The DLM. Each equation is one method, which training and decoding both call, and which a subclass can replace."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssmjax.arrays import Params, Part, State
from ssmjax.models.contract import Activations, LanguageModel
from ssmjax.models.dlm import manifold
from ssmjax.models.dlm.factored import Factored
from ssmjax.models.dlm.foresight import Drafter, Memory, Rollout, roll_out
from ssmjax.models.parameters import Parameter, Plan, constant, log_uniform, matrix, normal, zeros
from ssmjax.ops.exclusive import exclusive_cell
from ssmjax.ops.scans import Cell, find_scan
from ssmjax.ops.segments import Segments
from ssmjax.settings.validation import Count

Vectors = Float[Array, "*positions width"]
States = Float[Array, "time batch width"]

_SOWN: ContextVar[dict[str, Array] | None] = ContextVar("sown", default=None)  # set only during `activations`


@dataclass(frozen=True, kw_only=True)
class DLM(LanguageModel):
    """A manifold, a base, a latent predictor and an adapter.

    To change one, subclass this and replace any method from `embed` to `adapt`. Each works on one position at a
    time, whatever leading axes its arrays have. Only the two cells see a state, so no product is inside a scan.
    """

    width: Count = 128
    rank: Count = 64
    latent_rank: Count | None = None  # none: the base's
    adapter_width: Count | None = None  # none: the width
    valve: Literal["scalar", "channel"] = "channel"

    def plan(self) -> Plan:
        width, vocabulary = self.width, self.vocabulary_size
        latent_rank, adapter_width = self.latent_rank or self.rank, self.adapter_width or width
        valves = 1 if self.valve == "scalar" else width

        def pair(u: str, v: str, rank: int, first: float = 1.0, second: float = 1.0) -> dict[str, Parameter]:
            # In the notebook's files, each pair may have a rank of its own.
            down, up = matrix(width, rank, first), matrix(rank, width, second)
            return {u: replace(down, free_axis=1), v: replace(up, free_axis=0)}

        # The base reads unit vectors, whose entries are 1/sqrt(width) in size.
        base = {
            "a": Parameter((width,), log_uniform(0.14, 4.5)),
            **pair("bu", "bv", self.rank, first=width**0.5),
            **pair("cu", "cv", self.rank, first=0.5),
            **pair("du", "dv", self.rank, first=width**0.5),
            **{name: Parameter((width, vocabulary), zeros, token_axis=1) for name in ("vw", "rw")},
            **{name: Parameter((vocabulary,), zeros, token_axis=0) for name in ("vb", "rb")},
        }
        latent = {
            "a": Parameter((width,), log_uniform(0.5, 8.0)),
            **pair("bu", "bv", latent_rank),
            **pair("cu", "cv", latent_rank),
            **pair("du", "dv", latent_rank),
            **pair("mu1", "mv1", latent_rank, second=0.1),
            **pair("mu2", "mv2", latent_rank, second=0.1),
            "vw": matrix(width, valves, gain=0.1),
            "vb": Parameter((valves,), constant(2.5)),  # half open: the clipped ends pass no gradient
            "out_w": matrix(width, width, gain=0),
            "out_b": Parameter((width,), zeros),
        }
        adapter = {
            "w1": Parameter((width, adapter_width), normal(0.02), hidden_matrix=True),
            "b1": Parameter((adapter_width,), zeros),
            "w2": matrix(adapter_width, width, gain=0),
            "b2": Parameter((width,), zeros),
        }
        embeddings = Parameter((vocabulary, width), normal(width**-0.5), token_axis=0)
        points = {"embeddings": embeddings, "denoiser": manifold.denoiser_plan(width)}
        return {"manifold": points, "base": base, "latent": latent, "adapter": adapter}

    def embed(self, rows: Vectors) -> Vectors:
        """The points of the manifold for some rows of its table."""
        return manifold.unit(rows)

    def denoise(self, denoiser: Part, noisy: Vectors, level: Vectors, before: Vectors, after: Vectors) -> Vectors:
        """A unit vector: the guess at the clean point, given the noise level's code and the two neighbours."""
        joined = jnp.concatenate([noisy, before, after], axis=-1) * noisy.shape[-1] ** 0.5
        hidden = jax.nn.relu(self.product(joined, denoiser["input"]) + level + denoiser["bias"])
        return manifold.unit(self.product(hidden, denoiser["output"]))

    def base_gate(self, base: Part, x: Vectors) -> Vectors:
        """The notebook's delta: how much of its state the base forgets at the point `x`."""
        return jnp.maximum(jax.nn.softplus(self.tanh_pair(x, base["du"], base["dv"]) - 3), 0.01)

    def base_inputs(self, base: Part, x: Vectors) -> tuple[Vectors, Vectors]:
        """The decay and the drive."""
        delta = self.sow("base_gate", self.base_gate(base, x))
        return jnp.exp(-delta * jnp.abs(base["a"])), self.tanh_pair(x, base["bu"], base["bv"])

    base_cell = staticmethod(exclusive_cell)  # (state, decay, drive) -> state

    def probes(self, base: Part, states: Vectors) -> tuple[Array, Array]:
        """Logits of the next token and of the previous one. XLA drops whichever goes unused."""
        z = Factored([jnp.tanh(self.product(states, base["cu"]))], [base["cv"]], self.precision)
        return z @ base["vw"] + base["vb"], z @ base["rw"] + base["rb"]

    def latent_gate(self, latent: Part, mixed: Factored) -> Array:
        """The latent part's delta, with one channel or all. `mixed @ weight` is quicker than using `mixed.value`."""
        return jnp.clip(jax.nn.softplus(mixed @ latent["vw"] + latent["vb"] - 3), 0.01, 1)

    def latent_inputs(self, latent: Part, mixed: Factored) -> tuple[Vectors, Vectors]:
        """The decay and the drive."""
        force = self.product(jax.nn.softplus(mixed @ latent["bu"]), latent["bv"])
        delta = self.sow("latent_gate", self.latent_gate(latent, mixed))
        return jnp.exp(-delta * jnp.abs(latent["a"])), delta * force

    latent_cell = staticmethod(exclusive_cell)

    def predict(self, latent: Part, states: Vectors) -> Vectors:
        """The latent part's guess at the base's next state."""
        return self.product(states, latent["out_w"]) + latent["out_b"]

    def adapt(self, adapter: Part, prediction: Vectors) -> Vectors:
        hidden = jnp.tanh(self.product(prediction, adapter["w1"]) + adapter["b1"])
        return prediction + self.product(hidden, adapter["w2"]) + adapter["b2"]

    def tanh_pair(self, x: Vectors, u: Array, v: Array) -> Vectors:
        return self.product(jnp.tanh(self.product(x, u)), v)

    def sow(self, name: str, value: Array) -> Array:
        """Returns `value`, and records it for `activations`. A cell runs inside a scan, and so cannot call this."""
        if (sown := _SOWN.get()) is not None:
            sown[name] = value
        return value

    @jax.named_scope("base")
    def base_states(
        self, params: Params, tokens: Int[Array, "time batch"], state: State = None, resets: Array | None = None
    ) -> States:
        inputs = self._recomputable(self._inputs_of_tokens)
        decay, drive = inputs(params["base"], params["manifold"]["embeddings"], tokens)
        return self._scan(self.base_cell, state, decay, drive, None if resets is None else 1.0 - resets[..., None])

    @jax.named_scope("inputs")
    def _inputs_of_tokens(self, base: Part, table: Array, tokens: Array) -> tuple[States, States]:
        if len(table) > tokens.size or _SOWN.get() is not None:
            return self.base_inputs(base, self.embed(table[tokens]))
        # Both depend on the token alone, so a small vocabulary makes them two tables.
        decays, drives = self.base_inputs(base, self.embed(table))
        return decays[tokens], drives[tokens]

    @jax.named_scope("latent")
    def latent_states(self, latent: Part, base_states: States, memory: Memory | None = None) -> States:
        """`memory` is where earlier tokens left the two parts."""
        decay, drive = self._recomputable(self._inputs_of_states)(latent, base_states, memory)
        return self._scan(self.latent_cell, memory and memory.latent, decay, drive, None)

    @jax.named_scope("inputs")
    def _inputs_of_states(self, latent: Part, x: States, memory: Memory | None) -> tuple[States, States]:
        return self.latent_inputs(latent, self.mix(latent, x, memory))

    def mix(self, latent: Part, x: States, memory: Memory | None) -> Factored:
        """The notebook's m: each of the base's states, plus a low-rank function of each of the two before it."""
        hidden = []
        for name, delay in (("mu1", 2), ("mu2", 1)):
            narrow = self.product(x, latent[name])  # delayed after this product, where there is least to copy
            if memory is None:
                delayed = jnp.pad(narrow, ((delay, 0), (0, 0), (0, 0)))
            else:
                earlier = jnp.stack([memory.one_back, memory.base][-delay:][: len(x)])
                delayed = jnp.concatenate([self.product(earlier, latent[name]), narrow])
            hidden.append(jax.nn.softplus(delayed[: len(x)]))
        return Factored(hidden, [latent["mv1"], latent["mv2"]], self.precision, plus=x)

    @jax.named_scope("scan")
    def _scan(self, cell: Cell, state: State, decay: States, drive: States, keep: Array | None) -> States:
        state = jnp.zeros_like(drive[0]) if state is None else state
        if len(drive) == 1 and keep is None:  # decoding needs no loop
            return cell(state, decay[0], drive[0])[None]
        # The kernel's trial covers only the exclusive cell.
        return find_scan(self.scan if cell is exclusive_cell else "lax", cell)(state, decay, drive, keep)

    def _recomputable(self, function: Callable[..., tuple[Array, Array]]) -> Callable[..., tuple[Array, Array]]:
        return jax.checkpoint(function) if self.rematerialize and _SOWN.get() is None else function

    def language_parts(self) -> tuple[str, ...]:
        return ("manifold", "base")

    def scan_width(self) -> int:
        return self.width

    def initial_state(self, batch_size: int) -> State:
        return np.zeros((batch_size, self.width), np.float32)

    def features(
        self,
        params: Params,
        tokens: Int[Array, "batch time"],
        state: State,
        *,
        lengths: Int[Array, " batch"] | None = None,
        resets: Bool[Array, "batch time"] | None = None,
        key: Array | None = None,
    ) -> tuple[Float[Array, "batch time width"], State]:
        states = self.base_states(params, tokens.T, state, None if resets is None else resets.T).swapaxes(0, 1)
        return states, Segments(tokens.shape, lengths).last(states, state)

    @jax.named_scope("logits")
    def logits(self, params: Params, features: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return self.probes(params["base"], features)[0]

    def activations(self, params: Params, tokens: Int[Array, "batch time"], state: State = None) -> Activations:
        """It also runs the later parts that `params` has, from a fresh state, for the sake of what they sow."""
        found = super().activations(params, tokens, state)
        sown: dict[str, Array] = {}
        outside = _SOWN.set(sown)
        try:
            states = self.base_states(params, tokens.T, state)
            self.probes(params["base"], states)
            if "latent" in params:
                prediction = self.predict(params["latent"], self.latent_states(params["latent"], states))
                if "adapter" in params:
                    self.adapt(params["adapter"], prediction)
        finally:
            _SOWN.reset(outside)
        return found._replace(sown=[{name: _batch_first(value, tokens) for name, value in sown.items()}])

    def drafter(self) -> Drafter:
        return Drafter(dlm=self, vocabulary_size=self.vocabulary_size, precision=self.precision)

    def roll_out(self, params: Params, tokens: Int[Array, " time"], steps: int) -> Rollout:
        return roll_out(self, params, tokens, steps)

    def runs_as_the_notebook(self) -> bool:
        """The notebook's files hold no code, so they would lose whatever a subclass changes."""
        return type(self) is DLM


def _batch_first(value: Array, tokens: Int[Array, "batch time"]) -> Array:
    """A sown value need not have one entry for each position."""
    return value.swapaxes(0, 1) if jnp.shape(value)[:2] == tokens.shape[::-1] else value
