"""Learning to reply: the next-token loss on the assistant's turns alone, each with the marker that ends it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from ssmjax.arrays import Batch, Params, State
from ssmjax.data.chat import ids_and_replies
from ssmjax.data.feeds import Feed
from ssmjax.data.run_data import RunData
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.template import Unfit
from ssmjax.errors import UserError
from ssmjax.formats.conversations import conversation
from ssmjax.formats.fields import field_names
from ssmjax.models.contract import LanguageModel
from ssmjax.objectives.contract import Context, Terms
from ssmjax.objectives.examples import ExampleFeed, ExampleObjective
from ssmjax.ops.losses import cross_entropy_in_chunks, mean
from ssmjax.settings.schema import StageSettings
from ssmjax.settings.validation import Count

_WHOLE = 2**31  # more tokens than any conversation has


class Conversation(NamedTuple):
    ids: np.ndarray
    is_reply: np.ndarray
    shortened: bool


@dataclass(frozen=True, kw_only=True)
class Chat(ExampleObjective):
    context_tokens: Count | None = None  # if given, a longer conversation loses its end

    def feed(self, stage: StageSettings, model: LanguageModel, data: RunData, seed: list[int]) -> Feed:
        if not (template := data.tokenizer.chat_template):
            raise UserError(f"Stage {stage.name} teaches a trained model to chat. Give that model with --init-from.")
        data.hashes["chat template"] = hashlib.sha256(repr(template).encode()).hexdigest()
        feed = cast(ExampleFeed, super().feed(stage, model, data, seed))
        lengths = np.array([self.length(it) for it in (*feed.examples.train, *feed.examples.validation)])
        if (limit := model.context_limit()) and lengths.max() > limit:
            raise UserError(
                f"{(lengths > limit).sum():,} of the conversations are longer than this model's context of {limit:,} "
                f"tokens. Add --set model.context={lengths.max()}, or drop their ends with "
                f"--set objective.context_tokens={limit}."
            )
        return feed

    def example(self, record: dict[str, Any], tokenizer: Tokenizer, model: LanguageModel) -> Conversation | None:
        if (messages := conversation(record)) is None:
            names = field_names(record) or "no fields"
            raise UserError(
                f"this is no conversation (it has {names}). Give each record 'messages', 'conversations', "
                "or an 'instruction' and an 'output'."
            )
        if not any(it.role == "assistant" for it in messages[1:]):
            return None
        room = min(self.context_tokens, model.context_limit() or _WHOLE) if self.context_tokens else _WHOLE
        try:
            ids, is_reply = ids_and_replies(tokenizer, messages, room)
        except Unfit:
            return None
        if not is_reply[1 : room + 1].any():
            return None
        end = np.flatnonzero(is_reply[: room + 1])[-1] + 1  # what follows the last reply teaches nothing
        return Conversation(ids[:end], is_reply[:end], bool(is_reply[end:].any()))

    def length(self, example: Conversation) -> int:
        return len(example.ids) - 1

    def pack(self, rows: Sequence[Sequence[Conversation]], length: int) -> Batch:
        tokens, targets = np.zeros((2, len(rows), length), np.int32)
        mask, resets = np.zeros((len(rows), length), bool), np.ones((len(rows), length), bool)
        for row, conversations in enumerate(rows):
            end = 0
            for ids, is_reply, _ in conversations:
                start, end = end, end + len(ids) - 1
                tokens[row, start:end], targets[row, start:end], mask[row, start:end] = ids[:-1], ids[1:], is_reply[1:]
                resets[row, start + 1 : end] = False
        return {"tokens": tokens, "targets": targets, "mask": mask, "resets": resets}

    def counts(self, examples: Sequence[Conversation], padding: int) -> dict[str, int]:
        replies = sum(int(it.is_reply[1:].sum()) for it in examples)
        return {"reply_tokens": replies, "shortened": sum(it.shortened for it in examples)}

    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        tokens, key = batch["tokens"], context.key if context.training else None
        features, _ = model.features(params, tokens, model.initial_state(len(tokens)), resets=batch["resets"], key=key)
        whole = context.training and not model.rematerialize
        losses = cross_entropy_in_chunks(lambda some: model.logits(params, some), features, batch["targets"], whole)
        loss = mean(losses, batch["mask"])
        return {"loss": loss, "reply": loss}, None
