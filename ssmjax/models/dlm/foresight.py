"""What the DLM's latent part and adapter are for: guessing at states and tokens that have not been read."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ssmjax.arrays import Params, Part, State
from ssmjax.models.dlm import cells
from ssmjax.models.dlm.model import DLM
from ssmjax.ops.exclusive import exclusive_cell
from ssmjax.ops.segments import Segments


class Memory(NamedTuple):
    base: cells.Vector
    one_back: cells.Vector  # the base's state before that
    latent: cells.Vector


class Rollout(NamedTuple):
    """Entry k is for k + 1 steps ahead. Errors are mean squares, over the positions with a true state that far on."""

    errors: Float[Array, " steps"]
    copy_errors: Float[Array, " steps"]  # of guessing that the state stays as it is
    variance: Float[Array, ""]  # of the base's states, which is the error of always guessing their mean
    states: Float[Array, "steps width"]  # the predictions past the end of the text


def _remember(latent: Part, memory: Memory, base: cells.Vector) -> Memory:
    return Memory(base, memory.base, cells.latent_cell(latent, memory.latent, base, memory.base, memory.one_back))


@dataclass(frozen=True, kw_only=True)
class DraftingDLM(DLM):
    """The same predictions, from a state that also follows the latent part."""

    def language_parts(self) -> tuple[str, ...]:
        return ("manifold", "base", "latent", "adapter")

    def initial_state(self, batch_size: int) -> State:
        return Memory(*[super().initial_state(batch_size)] * 3)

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
        def step(memory: Memory, base: cells.Vector) -> tuple[Memory, None]:
            return _remember(params["latent"], memory, base), None

        bases, _ = super().features(params, tokens, state.base, resets=resets)
        return bases, Segments(tokens.shape, lengths, resets).scan(step, state, bases)[0]

    def draft_logits(self, params: Params, memory: Memory) -> Float[Array, "batch vocab"]:
        """Of the token after the next."""
        prediction = cells.predict(params["latent"], memory.latent, self.product)
        return self.logits(params, cells.adapt(params["adapter"], prediction, self.product))

    def read_together(
        self, params: Params, tokens: Int[Array, "time batch"], memory: Memory
    ) -> tuple[Float[Array, "time batch vocab"], list[Memory]]:
        """The logits and the state after each of a few tokens, in one pass over the base's weights."""
        base, memories = params["base"], [memory]
        decays, drives = cells.base_inputs(base, cells.unit(params["manifold"]["embeddings"][tokens]), self.product)
        for decay, drive in zip(decays, drives, strict=True):
            memories.append(_remember(params["latent"], memories[-1], exclusive_cell(memories[-1].base, decay, drive)))
        return self.logits(params, jnp.stack([it.base for it in memories[1:]])), memories[1:]


@functools.partial(jax.jit, static_argnums=(0, 3))
def roll_out(model: DLM, params: Params, tokens: Int[Array, " time"], steps: int) -> Rollout:
    """From every position at once, the latent part reads its own predictions in place of the base's states."""
    latent, states = params["latent"], model.base_states(params, tokens[:, None])
    truth = states[:, 0]
    start = Memory(truth, jnp.pad(truth, ((1, 0), (0, 0)))[:-1], model.latent_states(latent, states)[:, 0])

    def step(memory: Memory, ahead: Array) -> tuple[Memory, tuple[Array, ...]]:
        prediction, target = cells.predict(latent, memory.latent, model.product), jnp.roll(truth, -ahead, axis=0)
        known = (jnp.arange(len(truth)) + ahead < len(truth))[:, None]
        errors = (jnp.square(guess - target).mean(where=known) for guess in (prediction, truth))
        return _remember(latent, memory, prediction), (*errors, prediction[-1])

    errors, copy_errors, beyond = jax.lax.scan(step, start, jnp.arange(1, steps + 1))[1]
    return Rollout(errors, copy_errors, truth.var(axis=0).mean(), beyond)


Drafter = DraftingDLM
