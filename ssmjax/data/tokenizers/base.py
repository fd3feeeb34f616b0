"""What every tokenizer offers, and how one is stored."""

import codecs
import dataclasses
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.errors import UserError
from ssmjax.files import write_atomically
from ssmjax.formats.text import normalise

DESCRIPTION_FILE = "ssmjax_tokenizer.json"
FORMAT_VERSION = 1
MOST_IDS = 1 << 31  # ids travel as int32
SPECIAL_IDS = ("prompt_start", "other_endings")


class Tokenizer(ABC):
    name: str
    vocabulary_size: int
    end_of_text: int | None = None
    # Only an imported model brings these three.
    prompt_start: tuple[int, ...] = ()  # what comes before every prompt
    other_endings: tuple[int, ...] = ()  # they end a reply, as `end_of_text` does
    starts_documents = False  # whether `prompt_start` also comes before every document of a corpus
    is_stored = False  # whether ssmjax saved it, so that those three are known
    # These two are no part of the fingerprint, since they change no text's ids.
    chat_template: ChatTemplate | None = None
    generation: Mapping[str, Any] = {}  # the model's own sampling settings, as generation_config.json names them

    def encode(self, text: str) -> np.ndarray:
        """The int32 ids of `text`, which is first normalised as data files are."""
        return self.encode_normalised(normalise(text)).astype(np.int32)

    def encode_prompt(self, text: str) -> np.ndarray:
        """As `encode`, after the start token if the model expects one."""
        return np.concatenate([np.array(self.prompt_start, np.int32), self.encode(text)])

    def encode_choices(self, context: str, choices: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        """The ids of a prompt that is to be followed by one of `choices`, and the ids of each of those."""
        return self.encode_prompt(context), [self.encode(choice) for choice in choices]

    def decode(self, ids: ArrayLike) -> str:
        return self._decode(np.asarray(ids, dtype=np.int64).reshape(-1))

    def token_bytes(self, token: int) -> bytes:
        """What one id stands for within a text, which may be part of a character."""
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    def stream(self, after: ArrayLike = ()) -> "TextStream":
        """A decoder for the ids that follow those of `after`."""
        return TextStream(self, np.asarray(after, dtype=np.int64).tolist())

    @cached_property
    def newline(self) -> int | None:
        """The id of a line break, if it has one to itself."""
        try:
            ids = self.encode("\n")
        except UserError:
            return None
        return int(ids[0]) if len(ids) == 1 and self.decode(ids) == "\n" else None

    @property
    def endings(self) -> tuple[int, ...]:
        """Every id that ends a reply."""
        return self.other_endings if self.end_of_text is None else (self.end_of_text, *self.other_endings)

    @property
    def start_token(self) -> int:
        """What an empty prompt starts from."""
        if self.prompt_start:
            return self.prompt_start[0]
        return self.end_of_text if self.end_of_text is not None else self.newline or 0

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the mapping between text and ids, whatever its name or origin."""
        return hashlib.sha256(json.dumps(self._identity(), sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        description = {"format": FORMAT_VERSION, "name": self.name, **self._identity()}
        description |= {"chat_template": dataclasses.asdict(self.chat_template)} if self.chat_template else {}
        description |= {"generation": self.generation} if self.generation else {}
        write_atomically(folder / DESCRIPTION_FILE, json.dumps(description, indent=2).encode())

    def _identity(self) -> dict[str, Any]:
        """What is unset is left out, so that a tokenizer without it keeps its fingerprint."""
        brought = {name: getattr(self, name) for name in (*SPECIAL_IDS, "starts_documents")}
        return self._content() | {name: value for name, value in brought.items() if value}

    @abstractmethod
    def byte_lengths(self) -> np.ndarray | None:
        """The UTF-8 bytes that each id stands for (0 for special ones), or None where there is no text."""

    @abstractmethod
    def encode_normalised(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def _decode(self, ids: np.ndarray) -> str: ...

    @abstractmethod
    def _content(self) -> dict[str, Any]:
        """What is saved and fingerprinted. Runs record the fingerprint, so this must never change."""


class TextStream:
    """Decodes ids as they arrive. The joined output equals one `decode` of them all."""

    def __init__(self, tokenizer: Tokenizer, after: list[int]) -> None:
        self._tokenizer = tokenizer
        self._shown = after  # the ids last shown: a token's spacing can depend on the one before
        self._held: list[int] = []

    def push(self, ids: ArrayLike) -> str:
        self._held += np.asarray(ids, dtype=np.int64).reshape(-1).tolist()
        # A character has at most four bytes, so all but the last three ids can usually be shown.
        for end in range(len(self._held), max(0, len(self._held) - 4), -1):
            ready = self._held[:end]
            if (text := self._text_of(ready)) and not text.endswith("\ufffd"):
                self._shown, self._held = ready, self._held[end:]
                return text
        return ""

    def finish(self, is_cut: bool = False) -> str:
        """`is_cut` says that more ids would have followed. A character that they would have completed is left out."""
        text = self._text_of(self._held)
        if is_cut and text.endswith("\ufffd"):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            decoder.decode(b"".join(map(self._tokenizer.token_bytes, self._held)))
            text = text[:-1] if decoder.getstate()[0] else text
        self._shown, self._held = [], []
        return text

    def _text_of(self, ids: list[int]) -> str:
        decode = self._tokenizer.decode
        return decode(self._shown + ids)[len(decode(self._shown)) :]
