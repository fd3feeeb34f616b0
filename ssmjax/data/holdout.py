"""Which text is held out: whole records by a hash of their content, and the end of everything else."""

import hashlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ssmjax.formats.conversations import Conversation
from ssmjax.formats.sources import Source
from ssmjax.formats.streams import Listener
from ssmjax.formats.text import PIECE_CHARACTERS, cut_into_pieces
from ssmjax.settings.schema import DataSettings

_MANY_FILES = 100  # from so many on, small files count as records
_SURVEYED_BYTES = 1 << 21  # in less data, chance could hold out far more or less than the fraction

Document = Iterable[str]  # its pieces


def rank(text: str) -> float:
    """From 0 to 1, and the same for every copy. The lowest ranks are held out."""
    return int.from_bytes(hashlib.sha256(text.strip().encode()).digest()[:6]) / 2**48


def cutoff(ranks: Iterable[float], fraction: float) -> float:
    """The rank below which that fraction of the distinct ones lie. 0 if they are too few for any to."""
    distinct = sorted(set(ranks))
    return distinct[count] if (count := int(len(distinct) * fraction)) else 0


class _Reserved(NamedTuple):
    """A record, or the end of a longer document."""

    text: str
    rank: float | None = None

    def divided(self, below: float, scale: float) -> tuple[str, str]:
        """The part to train on and the part to hold out, if only `scale` of the reserve is held out."""
        if self.rank is not None:
            return ("", self.text) if self.rank < below * scale else (self.text, "")
        start = 0 if scale == 1 else _start_of_last(int(len(self.text) * scale), self.text)
        return self.text[:start], self.text[start:]


class Spread:
    """Splits text as it streams past. No tokenizer has a say, so all of them hold out the same text."""

    def __init__(self, sources: Sequence[Source], settings: DataSettings) -> None:
        self._settings = settings
        self._has_many_files = sum(it.size <= PIECE_CHARACTERS for it in sources) >= _MANY_FILES
        size = sum(it.size for it in sources)
        self.share = min(settings.validation_fraction, settings.validation_limit / size)
        self._cutoff = self.share
        if size <= _SURVEYED_BYTES:
            readings = ((it, it.documents(settings, Listener())) for it in sources if it.kind != "ids")
            self._cutoff = cutoff((it for _, it in self._ranked(readings) if it is not None), self.share)
        self.held_out: list[Document] = []

    def training(self, readings: Iterable[tuple[Source, Iterator[Document]]]) -> Iterator[Document]:
        """What is left of each source's documents to train on. Once that is read, `held_out` has the rest."""
        reserve: list[_Reserved] = []
        for document, own_rank in self._ranked(readings):
            if own_rank is None:
                yield self._all_but_the_end(document, reserve)
                continue
            [record] = document
            if own_rank < self._cutoff:
                reserve.append(_Reserved(record, own_rank))
            elif self._cutoff or isinstance(record, Conversation):
                yield [record]
            else:
                yield self._all_but_the_end([record], reserve)
        # Compressed files hold more than their sizes say, so some of the reserve may have to go back.
        scale = 1.0
        while True:
            parts = [it.divided(self._cutoff, scale) for it in reserve]
            size = sum(len(held.encode()) + 1 for _, held in parts if held)  # with the token that ends each
            if size <= self._settings.validation_limit:
                break
            scale *= max(0.5, min(0.99, self._settings.validation_limit / size))
        self.held_out = [_as_document(held) for _, held in parts]
        yield from (_as_document(returned) for returned, _ in parts)

    def _ranked(self, readings: Iterable[tuple[Source, Iterator[Document]]]) -> Iterator[tuple[Document, float | None]]:
        """Each document, with its rank if it is a record: short, and one of several in a file or of many files."""
        for source, documents in readings:
            is_record = self._has_many_files or not source.is_running_text(self._settings)
            first: list[str] = []  # waits until it is known whether the file has a second
            for pieces in map(iter, documents):
                start = list(itertools.islice(pieces, 2))
                if first:
                    yield first, rank(first[0])
                    first, is_record = [], True
                if len(start) > 1:
                    yield itertools.chain(start, pieces), None
                    is_record = True
                elif not is_record:
                    first = start
                elif start:
                    yield start, rank(start[0])
            if first:
                yield first, None

    def _all_but_the_end(self, document: Document, reserve: list[_Reserved]) -> Iterator[str]:
        last: deque[str] = deque()
        length = 0
        passed = 0
        for piece in document:
            last.append(piece)
            length += len(piece)
            while passed + len(last[0]) < length * (1 - self.share):
                passed += len(last[0])
                yield last.popleft()
        text = "".join(last)
        start = _start_of_last(int(length * self.share), text)
        reserve.append(_Reserved(text[start:]))
        yield from cut_into_pieces([text[:start]])


def _as_document(text: str) -> Document:
    return [text] if isinstance(text, Conversation) else list(cut_into_pieces([text]))


def _start_of_last(characters: int, text: str) -> int:
    """Moved on to the start of a line, or else of a word, if one is near."""
    start = max(0, len(text) - characters)
    places = (text.find(mark, max(0, start - 1), start + characters // 4) for mark in "\n ")
    return next((place + 1 for place in places if place >= 0), start)
