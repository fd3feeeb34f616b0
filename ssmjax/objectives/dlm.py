"""The DLM's four objectives. The adapter's is the notebook's own; the other three are reconstructions."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Batch, Params, State
from ssmjax.data.counts import HeldOut
from ssmjax.models.dlm.manifold import sinusoids, unit
from ssmjax.models.dlm.model import DLM
from ssmjax.objectives.contract import Baselines, Context, Objective, Terms, count_baselines
from ssmjax.ops.losses import Mean, cross_entropy, mean, squared_error
from ssmjax.ops.sinkhorn import sinkhorn
from ssmjax.settings.validation import Count, Fraction, NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class _OfTheDLM(Objective):
    follows_state = False
    reads: ClassVar[tuple[str, ...]]

    def suits(self, model: Any) -> bool:
        return hasattr(model, "base_states")

    def parts(self, model: Any) -> tuple[str, ...]:
        return self.reads


@dataclass(frozen=True, kw_only=True)
class Manifold(_OfTheDLM):
    """Recover a token from its noisy point and its neighbours, so that tokens used alike draw together."""

    levels: Count = 64
    noise: NonNegative = 1.0  # the deviation of each coordinate at the highest level
    temperature: Positive = 0.1
    balance: Fraction = 0.2  # the share of the target that Sinkhorn's assignments make up

    reads = ("manifold",)
    main_score = "denoised_token"
    shortest_row = 3

    def __call__(self, model: Any, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        with jax.named_scope("embedding"):
            table = model.embed(params["manifold"]["embeddings"])
            points, tokens, mask = table[batch["tokens"]], batch["tokens"][:, 1:-1], batch["mask"][:, 2:]
        with jax.named_scope("noise"):
            # One draw serves both: a normal number's own distribution function makes it uniform.
            normal = jax.random.normal(context.key, (*tokens.shape, model.width + 1))
            level = (jax.scipy.special.ndtr(normal[..., 0]) * self.levels).astype(int).clip(max=self.levels - 1)
            noisy = unit(points[:, 1:-1] + self.noise * (level[..., None] + 1) / self.levels * normal[..., 1:])
            code = sinusoids(self.levels, model.width)[level]
        with jax.named_scope("denoiser"):
            guess = model.denoise(params["manifold"]["denoiser"], noisy, code, points[:, :-2], points[:, 2:])
        with jax.named_scope("logits"):
            logits = model.product(guess, table.T) / self.temperature

        with jax.named_scope("loss"):
            # Each token is to receive as many guesses as it has occurrences, so none can swallow the rest.
            shares = mean(jax.nn.one_hot(tokens, len(table)), mask).value
            balanced = sinkhorn(jax.lax.stop_gradient(logits).reshape(-1, len(table)), shares).reshape(logits.shape)
            recovery = mean(cross_entropy(logits, tokens), mask)
            balance = mean(-jnp.sum(balanced * jax.nn.log_softmax(logits), axis=-1), mask)
        loss = Mean((1 - self.balance) * recovery.value + self.balance * balance.value, recovery.weight)
        return {"loss": loss, "denoised_token": recovery, "balanced_token": balance}, None

    def can_score(self, model: Any, params: Params) -> bool:
        return super().can_score(model, params) and "denoiser" in params["manifold"]

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        return count_baselines(held_out, denoised_token=1, balanced_token=1)


@dataclass(frozen=True, kw_only=True)
class Base(_OfTheDLM):
    """From the base's state, name the next token and the previous one."""

    retro_weight: NonNegative = 0.1

    reads = ("manifold", "base")
    follows_state = True

    def __call__(self, model: Any, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        tokens, mask = batch["tokens"].T, batch["mask"].T
        resets = batch["resets"].T[:-1] if "resets" in batch else None
        states = model.base_states(params, tokens[:-1], context.state, resets)
        with jax.named_scope("logits"):
            forward, retro = model.probes(params["base"], states)
        following = mean(cross_entropy(forward, tokens[1:]), mask[1:])
        previous = mean(cross_entropy(retro[1:], tokens[:-2]), mask[2:])
        loss = Mean(following.value + self.retro_weight * previous.value, following.weight)
        return {"loss": loss, "next_token": following, "previous_token": previous}, states[-1]

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        return count_baselines(held_out, next_token=1, previous_token=-1)


@dataclass(frozen=True, kw_only=True)
class Latent(_OfTheDLM):
    """Predict the base's next state."""

    reads = ("manifold", "base", "latent")
    main_score = "latent_mse"

    def __call__(self, model: Any, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        prediction, states = _predict_states(model, params, batch["tokens"].T)
        mask = batch["mask"].T[1:]
        loss = mean(squared_error(prediction, jax.lax.stop_gradient(states[1:])), mask)
        return {"loss": loss, "latent_mse": loss} | _state_statistics(states, mask), None

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        return {"latent_mse": _state_baselines(means)}


@dataclass(frozen=True, kw_only=True)
class Adapter(_OfTheDLM):
    """Bend the predicted state so that the frozen base reads token t+2 from it, without straying far."""

    anchor_weight: NonNegative = 5.0

    reads = ("manifold", "base", "latent", "adapter")
    main_score = "second_token"
    shortest_row = 3

    def __call__(self, model: Any, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        tokens, mask = batch["tokens"].T, batch["mask"].T[2:]
        # The notebook runs the base twice, but its target at t is just the base's state at t+1.
        prediction, states = _predict_states(model, params, tokens[:-1])
        with jax.named_scope("adapter"):
            adapted = model.adapt(params["adapter"], prediction)
        draft = model.logits(params, adapted)
        second = mean(cross_entropy(draft, tokens[2:]), mask)
        anchor = mean(squared_error(adapted, jax.lax.stop_gradient(states[1:])), mask)
        loss = Mean(second.value + self.anchor_weight * anchor.value, second.weight)
        terms = {"loss": loss, "second_token": second, "anchor_mse": anchor}
        if not context.training:
            agrees = draft.argmax(axis=-1) == model.logits(params, states[1:]).argmax(axis=-1)
            terms["draft_agreement"] = mean(agrees, mask)
            terms["_unadapted"] = mean(cross_entropy(model.logits(params, prediction), tokens[2:]), mask)
        return terms | _state_statistics(states, mask), None

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        counted = count_baselines(held_out, second_token=2).get("second_token", {})
        return {
            "second_token": counted | {"no adapter": float(means["_unadapted"])},
            "anchor_mse": _state_baselines(means),
        }


def _predict_states(model: DLM, params: Params, tokens: Array) -> tuple[Array, Array]:
    """Predictions of the base's states from the second on, and all of those states."""
    states = model.base_states(params, tokens)
    latent_states = model.latent_states(params["latent"], states[:-1])
    with jax.named_scope("prediction"):
        return model.predict(params["latent"], latent_states), states


def _state_statistics(states: Array, mask: Array) -> Terms:
    return {
        "_mean": mean(states[1:], mask),
        "_mean_square": mean(jnp.square(states[1:]), mask),
        "_copy": mean(squared_error(states[:-1], states[1:]), mask),
    }


def _state_baselines(means: dict[str, np.ndarray]) -> dict[str, float]:
    variance = np.mean(means["_mean_square"] - means["_mean"] ** 2)
    return {"variance": float(variance), "copy last state": float(means["_copy"])}
