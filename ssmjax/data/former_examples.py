"""Whether a record gives the example that it gave when a stored run began.

Releases 1 and 2 stored a hash of a run's files, and none of the examples that they made from them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ssmjax.data.chat_format import ChatFormat
from ssmjax.data.decisions import DecisionFormat
from ssmjax.data.replies import Passage
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.formats.cells import as_written
from ssmjax.formats.conversations import TURN_LISTS, Message, conversation

_ROLES = {"system": "system", "developer": "system"}
_ROLES |= dict.fromkeys(("user", "human", "prompter"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant")


def is_same_chat(record: dict[str, Any], passages: Sequence[Passage], form: ChatFormat) -> bool:
    """Release 2 rendered a conversation once, and learned every reply in it."""
    if len(passages) > 1 or any(not message.is_learned for message in conversation(record) or ()):
        return False
    if not passages:  # the hash has the number of examples
        return True
    former, ids = _former_format(form), passages[0].ids.tolist()
    try:
        return former.encode(former.text(_former_messages(record), None, asks_for_reply=False))[: len(ids)] == ids
    except (UserError, KeyError, TypeError):  # release 2 could not have read it
        return False


def is_same_decision(record: dict[str, Any], form: DecisionFormat, tokenizer: Tokenizer, limit: int | None) -> bool:
    """As in release 1."""
    settings = {field.name: getattr(form, field.name) for field in dataclasses.fields(DecisionFormat)}
    today, former = (kind(**settings).decision(record, tokenizer, limit) for kind in (DecisionFormat, _FirstDecisions))
    arrays = ([decision.context, decision.answer, *decision.branches] for decision in (today, former))
    return all(map(np.array_equal, *arrays))


class _FirstDecisions(DecisionFormat):
    """Release 1 tokenized each choice by itself, and did not read a row's own labels."""

    def _encode(self, tokenizer: Tokenizer, context: str, texts: list[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        return Tokenizer.encode_choices(tokenizer, context, texts)

    def _labels(self, record: dict[str, Any], layout: Any) -> Any:
        return layout.labels


@functools.lru_cache(1)
def _former_format(form: ChatFormat) -> ChatFormat:
    """Only special tokens were kept from messages."""
    former = ChatFormat(form.tokenizer, form.template)
    former.markers = former.turn_markers = set(form.tokenizer.special_spellings)
    return former


def _former_messages(record: dict[str, Any]) -> list[Message]:
    system = [Message("system", record["system"])] if isinstance(record.get("system"), str) and record["system"] else []
    for name in TURN_LISTS:
        if isinstance(turns := as_written(record.get(name)), list):
            return system + [_former_message(turn) for turn in turns]
    prompt = record["instruction"]
    if isinstance(given := record.get("input", record.get("context")), str) and given.strip():
        prompt += f"\n\n{given}"
    reply = record["output"] if "output" in record else record["response"]
    return [*system, Message("user", prompt), Message("assistant", reply)]


def _former_message(turn: dict[str, Any]) -> Message:
    role = str(turn.get("role", turn.get("from"))).lower()
    content = turn.get("content", turn.get("value")) or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return Message(_ROLES.get(role, "tool"), text)
