"""What the loop needs of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Batch, Params, State
from ssmjax.data.counts import HeldOut
from ssmjax.data.feeds import Feed, TextFeed
from ssmjax.data.orders import row_length
from ssmjax.data.run_data import RunData
from ssmjax.models.contract import LanguageModel
from ssmjax.ops.losses import Mean
from ssmjax.settings.schema import StageSettings

Terms = dict[str, Mean]
Baselines = dict[str, dict[str, float]]  # term -> what a simple predictor scores on it, by name


class FrozenModel(NamedTuple):
    """A model among an objective's `frozen_weights`, as the objective gets it back."""

    model: LanguageModel
    params: Params


class Context(NamedTuple):
    key: Array  # different for every batch
    state: State  # carried from the batch before, or None for a fresh one
    training: bool
    frozen: Mapping[str, Any] = MappingProxyType({})  # the objective's `frozen_weights`, on the devices


@dataclass(frozen=True, kw_only=True)
class Objective(ABC):
    """Subclass it as a frozen dataclass. Its fields become the settings under `objective`."""

    shortest_row: ClassVar[int] = 2
    follows_state: ClassVar[bool] = True  # whether it honours `context.state` and `batch["resets"]`
    reads_text: ClassVar[bool] = True  # whether its feed needs the run's data as running text
    main_score: ClassVar[str] = "next_token"  # the held-out term by which its runs are compared

    @abstractmethod
    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        """The terms to report, among them "loss", which is minimised; and the state to carry on.

        `batch` has `tokens`, `mask` (false on padding) and perhaps `resets`, each [batch, row length].
        A term whose name starts with "_" is not reported, and only reaches `baselines`.
        """

    def feed(self, stage: StageSettings, model: LanguageModel, data: RunData, seed: list[int]) -> Feed:
        """Where its batches come from."""
        model.check_window(row_length(stage) - 1)
        return TextFeed(stage, data.text(stage), self.shortest_row, seed)

    def parts(self, model: LanguageModel) -> tuple[str, ...]:
        """The parts that it reads."""
        return model.language_parts()

    def frozen_weights(self, model: LanguageModel) -> Mapping[str, Any]:
        """Weights of its own, by name: a loaded model such as a teacher, or dictionaries of arrays.

        They come back as `context.frozen[name]`, where a model has `.model` and `.params`.
        """
        return {}

    def tokens_read(self, batch: Batch) -> tuple[Array, Array | None]:
        """The tokens and resets of its only call of the model, which starts from `context.state`.

        Define it, and `optimizer.sparse_tables` can update just the rows that those tokens use.
        """
        raise NotImplementedError

    def declares_tokens(self) -> bool:
        """A subclass with a `__call__` of its own may read other tokens, so it must say again which."""
        nearest = next(kind for kind in type(self).__mro__ if {"__call__", "tokens_read"} & vars(kind).keys())
        return "tokens_read" in vars(nearest) and nearest is not Objective

    def suits(self, model: LanguageModel) -> bool:
        """Whether the model can do what it asks."""
        return True

    def can_score(self, model: LanguageModel, params: Params) -> bool:
        return self.suits(model) and all(name in params for name in self.parts(model))

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        return count_baselines(held_out, next_token=1) if "next_token" in means else {}


def count_baselines(held_out: HeldOut, **offsets: int) -> Baselines:
    """Uniform, unigram and bigram losses for terms that guess the token at some offset, and Kneser-Ney's too."""
    counts, tokens = held_out.counts, held_out.tokens
    found = {name: counts.baselines(tokens, at) for name, at in offsets.items() if counts and len(tokens) > abs(at)}
    if "next_token" in found:
        found["next_token"] |= held_out.kneser_ney()
    return found
