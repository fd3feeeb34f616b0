"""What a conversation teaches: each reply with its end token, after the ids that would prompt it at inference.

A template may write a turn differently once another follows it, as when it drops earlier reasoning. So each reply is
rendered as the last one, and replies share a passage only while each prompt starts with all that came before.
"""

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssmjax.data.chat_format import PLACEHOLDER, ChatFormat, Tools
from ssmjax.errors import UserError
from ssmjax.formats.conversations import Message

_OPEN, _CLOSE = "<think>", "</think>"
_LAST_THINK_TAGS = re.compile(r"(</?think>\s*)+$")
_INLINE_THOUGHT = re.compile(r"(?s)(\s*(?:<think>)?(.*)</think>\s*)(.*)")
_MARK = "q7mark7q"


class Passage(NamedTuple):
    """Tokens that the model reads from a fresh state."""

    ids: np.ndarray
    is_reply: np.ndarray


def passages(form: ChatFormat, messages: Sequence[Message], tools: Tools, most: int = sys.maxsize) -> list[Passage]:
    """Replies are not looked for beyond the first that starts after `most` tokens."""
    found: list[Passage] = []
    for number, message in enumerate(messages):
        if not (number and message.role == "assistant" and message.is_learned):
            continue
        prompt, reply = _prompt_and_reply(form, messages[: number + 1], messages[number + 1 : number + 2], tools)
        ids = np.array(prompt + reply, np.int32)
        is_reply = np.arange(len(ids)) >= len(prompt)
        if found and found[-1].ids.tolist() == prompt[: len(found[-1].ids)]:
            earlier = found.pop().is_reply
            is_reply[: len(earlier)] = earlier
        found.append(Passage(ids, is_reply))
        if len(prompt) > most:
            break
    return found


def _prompt_and_reply(
    form: ChatFormat, messages: Sequence[Message], following: Sequence[Message], tools: Tools
) -> tuple[list[int], list[int]]:
    """The ids for the last of `messages`."""
    prompt = form.text(messages[:-1], tools, asks_for_reply=True)
    whole = form.text(messages, tools, asks_for_reply=False)
    reply = whole[len(prompt) :] if whole.startswith(prompt) else _last_turn(form, messages, tools)
    _check_is_written(form, messages, tools, reply)
    reply = _fitted_to(prompt, _with_reasoning(form, messages[-1], reply))

    prompt_ids = form.encode(prompt)
    reply_ids = _encode_after(form, prompt, prompt_ids, reply)
    endings = form.tokenizer.endings
    if not any(token in endings for token in reply_ids):
        reply += _start_of_next_turn(form, messages, following, tools)
        reply_ids = _encode_after(form, prompt, prompt_ids, reply)
    end = next((at for at, token in enumerate(reply_ids) if token in endings), None)
    if end is None:
        raise UserError(
            "this model's chat template ends a reply with no token that ends its text. Add that token's id to "
            "eos_token_id in a copy of the model's config.json, and import that."
        )
    return prompt_ids, reply_ids[: end + 1]


def _last_turn(form: ChatFormat, messages: Sequence[Message], tools: Tools) -> str:
    """The reply's text where the prompt is not the start of the whole. A mark in the turn before lines the two up."""
    *earlier, previous, reply = messages
    earlier.append(previous._replace(content=previous.content + _MARK))
    _, is_marked, opening = form.text(earlier, tools, asks_for_reply=True).rpartition(_MARK)
    turn = form.text([*earlier, reply], tools, asks_for_reply=False).rpartition(_MARK)[2]
    if is_marked and turn.startswith(opening):  # only earlier turns differ, as when the system text moves
        return turn[len(opening) :]
    # The prompt opens the turn in a way of its own, as with <think>.
    header, is_placed, _ = _with_placeholder(form, earlier, tools).rpartition(_MARK)[2].partition(PLACEHOLDER)
    header = _LAST_THINK_TAGS.sub("", header)
    for start in (header, header.rstrip()):
        if is_marked and is_placed and turn.startswith(start):
            return turn[len(start) :]
    raise _cannot_be_found()


def _check_is_written(form: ChatFormat, messages: Sequence[Message], tools: Tools, reply: str) -> None:
    message = messages[-1]
    if any(form.as_quoted(call.name) not in reply for call in message.tool_calls):
        raise UserError(
            "this model's chat template does not write this record's tool calls, so they cannot be learned. "
            "Start from a model whose template has tools, or from one with no template, or remove such records."
        )
    # A template may change the text a little, so its absence proves nothing.
    is_absent = form.as_reply(message.content).rpartition(_CLOSE)[2].strip() not in reply
    if is_absent and PLACEHOLDER not in _with_placeholder(form, messages[:-1], tools):
        raise _cannot_be_found()


def _with_reasoning(form: ChatFormat, message: Message, reply: str) -> str:
    """Many templates cut the reasoning out of every turn, though the model writes it."""
    content = form.as_reply(message.content)
    if message.reasoning and form.knows_think_tags:
        reasoning, answer = form.as_quoted(message.reasoning).strip(), content
        thought = f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n"
    elif _CLOSE in content and (inline := _INLINE_THOUGHT.fullmatch(content)):
        thought, reasoning, answer = inline[1], inline[2].strip(), inline[3]
    else:
        return reply
    is_kept = reply.count(reasoning) > answer.count(reasoning) if reasoning else _CLOSE in reply
    return reply if is_kept else thought + _without_thought(reply).lstrip()


def _fitted_to(prompt: str, reply: str) -> str:
    """Without the think tags that the prompt has written already."""
    written = prompt.rstrip()
    if written.endswith(_CLOSE):
        return _without_thought(reply)
    if written.endswith(_OPEN) and reply.lstrip().startswith(_OPEN):
        return reply.lstrip().removeprefix(_OPEN).removeprefix(prompt[len(written) :])
    return reply


def _without_thought(reply: str) -> str:
    has_thought = reply.lstrip().startswith((_OPEN, _CLOSE)) and _CLOSE in reply
    return reply.partition(_CLOSE)[2].lstrip() if has_thought else reply


def _start_of_next_turn(
    form: ChatFormat, messages: Sequence[Message], following: Sequence[Message], tools: Tools
) -> str:
    """Some models end a reply by writing the next speaker's marker. Empty for any other."""
    alone = _with_placeholder(form, messages[:-1], tools).partition(PLACEHOLDER)[2]
    continued = _with_placeholder(form, messages[:-1], tools, following or [Message("user", "Go on.")])
    start = continued.partition(PLACEHOLDER)[2].removeprefix(alone)
    endings = tuple(form.tokenizer.decode([token]) for token in form.tokenizer.endings)
    return start if start.lstrip().startswith(endings) else ""


def _with_placeholder(form: ChatFormat, earlier: Sequence[Message], tools: Tools, later: Sequence[Message] = ()) -> str:
    return form.text([*earlier, Message("assistant", PLACEHOLDER), *later], tools, asks_for_reply=False)


def _encode_after(form: ChatFormat, prompt: str, prompt_ids: list[int], reply: str) -> list[int]:
    """The reply's ids in the joined text, unless a token there spans both: the model is never prompted with that one.

    Then the reply is encoded after some other text, since a tokenizer may put a space at the start of a text.
    """
    joined = form.encode(prompt + reply)
    if joined[: len(prompt_ids)] == prompt_ids:
        return joined[len(prompt_ids) :]
    for other in ("\n", "0", "."):
        start, joined = form.encode(other), form.encode(other + reply)
        if joined[: len(start)] == start:
            return joined[len(start) :]
    return form.encode(reply)


def _cannot_be_found() -> UserError:
    return UserError(
        "this model's chat template does not write a reply after its prompt, so the reply's tokens cannot be found. "
        "Correct chat_template.jinja in a copy of the model's folder, and import that."
    )
