"""The DLM over whole sequences, arranged so that no matrix product is inside a scan."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ssmjax.arrays import Params, Part, State
from ssmjax.models.contract import LanguageModel
from ssmjax.models.dlm import cells
from ssmjax.models.dlm.denoiser import denoiser_plan
from ssmjax.models.parameters import Parameter, Plan, constant, log_uniform, matrix, normal, zeros
from ssmjax.ops.products import product
from ssmjax.ops.scans import find_scan
from ssmjax.ops.segments import Segments
from ssmjax.settings.validation import Count

States = Float[Array, "time batch width"]


@dataclass(frozen=True, kw_only=True)
class DLM(LanguageModel):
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
            **{name: Parameter((width, vocabulary), zeros) for name in ("vw", "rw")},
            **{name: Parameter((vocabulary,), zeros) for name in ("vb", "rb")},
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
        embeddings = Parameter((vocabulary, width), normal(width**-0.5))
        manifold = {"embeddings": embeddings, "denoiser": denoiser_plan(width)}
        return {"manifold": manifold, "base": base, "latent": latent, "adapter": adapter}

    def language_parts(self) -> tuple[str, ...]:
        return ("manifold", "base")

    def drafter(self) -> Any:
        from ssmjax.models.dlm.foresight import DraftingDLM

        return DraftingDLM(**asdict(self))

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
        if tokens.shape[1] == 1 and resets is None:
            x = cells.unit(params["manifold"]["embeddings"][tokens[:, 0]])
            states = cells.base_cell(params["base"], state, x, self.product)[None]
        else:
            states = self.base_states(params, tokens.T, state, None if resets is None else resets.T)
        states = states.swapaxes(0, 1)
        return states, Segments(tokens.shape, lengths).last(states, state)

    def logits(self, params: Params, features: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return self.probes(params["base"], features)[0]

    @jax.named_scope("base")
    def base_states(
        self, params: Params, tokens: Int[Array, "time batch"], state: State = None, resets: Array | None = None
    ) -> States:
        @jax.named_scope("inputs")
        def inputs(base: Part, embeddings: Array) -> tuple[Array, Array]:
            if len(embeddings) > tokens.size:
                return cells.base_inputs(base, cells.unit(embeddings[tokens]), self.product)
            # Both depend on the token alone, so a small vocabulary makes them two tables.
            decays, drives = cells.base_inputs(base, cells.unit(embeddings), self.product)
            return decays[tokens], drives[tokens]

        decay, drive = self._recomputable(inputs)(params["base"], params["manifold"]["embeddings"])
        keep = None if resets is None else 1.0 - resets[..., None]
        with jax.named_scope("scan"):
            return find_scan(self.scan)(jnp.zeros_like(drive[0]) if state is None else state, decay, drive, keep)

    @jax.named_scope("logits")
    def probes(self, base: Part, states: Array) -> tuple[Array, Array]:
        """Logits of the next token and of the previous one. XLA drops whichever goes unused."""
        if states.size <= base["cv"].size:
            return cells.base_probes(base, states, self.product)
        # With more positions than the rank, it is cheaper to multiply `cv` into the probes first.
        hidden = jnp.tanh(self.product(states, base["cu"]))
        forward, retro = (self.product(hidden, product(base["cv"], base[name])) for name in ("vw", "rw"))
        return forward + base["vb"], retro + base["rb"]

    @jax.named_scope("latent")
    def latent_states(self, latent: Part, base_states: States) -> States:
        decay, drive = self._recomputable(self._latent_inputs)(latent, base_states)
        with jax.named_scope("scan"):
            return find_scan(self.scan)(jnp.zeros_like(drive[0]), decay, drive, None)

    @jax.named_scope("inputs")
    def _latent_inputs(self, latent: Part, x: States) -> tuple[States, States]:
        # The mixed input m is only ever multiplied by `bu` and `vw`. Folding those into the mixers' second
        # halves means that m, a full-width array, is never formed.
        def mixer(name: str, delay: int) -> Array:
            early = self.product(x, latent[name])
            return jax.nn.softplus(jnp.pad(early, ((delay, 0), (0, 0), (0, 0)))[: len(x)])

        mixers = jnp.concatenate([mixer("mu1", 2), mixer("mu2", 1)], axis=-1)
        second_halves = jnp.concatenate([latent["mv1"], latent["mv2"]])

        def mixed_times(weight: Array) -> Array:
            return self.product(x, weight) + self.product(mixers, product(second_halves, weight))

        force = self.product(jax.nn.softplus(mixed_times(latent["bu"])), latent["bv"])
        return cells.latent_inputs(latent, mixed_times(latent["vw"]), force)

    def _recomputable(self, function: Callable[..., tuple[Array, Array]]) -> Callable[..., tuple[Array, Array]]:
        return jax.checkpoint(function) if self.rematerialize else function
