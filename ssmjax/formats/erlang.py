"""Erlang's external term format, as `:erlang.term_to_binary` writes it. Decoding only reads data.

Atoms are `str` (`nil` and `true` included), binaries are views of the input, and maps are `dict`.
Numbers, tuples and lists are themselves. Everything else is a `Placeholder`.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ssmjax.errors import UserError

MAX_DEPTH = 100
# A term of one byte can cost a hundred as a Python object. A binary of any length is one term.
MAX_TERMS = 1_000_000
# zlib can expand a thousandfold. Weights hardly compress, and 64-bit token ids about tenfold.
FREE_EXPANSION_BYTES = 64 * 2**20
MAX_EXPANSION_RATIO = 100

VERSION = b"\x83"
COMPRESSED = VERSION + b"P"


class Tag(IntEnum):
    FLOAT = 70
    BITSTRING = 77
    REFERENCE = 90
    SMALL_INTEGER = 97
    INTEGER = 98
    TEXT_FLOAT = 99
    LATIN1_ATOM = 100
    SMALL_TUPLE = 104
    TUPLE = 105
    EMPTY_LIST = 106
    BYTE_LIST = 107
    LIST = 108
    BINARY = 109
    SMALL_BIGNUM = 110
    BIGNUM = 111
    CLOSURE = 112
    NAMED_FUN = 113
    OLD_REFERENCE = 114
    SMALL_LATIN1_ATOM = 115
    MAP = 116
    ATOM = 118
    SMALL_ATOM = 119


# Pids, ports and the oldest references are a node's name and then this many bytes.
_HANDLES = {
    88: ("pid", 12),
    103: ("pid", 9),
    89: ("port", 8),
    102: ("port", 5),
    120: ("port", 12),
    101: ("reference", 5),
}


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for a term that is stepped over, such as a fun, a pid or a reference."""

    kind: str


def damaged(cause: str) -> UserError:
    return UserError(f"The file is damaged: {cause}. Copy or save it again.")


def truncated() -> UserError:
    return UserError("The file is truncated: it ends before its data does. Copy or save it again.")


def decode(content: bytes | memoryview) -> Any:
    """The term at the start of `content`. Like Erlang, this ignores any bytes after it."""
    reader = _Reader(memoryview(content))
    if reader.take(1) != VERSION:
        raise UserError("This is not an Erlang term. Expected a file written with :erlang.term_to_binary.")
    if content[:2] == COMPRESSED:
        reader.take(1)
        size = reader.unsigned(4)
        reader = _Reader(_decompress(reader.content[reader.position :], size))
    return reader.term(depth=0)


def _decompress(stream: memoryview, size: int) -> memoryview:
    limit = FREE_EXPANSION_BYTES + MAX_EXPANSION_RATIO * len(stream)
    if size > limit:
        raise UserError(
            f"The file would decompress to {size:,} bytes, and the limit for its size is {limit:,}. "
            "Save it without :compressed."
        )
    # Small pieces keep one copy in memory, and stop a stream soon after it outgrows its stated size.
    inflater, output, piece = zlib.decompressobj(), bytearray(), 2**14
    for start in range(0, len(stream), piece):
        try:
            output += inflater.decompress(stream[start : start + piece])
        except zlib.error:
            raise damaged("its compressed data is invalid") from None
        if len(output) > size:
            raise damaged("it decompresses to more than its stated size")
        if inflater.eof:
            return memoryview(output).toreadonly()
    raise truncated()


@dataclass
class _Reader:
    content: memoryview
    position: int = 0
    terms_seen: int = 0

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if not start <= self.position <= len(self.content):
            raise truncated()
        return self.content[start : self.position]

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def admit(self, count: int) -> int:
        """Charge for a container's terms before building any of them."""
        if count > len(self.content) - self.position:
            raise truncated()
        self.terms_seen += count
        if self.terms_seen > MAX_TERMS:
            raise UserError(
                f"The file holds more than {MAX_TERMS:,} separate values, which is the limit. "
                "Save long lists as tensors, or leave them out."
            )
        return count

    def terms(self, count: int, depth: int) -> list[Any]:
        if depth >= MAX_DEPTH:
            raise UserError(f"The file nests deeper than {MAX_DEPTH} levels. Save the tensors on their own.")
        return [self.term(depth + 1) for _ in range(self.admit(count))]

    def term(self, depth: int) -> Any:
        match tag := self.unsigned(1):
            case Tag.SMALL_INTEGER:
                return self.unsigned(1)
            case Tag.INTEGER:
                return int.from_bytes(self.take(4), signed=True)
            case Tag.SMALL_BIGNUM | Tag.BIGNUM:
                size = self.unsigned(4 if tag == Tag.BIGNUM else 1)
                sign = -1 if self.unsigned(1) else 1
                return sign * int.from_bytes(self.take(size), "little")
            case Tag.FLOAT:
                return struct.unpack(">d", self.take(8))[0]
            case Tag.TEXT_FLOAT:
                try:
                    return float(bytes(self.take(31)).partition(b"\0")[0])
                except ValueError:
                    raise damaged("it holds an invalid float") from None
            case Tag.SMALL_ATOM | Tag.ATOM:
                return str(self.take(self.unsigned(2 if tag == Tag.ATOM else 1)), "utf-8", "replace")
            case Tag.SMALL_LATIN1_ATOM | Tag.LATIN1_ATOM:
                return str(self.take(self.unsigned(2 if tag == Tag.LATIN1_ATOM else 1)), "latin-1")
            case Tag.BINARY:
                return self.take(self.unsigned(4))
            case Tag.BITSTRING:
                # Dropping the count of bits in the last byte leaves the bits padded to whole bytes.
                return self.take(self.unsigned(4) + 1)[1:]
            case Tag.SMALL_TUPLE | Tag.TUPLE:
                return tuple(self.terms(self.unsigned(4 if tag == Tag.TUPLE else 1), depth))
            case Tag.EMPTY_LIST:
                return []
            case Tag.BYTE_LIST:
                return list(self.take(self.admit(self.unsigned(2))))
            case Tag.LIST:
                *items, tail = self.terms(self.unsigned(4) + 1, depth)
                return items if tail == [] else Placeholder("improper list")
            case Tag.MAP:
                items = self.terms(2 * self.unsigned(4), depth)
                return dict(zip(map(_key, items[::2]), items[1::2], strict=True))
            case _:
                return Placeholder(self.skip(tag, depth))

    def skip(self, tag: int, depth: int) -> str:
        """Step over a term that only a running Erlang could use, and name its kind."""
        match tag:
            case Tag.CLOSURE:
                kind, terms, size = "fun", 0, self.unsigned(4) - 4
            case Tag.NAMED_FUN:
                kind, terms, size = "fun", 3, 0
            case Tag.REFERENCE | Tag.OLD_REFERENCE:
                kind, terms, size = "reference", 1, 4 * self.unsigned(2) + (4 if tag == Tag.REFERENCE else 1)
            case _ if tag in _HANDLES:
                (kind, size), terms = _HANDLES[tag], 1
            case _:
                raise damaged(f"it holds a term with the unknown tag {tag}")
        self.terms(terms, depth)
        self.take(size)
        return kind


def _key(term: Any) -> str | bytes | Placeholder:
    """Only names stay keys: lists have no hash, and numbers can be chosen so that their hashes collide."""
    if isinstance(term, memoryview):
        return bytes(term)
    return term if isinstance(term, str) else Placeholder("key")


def encode(term: Any) -> bytes:
    """The bytes from which `:erlang.binary_to_term` builds `term`."""
    return b"".join([VERSION, *_pieces(term)])


def _pieces(term: Any) -> Iterator[bytes | memoryview]:
    match term:
        case int() if -(2**31) <= term < 2**31:
            yield struct.pack(">Bi", Tag.INTEGER, term)
        case int():
            digits = abs(term).to_bytes((term.bit_length() + 7) // 8, "little")
            yield struct.pack(">BI?", Tag.BIGNUM, len(digits), term < 0) + digits
        case float():
            yield struct.pack(">Bd", Tag.FLOAT, term)
        case str():
            name = term.encode()
            yield struct.pack(">BH", Tag.ATOM, len(name)) + name
        case bytes() | memoryview():
            yield struct.pack(">BI", Tag.BINARY, memoryview(term).nbytes)
            yield term
        case tuple():
            yield from _container(Tag.TUPLE, len(term), list(term))
        case list() if not term:
            yield bytes([Tag.EMPTY_LIST])
        case list():
            yield from _container(Tag.LIST, len(term), [*term, []])
        case dict():
            yield from _container(Tag.MAP, len(term), [item for pair in term.items() for item in pair])
        case _:
            raise TypeError(f"A {type(term).__name__} has no Erlang form.")


def _container(tag: Tag, length: int, items: list[Any]) -> Iterator[bytes | memoryview]:
    yield struct.pack(">BI", tag, length)
    for item in items:
        yield from _pieces(item)
