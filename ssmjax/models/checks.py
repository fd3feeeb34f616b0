"""Tests whether a model keeps the contract, by reading the same random tokens in ways that must agree."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.errors import UserError
from ssmjax.models.comparisons import backward_comparison, backward_length, difference, scan_difference
from ssmjax.models.contract import LanguageModel
from ssmjax.models.parameters import draw
from ssmjax.models.user_code import BrokenPlugin, blaming_code
from ssmjax.ops.recurrences import Recurrence

_ROWS, _AROUND = 4, 3  # and the tokens read before and after a call, to test the state that it takes and gives
_LENGTH, _QUICK_LENGTH = 70, 12  # the first is past the end of a chunk of 64


# For each property: what to do about it in a mixer, and in a whole model.
_REMEDIES = {
    "finite": ("Look for a division by zero, a log or root of a negative number, or a state that grows.",) * 2,
    "causality": ("Look only backward in time: do not pool or normalise over time, and pad on the left.",) * 2,
    "rows": ("Do not pool, normalise or reshape across the batch.",) * 2,
    "stepwise": ("Start from the state that is given, and return all that later tokens need in the next one.",) * 2,
    "split": ("Start from the state that is given, whatever the length of the call.",) * 2,
    "padding": (
        "Look back through segments.scan, delay or convolve, or keep the state as it is where segments.real is false.",
        "Return the state after each row's first `lengths` tokens.",
    ),
    "resets": (
        "Look back through segments.scan, delay or convolve, or obey segments.resets. "
        "If the initial state is not zeros, give it to segments.scan as fresh=.",
        "Go back to the initial state before each token where `resets` is true.",
    ),
    "forks": (
        "Look back through segments.scan, delay or convolve, or mask with segments.visible.",
        "Correct forked_features, or delete it to get the default.",
    ),
    "gradients": ("Add an epsilon inside roots and norms, and mask before exp or a division, not after it.",) * 2,
    "backward": (
        "Look for a stop_gradient, a wrong custom_vjp or a lost state where one chunk hands over to the next.",
    )
    * 2,
    "scan": ("Make it equal the cell at every step, from a zero state where keep is 0, or leave the scan out.",) * 2,
}


class Finding(NamedTuple):
    property: str
    problem: str | None  # what went wrong and what to do, or None if the property holds


def check_model(
    model: LanguageModel, name: str, recurrence: Recurrence | None = None, *, whole: bool, quick: bool = False
) -> Iterator[Finding]:
    """`name` is the code under test: the `whole` model, or else its mixer, which may be a `recurrence`.

    It ends early at a failure that would make the later properties fail too.
    """
    length = min(_QUICK_LENGTH if quick else _LENGTH, (model.context_limit() or 2**31) - 2 * _AROUND)
    if length < 8:
        raise UserError(f"The model's context is too short to check. Give it at least {8 + 2 * _AROUND} tokens.")
    properties = _Properties(model, length)
    basic = [properties.finite, properties.causality, properties.rows, properties.stepwise]
    if recurrence is not None and recurrence.scan is not None:
        basic.insert(0, functools.partial(scan_difference, recurrence, length))
    others = [properties.padding, properties.resets, properties.forks] + (
        [] if quick else [properties.split, properties.gradients, properties.backward]
    )
    for test in (*basic, *others):
        label = getattr(test, "__name__", "scan")
        try:
            with blaming_code(name):
                cause = test()
            problem = cause and f"{cause} {_REMEDIES[label][whole]}"
        except BrokenPlugin as error:
            problem = str(error)
        yield Finding(label, problem)
        if problem and test in basic:
            return


class _Properties:
    """Each test returns what went wrong, or None."""

    def __init__(self, model: LanguageModel, length: int) -> None:
        self.model, self.length, self.random = model, length, np.random.default_rng(0)
        self.tokens, self.before, self.after = map(self._random_tokens, (length, _AROUND, _AROUND))
        self._call = jax.jit(model.__call__)

    def finite(self) -> str | None:
        return None if np.isfinite(self._whole).all() else "It gives NaN or infinity with slightly disturbed weights."

    def causality(self) -> str | None:
        for start in range(self.length - 1, 0, -1):
            tokens = np.where(np.arange(self.length) < start, self.tokens, self._random_tokens(self.length))
            if gap := difference(self._read(tokens)[0][:, :start], self._whole[:, :start]):
                return f"It sees the future: changing the tokens from position {start} on moves earlier logits {gap}."
        return None

    def rows(self) -> str | None:
        tokens = np.concatenate([self.tokens[:1], self._random_tokens(self.length)[1:]])
        gap = difference(self._read(tokens)[0][0], self._whole[0])
        return gap and f"Changing the other rows of a batch moves a row's logits {gap}."

    def stepwise(self) -> str | None:
        gap = difference(self._steps(self.tokens)[0], self._whole)
        return gap and f"Reading a token at a time differs from reading whole {gap}, so sampling would be wrong."

    def split(self) -> str | None:
        for cut in (2, self.length - 3):
            first, state = self._read(self.tokens[:, :cut])
            if gap := difference(
                np.concatenate([first, self._read(self.tokens[:, cut:], state)[0]], axis=1), self._whole
            ):
                return f"Reading {cut} tokens and then the rest differs from reading whole {gap}."
        return None

    def padding(self) -> str | None:
        gap = self._against_steps(lengths=np.array([0, 1, self.length - 3, self.length], np.int32))
        return gap and f"Padding after a row's end moves later logits {gap}, so prompts would be misread."

    def resets(self) -> str | None:
        resets = np.zeros(self.tokens.shape, bool)
        resets[0, 0] = resets[1, 3] = resets[1, 4] = resets[2, -1] = True
        gap = self._against_steps(resets=resets)
        return gap and f"What follows a reset differs from a fresh start {gap}, so packed texts would leak."

    def forks(self) -> str | None:
        resets, forks = np.zeros((2, *self.tokens.shape), bool)
        resets[:, [0, 6]] = forks[:, [2, 4, 7]] = True
        forked = jax.jit(lambda params, *rows: self.model.logits(params, self.model.forked_features(params, *rows)))
        found = np.asarray(forked(self._params, self.tokens, resets, forks))
        for text in ([0, 1, 2, 3], [0, 1, 4, 5], list(range(6, self.length))):
            alone = self._read(self.tokens[:, np.resize(text, self.length)])[0][:, : len(text)]
            if gap := difference(found[:, text], alone):
                return f"A branch differs from its text read alone {gap}, so decisions would be wrong."
        return None

    def gradients(self) -> str | None:
        def loss(params: arrays.Params, tokens: jax.Array, resets: jax.Array) -> jax.Array:
            return jnp.sin(self.model(params, tokens, resets=resets, key=jax.random.key(0))[0]).mean()

        tokens, resets = self.tokens.copy(), np.zeros(self.tokens.shape, bool)
        tokens[0], resets[1, 3] = tokens[0, 0], True  # one token repeated is the hard case for many recurrences
        gradient = jax.jit(jax.grad(loss))
        for kind, params in (("initial", self._initial), ("disturbed", self._params)):
            found = arrays.flatten(gradient(params, tokens, resets))
            if broken := [name for name, it in found.items() if not np.isfinite(it).all()]:
                return f"At the {kind} weights, the gradient of {broken[0]} is NaN or infinite."
        return None

    def backward(self) -> str | None:
        tokens = self._random_tokens(backward_length(self.model))[:2]
        cotangent = self.random.standard_normal((*tokens.shape, self._whole.shape[-1]), np.float32)
        compare = backward_comparison(self.model, self._params, tokens, cotangent)
        cause = compare(None)
        if cause or self.resets():  # broken resets have a finding of their own
            return cause
        resets = np.zeros(tokens.shape, bool)
        resets[0, 3] = resets[1, tokens.shape[1] // 2] = True  # packed texts often take another path through the code
        cause = compare(resets)
        return cause and f"{cause} That happens only with resets."

    @functools.cached_property
    def _initial(self) -> arrays.Params:
        return jax.device_put(draw(self.model.plan(), 0))

    @functools.cached_property
    def _params(self) -> arrays.Params:
        """Disturbed, because a weight that starts at zero hides whatever comes before it."""

        def disturb(x: Any) -> np.ndarray:
            size = min(0.1, x.shape[0] ** -0.5) if x.ndim > 1 else 0.1
            return np.asarray(x) + np.float32(size) * self.random.standard_normal(x.shape, np.float32)

        return jax.device_put(jax.tree.map(disturb, self._initial))

    @functools.cached_property
    def _whole(self) -> np.ndarray:
        return self._read(self.tokens)[0]

    def _random_tokens(self, length: int) -> np.ndarray:
        return self.random.integers(self.model.vocabulary_size, size=(_ROWS, length), dtype=np.int32)

    def _read(self, tokens: np.ndarray, state: arrays.State = None, **marks: Any) -> tuple[np.ndarray, arrays.State]:
        return jax.device_get(self._call(self._params, tokens, state, **marks))

    def _steps(
        self, tokens: np.ndarray, state: arrays.State = None, lengths: Any = None, resets: Any = None
    ) -> tuple[np.ndarray, arrays.State]:
        """The reference: a token at a time, with padding and resets done here and not by the model."""

        def choose(rows: np.ndarray, chosen: arrays.State, other: arrays.State) -> arrays.State:
            return jax.tree.map(lambda x, y: np.where(rows, x.T, y.T).T, chosen, other)

        fresh, found = jax.device_get(jax.jit(lambda: self.model.initial_state(_ROWS))()), []
        state = fresh if state is None else state
        for time in range(tokens.shape[1]):
            given = state if resets is None else choose(resets[:, time], fresh, state)
            logits, onward = self._read(tokens[:, time : time + 1], given)
            state = onward if lengths is None else choose(time < lengths, onward, state)
            found.append(logits)
        return np.concatenate(found, axis=1), state

    def _against_steps(self, **marks: np.ndarray) -> str | None:
        """Compares the real tokens' logits and those of a few tokens more, from a state that has read a few."""
        real = np.arange(self.length) < marks.get("lengths", np.full(_ROWS, self.length))[:, None]
        start = self._steps(self.before)[1]
        found, expected = (
            np.concatenate([logits[real], *self._steps(self.after, state)[0]])
            for logits, state in (self._read(self.tokens, start, **marks), self._steps(self.tokens, start, **marks))
        )
        return difference(found, expected)
