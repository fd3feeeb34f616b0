"""One model's way of writing a conversation: from messages to text by its template, and from that text to ids.

Only the template may write a marker, such as `<|im_start|>`. Where a message spells one, the spelling is broken by a
character of our own until the text is encoded.
"""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, cast

from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.errors import UserError
from ssmjax.formats.cells import as_text, as_written
from ssmjax.formats.conversations import Message, ToolCall
from ssmjax.formats.text import normalise

Tools = Sequence[dict[str, Any]] | None

NO_FORMAT = "This model continues text and has no chat format."
TRAINING_DATE = datetime(2025, 1, 1)  # for templates that tell the date: a resumed run must see the same tokens
PLACEHOLDER = "q7placeholder7q"  # shows where a template puts a text

_BREAK = "\ufdd0"  # Unicode keeps it for a program's own use, so no text has it
_ESCAPED_BREAK = r"\ufdd0"  # as a template prints it within an object
_WRITTEN_IN_REPLIES = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
_QUESTION = Message("user", "Hello")
_ANSWER = Message("assistant", PLACEHOLDER)
_CALL_ID = "call00001"  # Mistral's templates demand nine characters


def chat_format(tokenizer: Tokenizer, template: ChatTemplate | None = None) -> "ChatFormat":
    """`template` takes the place of the tokenizer's own."""
    if not (template := template or tokenizer.chat_template):
        raise UserError(f"{NO_FORMAT} Use `ssmjax sample`, or teach it with `ssmjax train chat --init-from RUN`.")
    return _remembered(tokenizer, template.text, tuple(template.tokens.items()))


@functools.lru_cache(4)
def _remembered(tokenizer: Tokenizer, text: str, tokens: tuple[tuple[str, str], ...]) -> "ChatFormat":
    return ChatFormat(cast(SubwordTokenizer, tokenizer), ChatTemplate(text, dict(tokens)))


class ChatFormat:
    """What a template does is found by trying it on small conversations, since its source could say anything."""

    def __init__(self, tokenizer: SubwordTokenizer, template: ChatTemplate) -> None:
        self.tokenizer = tokenizer
        self.template = template

    def text(
        self, messages: Sequence[Message], tools: Tools, asks_for_reply: bool, now: datetime = TRAINING_DATE
    ) -> str:
        """For `encode`."""
        turns = [self._turn(message) for message in messages]
        tools = _broken(tools, self._any_marker) or None
        text = self.template.render(turns, asks_for_reply, now, tools)
        if _ESCAPED_BREAK in text and _BREAK in as_text([turns, tools]):
            return text.replace(_ESCAPED_BREAK, _BREAK)
        return text

    def encode(self, text: str) -> list[int]:
        ids = self.tokenizer.encode_each([text], reads_specials=True)[0]
        pieces = self._any_marker.split(text)  # the odd ones are the template's markers
        # A tokenizer's normalizer can make a marker of other characters, such as full-width ones.
        if _BREAK not in text and sum(token in self._marker_ids for token in ids) <= len(pieces) // 2:
            return ids
        ids = []
        for marker, piece in zip(["", *pieces[1::2]], pieces[::2], strict=True):
            # Together with its marker where possible, since some tokenizers add a space at the start of a text.
            together = self.tokenizer.encode_each([marker + piece], reads_specials=True)[0]
            if _BREAK in piece or sum(token in self._marker_ids for token in together) > bool(marker):
                ids += self.tokenizer.encode_each([marker], reads_specials=True)[0]
                ids += self._without_markers.encode_each([piece.replace(_BREAK, "")])[0]
            else:
                ids += together
        return ids

    def as_reply(self, text: str) -> str:
        """For `encode`. A model writes some markers itself, such as `</think>`, so a reply may hold those."""
        return _broken(text, self._turn_marker)

    def as_quoted(self, text: str) -> str:
        """For `encode`, with no marker at all."""
        return _broken(text, self._any_marker)

    @functools.cached_property
    def shows_tools(self) -> bool:
        function = {"name": PLACEHOLDER, "description": "", "parameters": {"type": "object", "properties": {}}}
        return PLACEHOLDER in self._try([_QUESTION], [{"type": "function", "function": function}])

    @property
    def shows_calls(self) -> bool:
        return bool(self._argument_types)

    @property
    def knows_think_tags(self) -> bool:
        return "think>" in self.template.text

    @functools.cached_property
    def takes_reasoning(self) -> bool:
        """Whether a reply's reasoning field can be learned."""
        return self.knows_think_tags or PLACEHOLDER in self._try([_QUESTION, Message("assistant", "Hi", PLACEHOLDER)])

    @functools.cached_property
    def unheeded_end_of_turn(self) -> int | None:
        """The marker after each reply, if no token that ends a text comes before the next message."""
        last = self._try([_QUESTION, _ANSWER]).partition(PLACEHOLDER)[2]
        between = self._try([_QUESTION, _ANSWER, _QUESTION]).partition(PLACEHOLDER)[2].partition(_QUESTION.content)[0]
        if set(self.encode(between)).isdisjoint(self.tokenizer.endings):
            for marker, token in self._added.items():
                if last.lstrip().startswith(marker) and between.lstrip().startswith(marker):
                    return token
        return None

    @functools.cached_property
    def passing_tokens(self) -> int:
        """How many tokens at a prompt's end the next turn's prompt lacks, such as Qwen3.5's empty thought."""
        try:
            prompt = self.encode(self._try([_QUESTION], asks_for_reply=True))
            later = self.encode(self._try([_QUESTION, _ANSWER, _QUESTION], asks_for_reply=True))
        except UserError:  # `char` may lack these messages' letters. A wrong count only makes a turn read more again
            return 0
        pairs = enumerate(zip(prompt, later, strict=False))
        return next((len(prompt) - place for place, (ours, theirs) in pairs if ours != theirs), 0)

    def _turn(self, message: Message) -> dict[str, Any]:
        calls = tuple(map(self._call_as_taken, message.tool_calls))
        turn = _broken(_as_dictionary(message._replace(content="", tool_calls=calls)), self._any_marker)
        protect = self.as_reply if message.role == "assistant" else self.as_quoted
        return turn | {"content": protect(message.content)}

    def _call_as_taken(self, call: ToolCall) -> ToolCall:
        """Some templates take arguments as an object, some as its JSON, and some as either."""
        if type(call.arguments) in self._argument_types:
            return call
        other = as_text(call.arguments) if isinstance(call.arguments, dict) else as_written(call.arguments.strip())
        return call._replace(arguments=other)

    @functools.cached_property
    def _argument_types(self) -> set[type]:
        arguments = {PLACEHOLDER: 1}
        types: set[type] = set()
        for given, misprint in ((arguments, f"{{'{PLACEHOLDER}'"), (as_text(arguments), f'\\"{PLACEHOLDER}')):
            call = Message("assistant", "", tool_calls=(ToolCall("add", given, _CALL_ID),))
            text = self._try([_QUESTION, call])
            if PLACEHOLDER in text and misprint not in text:
                types.add(type(given))
        return types

    def _try(self, messages: Sequence[Message], tools: Tools = None, asks_for_reply: bool = False) -> str:
        """Empty if the template cannot write that."""
        with suppress(UserError):
            return self.template.render(list(map(_as_dictionary, messages)), asks_for_reply, TRAINING_DATE, tools)
        return ""

    @functools.cached_property
    def _added(self) -> dict[str, int]:
        """The added tokens that could be markers, longest first. Words and runs of spaces are ordinary text."""
        tokens = json.loads(self.tokenizer.definition).get("added_tokens", [])
        tokens = [token for token in tokens if token["special"] or re.search(r"[^\w\s▁].|.[^\w\s▁]", token["content"])]
        spellings = sorted((token["content"] for token in tokens), key=len, reverse=True)
        ids = self.tokenizer.encode_each(spellings, reads_specials=True)
        return {spelling: some[-1] for spelling, some in zip(spellings, ids, strict=True) if some}

    @functools.cached_property
    def turn_markers(self) -> set[str]:
        """What not even a reply may spell: the special tokens, and the other added ones that start or end a turn."""
        markers = set(self.tokenizer.special_spellings)
        if self._added.keys() <= markers:
            return markers - _WRITTEN_IN_REPLIES
        turns = [_QUESTION, _ANSWER, _QUESTION]
        written = self._try(turns, asks_for_reply=True) + self._try([Message("system", "Hello"), *turns])
        written += "".join(self.template.tokens.values()) + self.tokenizer.decode(self.tokenizer.endings)
        return (markers | {marker for marker in self._added if marker in written}) - _WRITTEN_IN_REPLIES

    @functools.cached_property
    def markers(self) -> set[str]:
        markers = self.turn_markers | set(self.tokenizer.special_spellings)
        if self._added.keys() <= markers:
            return markers
        # A template may build a marker from the role's name, so that its source does not spell it.
        written = self.template.text + self._try([_QUESTION, _ANSWER, Message("tool", "1", tool_call_id=_CALL_ID)])
        return markers | {marker for marker in self._added if marker in written}

    @functools.cached_property
    def _marker_ids(self) -> set[int]:
        return {token for marker, token in self._added.items() if marker in self.markers} - {self.tokenizer.unknown}

    @functools.cached_property
    def _turn_marker(self) -> re.Pattern[str]:
        return _any_of(self.turn_markers)

    @functools.cached_property
    def _any_marker(self) -> re.Pattern[str]:
        return _any_of(self.markers)

    @functools.cached_property
    def _without_markers(self) -> SubwordTokenizer:
        """A tokenizer keeps only special tokens as text, so in this copy every marker is special."""
        if self.markers <= set(self.tokenizer.special_spellings):
            return self.tokenizer
        definition = json.loads(self.tokenizer.definition)
        for token in definition["added_tokens"]:
            token["special"] |= token["content"] in self.markers
        return SubwordTokenizer(self.tokenizer.name, json.dumps(definition))


def _as_dictionary(message: Message) -> dict[str, Any]:
    """As transformers hands a message to a template: without nulls, and with both names for the reasoning."""
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | ({"id": call.id} if call.id else {})
        for call in message.tool_calls
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {key: it for key, it in optional.items() if it}


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _broken(value: Any, marker: re.Pattern[str]) -> Any:
    """With every text in it normalised, and a break after the first character of each marker."""
    if isinstance(value, dict):
        return {_broken(key, marker): _broken(item, marker) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_broken(item, marker) for item in value]
    if not isinstance(value, str):
        return value
    text = normalise(value).replace(_BREAK, "")
    return re.sub(f"(?s)(?={marker.pattern}).", rf"\g<0>{_BREAK}", text) if marker.search(text) else text
