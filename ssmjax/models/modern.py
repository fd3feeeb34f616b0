"""The stack as Llama and Mamba-2 have it: RMSNorm with gains, SwiGLU, no biases and no learned positions."""

from dataclasses import dataclass

from ssmjax.arrays import Params
from ssmjax.models.design import Design, Linear
from ssmjax.models.mixers.base import Stream
from ssmjax.models.parameters import normal
from ssmjax.models.stack import Stack
from ssmjax.settings.validation import Count, Natural, Positive

_DEVIATION = 0.02
_GAIN = 0.55  # what that deviation gives a matrix at a width of 768, kept at every width


@dataclass(frozen=True, kw_only=True)
class Modern(Stack):
    depth: Count = 4
    width: Count = 128
    heads: Count = 4
    context: Count = 1024
    mixers: tuple[str, ...] = ("attention",)
    mlp_width: Natural = 0  # 0: 8/3 of the width, rounded up to a multiple of 32
    tied: bool = True
    norm_epsilon: Positive = 1e-5
    # Granite's constants.
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_divisor: Positive = 1.0

    adjustable = ("dropout", "context")

    def __post_init__(self) -> None:
        object.__setattr__(self, "mlp_width", self.mlp_width or 32 * -(-self.width // 12))
        super().__post_init__()

    @property
    def design(self) -> Design:
        return Design(
            linear=Linear(scale=_GAIN, residual_scale=_GAIN / (2 * self.depth) ** 0.5),
            embedding=normal(_DEVIATION),
            embedding_multiplier=self.embedding_multiplier,
            norm_gain=True,
            norm_epsilon=self.norm_epsilon,
            residual_multiplier=self.residual_multiplier,
            mlp_width=self.mlp_width,
            activation="silu",
            mlp_gate=True,
            head=None if self.tied else normal(_DEVIATION),
            head_bias=False,
        )

    def final_norm(self, params: Params, x: Stream) -> Stream:
        """The head has no bias, so dividing its input divides the logits, at a fraction of the cost."""
        features = super().final_norm(params, x)
        return features if self.logits_divisor == 1 else features / self.logits_divisor
