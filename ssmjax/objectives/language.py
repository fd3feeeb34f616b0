"""The objective of every language model."""

from dataclasses import dataclass

from jaxtyping import Array

from ssmjax.arrays import Batch, Params, State
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.contract import Context, Objective, Terms
from ssmjax.ops.losses import cross_entropy_in_chunks, mean


@dataclass(frozen=True, kw_only=True)
class NextToken(Objective):
    def tokens_read(self, batch: Batch) -> tuple[Array, Array | None]:
        return batch["tokens"][:, :-1], batch["resets"][:, :-1] if "resets" in batch else None

    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        tokens, resets = self.tokens_read(batch)
        key = context.key if context.training else None
        state = model.initial_state(len(tokens)) if context.state is None else context.state
        features, state = model.features(params, tokens, state, resets=resets, key=key)
        whole = context.training and not model.rematerialize
        targets = batch["tokens"][:, 1:]
        losses = cross_entropy_in_chunks(lambda some: model.logits(params, some), features, targets, whole)
        mask = batch["mask"][:, 1:]
        terms = dict.fromkeys(("loss", "next_token"), mean(losses, mask))
        if "recalled" in batch:  # only `evaluate` marks these
            recalled = batch["recalled"][:, 1:]
            terms["recall_slice"] = mean(losses, mask & recalled)
            terms["recall_rest"] = mean(losses, mask & ~recalled)
            terms["recall_share"] = mean(recalled, mask)
        return terms, state
