"""Choosing among a context's branches. The trainer knows it only as an `ExampleObjective`, like one of your own."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Batch, Params, State
from ssmjax.data.counts import HeldOut
from ssmjax.data.decisions import Decision, DecisionFormat
from ssmjax.data.feeds import Feed
from ssmjax.data.former_examples import is_same_decision
from ssmjax.data.run_data import RunData
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.inference.branches import branch_scores, pack_decisions
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.contract import Baselines, Context, Terms
from ssmjax.objectives.examples import ExampleFeed, ExampleObjective
from ssmjax.ops.losses import mean
from ssmjax.settings.schema import StageSettings


@dataclass(frozen=True, kw_only=True)
class Decisions(DecisionFormat, ExampleObjective):
    """Cross-entropy between the answer and the softmax of the branches' scores."""

    score: Literal["sum", "mean"] = "sum"  # of a branch's log-probabilities

    main_score = "log_loss"

    def example(self, record: dict[str, Any], tokenizer: Tokenizer, model: LanguageModel) -> Decision:
        decision = self.decision(record, tokenizer, model.context_limit())
        if decision.answer is None:
            raise UserError(
                f"training needs an answer, and {self.answer_field!r} is missing or empty. "
                "Remove the record, or name another field with --set objective.answer_field=NAME."
            )
        return decision

    def _was_the_same(self, record: dict[str, Any], release: int, tokenizer: Tokenizer, model: LanguageModel) -> bool:
        return release > 1 or is_same_decision(record, self, tokenizer, model.context_limit())

    def feed(self, stage: StageSettings, model: LanguageModel, data: RunData, seed: list[int]) -> Feed:
        feed = cast(ExampleFeed, ExampleObjective.feed(self, stage, model, data, seed))
        cut = [len(it.context) for it in (*feed.examples.train, *feed.examples.validation) if it.shortened]
        if cut and data.strict:
            raise UserError(
                f"{len(cut):,} of the decisions are longer than this model's context of {model.context_limit():,} "
                f"tokens. Raise model.context, or drop their starts with --set objective.context_tokens={min(cut)}."
            )
        return feed

    def length(self, example: Decision) -> int:
        return example.length

    def pack(self, rows: Sequence[Sequence[Decision]], length: int) -> Batch:
        return pack_decisions(rows, length)

    def counts(self, examples: Sequence[Decision], padding: int) -> dict[str, int]:
        sizes = [len(branch) for decision in examples for branch in decision.branches]
        shortened = sum(decision.shortened for decision in examples)
        tokens = {"actual_branch_tokens": sum(sizes), "padded_branch_tokens": sum(sizes) + padding}
        return {"decisions": len(examples), "branches": len(sizes), **tokens, "shortened": shortened}

    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        scores = branch_scores(model, params, batch, context.key if context.training else None)
        scores = scores / batch["size"] if self.score == "mean" else scores
        with jax.named_scope("loss"):
            terms, choices = jax.vmap(_judge)(scores, batch["answer"], batch["decision"])
        return {name: mean(values, choices > 0) for name, values in terms.items()}, None

    def baselines(self, means: dict[str, np.ndarray], held_out: HeldOut) -> Baselines:
        return {"log_loss": {"uniform": float(means["_uniform"])}, "accuracy": {"chance": float(means["_chance"])}}


def _judge(scores: Array, answer: Array, decision: Array) -> tuple[dict[str, Array], Array]:
    """From one row's branches to its decisions: their terms, and their numbers of choices."""
    total, highest, lowest = (
        functools.partial(reduce, segment_ids=decision, num_segments=len(scores))
        for reduce in (jax.ops.segment_sum, jax.ops.segment_max, jax.ops.segment_min)
    )
    real, choices = decision < len(scores), total(jnp.ones_like(scores))
    below_best = jnp.where(real, scores - highest(jax.lax.stop_gradient(scores))[decision], 0)
    loss = jnp.log(jnp.where(choices > 0, total(jnp.exp(below_best)), 1)) - total(answer * below_best)
    chosen = lowest(jnp.where(below_best == 0, jnp.arange(len(scores)), len(scores)))
    right = (answer == highest(answer)[decision]).astype(jnp.float32)
    guessing = {"_uniform": jnp.log(choices), "_chance": total(right) / choices}
    return {"loss": loss, "log_loss": loss, "accuracy": right[chosen], **guessing}, choices
