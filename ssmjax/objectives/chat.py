"""Learning to reply: the next-token loss on the assistant's turns alone, each with the marker that ends it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from ssmjax.arrays import Batch, Params, State
from ssmjax.data.chat import taught_by
from ssmjax.data.chat_format import chat_format
from ssmjax.data.feeds import Feed
from ssmjax.data.former_examples import is_same_chat
from ssmjax.data.replies import Passage
from ssmjax.data.run_data import RunData
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.formats.conversations import conversation
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.contract import Context, Terms
from ssmjax.objectives.examples import ExampleFeed, ExampleObjective
from ssmjax.ops.losses import cross_entropy_in_chunks, mean
from ssmjax.settings.schema import StageSettings
from ssmjax.settings.validation import Count

_WHOLE = 2**31  # more tokens than any conversation has


class Conversation(NamedTuple):
    passages: list[Passage]
    shortened: bool
    loses_reasoning: bool


@dataclass(frozen=True, kw_only=True)
class Chat(ExampleObjective):
    context_tokens: Count | None = None  # if given, a longer conversation loses its end

    main_score: ClassVar[str] = "reply"

    def feed(self, stage: StageSettings, model: LanguageModel, data: RunData, seed: list[int]) -> Feed:
        if not data.tokenizer.chat_template:
            raise UserError(f"Stage {stage.name} teaches a trained model to chat. Give that model with --init-from.")
        feed = cast(ExampleFeed, super().feed(stage, model, data, seed))
        data.hashes["chat template"] = hashlib.sha256(repr(data.tokenizer.chat_template).encode()).hexdigest()
        conversations = [*feed.examples.train, *feed.examples.validation]
        if count := sum(it.loses_reasoning for it in conversations):
            data.reporter.warn(
                f"This model's chat template has no place for the reasoning of {count:,} conversations, so only their "
                "replies are learned. To teach it anyway, put it in each reply's content, within <think> and </think>."
            )
        lengths = np.array([max(len(passage.ids) - 1 for passage in it.passages) for it in conversations])
        if (limit := model.context_limit()) and lengths.max() > limit:
            raise UserError(
                f"{(lengths > limit).sum():,} of the conversations are longer than this model's context of {limit:,} "
                f"tokens. Add --set model.context={lengths.max()}, or drop their ends with "
                f"--set objective.context_tokens={limit}."
            )
        return feed

    def example(self, record: dict[str, Any], tokenizer: Tokenizer, model: LanguageModel) -> Conversation | None:
        room = min(self.context_tokens, model.context_limit() or _WHOLE) if self.context_tokens else _WHOLE
        whole = taught_by(record, tokenizer, room)
        kept = [_cut(passage, room) for passage in whole if passage.is_reply[1 : room + 1].any()]
        if not kept:
            return None
        has_reasoning = any(message.reasoning for message in conversation(record) or ())
        return Conversation(
            kept,
            shortened=any(len(passage.ids) > room + 1 for passage in whole),
            loses_reasoning=has_reasoning and not chat_format(tokenizer).takes_reasoning,
        )

    def _was_the_same(self, record: dict[str, Any], release: int, tokenizer: Tokenizer, model: LanguageModel) -> bool:
        example = self.example(record, tokenizer, model)
        return is_same_chat(record, example.passages if example else [], chat_format(tokenizer))

    def length(self, example: Conversation) -> int:
        return sum(len(passage.ids) - 1 for passage in example.passages)

    def pack(self, rows: Sequence[Sequence[Conversation]], length: int) -> Batch:
        tokens, targets = np.zeros((2, len(rows), length), np.int32)
        mask, resets = np.zeros((len(rows), length), bool), np.ones((len(rows), length), bool)
        for row, conversations in enumerate(rows):
            end = 0
            for ids, is_reply in (passage for it in conversations for passage in it.passages):
                start, end = end, end + len(ids) - 1
                tokens[row, start:end], targets[row, start:end], mask[row, start:end] = ids[:-1], ids[1:], is_reply[1:]
                resets[row, start + 1 : end] = False
        return {"tokens": tokens, "targets": targets, "mask": mask, "resets": resets}

    def counts(self, examples: Sequence[Conversation], padding: int) -> dict[str, int]:
        replies = sum(int(passage.is_reply[1:].sum()) for it in examples for passage in it.passages)
        return {"reply_tokens": replies, "shortened": sum(it.shortened for it in examples)}

    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        tokens, key = batch["tokens"], context.key if context.training else None
        features, _ = model.features(params, tokens, model.initial_state(len(tokens)), resets=batch["resets"], key=key)
        whole = context.training and not model.rematerialize
        losses = cross_entropy_in_chunks(lambda some: model.logits(params, some), features, batch["targets"], whole)
        loss = mean(losses, batch["mask"])
        return {"loss": loss, "reply": loss}, None


def _cut(passage: Passage, room: int) -> Passage:
    end = np.flatnonzero(passage.is_reply[: room + 1])[-1] + 1  # what follows the last reply teaches nothing
    return Passage(passage.ids[:end], passage.is_reply[:end])
