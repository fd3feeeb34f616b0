"""What the loop needs of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Batch, Params, State
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.models.contract import LanguageModel
from ssmjax.ops.losses import Mean
from ssmjax.runs.folder import HeldOut

Terms = dict[str, Mean]
Baselines = dict[str, dict[str, float]]  # term -> what a simple predictor scores on it, by name


class Context(NamedTuple):
    key: Array  # different for every batch
    state: State  # carried from the batch before, or None for a fresh one
    training: bool


@dataclass(frozen=True, kw_only=True)
class Objective(ABC):
    """Subclass it as a frozen dataclass. Its fields become the settings under `objective`."""

    model_kind: ClassVar[type] = LanguageModel
    shortest_row: ClassVar[int] = 2
    follows_state: ClassVar[bool] = True  # whether it honours `context.state` and `batch["resets"]`

    @abstractmethod
    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        """The terms to report, among them "loss", which is minimised; and the state to carry on.

        `batch` has `tokens`, `mask` (false on padding) and perhaps `resets`, each [batch, row length].
        A term whose name starts with "_" is not reported, and only reaches `baselines`.
        """

    def parts(self, model: LanguageModel) -> tuple[str, ...]:
        """The parts that it reads."""
        return model.language_parts()

    def can_score(self, model: LanguageModel, params: Params) -> bool:
        return isinstance(model, self.model_kind) and all(name in params for name in self.parts(model))

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        return count_baselines(held_out, next_token=1) if "next_token" in means else {}


@dataclass(frozen=True, kw_only=True)
class ExampleObjective(Objective):
    """An objective whose data is records, not running text. Its `batch` is what its `pack` returns.

    The trainer reads, splits and shuffles the records, and shares each step's examples out among rows.
    """

    follows_state = False

    @abstractmethod
    def example(self, record: dict[str, Any], tokenizer: Tokenizer, model: LanguageModel) -> Any:
        """Anything that `length` and `pack` understand. A `UserError` is reported with the record's line."""

    @abstractmethod
    def length(self, example: Any) -> int:
        """The tokens that it takes up in a row."""

    @abstractmethod
    def pack(self, rows: Sequence[Sequence[Any]], length: int) -> Batch:
        """NumPy arrays, [len(rows), ...], of rows whose examples fit in `length`. Each new shape is compiled."""

    def counts(self, examples: Sequence[Any], padding: int) -> dict[str, int]:
        """More keys for the log line of a step with these examples, and that many tokens of padding."""
        return {}


def count_baselines(held_out: HeldOut, **offsets: int) -> Baselines:
    """Uniform, unigram and bigram losses for terms that guess the token at some offset."""
    counts, tokens = held_out.counts, held_out.tokens
    return {name: counts.baselines(tokens, at) for name, at in offsets.items() if counts and len(tokens) > abs(at)}
