"""The objective of every language model."""

from dataclasses import dataclass

import numpy as np

from ssmjax.arrays import Batch, Params, State
from ssmjax.models.contract import LanguageModel
from ssmjax.ops.losses import cross_entropy, mean
from ssmjax.runs.folder import HeldOut
from ssmjax.training.objectives.contract import Baselines, Context, Objective, Terms, count_baselines


@dataclass(frozen=True, kw_only=True)
class NextToken(Objective):
    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        tokens = batch["tokens"]
        resets = batch["resets"][:, :-1] if "resets" in batch else None
        key = context.key if context.training else None
        logits, state = model(params, tokens[:, :-1], context.state, resets=resets, key=key)
        loss = mean(cross_entropy(logits, tokens[:, 1:]), batch["mask"][:, 1:])
        return {"loss": loss, "next_token": loss}, state

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        return count_baselines(held_out, next_token=1)
