"""Text in any ordinary encoding, read as a stream and brought to one normal form."""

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

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {name: "\ufeff".encode(name) for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")}
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # not those that terminals and old editors leave in text
_SURROGATE = re.compile("[\ud800-\udfff]")
_WESTERN_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_HIGH_RUN = re.compile(rb"([\x80-\xff])(?!\1)[\x80-\xff]{3,}")
_WORD_BREAKS = (re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S(?=\s)"))


def normalise(text: str) -> str:
    """LF line ends, composed accents (NFC), no byte-order marks, and U+FFFD for half a surrogate pair."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", text.replace("\ufeff", "")))
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def evident_encoding(head: bytes, encoding: str) -> str | None:
    """The encoding that a byte-order mark, the user or the pattern of zero bytes gives, in that order."""
    for name, mark in _MARKS.items():
        if head.startswith(mark):
            return name
    if encoding != "auto":
        try:
            "a".encode(encoding, errors="replace")  # unlike a lookup, this refuses codecs that are not for text
        except (LookupError, ValueError):
            raise UserError(f"Unknown encoding {encoding!r}. Try --set data.encoding=cp1252 or utf-8.") from None
        name = codecs.lookup(encoding).name
        if name not in ("utf-16", "utf-32"):
            return name
        return f"{name}-be" if head.startswith(b"\0") else f"{name}-le"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > 3 + len(head) / 32 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def preview(head: bytes, encoding: str) -> str | None:
    """A rough reading of a file's first bytes, or None if they are not text."""
    text = head.decode(evident_encoding(head, encoding) or "utf-8", errors="replace").lstrip("\ufeff")
    return None if len(_CONTROL.findall(text)) > 1 + len(text) / 50 else text


def decode_file(path: Path, encoding: str, listener: Listener) -> Iterator[str]:
    """The file's characters, not yet normalised. With nothing to go by: UTF-8, or else Windows-1252."""
    blocks = read_blocks(path, listener)
    first = next(blocks, b"")
    evident = evident_encoding(first[:HEAD_BYTES], encoding)
    name = evident or "utf-8"
    decoder = codecs.getincrementaldecoder(name)()
    undecided = evident is None  # while all is ASCII, both readings agree
    end = 0
    for block in itertools.chain([first], blocks, [b""]):
        end += len(block)
        try:
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                if not undecided or not error.object[: error.start].isascii():
                    raise
                listener.warn("not UTF-8, so read as Windows-1252. If that is wrong, add --set data.encoding=NAME.")
                name, block = "cp1252", error.object
                decoder = codecs.getincrementaldecoder(name)()
                text = decoder.decode(block)
            if name == "cp1252" and evident is None:
                _check_western(block)
        except UnicodeDecodeError as error:
            expected = evident or "UTF-8 or Windows-1252 throughout"
            raise UserError(
                f"{path} is not {expected}: see byte 0x{error.object[error.start]:02x} at offset "
                f"{end - len(error.object) + error.start:,}. Repair it, or name its encoding, as in "
                "--set data.encoding=cp1252."
            ) from None
        undecided = undecided and text.isascii()
        yield text


def _check_western(block: bytes) -> None:
    """Almost any bytes decode as Windows-1252, so look for stray UTF-8 and for the words of other scripts."""
    runs = list(_HIGH_RUN.finditer(block))
    high_bytes = len(block) - len(block.decode("ascii", errors="ignore"))
    foreign = runs[0] if sum(len(run[0]) for run in runs) > high_bytes / 4 else None
    if found := _WESTERN_UTF8.search(block) or foreign:
        raise UnicodeDecodeError("cp1252", block, found.start(), found.end(), "implausible")


def read_text(path: Path, encoding: str, listener: Listener) -> Iterator[str]:
    return cut_into_pieces(_normalised(decode_file(path, encoding, listener)))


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
