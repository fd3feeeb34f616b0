"""Conversations, from the three layouts in which instruction data is published."""

import string
import unicodedata
from typing import Any, NamedTuple

from ssmjax.errors import UserError
from ssmjax.formats.cells import as_written

TURN_LISTS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_ROLES |= {"model": "assistant", "bing": "assistant", "bard": "assistant", "developer": "system"}


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant", or the data's own word for any other
    content: str


class EarlierRecord(dict[str, Any]):
    """A record of a run that release 1 or 2 began. Those put nothing between the parts of a message."""


def conversation(record: dict[str, Any]) -> list[Message] | None:
    """Of a `messages`, ShareGPT or Alpaca record. None for any other."""
    system = [Message("system", record["system"])] if isinstance(record.get("system"), str) and record["system"] else []
    for name in TURN_LISTS:
        if isinstance(turns := as_written(record.get(name)), list):
            between_parts = "" if isinstance(record, EarlierRecord) else "\n"
            return system + [_message(turn, name, between_parts) for turn in turns]
    instruction, reply = record.get("instruction"), record.get("output", record.get("response"))
    if not (isinstance(instruction, str) and isinstance(reply, str)):
        return None
    given = record.get("input", record.get("context"))
    prompt = f"{instruction}\n\n{given}" if isinstance(given, str) and given.strip() else instruction
    return [*system, Message("user", prompt), Message("assistant", reply)]


def as_read_earlier(record: dict[str, Any]) -> dict[str, Any]:
    """Marked and not rewritten, since a plug-in may read the parts itself."""
    return record if record.keys().isdisjoint(TURN_LISTS) else EarlierRecord(record)


def with_plain_roles(record: dict[str, Any]) -> dict[str, Any]:
    """A role that is typed as `Assistant: ` would pass for someone else's, and its reply would not be learned."""
    for name in TURN_LISTS:
        if name in record and isinstance(turns := as_written(record[name]), list):
            for turn, key in ((it, key) for it in turns if isinstance(it, dict) for key in ("role", "from")):
                if isinstance(role := turn.get(key), str) and not (role.isascii() and role.isalpha()):
                    turn[key] = unicodedata.normalize("NFKC", role).strip(string.whitespace + ".:") or None
                    record[name] = turns
    return record


def transcript(messages: list[Message]) -> str:
    return "\n\n".join(f"{role.capitalize()}: {content}" for role, content in messages)


def _message(turn: Any, name: str, between_parts: str) -> Message:
    turn = turn if isinstance(turn, dict) else {}
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(it, dict) and isinstance(it.get("text"), str) for it in content):
        content = between_parts.join(part["text"] for part in content)
    if content is None and turn.get("tool_calls"):
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        raise UserError(
            f'each of {name!r} must be like {{"role": "user", "content": "..."}}. Fix or remove the record.'
        )
    return Message(_ROLES.get(role.lower(), role.lower()), content)
