"""How a model writes tool calls, which is learned by having its chat template write some."""

import functools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ssmjax.data.chat_format import ChatFormat
from ssmjax.errors import UserError
from ssmjax.formats.conversations import Message, ToolCall
from ssmjax.serving.tagged_calls import tagged_call

_NAME = "probe_name"
_ID = "probe0001"  # Mistral's templates demand nine characters
_ARGUMENTS = {"probe_key": 1}
_CALL = ToolCall(_NAME, _ARGUMENTS, _ID)
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": "A number."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _SCHEMA}}]
_QUESTION = Message("user", "Hello")
_MARKER_OR_WORD = re.compile(r"(?s)<[^<>]*>|\[\w+\]|\w+|.")
_TAGGED = f"<function={_NAME}>"
_HERMES = f"<tool_call>\n{json.dumps({'name': _NAME, 'arguments': _ARGUMENTS})}\n</tool_call>"


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written as `opening`, one or more calls with a `separator` between them, and `closing`.

    A call is a JSON object that holds the name and the arguments under `keys`. Where there are no keys, it is the
    name, then `between`, then the arguments as a JSON object. Or it is a `tagged_call`.
    """

    example: str  # of one call, with all that surrounds it
    opening: str
    closing: str
    keys: tuple[str, str] | None = None
    between: str = ""
    separator: str | None = None
    lead: str = ""  # what the template puts between the prompt and a call, such as an empty thought

    @property
    def first_word(self) -> str:
        """What every call begins with."""
        return next(iter(self.opening.partition(_ID)[0].split()), "{")

    def start(self, name: str | None) -> str:
        """A call up to its arguments or, without a `name`, up to that. A last space belongs to the next token."""
        arguments = "<parameter=" if _is_tagged(self.example) else "{"
        text = self.example[: self.example.rindex(arguments, 0, self.example.index("probe_key"))]
        return (text.partition(_NAME)[0] if name is None else text.replace(_NAME, name)).rstrip(" ")

    def read(self, text: str, position: int, schemas: dict[str, Any]) -> tuple[list[ToolCall], int]:
        """The calls that start at `position`, and where they end. Raises ValueError unless all are whole and known."""
        call, position = self._call(text, _after(self.opening, text, position), schemas)
        calls = [call]
        # A closing marker ends the group even where a separator begins with it, so a later fault spares this call.
        while not (self.closing.strip() and _pattern(self.closing).match(text, position)):
            if self.separator is None or not text[position:].strip():
                break
            call, position = self._call(text, _after(self.separator, text, position), schemas)
            calls.append(call)
        return calls, _after(self.closing, text, position)

    def _call(self, text: str, position: int, schemas: dict[str, Any]) -> tuple[ToolCall, int]:
        position = _skip_space(text, position)
        if _is_tagged(self.example):
            tagged, end = tagged_call(text, position, schemas)
            name, arguments = tagged.name, tagged.arguments
        elif self.keys:
            call, end = _object_at(text, position)
            name, arguments = call.get(self.keys[0], ""), call.get(self.keys[1], {})
            if isinstance(arguments, dict):
                arguments = json.dumps(arguments, ensure_ascii=False)
        else:
            name = max((name for name in schemas if text.startswith(name, position)), key=len, default="")
            start = _skip_space(text, _after(self.between, text, position + len(name)))
            end = _object_at(text, start)[1]
            arguments = text[start:end]
        is_offered = isinstance(name, str) and name in schemas
        if not is_offered or not isinstance(arguments, str) or _object_at(arguments, 0)[1] < len(arguments):
            raise ValueError("no call of a tool that was offered")
        return ToolCall(name, arguments), end


@functools.lru_cache(4)
def call_syntax(form: ChatFormat) -> CallSyntax | None:
    """None if the template writes arguments neither as JSON nor in tags, or knows nothing of tools."""
    if not form.shows_calls:  # then a reply's own text holds the calls, nearly always in this way
        return _syntax(_HERMES, "", "") if form.shows_tools else None
    prompt = form.text([_QUESTION], _TOOLS, True)
    before, one = _written(form, [_CALL])
    lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
    two = ""
    with suppress(UserError):  # Llama 3's template refuses a second call
        two = _written(form, [_CALL, _CALL])[1]
    with suppress(ValueError):
        return _syntax(one, two, lead)
    return None


def _written(form: ChatFormat, calls: list[ToolCall]) -> tuple[str, str]:
    """The text that would come before any reply, and the reply that makes these calls, up to the token that ends it."""
    plain, calling = (
        form.text([_QUESTION, reply], _TOOLS, False)
        for reply in (Message("assistant", "\N{SNOWMAN}"), Message("assistant", "", tool_calls=tuple(calls)))
    )
    shared = 0
    for ours, theirs in zip(_MARKER_OR_WORD.findall(plain), _MARKER_OR_WORD.findall(calling), strict=False):
        if ours != theirs:
            break
        shared += len(ours)
    reply = calling[shared:].removesuffix(plain.partition("\N{SNOWMAN}")[2])
    for ending in form.tokenizer.endings:
        reply = reply.partition(form.tokenizer.decode([ending]))[0]
    return calling[:shared], reply


def _syntax(one: str, two: str, lead: str) -> CallSyntax:
    """From the replies that make `one` call and `two`."""
    start, end, keys, between = _locate(one)
    if not (keys or one[:start].strip()):
        raise ValueError("nothing tells a call from other text")
    separator = two[end : end + _locate(two[end:])[0]] if two.count("probe_key") == 2 else None
    return CallSyntax(one, one[:start], one[end:], keys, between, separator, lead)


def _locate(text: str) -> tuple[int, int, tuple[str, str] | None, str]:
    """Where the first probe call starts and ends, with its `keys` and `between`."""
    if _is_tagged(text):
        start = text.index(_TAGGED)
        return start, tagged_call(text, start, {})[1], None, ""
    name = text.index(_NAME)
    brace = text.rindex("{", 0, text.index("probe_key"))
    arguments, end = _object_at(text, brace)
    for start in (place for place in range(min(name, brace)) if text[place] == "{"):
        with suppress(ValueError):
            call, call_end = _object_at(text, start)
            keys, values = list(call), list(call.values())
            return start, call_end, (keys[values.index(_NAME)], keys[values.index(_ARGUMENTS)]), ""
    if arguments != _ARGUMENTS or name > brace or text.count(_NAME, name, end) > 1:
        raise ValueError("an unknown layout")
    return name, end, None, text[name + len(_NAME) : brace]


def _is_tagged(example: str) -> bool:
    return _TAGGED in example and "<parameter=probe_key>" in example


def _object_at(text: str, position: int) -> tuple[dict[str, Any], int]:
    try:
        value, end = json.JSONDecoder().raw_decode(text, position)
        json.dumps(value, allow_nan=False)  # Python reads NaN, which a client could not
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value, end


def _skip_space(text: str, position: int) -> int:
    return len(text) - len(text[position:].lstrip())


def _pattern(literal: str) -> re.Pattern[str]:
    """It allows any white space around the words of `literal`, and any id in place of the probe's."""
    return re.compile("".join(rf"\s*{re.escape(word)}" for word in literal.split()).replace(_ID, r"[\w-]+"))


def _after(literal: str, text: str, position: int) -> int:
    if not (found := _pattern(literal).match(text, position)):
        raise ValueError(f"no {literal}")
    return found.end()
