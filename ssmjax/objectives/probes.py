"""Synthetic tasks that each need one ability of a mixer. Their rows are drawn from the seed, at any length."""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ssmjax.arrays import Batch, Params, State
from ssmjax.data.counts import HeldOut
from ssmjax.data.feeds import Batches, Feed, Layout
from ssmjax.data.run_data import RunData
from ssmjax.errors import UserError
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.contract import Baselines, Context, Objective, Terms
from ssmjax.ops.losses import cross_entropy, mean
from ssmjax.settings.schema import StageSettings
from ssmjax.settings.validation import Count

Symbols = Annotated[int, Meta(ge=2, le=2**20, description=f"between 2 and {2**20:,}")]
Items = Annotated[int, Meta(ge=2, le=6, description="between 2 and 6")]
TokensAndTargets = tuple[np.ndarray, np.ndarray]  # each [rows, length]

UNSCORED = -1  # as a target
_TEST_TOKENS_AT_ONCE = 8192
_LONGEST = 2**20


@dataclass(frozen=True, kw_only=True)
class Probe(Objective):
    """Its batch is `tokens`, and the `targets` to give at the same positions. No target is ever fed back."""

    test_rows: Count = 256  # of each evaluation, at each length

    follows_state = False
    reads_text = False

    @property
    @abstractmethod
    def vocabulary_size(self) -> int: ...

    @property
    @abstractmethod
    def chance(self) -> float:
        """The accuracy of a guess among all the tokens that can be answers."""

    @property
    def shortest(self) -> int:
        return 1

    @abstractmethod
    def draw(self, random: np.random.Generator, rows: int, length: int) -> TokensAndTargets: ...

    def draw_test(self, random: np.random.Generator, rows: int, length: int) -> TokensAndTargets:
        return self.draw(random, rows, length)

    def test_batches(self, seed: list[int], length: int) -> Batches:
        count = min(self.test_rows, -(-self.test_rows * length // _TEST_TOKENS_AT_ONCE))
        rows = -(-self.test_rows // count)
        drawn = (self.draw_test(np.random.default_rng([*seed, length, n]), rows, length) for n in range(count))
        return Batches(count, map(_batch, drawn))

    def check_length(self, length: int) -> None:
        if length < self.shortest:
            raise UserError(f"This probe does not fit in a length of {length}. Give at least {self.shortest}.")
        if length > _LONGEST:
            raise UserError(f"A row of {length:,} tokens is too long to read whole. Give at most {_LONGEST:,}.")

    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        logits, _ = model(params, batch["tokens"], key=context.key if context.training else None)
        targets, scored = batch["targets"], batch["targets"] != UNSCORED
        right = logits.argmax(axis=-1) == targets
        return {"loss": mean(cross_entropy(logits, targets), scored), "accuracy": mean(right, scored)}, None

    def feed(self, stage: StageSettings, model: LanguageModel, data: RunData, seed: list[int]) -> Feed:
        self.check_length(stage.seq_len)
        model.check_window(stage.seq_len)
        if data.tokenizer.vocabulary_size < self.vocabulary_size:
            raise UserError(f"This probe needs more tokens. Give --tokenizer ids:{self.vocabulary_size}.")
        return ProbeFeed(self, stage.seq_len, seed)

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        return {"accuracy": {"chance": self.chance}}


class ProbeFeed(Feed):
    """New rows at every step."""

    def __init__(self, probe: Probe, length: int, seed: list[int]) -> None:
        self._probe, self._length, self._seed = probe, length, seed

    def batch(self, step: int, layout: Layout) -> Batch:
        random = np.random.default_rng([*self._seed, 0, step])
        whole = _batch(self._probe.draw(random, layout.pieces * layout.micro_batch, self._length))
        return {name: rows[layout.own_rows(layout.micro_batch)] for name, rows in whole.items()}

    def counts(self, step: int, layout: Layout) -> dict[str, int]:
        return {"tokens": layout.pieces * layout.micro_batch * self._length}

    def held_out(self, text: HeldOut, layout: Layout) -> Batches:
        return self._probe.test_batches([*self._seed, 1], self._length)

    def expand_on_device(self) -> Callable[[Any, Batch], Batch]:
        return _already_whole


@dataclass(frozen=True, kw_only=True)
class _Tracking(Probe):
    """Each token is an element of a group, and the target is the product of all of them so far."""

    @abstractmethod
    def products(self, tokens: np.ndarray) -> np.ndarray: ...

    @property
    def chance(self) -> float:
        return 1 / self.vocabulary_size

    def draw(self, random: np.random.Generator, rows: int, length: int) -> TokensAndTargets:
        tokens = random.integers(self.vocabulary_size, size=(rows, length))
        return tokens, self.products(tokens)

    def draw_test(self, random: np.random.Generator, rows: int, length: int) -> TokensAndTargets:
        """Only the last quarter is scored. The start of a long row is a short row, and would flatter a model."""
        tokens, targets = self.draw(random, rows, length)
        targets[:, : 3 * length // 4] = UNSCORED
        return tokens, targets


@dataclass(frozen=True, kw_only=True)
class Parity(_Tracking):
    @property
    def vocabulary_size(self) -> int:
        return 2

    def products(self, tokens: np.ndarray) -> np.ndarray:
        return tokens.cumsum(axis=1) % self.vocabulary_size


@dataclass(frozen=True, kw_only=True)
class Modular(Parity):
    modulus: Symbols = 3

    @property
    def vocabulary_size(self) -> int:
        return self.modulus


@dataclass(frozen=True, kw_only=True)
class Permutations(_Tracking):
    """Token n is the nth permutation in lexicographic order. It turns the arrangement `a` into `a[permutation]`."""

    items: Items = 3

    @property
    def vocabulary_size(self) -> int:
        return math.factorial(self.items)

    def products(self, tokens: np.ndarray) -> np.ndarray:
        table = _multiplication_table(self.items)
        return np.stack(list(itertools.accumulate(tokens.T, lambda so_far, token: table[so_far, token])), axis=1)


@dataclass(frozen=True, kw_only=True)
class Recall(Probe):
    """Pairs of a key and a value. Then each key comes once more among filler, which is 0, and asks for its value."""

    pairs: Count = 8
    symbols: Symbols = 64  # there are this many keys, from 1, and then as many values

    def __post_init__(self) -> None:
        if self.pairs > self.symbols:
            raise UserError(f"{self.pairs} pairs need as many different keys. Raise objective.symbols to that.")

    @property
    def vocabulary_size(self) -> int:
        return 1 + 2 * self.symbols

    @property
    def chance(self) -> float:
        return 1 / self.symbols

    @property
    def shortest(self) -> int:
        return 3 * self.pairs

    def draw(self, random: np.random.Generator, rows: int, length: int) -> TokensAndTargets:
        (tokens, targets), start = _blank(rows, length), 2 * self.pairs
        keys = 1 + _distinct(random, rows, self.pairs, self.symbols)
        values = 1 + self.symbols + random.integers(self.symbols, size=keys.shape)
        tokens[:, 0:start:2], tokens[:, 1:start:2] = keys, values
        asked = np.arange(rows)[:, None], start + _distinct(random, rows, self.pairs, length - start)
        tokens[asked], targets[asked] = keys, values
        return tokens, targets


@dataclass(frozen=True, kw_only=True)
class _Marked(Probe):
    """Its tokens are 0, the symbols from 1, and then a marker that asks for one of them."""

    symbols: Symbols = 14

    @property
    def vocabulary_size(self) -> int:
        return self.symbols + 2

    @property
    def chance(self) -> float:
        return 1 / self.symbols


@dataclass(frozen=True, kw_only=True)
class Copying(_Marked):
    """Symbols lie scattered among filler, which is 0. The row ends with a marker for each, to be answered in order."""

    items: Count = 4

    @property
    def shortest(self) -> int:
        return 2 * self.items

    def draw(self, random: np.random.Generator, rows: int, length: int) -> TokensAndTargets:
        (tokens, targets), end = _blank(rows, length), length - self.items
        tokens[:, end:], targets[:, end:] = self.symbols + 1, 1 + random.integers(self.symbols, size=(rows, self.items))
        np.put_along_axis(tokens, np.sort(_distinct(random, rows, self.items, end)), targets[:, end:], axis=1)
        return tokens, targets


@dataclass(frozen=True, kw_only=True)
class Induction(_Marked):
    """Random symbols, with the marker once among them. It comes again at the end, and asks what followed it."""

    @property
    def shortest(self) -> int:
        return 3

    def draw(self, random: np.random.Generator, rows: int, length: int) -> TokensAndTargets:
        tokens, targets = 1 + random.integers(self.symbols, size=(rows, length)), np.full((rows, length), UNSCORED)
        each, first = np.arange(rows), random.integers(length - 2, size=rows)
        tokens[each, first] = tokens[:, -1] = self.symbols + 1
        targets[:, -1] = tokens[each, first + 1]
        return tokens, targets


PROBES: dict[str, type[Probe]] = {
    "recall": Recall,
    "parity": Parity,
    "modular": Modular,
    "permutations": Permutations,
    "copying": Copying,
    "induction": Induction,
}


def _batch(rows: TokensAndTargets) -> Batch:
    return {"tokens": rows[0].astype(np.int32), "targets": rows[1].astype(np.int32)}


def _already_whole(resident: Any, batch: Batch) -> Batch:
    return batch


def _blank(rows: int, length: int) -> TokensAndTargets:
    return np.zeros((rows, length), int), np.full((rows, length), UNSCORED)


def _distinct(random: np.random.Generator, rows: int, count: int, below: int) -> np.ndarray:
    """For each row, `count` different numbers in a random order."""
    return random.permuted(np.tile(np.arange(below), (rows, 1)), axis=1)[:, :count]


@functools.cache
def _multiplication_table(items: int) -> np.ndarray:
    every = np.array(list(itertools.permutations(range(items))))
    digits = items ** np.arange(items)[::-1]  # read as numbers, the permutations are in rising order
    return np.searchsorted(every @ digits, every[:, every] @ digits)
