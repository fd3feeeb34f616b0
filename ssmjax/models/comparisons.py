"""Compares a quick way of computing something, and its gradients, with the plain way. Each result is in words."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.models.contract import LanguageModel
from ssmjax.ops.recurrences import Recurrence

_ROWS = 4
_TOLERANCE = 5e-4  # of the largest value expected
_BACKWARD_LENGTH, _STRETCH = 285, 15  # past two chunks of 128, in stretches of tokens that are recomputed together
_BACKWARD_TOLERANCE = 5e-3  # a gradient sums the rounding of every token


def difference(found: Any, expected: Any, tolerance: float = _TOLERANCE) -> str | None:
    """How far apart they are, in words, unless it is only rounding."""
    gap, size = np.abs(np.asarray(found) - expected).max(), np.abs(expected).max()
    return None if gap <= tolerance * size else f"by {gap:.2g} (among values up to {size:.2g})"


def scan_difference(recurrence: Recurrence, length: int) -> str | None:
    random, shape = np.random.default_rng(0), (length, _ROWS, 2, 8)
    initial, drive, cotangents = (random.standard_normal(size, np.float32) for size in (shape[1:], shape, shape))
    decay = random.uniform(0.3, 0.99, shape).astype(np.float32)

    def results(scan: Callable, keep: Any) -> tuple[jax.Array, ...]:
        states, pull = jax.vjp(lambda *inputs: scan(*inputs, keep), initial, decay, drive)
        return states, *pull(cotangents)

    for keep in (None, (random.random((length, _ROWS, 1, 1)) > 0.2).astype(np.float32)):
        found, expected = (
            jax.jit(functools.partial(results, it))(keep) for it in (recurrence, Recurrence(recurrence.cell))
        )
        for what, ours, theirs in zip(("states", *["gradients"] * 3), found, expected, strict=True):
            if gap := difference(ours, theirs):
                return f"The scan's {what} differ from the cell's {gap}{'' if keep is None else ' when keep is given'}."
    return None


def backward_length(model: LanguageModel) -> int:
    length = min(_BACKWARD_LENGTH, model.context_limit() or _BACKWARD_LENGTH)
    return length - length % min(_STRETCH, length)


def backward_comparison(
    model: LanguageModel, params: arrays.Params, tokens: np.ndarray, cotangent: np.ndarray
) -> Callable[[np.ndarray | None], str | None]:
    """From resets, or None, to how the gradients of reading whole differ from those of reading a token at a time."""
    stepped = _pulling(functools.partial(_logits_by_steps, model), params, tokens)
    whole = _pulling(lambda params, *rows: model(params, rows[0], resets=rows[1])[0], params, tokens)

    def compare(resets: np.ndarray | None) -> str | None:
        marks = np.zeros(tokens.shape, bool) if resets is None else resets
        return _backward_difference(functools.partial(whole, resets), functools.partial(stepped, marks), cotangent)

    return compare


def _logits_by_steps(model: LanguageModel, params: arrays.Params, tokens: jax.Array, resets: jax.Array) -> jax.Array:
    """A token at a time, in a form that has a gradient. Keeping every token's state could exhaust the memory."""
    fresh = jax.tree.map(jnp.asarray, model.initial_state(len(tokens)))

    def step(state: arrays.State, now: tuple[jax.Array, jax.Array]) -> tuple[arrays.State, jax.Array]:
        state = jax.tree.map(lambda x, y: jnp.where(now[1], x.T, y.T).T, fresh, state)
        logits, state = model(params, now[0][:, None], state)
        return state, logits[:, 0]

    stretches = tuple(it.T.reshape(-1, min(_STRETCH, it.shape[1]), len(it)) for it in (tokens, resets))
    logits = jax.lax.scan(jax.checkpoint(functools.partial(jax.lax.scan, step)), fresh, stretches)[1]
    return logits.reshape(-1, *logits.shape[2:]).swapaxes(0, 1)


def _pulling(read: Callable, params: arrays.Params, tokens: np.ndarray) -> Callable:
    """(resets, a cotangent of the logits) -> the logits, and each weight's gradient. The embedding's is the input's."""

    @jax.jit
    def pull(params: arrays.Params, tokens: jax.Array, resets: jax.Array | None, cotangent: jax.Array) -> tuple:
        logits, backward = jax.vjp(lambda params: read(params, tokens, resets), params)
        return logits, arrays.flatten(backward(cotangent)[0])

    return lambda *given: jax.device_get(pull(params, tokens, *given))


def _backward_difference(whole: Callable, stepped: Callable, cotangent: np.ndarray) -> str | None:
    length = cotangent.shape[1]

    def wrong(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> dict[str, float]:
        # Some gradients are zero but for rounding, such as that of a bias on attention's keys.
        floor = 1e-3 * max(np.abs(it).max() for it in expected.values()) + 1e-30
        gaps = {name: np.abs(found[name] - it).max() / max(np.abs(it).max(), floor) for name, it in expected.items()}
        return {name: gap for name, gap in gaps.items() if not gap <= _BACKWARD_TOLERANCE}

    def is_wrong_up_to(position: int) -> bool:
        early = cotangent * (np.arange(length) <= position)[:, None]
        return bool(wrong(whole(early)[1], stepped(early)[1]))

    (logits, found), (expected_logits, expected) = whole(cotangent), stepped(cotangent)
    if gap := difference(logits, expected_logits, _BACKWARD_TOLERANCE):
        return f"Over {length} tokens, reading whole differs from reading a token at a time {gap}."
    if not (gaps := wrong(found, expected)):
        return None
    worst, start = max(gaps, key=gaps.__getitem__), bisect.bisect(range(length - 1), False, key=is_wrong_up_to)
    return (
        "Its logits are right but its gradients are not, so training would learn something else. From position "
        f"{start} on, reading whole gives other gradients than reading a token at a time: for {len(gaps)} of "
        f"{len(expected)} weights, and most for {worst}, by {gaps[worst]:.0%} of its largest entry."
    )
