"""A choice's `logprobs`, in OpenAI's layout."""

import functools
import math
from typing import Any

from ssmjax.data.tokenizers import Tokenizer
from ssmjax.inference.sampling import Row

FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_IMPOSSIBLE = -9999.0  # what OpenAI's chat gives, since its clients need a number


class Logprobs:
    """`prompt` is the prompt's text. Its first `hidden` tokens, which the server added, are left out."""

    def __init__(self, tokenizer: Tokenizer, row: Row, prompt: str, hidden: int, alternatives: int) -> None:
        self._tokenizer, self._row, self._alternatives = tokenizer, row, alternatives
        self._echoed, self._prompt_characters = row.echoed_tokens, len(prompt)
        self._sent, self._offset = min(hidden, self._echoed), 0
        if self._sent < self._echoed:  # some tokenizers drop the space that a text's first token begins with
            first = row.window[self._sent]
            self._offset = min(0, len(tokenizer.decode([first])) - _spell(tokenizer, first)[1])

    def take(self, generated: int) -> dict[str, list[Any]]:
        """The entries not yet taken, up to those of the row's first `generated` tokens."""
        entries: dict[str, list[Any]] = {name: [] for name in FIELDS}
        scores = (self._row.scores or [])[self._sent : self._echoed + generated]
        for index, (token, own, likeliest, theirs) in enumerate(scores, self._sent):
            spelling, characters = _spell(self._tokenizer, int(token))
            self._offset = self._prompt_characters if index == self._echoed else self._offset
            top: dict[str, float | None] = {}
            if own is not None:
                for other, log in [*zip(likeliest[: self._alternatives], theirs, strict=False), (token, own)]:
                    top.setdefault(_spell(self._tokenizer, int(other))[0], _number(log))
            for name, it in zip(FIELDS, (spelling, _number(own), top or None, max(0, self._offset)), strict=True):
                entries[name].append(it)
            self._sent, self._offset = index + 1, self._offset + characters
        return entries

    def take_for_chat(self, generated: int) -> dict[str, Any]:
        """As `take`, in the layout of a chat, which never echoes."""
        content = []
        for token, own, likeliest, theirs in (self._row.scores or [])[self._sent : generated]:
            top = [self._chat_entry(*it) for it in zip(likeliest[: self._alternatives], theirs, strict=False)]
            content.append(self._chat_entry(token, own) | {"top_logprobs": top})
        self._sent += len(content)
        return {"content": content, "refusal": None}

    def _chat_entry(self, token: Any, log: Any) -> dict[str, Any]:
        number = _number(log)
        return {
            "token": _spell(self._tokenizer, int(token))[0],
            "logprob": _IMPOSSIBLE if number is None else number,
            "bytes": list(_bytes(self._tokenizer, int(token))),
        }


@functools.lru_cache(maxsize=2**16)
def _bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token)


@functools.lru_cache(maxsize=2**16)
def _spell(tokenizer: Tokenizer, token: int) -> tuple[str, int]:
    """The token as OpenAI writes it, and how many characters begin in it."""
    piece = _bytes(tokenizer, token)
    try:
        return piece.decode(), len(piece.decode())
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece), sum(byte >> 6 != 0b10 for byte in piece)


def _number(value: Any) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if value is not None and math.isfinite(value) else None
