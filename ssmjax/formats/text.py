"""Text, read as a stream and brought to one normal form."""

import codecs
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from ssmjax.errors import UserError
from ssmjax.formats.streams import Listener, read_blocks

PIECE_CHARACTERS = 1 << 16
HEAD_BYTES = 1 << 13

_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # not those that terminals and old editors leave in text
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_BLANK_LINES = re.compile(r"\A[ \t\n]*(\n|\Z)")
_MOST_PADDING = 256  # spaces beside a separator
_WORD_BREAKS = (re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S(?=\s)"))


def normalise(text: str) -> str:
    """LF line ends, composed accents (NFC), no byte-order marks, and U+FFFD for half a surrogate pair."""
    if not text.isascii():
        try:
            text.encode()  # finds a surrogate six times as fast as the pattern does
        except UnicodeEncodeError:
            text = _SURROGATE.sub("\ufffd", text)
        text = unicodedata.normalize("NFC", text.replace("\ufeff", ""))
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def preview(head: bytes, encoding: str) -> str | None:
    """A rough reading of a file's first bytes, or None if they are not text."""
    text = head.decode(_encoding_of(head, encoding), errors="replace").lstrip("\ufeff")
    return None if len(_CONTROL.findall(text)) > 1 + len(text) / 50 else text


def decode_file(path: Path, encoding: str, listener: Listener) -> Iterator[str]:
    """The file's characters, not yet normalised."""
    blocks = read_blocks(path, listener)
    first = next(blocks, b"")
    name = _encoding_of(first, encoding)
    if name in ("utf-16", "utf-32") and not any(map(first.startswith, _MARKS)):
        raise UserError(f"{path} has no byte-order mark. Name the order, as in --set data.encoding={name}-le.")
    decoder = codecs.getincrementaldecoder(name)()
    end = 0
    try:
        for block in itertools.chain([first], blocks, [b""]):
            end += len(block)
            yield decoder.decode(block, final=not block)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not {name} throughout: see byte 0x{error.object[error.start]:02x} at offset "
            f"{end - len(error.object) + error.start:,}. Repair it, or name its encoding, as in "
            "--set data.encoding=cp1252."
        ) from None


def _encoding_of(head: bytes, named: str) -> str:
    """By a byte-order mark, else by the user, else UTF-8."""
    if marked := next((name for marks, name in _MARKS.items() if head.startswith(marks)), None):
        return marked
    if named == "auto":
        return "utf-8"
    try:
        "a".encode(named, errors="replace")  # unlike a lookup, this refuses codecs that are not for text
    except (LookupError, ValueError):
        raise UserError(f"Unknown encoding {named!r}. Try --set data.encoding=cp1252 or utf-8.") from None
    return codecs.lookup(named).name


def read_text(path: Path, encoding: str, listener: Listener) -> Iterator[str]:
    return cut_into_pieces(_normalised(decode_file(path, encoding, listener)))


def read_documents(path: Path, encoding: str, separator: str, listener: Listener) -> Iterator[Iterator[str]]:
    return cut_into_documents(_normalised(decode_file(path, encoding, listener)), separator)


def _normalised(texts: Iterable[str]) -> Iterator[str]:
    """Hold back each text's last character, since an accent or the LF of a CRLF may follow it."""
    held = ""
    for text in texts:
        text = held + text
        cut = max(len(text) - 1, 0)
        while cut > max(len(text) - 64, 0) and _may_join(text[cut - 1], text[cut]):
            cut -= 1
        held = text[cut:]
        yield normalise(text[:cut])
    yield normalise(held)


def _may_join(before: str, character: str) -> bool:
    korean_vowel_or_final = "\u1161" <= character <= "\u11c2"
    if before in "\r\ufeff" or character == "\ufeff":
        return True
    return korean_vowel_or_final or unicodedata.category(character).startswith("M")


def cut_into_documents(texts: Iterable[str], separator: str) -> Iterator[Iterator[str]]:
    """The pieces of each document. A line that holds only `separator` ends one, and is no part of any."""
    parts = _separated(texts, separator) if separator else texts
    for is_text, group in itertools.groupby(parts, lambda part: part is not None):
        if is_text:
            yield cut_into_pieces(filter(None, group))


def _separated(texts: Iterable[str], separator: str) -> Iterator[str | None]:
    """The text, with None in place of each separator's line and the empty lines after it."""
    ending = re.compile(rf"{re.escape(separator)}[ \t]*$", re.MULTILINE)
    held = ""  # a last line that may yet turn out to be a separator's
    starts_line = True
    follows_separator = False
    for more in itertools.chain(texts, [None]):
        text = held + (more or "")
        end = text.rfind("\n") + 1
        if more is None or len(text) - end > len(separator) + _MOST_PADDING:
            end = len(text)
        text, held = text[:end], text[end:]
        done = 0
        spans = []
        for match in ending.finditer(text) if separator in text else ():
            line = text.rfind("\n", 0, match.start()) + 1
            if (line or starts_line) and not text[line : match.start()].strip(" \t"):
                spans.append((done, line))
                done = match.end()
        for number, (start, stop) in enumerate([*spans, (done, end)]):
            if number:
                follows_separator = True
                yield None
            part = text[start:stop]
            if part := _BLANK_LINES.sub("", part, count=1) if follows_separator else part:
                follows_separator = False
                yield part
        starts_line = text.endswith("\n") if text else starts_line


def cut_into_pieces(texts: Iterable[str]) -> Iterator[str]:
    """Bounded pieces that end between words where possible, so that tokenizers see whole words.

    The cuts depend on the joined text alone, and so not on how its file was encoded.
    """
    rest = ""
    for text in texts:
        rest += text
        start = 0
        while len(rest) - start > PIECE_CHARACTERS:
            limit = start + PIECE_CHARACTERS
            matches = (pattern.match(rest, limit - PIECE_CHARACTERS // 8, limit) for pattern in _WORD_BREAKS)
            cut = next((match.end() for match in matches if match), limit)
            yield rest[start:cut]
            start = cut
        rest = rest[start:]
    if rest:
        yield rest
