"""What the loop needs of an objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Batch, Params, State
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
        return {}


def count_baselines(held_out: HeldOut, **offsets: int) -> Baselines:
    """Uniform, unigram and bigram losses for terms that guess the token at some offset."""
    counts, tokens = held_out.counts, held_out.tokens
    return {name: counts.baselines(tokens, at) for name, at in offsets.items() if counts and len(tokens) > abs(at)}
