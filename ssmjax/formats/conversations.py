"""Conversations, from the layouts in which instruction data is published."""

import json
import re
import shlex
import string
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from ssmjax.errors import UserError, unknown
from ssmjax.formats.cells import as_text, as_written, field_names, in_lower_case, is_null

TURN_LISTS = ("messages", "conversations", "conversation")
ROLES = ("system", "user", "assistant", "tool")

_SPELLINGS = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "model", "bing", "bard", "ai"),
    "tool": ("observation", "function", "ipython", "function_response", "tool_response", "tool_result"),
    "function_call": ("tool_call",),  # the assistant's turn, whose text is the JSON of its calls
}
_ROLE_OF = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_LEADING_THOUGHT = re.compile(r"(?s)\s*<think>(.*?)</think>\s*")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any] | str  # an object or its JSON, as it was given
    id: str | None = None


class Message(NamedTuple):
    role: str  # one of ROLES, or the data's own word for any other
    content: str
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    is_learned: bool = True  # False for a reply that is only context


class TypedRow(dict[str, Any]):
    """A row of Parquet or Arrow. A column's objects all have the same keys there, so a null in one is an absent key."""


class Conversation(str):
    """A transcript that keeps its record for a chat template. It passes through a corpus as one uncut piece of text."""

    record: dict[str, Any]
    place: object  # in its file, for an error to name


def conversation(record: dict[str, Any]) -> list[Message] | None:
    """Of a `messages`, ShareGPT, Alpaca or prompt-completion record. None for any other."""
    fields = _fields(record)
    for layout in (_listed_turns, _instruction, _prompt_and_completion):
        if (messages := layout(fields)) is not None:
            system = as_text(_first(fields, "system", "system_prompt"))
            is_said = [(first.role, first.content) for first in messages[:1]] == [("system", system)]
            return [Message("system", system), *messages] if system and not is_said else messages
    return None


def known_conversation(record: dict[str, Any]) -> list[Message]:
    """As `conversation`, for a template: any other record or role is refused."""
    if (messages := conversation(record)) is None:
        raise UserError(
            f"this is no conversation (it has {field_names(record) or 'no fields'}). Give each record 'messages', "
            "'conversations', an 'instruction' and an 'output', or a 'prompt' and a 'completion'."
        )
    if others := [message.role[:40] for message in messages if message.role not in ROLES]:
        setting = shlex.quote(f"data.roles.{others[0]}=user")
        raise UserError(
            f"the role {others[0]!r} is unknown. Say which of {', '.join(ROLES)} it means, as in --set {setting}."
        )
    return messages


def offered_tools(record: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The record's `tools`, each in OpenAI's form. They may be given as JSON text, or as bare functions."""
    tools = _first(_fields(record), "tools", "functions")
    if isinstance(tools, str):
        tools = None if tools.strip() == "null" else as_written(tools.strip())
    tools = tools or []
    tools = [as_written(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError('tools must be a list such as [{"type": "function", "function": {"name": "..."}}].')
    return [_in_openai_form(tool) for tool in tools] or None


def with_roles(record: dict[str, Any], roles: Mapping[str, str]) -> dict[str, Any]:
    """With each of the data's own words for a role replaced by what `data.roles` says that it means."""
    meanings = {_plain_role(word): role for word, role in roles.items()}
    if wrong := [role for role in roles.values() if role not in (*ROLES, "function_call")]:
        raise unknown("role in data.roles", wrong[0], ROLES)
    for name, cell in record.items():
        if isinstance(turns := as_written(cell), list):
            places = [(it, key) for it in turns if isinstance(it, dict) for key in it]
            for turn, key in places:
                if str(key).lower() in ("role", "from") and (role := meanings.get(_plain_role(as_text(turn[key])))):
                    turn[key] = role
                    record[name] = turns
    return record


def transcript(messages: list[Message]) -> str:
    """As plain text, for a model that is not taught to chat."""
    turns = []
    for message in messages:
        calls = [f"{call.name} {as_text(call.arguments)}" for call in message.tool_calls]
        parts = filter(None, [message.reasoning, message.content, *calls])
        turns.append(f"{message.role.capitalize()}: " + "\n".join(parts))
    return "\n\n".join(turns)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return in_lower_case(_without_nulls(record) if isinstance(record, TypedRow) else record)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _first(fields: dict[str, Any], *names: str) -> Any:
    """Tables fill an absent field with a null or an empty text, so those give way to the next name."""
    values = [fields[name] for name in names if not is_null(fields.get(name))]
    return next((value for value in values if value != ""), "" if values else None)


def _listed_turns(fields: dict[str, Any]) -> list[Message] | None:
    for name in TURN_LISTS:
        if isinstance(turns := as_written(fields.get(name)), list):
            return [_message(turn, name) for turn in turns]
    return None


def _instruction(fields: dict[str, Any]) -> list[Message] | None:
    instruction = _first(fields, "instruction")
    reply = _first(fields, "output", "response")
    if instruction is None or reply is None:
        return None
    given = dict.fromkeys(as_text(fields.get(name)) for name in ("input", "context"))
    prompt = "\n\n".join([as_text(instruction), *filter(str.strip, given)])
    return [*_history(fields), Message("user", prompt), Message("assistant", as_text(reply), _reasoning(fields))]


def _history(fields: dict[str, Any]) -> list[Message]:
    history = as_written(_first(fields, "history") or [])
    messages = []
    for entry in history if isinstance(history, list) else [history]:
        if isinstance(entry, dict):
            messages.append(_message(entry, "history"))
        elif isinstance(entry, list | tuple) and len(entry) == 2:
            messages += [Message("user", as_text(entry[0])), Message("assistant", as_text(entry[1]))]
        else:
            raise UserError('\'history\' must be like [["a question", "its reply"]]. Fix or remove the record.')
    return messages


def _prompt_and_completion(fields: dict[str, Any]) -> list[Message] | None:
    """As in TRL, only the completion is learned, even if the prompt holds earlier replies."""
    prompt = _first(fields, "prompt")
    completion = _first(fields, "completion", "response")
    if prompt is None or completion is None:
        return None
    context = [message._replace(is_learned=False) for message in _text_or_turns(prompt, "prompt", "user")]
    replies = _text_or_turns(completion, "completion", "assistant")
    if as_text(fields.get("label")).lower() == "false":  # TRL's mark for a completion that is not wanted
        replies = [message._replace(is_learned=False) for message in replies]
    return [*_history(fields), *context, *replies]


def _text_or_turns(value: Any, name: str, role: str) -> list[Message]:
    turns = as_written(value)
    turns = turns if isinstance(turns, list) else [turns]
    if turns and all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns):
        return [_message(turn, name) for turn in turns]
    return [Message(role, as_text(value))]


def _message(turn: Any, name: str) -> Message:
    turn = in_lower_case(turn) if isinstance(turn, dict) else {}
    role = _plain_role(as_text(_first(turn, "role", "from")))
    content = _first(turn, "content", "value")
    calls = _calls(_first(turn, "tool_calls", "function_call"))
    reasoning = _reasoning(turn)
    if not role or (content is None and not calls and not reasoning):
        raise UserError(
            f'each of {name!r} must be like {{"role": "user", "content": "..."}}. Fix or remove the record.'
        )
    role = _ROLE_OF.get(role, role)
    text = _content(content, role)
    if role == "function_call":
        if thought := _LEADING_THOUGHT.match(text):
            reasoning, text = thought[1].strip(), text[thought.end() :]
        role, text, calls = "assistant", "", calls + _calls(text.strip())
    call_id, speaker = (as_text(turn.get(key)) or None for key in ("tool_call_id", "name"))
    return Message(role, text, reasoning, calls, call_id, speaker, _is_learned(turn))


def _plain_role(role: str) -> str:
    """A role may be typed as `Assistant: `. The result can be a setting's name, which has no dot or equals sign."""
    return re.sub(r"[-.=\s]", "_", unicodedata.normalize("NFKC", role).strip(string.whitespace + ".:").lower())


def _content(content: Any, role: str) -> str:
    """Parts are joined by a line break, as llama.cpp and vLLM join them."""
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return as_text(content)
    others = [part for part in content if not isinstance(part.get("text"), str)]
    if not others:
        return "\n".join(part["text"] for part in content)
    if role in ("tool", "function_call"):
        return as_text(content)
    kind = as_text(others[0].get("type"))[:40]
    raise UserError(f"a message has a part of type {kind!r}, and only text can be read. Remove that part.")


def _reasoning(fields: dict[str, Any]) -> str | None:
    reasoning = _first(fields, *_REASONING_FIELDS)
    return reasoning if reasoning and isinstance(reasoning, str) else None


def _is_learned(turn: dict[str, Any]) -> bool:
    """`weight` is OpenAI's name, `train` and `training` are Axolotl's, and `loss` is ms-swift's."""
    weight = _first(turn, "weight", "train", "training", "loss")
    if weight not in (None, "", 0, 1, "0", "1"):
        raise UserError(f"a turn has the weight {as_text(weight)[:40]}. Use 1 to learn it, or 0 to keep it as context.")
    return weight not in (0, "0")


def _calls(given: Any) -> tuple[ToolCall, ...]:
    calls = as_written(given or [])
    return tuple(_call(as_written(call)) for call in (calls if isinstance(calls, list) else [calls]))


def _call(call: Any) -> ToolCall:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        example = json.dumps({"function": {"name": "add", "arguments": {"a": 1}}})
        raise UserError(f"each tool call must be like {example}. Fix or remove it.")
    arguments = _first(function, "arguments", "parameters") or {}
    arguments = arguments if isinstance(arguments, dict) else as_text(arguments)
    return ToolCall(function["name"], arguments, as_text(call.get("id")) or None)


def _in_openai_form(tool: dict[str, Any]) -> dict[str, Any]:
    return tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool}
