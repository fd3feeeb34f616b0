"""How many needles a model finds, by the length of the text and the depth of the fact."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssmjax.arrays import Params, State
from ssmjax.data.needles import DEPTHS, Haystack, Needle
from ssmjax.errors import RunError, UserError
from ssmjax.inference.decoding import PROMPT_LENGTHS
from ssmjax.inference.tasks import mean_and_error
from ssmjax.inference.trained import TrainedModel
from ssmjax.models import caches
from ssmjax.models.contract import LanguageModel
from ssmjax.reporting import Reporter

NEEDLES_A_LENGTH = 20

GUESSES = 16  # the last positions of a piece, which alone get logits. No secret has more tokens

Outcome = tuple[float, int, bool]  # a needle's depth and distance, and whether it was found


def score_needles(
    trained: TrainedModel, text: np.ndarray, lengths: Sequence[int], count: int, reporter: Reporter
) -> dict[str, Any]:
    """Hide `count` needles for each of `lengths` in the tokens of `text`."""
    if (limit := trained.model.context_limit()) and max(lengths) > limit:
        raise UserError(f"This model reads at most {limit:,} tokens, not {max(lengths):,}. Lower --lengths.")
    haystack = Haystack(text, trained.tokenizer, lengths, reporter)
    piece = min(PROMPT_LENGTHS[-1], max(lengths))  # one shape, and so one compilation
    outcomes: dict[int, list[Outcome]] = {length: [] for length in sorted(lengths)}
    with reporter.task("finding needles", count * len(outcomes)) as advance:
        for length, own in outcomes.items():
            for number in range(count):
                needle = haystack.needle(length, number)
                own.append((needle.depth, needle.distance, is_found(trained, needle, piece)))
                advance(1)
    each = {str(length): _accuracy(own) | {"depths": _by_depth(own)} for length, own in outcomes.items()}
    return {"task": "needle", **_accuracy([it for own in outcomes.values() for it in own]), "lengths": each}


def is_found(trained: TrainedModel, needle: Needle, piece: int) -> bool:
    """Whether greedy decoding would give the secret. The text is read `piece` tokens at a time, to bound the memory."""
    model, tokens = trained.model, needle.tokens[:-1]
    state = _fresh_state(model, caches.room_for(len(tokens)))
    # The first piece is the short one, so that the last holds all of the secret.
    for part in np.split(tokens, range(len(tokens) % piece or piece, len(tokens), piece)):
        padded = np.pad(part, (0, piece - len(part)))[None]
        logits, state = _read(model, trained.language_params, padded, np.int32(len(part)), state)
    if not np.isfinite(np.asarray(logits).max(axis=-1)).all():
        raise RunError("The model's scores are not finite. Try an earlier --checkpoint.")
    return gives_secret(logits, needle, trained.tokenizer.vocabulary_size)


def gives_secret(logits: Float[Array, "1 guesses vocab"], needle: Needle, known_tokens: int) -> bool:
    """By the logits of the last positions before the needle's last token."""
    last = np.asarray(logits)[0, -len(needle.secret) :, :known_tokens]
    return bool(np.isfinite(last.max())) and np.array_equal(last.argmax(axis=-1), needle.secret)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fresh_state(model: LanguageModel, room: int) -> State:
    return jax.tree.map(jnp.asarray, caches.fresh_state(model, 1, room))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _read(model: LanguageModel, params: Params, tokens: Array, length: Array, state: State) -> tuple[Array, State]:
    features, state = model.features(params, tokens, state, lengths=length[None])
    last = jnp.maximum(length - GUESSES + jnp.arange(GUESSES), 0)
    return model.logits(params, features[:, last]), state


def _accuracy(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    accuracy, error = mean_and_error([found for _, _, found in outcomes])
    return {"questions": len(outcomes), "accuracy": accuracy, "accuracy_stderr": error}


def _by_depth(outcomes: Sequence[Outcome]) -> dict[str, dict[str, Any]]:
    groups = {str(depth): [it for it in outcomes if it[0] == depth] for depth in DEPTHS}
    return {
        depth: _accuracy(own) | {"distance": round(np.mean([distance for _, distance, _ in own]))}
        for depth, own in groups.items()
        if own
    }
