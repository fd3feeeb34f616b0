"""Builds the objective that a stage names."""

from ssmjax import plugins
from ssmjax.config import StageSettings
from ssmjax.training.objectives import dlm
from ssmjax.training.objectives.contract import Objective
from ssmjax.training.objectives.decisions import Decisions
from ssmjax.training.objectives.language import NextToken

OBJECTIVES: dict[str, type[Objective]] = {
    "manifold": dlm.Manifold,
    "base": dlm.Base,
    "latent": dlm.Latent,
    "adapter": dlm.Adapter,
    "next_token": NextToken,
    "decisions": Decisions,
}


def build_objective(stage: StageSettings) -> Objective:
    prefix = f"stages.{stage.name}.objective"
    return plugins.create(Objective, stage.objective, OBJECTIVES, prefix)  # type: ignore[type-abstract]
