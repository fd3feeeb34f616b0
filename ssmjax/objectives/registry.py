"""Builds the objective that a stage names."""

from ssmjax.objectives import dlm
from ssmjax.objectives.chat import Chat
from ssmjax.objectives.contract import Objective
from ssmjax.objectives.decisions import Decisions
from ssmjax.objectives.distillation import MatchBlocks, MatchLogits
from ssmjax.objectives.language import NextToken
from ssmjax.objectives.probes import PROBES
from ssmjax.settings import plugins
from ssmjax.settings.schema import StageSettings

OBJECTIVES: dict[str, type[Objective]] = {
    "manifold": dlm.Manifold,
    "base": dlm.Base,
    "latent": dlm.Latent,
    "adapter": dlm.Adapter,
    "next_token": NextToken,
    "decisions": Decisions,
    "chat": Chat,
    "match_blocks": MatchBlocks,
    "match_logits": MatchLogits,
    **PROBES,
}


def build_objective(stage: StageSettings) -> Objective:
    prefix = f"stages.{stage.name}.objective"
    return plugins.create(Objective, stage.objective, OBJECTIVES, prefix)  # type: ignore[type-abstract]
