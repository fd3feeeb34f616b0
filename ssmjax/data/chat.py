"""Conversations as token ids, in the model's own chat format."""

import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np

from ssmjax.data.chat_format import NO_FORMAT as NO_FORMAT
from ssmjax.data.chat_format import PLACEHOLDER, TRAINING_DATE, ChatFormat, Tools, chat_format
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.data.tokenizers.subword import END_OF_TEXT
from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.errors import UserError
from ssmjax.formats.conversations import ROLES, Message, conversation

_OUR_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ '<|assistant|>' + message.content + eos_token }}"
    "{% elif message.role == 'system' and loop.first %}{{ message.content }}"
    "{% else %}{{ '<|user|>' + message.content }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
_TOKENS_THAT_MAY_JOIN = 4  # at a prompt's end, with the start of the reply


class TooLong(UserError):
    """A prompt or a conversation that a caller can mend by shortening it."""


def with_chat_format(tokenizer: Tokenizer) -> Tokenizer:
    """Its own if it has one, and otherwise ours, with the tokens for that."""
    if tokenizer.chat_template:
        return tokenizer
    ending = END_OF_TEXT if tokenizer.end_of_text is None else tokenizer.decode([tokenizer.end_of_text])
    larger, start = with_tokens(tokenizer, ["<|user|>", "<|assistant|>", ending], special=True), tokenizer.prompt_start
    tokens = {"eos_token": ending} | ({"bos_token": tokenizer.decode(start)} if start else {})
    larger.chat_template = ChatTemplate("{{ bos_token }}" * bool(start) + _OUR_TEMPLATE, tokens)
    return larger


def read_messages(given: Any) -> list[Message]:
    """A caller's text, or list of `{"role": ..., "content": ...}`."""
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not (messages := conversation({"messages": list(given)}) if isinstance(given, list | tuple) else None):
        raise UserError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    if others := [it.role for it in messages if it.role not in ROLES]:
        raise UserError(f"A message has the role {others[0][:40]!r}. Choose from {', '.join(ROLES)}.")
    return messages


def prompt_ids(
    tokenizer: Tokenizer, messages: Sequence[Message], limit: int | None = None, *, tools: Tools = None
) -> np.ndarray:
    """What the model reads before it replies, or before it goes on with a last message that is its own.

    `limit` is its context.
    """
    form = chat_format(tokenizer)
    if messages[-1].role == "assistant":
        ids = form.encode(_continued(form, messages, tools))
    else:
        ids = form.encode(form.text(messages, tools, True, datetime.now()))
    if limit and len(ids) >= limit:
        raise TooLong(
            f"This model's context is {limit:,} tokens, and the conversation fills it with {len(ids):,}. "
            "Leave out earlier messages, or shorten them."
        )
    return np.array(ids, np.int32)


def ids_and_replies(
    tokenizer: Tokenizer, messages: Sequence[Message], most: int = sys.maxsize
) -> tuple[np.ndarray, np.ndarray]:
    """The whole conversation's ids, and which of them are the assistant's words or the marker that ends those.

    Replies are not looked for beyond the first that starts after `most` tokens.
    """
    messages = [it if it.role in ROLES else it._replace(role="tool") for it in messages]
    ids = np.array(_encode(tokenizer, messages, False, TRAINING_DATE), np.int32)
    is_reply, ends = np.zeros(len(ids), bool), np.flatnonzero(np.isin(ids, tokenizer.endings))
    for number in (n for n, it in enumerate(messages) if n and it.role == "assistant"):
        prompt = _encode(tokenizer, messages[:number], True, TRAINING_DATE)
        start = int(np.cumprod(ids[: len(prompt)] == prompt[: len(ids)]).sum())
        if start < len(prompt) - _TOKENS_THAT_MAY_JOIN:
            # Mistral's template moves the system text to the last turn.
            if [it.role for it in messages[:2]] == ["system", "user"]:
                joined = Message("user", f"{messages[0].content}\n\n{messages[1].content}")
                return ids_and_replies(tokenizer, [joined, *messages[2:]], most)
            raise UserError(
                "this model's chat template rewrites earlier turns, so the replies cannot be found. "
                "Give each conversation one reply."
            )
        if not (ends >= start).any():
            raise UserError(
                "this model's chat template ends a reply with no token that ends its text. Add that token's id to "
                "eos_token_id in a copy of the model's config.json, and import that."
            )
        is_reply[start : ends[ends >= start][0] + 1] = True
        if start > most:
            break
    return ids, is_reply


def _encode(tokenizer: Tokenizer, messages: Sequence[Message], asks_for_reply: bool, now: datetime) -> list[int]:
    form = chat_format(tokenizer)
    return form.encode(form.text(messages, None, asks_for_reply, now))


def _continued(form: ChatFormat, messages: Sequence[Message], tools: Tools) -> str:
    """The conversation up to the last character of its last message."""
    last = messages[-1]
    if last.tool_calls:
        raise UserError("The last message is a tool call. Add its result, as a message with the role tool.")
    marked = last._replace(content=f"{last.content}{PLACEHOLDER} ")
    text, found, rest = form.text([*messages[:-1], marked], tools, False, datetime.now()).rpartition(PLACEHOLDER)
    if not found:
        raise UserError("This model's chat template cannot continue a reply. End with a message of the user.")
    return text if rest.startswith(" ") else text.rstrip()  # a template that trims would have trimmed this too
