"""What the DLM's latent part and adapter are for: guessing at states and tokens that have not been read."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ssmjax.arrays import Params, Part, State
from ssmjax.models.contract import LanguageModel
from ssmjax.models.parameters import Plan
from ssmjax.ops.segments import Segments

if TYPE_CHECKING:
    from ssmjax.models.dlm.model import DLM


class Memory(NamedTuple):
    base: Float[Array, "batch width"]
    one_back: Float[Array, "batch width"]  # the base's state before that
    latent: Float[Array, "batch width"]


class Rollout(NamedTuple):
    """Entry k is for k + 1 steps ahead. Errors are mean squares, over the positions with a true state that far on."""

    errors: Float[Array, " steps"]
    copy_errors: Float[Array, " steps"]  # of guessing that the state stays as it is
    variance: Float[Array, ""]  # of the base's states, which is the error of always guessing their mean
    states: Float[Array, "steps width"]  # the predictions past the end of the text


def _remember(model: "DLM", latent: Part, memory: Memory, base: Float[Array, "batch width"]) -> Memory:
    return Memory(base, memory.base, model.latent_states(latent, base[None], memory)[0])


@dataclass(frozen=True, kw_only=True)
class Drafter(LanguageModel):
    """A DLM's predictions, from a state that also follows its latent part."""

    dlm: "DLM"

    def __post_init__(self) -> None:
        # Decoding may choose another precision. It reads too few tokens at once to gain from the scan's kernel.
        object.__setattr__(self, "dlm", replace(self.dlm, precision=self.precision, scan="lax", rematerialize=False))

    def plan(self) -> Plan:
        return self.dlm.plan()

    def initial_state(self, batch_size: int) -> State:
        return Memory(*[self.dlm.initial_state(batch_size)] * 3)

    def features(
        self,
        params: Params,
        tokens: Int[Array, "batch time"],
        state: State,
        *,
        lengths: Int[Array, " batch"] | None = None,
        resets: Array | None = None,
        key: Array | None = None,
    ) -> tuple[Float[Array, "batch time width"], State]:
        def step(memory: Memory, base: Array) -> tuple[Memory, None]:
            return _remember(self.dlm, params["latent"], memory, base), None

        bases, _ = self.dlm.features(params, tokens, state.base, resets=resets)
        return bases, Segments(tokens.shape, lengths, resets).scan(step, state, bases)[0]

    def logits(self, params: Params, features: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        return self.dlm.logits(params, features)

    def draft_logits(self, params: Params, memory: Memory) -> Float[Array, "batch vocab"]:
        """Of the token after the next."""
        prediction = self.dlm.predict(params["latent"], memory.latent)
        return self.logits(params, self.dlm.adapt(params["adapter"], prediction))

    def read_together(
        self, params: Params, tokens: Int[Array, "time batch"], memory: Memory
    ) -> tuple[Float[Array, "time batch vocab"], list[Memory]]:
        """The logits and the state after each of a few tokens, in one pass over the base's weights."""
        model, memories = self.dlm, [memory]
        decays, drives = model.base_inputs(params["base"], model.embed(params["manifold"]["embeddings"][tokens]))
        for decay, drive in zip(decays, drives, strict=True):
            base = model.base_cell(memories[-1].base, decay, drive)
            memories.append(_remember(model, params["latent"], memories[-1], base))
        return self.logits(params, jnp.stack([it.base for it in memories[1:]])), memories[1:]


@functools.partial(jax.jit, static_argnums=(0, 3))
def roll_out(model: "DLM", params: Params, tokens: Int[Array, " time"], steps: int) -> Rollout:
    """From every position at once, the latent part reads its own predictions in place of the base's states."""
    latent, states = params["latent"], model.base_states(params, tokens[:, None])
    truth = states[:, 0]
    start = Memory(truth, jnp.pad(truth, ((1, 0), (0, 0)))[:-1], model.latent_states(latent, states)[:, 0])

    def step(memory: Memory, ahead: Array) -> tuple[Memory, tuple[Array, ...]]:
        prediction, target = model.predict(latent, memory.latent), jnp.roll(truth, -ahead, axis=0)
        known = (jnp.arange(len(truth)) + ahead < len(truth))[:, None]
        errors = (jnp.square(guess - target).mean(where=known) for guess in (prediction, truth))
        return _remember(model, latent, memory, prediction), (*errors, prediction[-1])

    errors, copy_errors, beyond = jax.lax.scan(step, start, jnp.arange(1, steps + 1))[1]
    return Rollout(errors, copy_errors, truth.var(axis=0).mean(), beyond)
