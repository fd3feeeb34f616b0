"""Streams source files into a token store, and learns a tokenizer from them where one has to be learned."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from ssmjax.data import store
from ssmjax.data.encoding import Encoder, batches, encoder_for
from ssmjax.data.holdout import Document, Spread
from ssmjax.data.overlap import shared_fraction
from ssmjax.data.tokenizers import Tokenizer, bpe_size, subword
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.data.tokenizers.simple import ByteTokenizer, CharacterTokenizer
from ssmjax.errors import UserError
from ssmjax.formats.conversations import Conversation
from ssmjax.formats.sources import Source
from ssmjax.formats.streams import Listener
from ssmjax.formats.text import HEAD_BYTES, preview
from ssmjax.formats.token_files import read_ids
from ssmjax.hardware import heap
from ssmjax.reporting import Advance, Reporter
from ssmjax.settings.schema import DataSettings

_BLOCK_IDS = 1 << 22
_NOTABLE_OVERLAP = 0.1


@dataclass
class Builder:
    train: list[Source]
    validation: list[Source]  # none: hold out some of `train`
    settings: DataSettings
    reporter: Reporter
    warnings: store.Warnings = field(default_factory=dict)
    _documents: int = 0
    _held_out_bytes: float = 0  # as the last tokenizer split the text

    @cached_property
    def _spread(self) -> Spread | None:
        """None where nothing is held out of `train`, or only its end. For one file, that is nanoGPT's split."""
        settings = self.settings
        is_one_text = len(self.train) == 1 and self.train[0].is_running_text(settings)
        if self.validation or not settings.validation_fraction or settings.split == "end" or is_one_text:
            return None
        return Spread(self.train, settings)

    def build(self, folder: Path, tokenizer: Tokenizer | None, origin: str) -> Tokenizer:
        """Write a store into the empty `folder`. Without a tokenizer, learn the one in the settings."""
        while True:
            used = tokenizer or learn([self], [1])
            validation = self._write(folder, used, origin)
            if tokenizer or not self.learned_from(validation, used):
                return used
            (folder / store.TOKENS_FILE).unlink()

    def learned_from(self, validation: np.ndarray, tokenizer: Tokenizer) -> bool:
        """Whether BPE's sample reached into the held-out text, which the next one will then stay clear of."""
        if self.validation or self._spread or self.settings.tokenizer == "char":
            return False
        usable, lengths = self._usable_bytes(), tokenizer.byte_lengths()
        assert lengths is not None
        self._held_out_bytes = int(lengths[validation].sum(dtype=np.int64))
        return usable + self._held_out_bytes > self._text_bytes

    def texts(self, between: str = "\n") -> Iterator[str]:
        """All of the text, with the validation text."""
        with self.reporter.task("Collecting characters", _size(self.train + self.validation)) as advance:
            for sources in (self.train, self.validation):
                yield from map("".join, batches(_pieces(self._whole(sources, advance), between), len))

    def sample(self, size: float) -> list[str]:
        """About `size` bytes, spread evenly over the part of the training text that cannot be held out."""
        sample, passed, taken, usable = [], 0, 0, self._usable_bytes()
        with self.reporter.task("Sampling the text", _size(self.train)) as advance:
            for piece in filter(None, _pieces(self._training(self.train, advance), "")):
                if passed >= usable:
                    break
                content = piece.encode()[: usable - passed]
                if taken * usable <= passed * size:
                    sample.append(content.decode(errors="ignore"))
                    taken += len(content)
                passed += len(content)
        return sample

    @cached_property
    def _text_bytes(self) -> int:
        with self.reporter.task("Measuring the text", _size(self.train)) as advance:
            return sum(len(piece.encode()) for piece in _pieces(self._training(self.train, advance), ""))

    def _usable_bytes(self) -> int:
        """The split depends on the tokenizer. So this keeps a margin before it, of a quarter of the smaller side."""
        total = self._text_bytes
        if self.validation or self._spread:
            return total
        held_out = self._held_out_bytes or total * self.settings.validation_fraction
        return int(total - held_out - min(held_out, total - held_out) / 4)

    def _write(self, folder: Path, tokenizer: Tokenizer, origin: str) -> np.ndarray:
        """Write the store and return its validation ids."""
        self.warnings, self._documents, encoder = {}, 0, encoder_for(tokenizer, self.settings)
        with self.reporter.task("Tokenizing", _size(self.train + self.validation)) as advance:
            counts = []
            for side in (self._ids(self.train, encoder, advance), self._held_out_ids(encoder, advance)):
                with closing(side) as ids:  # so that a failed write ends the helpers
                    counts.append(store.append_tokens(folder, ids, tokenizer))
        count, held_out = counts
        if count == 0 or (self.validation and held_out == 0):
            empty = self.validation if count else self.train
            raise UserError(f"{empty[0].path} gave no tokens. Name a file that holds data.")
        if self._spread:  # a tokenizer may make more than one token of a byte
            count = max(count, count + held_out - self.settings.validation_limit)
        elif not self.validation:
            by_fraction = int(count * (1 - self.settings.validation_fraction))
            count = max(by_fraction, count - self.settings.validation_limit)
        tokens = store.map_tokens(folder, tokenizer)
        for message in encoder.warnings():
            self._warn(message)
        if (share := shared_fraction(tokens[:count], tokens[count:])) >= _NOTABLE_OVERLAP:
            self._warn(
                f"About {share:.0%} of the validation data also occurs in the training data, so validation "
                "loss will flatter the model. Remove the repeats, or give --val-data other text."
            )
        reading = store.Reading()
        if encoder.tokens == len(tokens):
            starts = {at: size for at in (0, 1, count + 1) if (size := encoder.bytes_before(at)) is not None}
            reading = store.Reading(self._documents, encoder.bytes, encoder.unknown, starts)
        store.seal(folder, tokenizer, count, self.warnings, reading, origin)
        return np.array(tokens[count:][: self.settings.validation_limit])

    def _ids(self, sources: list[Source], encoder: Encoder, advance: Advance) -> Generator[np.ndarray, None, None]:
        if self._spread:  # which takes all the text in one go
            sources = sorted(sources, key=lambda source: source.kind == "ids")
        for holds_ids, group in itertools.groupby(sources, lambda source: source.kind == "ids"):
            if holds_ids:
                for source in group:
                    yield from self._checked_ids(source, encoder.tokenizer, advance)
            else:
                yield from _encoded(self._training(list(group), advance), encoder)

    def _held_out_ids(self, encoder: Encoder, advance: Advance) -> Generator[np.ndarray, None, None]:
        yield from self._ids(self.validation, encoder, advance)
        if self._spread:
            yield from _encoded(self._spread.held_out, encoder)
            for source in (it for it in self.train if it.kind == "ids"):
                yield from self._checked_ids(source, encoder.tokenizer, advance, is_held_out=True)

    def _checked_ids(
        self, source: Source, tokenizer: Tokenizer, advance: Advance, is_held_out: bool = False
    ) -> Iterator[np.ndarray]:
        """JAX does not fail on an id outside its table, so every one is checked here."""
        ids = read_ids(source.path, self.settings.token_bits)
        cut = ids.size - int(ids.size * self._spread.share) if self._spread else ids.size
        first, stop = (cut, ids.size) if is_held_out else (0, cut)
        for start in range(first, stop, _BLOCK_IDS):
            block = ids.flat[start : min(start + _BLOCK_IDS, stop)]
            outside = np.flatnonzero((block < 0) | (block >= tokenizer.vocabulary_size))
            if len(outside):
                wider = f"Name the --tokenizer that made the file, or use --tokenizer ids:{int(ids.max()) + 1}."
                raise UserError(
                    f"{source.path} has id {block[outside[0]]} at position {start + outside[0]:,}, but the "
                    f"{tokenizer.name} tokenizer's ids run from 0 to {tokenizer.vocabulary_size - 1}. "
                    + ("Remove the negative ids." if block[outside[0]] < 0 else wider)
                )
            yield block
            advance(source.size * len(block) // ids.size)
        # Ids that fit a byte may still be a character vocabulary's. As bytes, those are full of control codes.
        is_text = preview(ids.flat[:HEAD_BYTES].astype(np.uint8).tobytes(), "utf-8") is not None
        if isinstance(tokenizer, ByteTokenizer) and not is_text and self.settings.strict:
            raise UserError(
                f"{source.path} holds ids that are not the bytes of a text, which is how the {tokenizer.name} "
                f"tokenizer would read them. Name the --tokenizer that made them, or ids:{int(ids.max()) + 1} or more. "
                "For nanoGPT's characters, give --data the original text with --tokenizer char."
            )

    def _training(self, sources: list[Source], advance: Advance) -> Iterator[Document]:
        """Their documents, less what a spread split holds out."""
        if self._spread:
            return self._spread.training((it, self._read(it, advance)) for it in sources)
        return self._whole(sources, advance)

    def _whole(self, sources: list[Source], advance: Advance) -> Iterator[Document]:
        return itertools.chain.from_iterable(self._read(it, advance) for it in sources)

    def _read(self, source: Source, advance: Advance) -> Iterator[Document]:
        listener = Listener(advance, partial(self._warn, source=source))
        for pieces in map(iter, source.documents(self.settings, listener)):
            if first := next(pieces, ""):
                self._documents += 1
                yield itertools.chain([first], pieces)

    def _warn(self, message: str, source: Source | None = None) -> None:
        self.warnings.setdefault(message, []).extend([source.digest] if source else [])


def learn(builders: Sequence[Builder], shares: Sequence[float]) -> Tokenizer:
    """The tokenizer that the settings name, from the text of all of `builders`."""
    settings, reporter = builders[0].settings, builders[0].reporter
    for source in (source for it in builders for source in it.train + it.validation):
        if source.kind == "ids":
            raise UserError(
                f"{source.path} holds ids, but the {settings.tokenizer} tokenizer is made from "
                "text (meta.pkl is never loaded). Give --data the original text, which gives nanoGPT's "
                "ids with char, or use --tokenizer ids:N for a vocabulary of N."
            )
    if settings.tokenizer == "char":  # validation text counts too, or it could not be encoded
        return with_tokens(
            CharacterTokenizer.learn(text for it in builders for text in it.texts()), settings.add_tokens
        )
    size = bpe_size(settings.tokenizer)
    sample = [
        text for it, share in zip(builders, shares, strict=True) for text in it.sample(share * subword.SAMPLE_BYTES)
    ]
    if settings.special_tokens == "tokens":
        sample = [text for piece in sample for text in piece.split(subword.END_OF_TEXT)]
    with (
        reporter.task(f"Learning {size:,} tokens", None),
        heap.untuned(partial(subword.SubwordTokenizer.learn, size)) as run,
    ):
        return with_tokens(run(sample), settings.add_tokens)


def _encoded(documents: Iterable[Document], encoder: Encoder) -> Iterator[np.ndarray]:
    tokenizer = encoder.tokenizer
    lacks_newline = isinstance(tokenizer, CharacterTokenizer) and tokenizer.newline is None
    pieces = _pieces(documents, "" if tokenizer.end_of_text is not None or lacks_newline else "\n")
    return encoder.encode(pieces if tokenizer.chat_template else map(_not_a_conversation, pieces))


def _not_a_conversation(piece: str) -> str:
    if isinstance(piece, Conversation):
        raise UserError(
            f"{piece.place} is a conversation, and the tokenizer has no chat template to write it with. Start from a "
            "model that chats, or read it as plain text with --set data.conversations=transcript."
        )
    return piece


def _pieces(documents: Iterable[Document], between: str) -> Iterator[str]:
    """The text, with an empty piece after each document, and `between` between two if it is not there."""
    owed = ""
    for document in documents:
        piece = ""
        for piece in document:
            yield piece if isinstance(piece, Conversation) else owed + piece
            owed = ""
        if piece:
            owed = "" if piece.endswith(between) else between
            yield ""


def _size(sources: list[Source]) -> int:
    return sum(source.size for source in sources)
