"""The stack as a state-space model: norms without gains, n-gram tables, and blocks that start by adding nothing."""

from dataclasses import dataclass

from ssmjax.errors import UserError
from ssmjax.models.design import Design, Linear
from ssmjax.models.parameters import normal, zeros
from ssmjax.models.stack import Stack
from ssmjax.ops.recurrences import find_recurrence
from ssmjax.settings.validation import BelowOne, Count, Natural, Positive


@dataclass(frozen=True, kw_only=True)
class SSM(Stack):
    depth: Count = 2  # the size dial
    width: Natural = 0  # 0: 64 for each block
    heads: Natural = 1  # 0: one for every 64 channels
    context: Count = 1024
    mixers: tuple[str, ...] = ()  # none: `recurrence` in every block
    expansion: Positive = 3
    recurrence: str = "exclusive"
    ngrams: Natural = 0  # tables for the last 2, 3, ... tokens
    ngram_rows: Count = 16384
    ngram_dropout: BelowOne = 0.0
    head_bias: bool = True

    adjustable = ("dropout", "ngram_dropout", "context")

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", self.width or 64 * self.depth)
        object.__setattr__(self, "heads", self.heads or max(1, self.width // 64))
        if self.expansion % 1 == 0:  # so that a stored 3 stays 3
            object.__setattr__(self, "expansion", int(self.expansion))
        if self.width % (self.ngrams or 1):
            raise UserError(f"model.ngrams is {self.ngrams}, but it must divide the width, {self.width}.")
        find_recurrence(self.recurrence)
        if self.mixers and self.recurrence not in (SSM.recurrence, *self.mixers):
            raise UserError(
                f"model.recurrence is {self.recurrence}, but model.mixers takes its place. Name it among the mixers."
            )
        super().__post_init__()

    def mixer_names(self) -> tuple[str, ...]:
        return self.mixers or (self.recurrence,)

    @property
    def design(self) -> Design:
        return Design(
            linear=Linear(scale=1, residual_scale=0),
            embedding=normal(0.3),
            ngrams=self.ngrams,
            ngram_rows=self.ngram_rows,
            ngram_dropout=self.ngram_dropout,
            mlp_width=max(1, round(self.expansion * self.width)),
            activation="relu_squared",
            mlp_taps=2,
            head=zeros,
            head_bias=self.head_bias,
            noise_by_time=True,
        )
