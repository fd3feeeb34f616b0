"""The stack as a GPT: learned positions, LayerNorm, and GPT-2's initial weights."""

from dataclasses import dataclass
from typing import Literal, TypeGuard

from ssmjax.models.contract import LanguageModel
from ssmjax.models.design import Design, Linear
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.parameters import normal
from ssmjax.models.stack import Stack
from ssmjax.settings.validation import Count, Natural, Positive

_DEVIATION = 0.02


@dataclass(frozen=True, kw_only=True)
class GPT(Stack):
    depth: Count = 4
    width: Count = 128
    heads: Count = 4
    context: Count = 256
    mixers: tuple[str, ...] = ("attention",)
    mlp_width: Natural = 0  # 0: four times the width
    norm: Literal["pre", "post"] = "pre"
    norm_bias: bool = False
    linear_bias: bool = False
    head_bias: bool = False
    tied: bool = True
    activation: Literal["gelu", "gelu_tanh", "relu"] = "gelu"
    norm_epsilon: Positive = 1e-5

    adjustable = ("dropout",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "mlp_width", self.mlp_width or 4 * self.width)
        super().__post_init__()

    @property
    def design(self) -> Design:
        return Design(
            linear=Linear(
                scale=_DEVIATION,
                residual_scale=_DEVIATION / (2 * self.depth) ** 0.5,
                by_inputs=False,
                nested=True,
                bias=self.linear_bias,
            ),
            embedding=normal(_DEVIATION),
            learned_positions=True,
            embedding_dropout=self.dropout,
            norm_centres=True,
            norm_gain=True,
            norm_bias=self.norm_bias,
            norm_epsilon=self.norm_epsilon,
            post_norm=self.norm == "post",
            mlp_width=self.mlp_width,
            activation=self.activation,
            head=None if self.tied else normal(_DEVIATION),
            head_bias=self.head_bias,
        )


def is_plain_gpt(model: LanguageModel) -> TypeGuard[GPT]:
    """Whether it is a GPT with ordinary attention and an MLP in every block, which is all that GPT-2 has."""
    if type(model) is not GPT or set(model.block_mixers()) != {"attention"}:
        return False
    return model.has_mlp("attention") and model.built_mixers()[0].options() == Attention(model.host).options()
