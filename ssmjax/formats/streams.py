"""A file as blocks of bytes, decompressed when its first bytes say that it is compressed."""

import importlib
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ssmjax.errors import UserError

BLOCK_BYTES = 1 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_COMPRESSIONS = {"gzip": rb"\x1f\x8b\x08", "bz2": rb"BZh[1-9]1AY&SY", "lzma": rb"\xfd7zXZ\x00"}


@dataclass(frozen=True)
class Listener:
    """Hears how many more bytes of a file were read, and what had to be assumed about it."""

    advance: Callable[[int], None] = lambda amount: None
    warn: Callable[[str], None] = lambda message: None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read or decompress `path` as a fault in the input."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {cause}. Check that it is readable and whole.") from error


def read_blocks(path: Path, listener: Listener, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    with reading(path), path.open("rb") as file:
        head = file.peek(10)
        module = next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, head)), None)
        stream = importlib.import_module(module).open(file) if module else file
        position = 0
        while block := stream.read(size):
            listener.advance(file.tell() - position)
            position = file.tell()
            yield block
