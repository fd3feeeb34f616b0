"""Conversations as token ids, in the model's own chat format."""

import copy
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np

from ssmjax.data.chat_format import PLACEHOLDER, ChatFormat, Tools, chat_format
from ssmjax.data.replies import Passage, passages
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.data.tokenizers.subword import END_OF_TEXT
from ssmjax.data.tokenizers.template import ChatTemplate, Unfit
from ssmjax.errors import UserError
from ssmjax.formats.conversations import ROLES, Message, conversation, known_conversation, offered_tools

_OUR_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ '<|assistant|>' + message.content + eos_token }}"
    "{% elif message.role == 'system' and loop.first %}{{ message.content }}"
    "{% else %}{{ '<|user|>' + message.content }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
# It writes a conversation with no tools or reasoning just as the plain one does. Calls have Hermes's form.
_OUR_FULL_TEMPLATE = _OUR_TEMPLATE.replace(
    "{{ '<|assistant|>' + message.content + eos_token }}",
    "{{ '<|assistant|>' }}"
    "{% if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    r"""{{ '<tool_call>\n{"name": ' + (call.function.name | tojson) }}"""
    r"""{{ ', "arguments": ' + (call.function.arguments | tojson) + '}\n</tool_call>' }}"""
    "{% endfor %}{{ eos_token }}",
)
_TOOL_LINES = r"{% for tool in tools or [] %}{{ '<tool>' + (tool | tojson) + '</tool>\n' }}{% endfor %}"


class TooLong(UserError):
    """A prompt or a conversation that a caller can mend by shortening it."""


def with_chat_format(tokenizer: Tokenizer) -> Tokenizer:
    """A copy for a run that learns to chat: with its own format if it has one, and otherwise with ours."""
    if tokenizer.chat_template:
        return _ending_each_turn(tokenizer)
    ending = END_OF_TEXT if tokenizer.end_of_text is None else tokenizer.decode([tokenizer.end_of_text])
    larger = with_tokens(tokenizer, ["<|user|>", "<|assistant|>", ending], special=True)
    start = tokenizer.prompt_start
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


def taught_by(record: dict[str, Any], tokenizer: Tokenizer, most: int = sys.maxsize) -> list[Passage]:
    """Empty if the record has no reply to learn, or the template refuses it. See `passages` for `most`.

    A tokenizer with our template gains each further part of it when a record first needs that part. So a model is
    not shown the tools that clients attach unless it has learned to read them.
    """
    messages, tools = known_conversation(record), offered_tools(record)
    tokenizer.chat_template = _template_for(tokenizer, messages, tools)
    try:
        return passages(chat_format(tokenizer), messages, tools, most)
    except Unfit:
        return []


def written_whole(record: dict[str, Any], tokenizer: Tokenizer) -> tuple[list[int], bool]:
    """The ids of a conversation as running text, and whether they have all of its tools, calls and reasoning.

    There are no ids if the template refuses it.
    """
    messages, tools = known_conversation(record), offered_tools(record)
    form = chat_format(tokenizer, _template_for(tokenizer, messages, tools))
    try:
        text = form.text(messages, tools, asks_for_reply=False)
    except Unfit:
        return [], False
    has_tools = not tools or form.shows_tools
    has_calls = not any(it.tool_calls for it in messages) or form.shows_calls
    has_reasoning = all(form.as_quoted(it.reasoning).strip() in text for it in messages if it.reasoning)
    return form.encode(text), has_tools and has_calls and has_reasoning


def _template_for(tokenizer: Tokenizer, messages: Sequence[Message], tools: Tools) -> ChatTemplate:
    """The tokenizer's. If that is ours, it has the further parts that this conversation needs."""
    template = chat_format(tokenizer).template
    text = template.text
    if tools or any(it.tool_calls or it.reasoning for it in messages):
        text = text.replace(_OUR_TEMPLATE, _OUR_FULL_TEMPLATE)
    if tools and _TOOL_LINES not in text:
        text = text.replace(_OUR_FULL_TEMPLATE, _TOOL_LINES + _OUR_FULL_TEMPLATE)
    return ChatTemplate(text, template.tokens)


def _ending_each_turn(tokenizer: Tokenizer) -> Tokenizer:
    """Some templates write the end token only after the last turn. A reply must then stop at its turn's own marker."""
    copied = copy.copy(tokenizer)
    if (marker := chat_format(tokenizer).unheeded_end_of_turn) is not None:
        copied.other_endings = (*tokenizer.other_endings, marker)
        vars(copied).pop("fingerprint", None)
    return copied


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
