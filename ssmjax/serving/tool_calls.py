"""What a chat request allows in the way of tool calls, and the calls in its reply."""

import re
import secrets
import string
from dataclasses import dataclass
from typing import Any

from ssmjax.data.chat_format import ChatFormat
from ssmjax.errors import UserError
from ssmjax.formats.conversations import ToolCall, offered_tools
from ssmjax.serving.call_syntax import CallSyntax, call_syntax

_ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass(frozen=True)
class ToolUse:
    tools: list[dict[str, Any]]
    syntax: CallSyntax
    schemas: dict[str, Any]  # the `parameters` of those that may be called, by name
    forced_start: str  # of the reply, if a call is demanded
    allows_several: bool


def tool_use(body: dict[str, Any], form: ChatFormat) -> ToolUse | None:
    """None if the reply is plain text. Some clients attach tools to every request, whatever the model."""
    _check_older_fields(body, form)
    choice = body.get("tool_choice") or "auto"
    tools = offered_tools({"tools": body.get("tools")})
    if choice == "none" or (choice == "auto" and not (tools and (form.shows_tools or form.shows_calls))):
        return None
    if not tools:
        raise UserError("tool_choice demands a call, and the request has no tools. Add them, or leave tool_choice out.")
    if not (form.shows_tools or form.shows_calls):
        raise UserError(
            'tool_choice demands a call, and this model\'s chat template has no tools. Leave it out, or send "auto".'
        )
    if not (syntax := call_syntax(form)):
        raise UserError(
            "This model's chat template writes tool calls in a way that this server cannot read. "
            'Leave tools out, or set tool_choice to "none".'
        )
    names = [_function_name(tool, "Each of tools must be") for tool in tools]
    if marked := [name for name in names if form.as_quoted(name) != name]:  # a forced call puts it into the prompt
        raise UserError(f"The tool's name {marked[0][:64]!r} holds a marker of this model's chat format. Rename it.")
    if choice not in ("auto", "required"):
        name = _function_name(choice, 'tool_choice must be "none", "auto", "required" or')
        if name not in names:
            raise UserError(f"tool_choice names {name[:64]!r}, which is not among the tools. Add it to them.")
        names = [name]
    forced_start = "" if choice == "auto" else syntax.start(names[0] if len(names) == 1 else None)
    schemas = {it["name"]: it.get("parameters") for tool in tools if (it := tool["function"])["name"] in names}
    return ToolUse(tools, syntax, schemas, forced_start, body.get("parallel_tool_calls") is not False)


def _check_older_fields(body: dict[str, Any], form: ChatFormat) -> None:
    """A client that sends these would look for the call in another field."""
    if body.get("function_call") not in (None, "none", "auto"):
        raise UserError("function_call demands a call in OpenAI's older form. Send tools and tool_choice instead.")
    if body.get("functions") and body.get("function_call") != "none" and form.shows_tools:
        raise UserError("This server does not support functions, which is OpenAI's older form. Send them as tools.")


def _function_name(entry: Any, demand: str) -> str:
    match entry:
        case {"function": {"name": str(name)}} if name:
            return name
    raise UserError(f'{demand} like {{"type": "function", "function": {{"name": "add"}}}}. Change it.')


class CallReader:
    """Splits one reply into content and calls. Text is held from the first sign of a call to the reply's end."""

    def __init__(self, use: ToolUse, prompt: str = "") -> None:
        self._use = use
        self._starts_thinking = _ends_within_thought(prompt) and not use.forced_start
        self._sign = use.syntax.first_word
        self._text = use.forced_start
        self._sent = 0  # characters

    def push(self, piece: str) -> str:
        """The text that is now certain to be content."""
        self._text += piece
        held, found, _ = self._text[self._sent :].partition(self._sign)
        if not found:
            begun = max(length for length in range(len(self._sign)) if held.endswith(self._sign[:length]))
            held = held[: len(held) - begun]
        content = held.rstrip()  # white space before a call is the template's
        self._sent += len(content)
        return content

    def finish(self, is_cut: bool = False) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the content, and the calls. One that is malformed or cut short is content."""
        content = ""
        calls: list[ToolCall] = []
        position = self._sent
        # A model that was tuned without reasoning answers at once, and never closes the thought that its prompt opens.
        opening = "<think>" if self._starts_thinking and (is_cut or "</think>" in self._text) else ""
        for sign in re.finditer(re.escape(self._sign), self._text):
            if sign.start() < position or not self._may_call_after(opening + self._text[: sign.start()]):
                continue
            try:
                found, end = self._use.syntax.read(self._text, sign.start(), self._use.schemas)
            except ValueError:
                continue
            content += self._text[position : sign.start()].rstrip()
            calls += found
            position = end
        content += self._text[position:]
        if calls:
            content = content.rstrip() if self._sent else content.strip()
        return content, [_in_openai_form(call) for call in (calls if self._use.allows_several else calls[:1])]

    def _may_call_after(self, before: str) -> bool:
        """A call within a thought is only being considered, and unmarked JSON within prose is an example."""
        is_marked = bool(self._use.syntax.opening.strip())
        return not _ends_within_thought(before) and (is_marked or not before.rpartition("</think>")[2].strip())


def _ends_within_thought(text: str) -> bool:
    return text.rfind("<think>") > text.rfind("</think>")


def _in_openai_form(call: ToolCall) -> dict[str, Any]:
    identity = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    return {"id": identity, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
