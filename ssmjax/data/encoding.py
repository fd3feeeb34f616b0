"""Turns a stream of text into ids, and counts what a reader of that data should be told."""

import itertools
import os
import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from ssmjax.data.chat import written_whole
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.bulk import BulkEncoder
from ssmjax.data.tokenizers.simple import AsciiTokenizer
from ssmjax.data.tokenizers.subword import CONTEXT_CHARACTERS, SubwordTokenizer
from ssmjax.errors import blaming
from ssmjax.formats.conversations import Conversation
from ssmjax.formats.text import PIECE_CHARACTERS
from ssmjax.hardware import heap
from ssmjax.settings.schema import DataSettings

_BATCH_CHARACTERS = 8 * PIECE_CHARACTERS * min(os.cpu_count() or 1, 16)
_NOTABLE_UNKNOWN, _NOTABLE_LOSS = 0.01, 0.25  # shares of the tokens, and of the bytes

Pieces = Iterable[str]  # an empty one ends a document
T = TypeVar("T")


def batches(pieces: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += length(piece) or 64  # each document costs memory too, however short
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def encoder_for(tokenizer: Tokenizer, settings: DataSettings) -> "Encoder":
    return SubwordEncoder(tokenizer, settings) if isinstance(tokenizer, SubwordTokenizer) else Encoder(tokenizer)


class Encoder:
    """For a tokenizer that gives the same ids wherever the text is cut."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.tokens = self.bytes = self.unknown = 0
        self._characters = self._respelt = 0

    def encode(self, pieces: Pieces) -> Iterator[np.ndarray]:
        for text in map("".join, batches(pieces, len)):
            ids = self.tokenizer.encode_normalised(text)
            self.tokens, self.bytes = self.tokens + len(ids), self.bytes + len(text.encode())
            if isinstance(self.tokenizer, AsciiTokenizer):
                self._characters += len(text)
                self._respelt += len(text) - len(text.encode("ascii", errors="ignore"))
            yield ids

    def bytes_before(self, position: int) -> int | None:
        """Of the text, before the token at `position`. None where the tokens' own lengths say it."""
        return None

    def warnings(self) -> Iterator[str]:
        if self._respelt:
            yield (
                f"The ascii tokenizer respelt or dropped {self._respelt:,} of {self._characters:,} characters "
                f"({self._respelt / self._characters:.2%}). --tokenizer byte keeps them."
            )


class _Piece(NamedTuple):
    text: str  # empty: the tokens that start or end a document
    context: str = ""  # the text before it, which is encoded with it
    context_tokens: int = 0
    ids: array | None = None  # of a conversation, which the chat template has encoded. Its text is then what they spell

    @property
    def is_plain_text(self) -> bool:
        return bool(self.text) and self.ids is None


class _Block(NamedTuple):
    tokens_before: int
    bytes_before: int
    pieces: list[_Piece]
    counts: list[int]  # of each piece's tokens


class SubwordEncoder(Encoder):
    """A long document gets the ids of encoding it whole, although it is encoded in pieces, on every core."""

    tokenizer: SubwordTokenizer

    def __init__(self, tokenizer: SubwordTokenizer, settings: DataSettings) -> None:
        super().__init__(tokenizer)
        self._settings, self._reads_specials = settings, settings.special_tokens == "tokens"
        self._last: array | None = None  # the ids of this document's piece before, which may lie in the batch before
        self._follows_document = False
        self._is_conversation = False  # of the document that `_last` belongs to
        self._refused = self._abridged = 0  # conversations
        self._lengths, self._kept_bytes = tokenizer.byte_lengths(), 0
        self._spelt, specials = Counter[str](), sorted(tokenizer.special_spellings, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        # Scoring starts at the start of a split, which is that of a call or lies among the last tokens.
        self._first_blocks, self._last_blocks = list[_Block](), deque[_Block]()

    def encode(self, pieces: Pieces) -> Iterator[np.ndarray]:
        encode = BulkEncoder(self.tokenizer, self._reads_specials)
        self._follows_document = False
        # Two batches at a time, so that the library has work while Python reads or gathers one.
        with heap.untuned(encode) as run, ThreadPoolExecutor(2, "tokenize") as worker:
            groups = batches(self._in_context(self._with_template(pieces)), lambda piece: len(piece.text))
            jobs = ((it, worker.submit(run, [p.context + p.text for p in it if p.is_plain_text])) for it in groups)
            for number, (current, _) in enumerate(itertools.pairwise(itertools.chain(jobs, [None]))):
                assert current
                yield self._collect(current[0], iter(current[1].result()), is_first=not number)

    def bytes_before(self, position: int) -> int | None:
        if position >= self.tokens:
            return self.bytes
        for block in (*self._first_blocks, *self._last_blocks):
            left, size = position - block.tokens_before, block.bytes_before
            for piece, count in zip(block.pieces, block.counts, strict=True):
                if 0 <= left < count:
                    return size + self._bytes_within(piece, left)
                left, size = left - count, size + len(piece.text.encode())
        return None

    def warnings(self) -> Iterator[str]:
        remedy = "Choose a --tokenizer that suits this text, such as bpe."
        if self.unknown > _NOTABLE_UNKNOWN * self.tokens:
            yield f"{self.unknown / self.tokens:.0%} of the tokens are the unknown token. {remedy}"
        elif self._kept_bytes < (1 - _NOTABLE_LOSS) * self.bytes and not (self._reads_specials and self._spelt):
            yield f"The tokens spell only {self._kept_bytes / self.bytes:.0%} of the text's bytes. {remedy}"
        if self._spelt and not self._reads_specials:
            counts = ", ".join(f"{count:,} of {text}" for text, count in self._spelt.most_common(5))
            yield (
                f"The text spells special tokens ({counts}), and they were read as ordinary text. "
                "To read them as those tokens, add --set data.special_tokens=tokens."
            )
        if self._refused:
            yield f"The chat template refuses the turns of {self._refused:,} conversations, which are left out."
        if self._abridged:
            yield f"The chat template leaves tools, calls or reasoning out of {self._abridged:,} conversations."

    def _with_template(self, pieces: Pieces) -> Iterator[_Piece]:
        """Each conversation gains its ids, or is left out."""
        remaining = iter(pieces)
        for text in remaining:
            if not isinstance(text, Conversation):
                yield _Piece(text)
                continue
            with blaming(text.place):
                ids, is_complete = written_whole(text.record, self.tokenizer)
            if ids:
                self._abridged += not is_complete
                spelt = self.tokenizer.decode(np.compress(self._lengths[ids], ids))
                yield _Piece(spelt, ids=array("i", ids))
            else:
                self._refused += 1
                next(remaining)  # the end of its document

    def _in_context(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        """Moves each cut back to where a token ends. The text before it keeps the next piece from seeming to start."""
        held = None
        for piece in pieces:
            text = piece.text
            if held and held.text and text:
                for cut in range(len(held.text), len(held.text) - CONTEXT_CHARACTERS, -1):
                    context, rest = held.text[cut - CONTEXT_CHARACTERS : cut], held.text[cut:] + text
                    both = context, context + rest[:CONTEXT_CHARACTERS]
                    alone, joined = (self.tokenizer.encode_each([it], self._reads_specials)[0] for it in both)
                    if joined[: len(alone)] == alone:
                        held, piece = held._replace(text=held.text[:cut]), _Piece(rest, context, len(alone))
                        break
            if held:
                yield held
            held = piece
        if held:
            yield held

    def _collect(self, pieces: list[_Piece], encoded: Iterator[array], is_first: bool) -> np.ndarray:
        spans = [span for piece in pieces for span in self._spans(piece, encoded)]
        each = [ids for _, ids in spans]
        block = _Block(self.tokens, self.bytes, [piece for piece, _ in spans], list(map(len, each)))
        ids = np.frombuffer(bytearray().join(each), np.int32)
        text = "".join(piece.text for piece in pieces)
        self.tokens, self.bytes = self.tokens + len(ids), self.bytes + len(text.encode())
        self.unknown += int(np.count_nonzero(ids == self.tokenizer.unknown))
        self._kept_bytes += int(self._lengths.take(ids).sum())
        self._spelt.update(self._special.findall("".join(it.text for it in pieces if it.is_plain_text)))
        (self._first_blocks if is_first else self._last_blocks).append(block)
        last, most = self._last_blocks, self._settings.validation_limit
        while len(last) > 1 and self.tokens - last[1].tokens_before > most:
            last.popleft()
        return ids

    def _spans(self, piece: _Piece, encoded: Iterator[array]) -> Iterator[tuple[_Piece, array]]:
        """The piece with its ids, after the start token if it opens a document."""
        if piece.ids is not None:  # with no start token but the one that the template writes
            self._is_conversation = True
            self._last = piece.ids
            yield piece, piece.ids
            return
        if not piece.text:
            yield piece, self._ending(self._last or array("i"))
            self._is_conversation = False
            self._last, self._follows_document = None, True
            return
        ids = next(encoded)[piece.context_tokens :]
        if self._last is None and self.tokenizer.starts_documents:
            yield _Piece(""), self._start(ids)
        self._last = ids
        yield piece, ids

    def _start(self, first: array) -> array:
        """Nothing, if the document spells its own start, or if the end of the one before is that same token."""
        start = self.tokenizer.prompt_start
        is_started = self._follows_document and start == (self.tokenizer.end_of_text,)
        return array("i", () if is_started or tuple(first[: len(start)]) == start else start)

    def _ending(self, last: array) -> array:
        """Nothing, if the document spells its own end."""
        end = self.tokenizer.end_of_text
        is_ended = (self._reads_specials or self._is_conversation) and (
            end in last[-1:] or (end in last[-2:-1] and not self.tokenizer.decode(last[-1:]).strip())
        )
        return array("i", () if end is None or is_ended else [end])

    def _bytes_within(self, piece: _Piece, tokens: int) -> int:
        if not tokens:
            return 0
        if piece.ids is not None:
            return int(self._lengths[piece.ids[:tokens]].sum())
        encoded = self.tokenizer.encode_with_ends(piece.context + piece.text, self._reads_specials)
        ids, ends = (it[piece.context_tokens :] for it in encoded)
        if self._lengths[ids].sum() == len(piece.text.encode()):  # these count parts of a character too
            return int(self._lengths[ids[:tokens]].sum())
        return len(piece.text[: max(0, ends[tokens - 1] - len(piece.context))].encode())
