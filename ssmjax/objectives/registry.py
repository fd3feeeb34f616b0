"""Builds the objective that a stage names."""

from ssmjax.errors import UserError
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
    kind = OBJECTIVES.get(stage.objective.get("name", ""))
    if kind and "teacher" in stage.objective and not hasattr(kind, "teacher"):
        raise UserError(f"Stage {stage.name} has no use for --teacher. Train distill, or set objective=match_logits.")
    return plugins.create(Objective, stage.objective, OBJECTIVES, prefix)  # type: ignore[type-abstract]
