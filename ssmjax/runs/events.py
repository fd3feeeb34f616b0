"""TensorBoard's event file, with one record a training step.

The libraries that write these cannot cut a file back on resume, and cost more a step than a small model
does. Scalars need only the few protocol-buffer fields written here.
"""

import functools
import struct
import time
from pathlib import Path

import google_crc32c

_FRAME_BYTES = 16  # a length and two checksums around each record


class EventFile:
    """Opened for appending after its first `keep` steps."""

    def __init__(self, folder: Path, keep: int) -> None:
        folder.mkdir(exist_ok=True)
        # A new name makes a running TensorBoard read the shortened file again.
        path = folder / f"events.out.tfevents.{time.time_ns()}"
        for earlier in sorted(folder.glob("events.out.tfevents.*")):
            earlier.replace(path)
        self.file = path.open("a+b")
        size, end = path.stat().st_size, 0
        for _ in range(keep + 1):  # the first record holds the format's version
            self.file.seek(end)
            following = end + _FRAME_BYTES + int.from_bytes(self.file.read(8), "little")
            if following > size:
                break
            end = following
        self.file.truncate(end)
        self.file.seek(end)
        if end == 0:
            self._record(_field(3, b"brain.Event:2"))

    def write(self, step: int, scalars: dict[str, float]) -> None:
        summary = b"".join(_scalar_prefix(tag) + _float32(value) for tag, value in scalars.items())
        self._record(b"\x10" + _varint(step) + _field(5, summary))

    def _record(self, fields: bytes) -> None:
        event = struct.pack("<Bd", 0x09, time.time()) + fields
        length = struct.pack("<Q", len(event))
        self.file.write(length + _checksum(length) + event + _checksum(event))


@functools.cache
def _scalar_prefix(tag: str) -> bytes:
    """A `Summary.Value` up to the four bytes of its number."""
    return _field(1, _field(1, tag.encode()) + b"\x15" + bytes(4))[:-4]


def _float32(value: float) -> bytes:
    return struct.pack("<f", value * float("inf") if abs(value) > 3.4e38 else value)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
