"""Hugging Face tokenizers: any tokenizer.json, and byte-level BPE learned from the data."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ssmjax.data.tokenizers.base import Tokenizer
from ssmjax.errors import UserError
from ssmjax.files import write_atomically

DEFINITION_FILE = "tokenizer.json"
END_OF_TEXT = "<|endoftext|>"
SAMPLE_BYTES = 8_000_000  # the trainer holds its whole sample, at up to 100 times its size
CONTEXT_CHARACTERS = 256  # further than this, text has no bearing on a token

_END_SPELLING = re.compile(r"(?i)<.?end.?of.?(text|sentence).?>|</s>|<eos>|\[(eos|sep)\]")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}
_LONG_RUN = re.compile(r"(\S{64}|\s{64})")


class SubwordTokenizer(Tokenizer):
    def __init__(self, name: str, definition: str) -> None:
        """`definition` is the text of a tokenizer.json."""
        self.name, self.definition = name, definition
        self._inner = self._build()
        self.vocabulary_size = max(self._inner.get_vocab().values(), default=0) + 1
        self._added = dict(sorted(self._inner.get_added_tokens_decoder().items()))
        ends = (index for index, token in self._added.items() if _END_SPELLING.fullmatch(token.content))
        self.end_of_text = next(ends, None)
        self.special_spellings = [token.content for token in self._added.values() if token.special]
        self._keep_special_spellings_as_text(_library())

    def __getstate__(self) -> dict[str, Any]:
        """The library's own pickle forgets how special tokens are to be read."""
        return {name: it for name, it in vars(self).items() if name not in ("_inner", "_reading_specials")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._inner = self._build()
        self._keep_special_spellings_as_text(_library())

    def _build(self) -> Any:
        library = _library()
        try:
            inner = library.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"{self.name} is not a tokenizer ({error}). Give --tokenizer a tokenizer.json, or restore this one."
            ) from error
        # Each of these would lose text, add ids or make encoding random.
        inner.no_truncation()
        inner.no_padding()
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        return inner

    @cached_property
    def _reading_specials(self) -> Any:
        return self._build()

    @cached_property
    def unknown(self) -> int | None:
        """The id of what it cannot spell, if it has one."""
        model = json.loads(self.definition)["model"]
        return self._inner.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def token_id(self, spelling: str) -> int | None:
        return self._inner.token_to_id(spelling)

    def is_marker(self, token: int) -> bool:
        """Whether it was added to the vocabulary, or is spelled like the end of a text."""
        return token in self._added or bool(_END_SPELLING.fullmatch(self._inner.id_to_token(token) or ""))

    def _keep_special_spellings_as_text(self, library: ModuleType) -> None:
        self._inner.encode_special_tokens = True
        specials = self.special_spellings
        if specials and isinstance(self._inner.model, library.models.Unigram):
            # Such a model finds them in its own vocabulary too, unless their first character is split off.
            starts = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in specials)
            steps = [self._inner.pre_tokenizer, library.pre_tokenizers.Split(library.Regex(starts), "isolated")]
            self._inner.pre_tokenizer = library.pre_tokenizers.Sequence([s for s in steps if s is not None])

    @classmethod
    def learn(cls, size: int, texts: Iterable[str]) -> "SubwordTokenizer":
        """Byte-level BPE of at most `size` ids, one of which ends a text."""
        library = _library()
        inner = library.Tokenizer(library.models.BPE())
        inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        inner.train_from_iterator(_break_long_runs(texts), trainer)
        return cls(f"bpe:{size}", inner.to_str())

    def encode_normalised(self, text: str) -> np.ndarray:
        return np.array(self.encode_each([text])[0], np.int32)

    def encode_each(self, texts: list[str], reads_specials: bool = False) -> list[list[int]]:
        """Of normalised texts, on every core. The spelling of a special token stays text, unless `reads_specials`."""
        inner = self._reading_specials if reads_specials else self._inner
        try:
            return [encoding.ids for encoding in inner.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:
            raise UserError(f"{self.name} cannot encode this text ({error}). Choose another --tokenizer.") from error

    def encode_with_ends(self, text: str, reads_specials: bool) -> tuple[list[int], list[int]]:
        """The ids, and the character at which each ends."""
        encoding = (self._reading_specials if reads_specials else self._inner).encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def encode_choices(self, context: str, choices: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each choice gets the ids of the joined text. A token that takes in the context's end goes to the choices."""
        ids, tail = self.encode_prompt(context), context[-CONTEXT_CHARACTERS:]
        alone, *joined = (self.encode(tail + choice).tolist() for choice in ("", *choices))
        columns = zip(alone, *(it[:-1] if it != alone else it for it in joined), strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
        return ids[: len(ids) - len(alone) + shared], [np.array(it[shared:], np.int32) for it in joined]

    def token_bytes(self, token: int) -> bytes:
        if "\ufffd" in self.decode([token]):
            if _BYTE_TOKEN.fullmatch(spelling := self._inner.id_to_token(token)):
                return bytes.fromhex(spelling[3:5])
            if set(spelling) <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, spelling))
        return super().token_bytes(token)

    def byte_lengths(self) -> np.ndarray:
        lengths = np.zeros(self.vocabulary_size, np.int32)
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self.definition).get("decoder"))
        for token, index in self._inner.get_vocab().items():
            if index in self._added:
                lengths[index] = 0 if self._added[index].special else len(token.encode())
            elif byte_level:
                lengths[index] = len(token)  # such vocabularies spell each byte as one character
            elif _BYTE_TOKEN.fullmatch(token):
                lengths[index] = 1
            else:  # measured after another token, since a text's first loses its leading space
                lengths[index] = len(self.decode([index, index]).encode()) - len(self.decode([index]).encode())
        return lengths

    def save(self, folder: Path) -> None:
        super().save(folder)
        write_atomically(folder / DEFINITION_FILE, self.definition.encode())

    def _decode(self, ids: np.ndarray) -> str:
        text = self._inner.decode(ids.tolist(), skip_special_tokens=False)
        if "\ufffd" not in text or self._inner.decoder is None:
            return text
        return self._inner.decoder.decode(_with_valid_bytes(filter(None, map(self._inner.id_to_token, ids.tolist()))))

    def _content(self) -> dict[str, Any]:
        canonical = json.dumps(json.loads(self.definition), sort_keys=True)
        digest = hashlib.sha256(canonical.encode()).hexdigest()
        return {"kind": "subword", "definition_hash": digest, "end_of_text": self.end_of_text}


def download_definition(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, DEFINITION_FILE))
    except Exception as error:  # which errors the network raises depends on the hub client's version
        raise UserError(
            f"{repository} is not a local path, and its {DEFINITION_FILE} did not come from the hub "
            f"({type(error).__name__}). Check the name, your connection and, for a gated model, HF_TOKEN."
        ) from error


def _with_valid_bytes(spellings: Iterable[str]) -> list[str]:
    """The library turns a whole run of byte tokens into U+FFFD if one is invalid. Here only the invalid ones are."""
    mended: list[str] = []
    for are_bytes, run in itertools.groupby(spellings, lambda spelling: bool(_BYTE_TOKEN.fullmatch(spelling))):
        if are_bytes:
            text = bytes(int(spelling[3:5], 16) for spelling in run).decode(errors="replace")
            mended += [f"<0x{byte:02X}>" for byte in text.encode()]
        else:
            mended += run
    return mended


def _break_long_runs(texts: Iterable[str]) -> Iterator[str]:
    """The trainer rescans a word at every merge inside it, so an endless word would take for ever."""
    for text in texts:
        yield from filter(None, _LONG_RUN.split(text))


def _library() -> ModuleType:
    import tokenizers

    if not hasattr(tokenizers, "trainers"):  # version 1.0 has another interface, and cannot learn a vocabulary
        raise UserError(f"tokenizers {tokenizers.__version__} is not supported. Run: pip install 'tokenizers<1'")
    return tokenizers
