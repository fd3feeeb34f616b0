"""The records of a JSON, CSV, Parquet or Arrow file, which is never loaded whole."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ssmjax.errors import UserError
from ssmjax.formats import spreadsheets
from ssmjax.formats.conversations import TypedRow
from ssmjax.formats.streams import Listener
from ssmjax.formats.text import decode_file
from ssmjax.settings.schema import DataSettings

RECORD_CHARACTERS = 1 << 26

Record = dict[str, Any]

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff\x1a]*")


class Place(NamedTuple):
    path: Path
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


def read_records(
    path: Path, kind: str, settings: DataSettings, listener: Listener, wanted: Collection[str] = ()
) -> Iterator[tuple[Place, Record]]:
    """`wanted` names the fields that will be used, if that is known. A table may then leave out the others."""
    if kind in ("parquet", "arrow"):
        for row, record in enumerate(_arrow_rows(path, kind, wanted, listener), 1):
            yield Place(path, "row", row), TypedRow(record)
        return
    if kind == "csv":
        values = spreadsheets.read_rows(path, settings.encoding, listener, wanted, RECORD_CHARACTERS)
    else:
        values = _json_values(path, decode_file(path, settings.encoding, listener))
    for line, value in values:
        place = Place(path, "line", line)
        if not isinstance(value, dict):
            example = next(iter(wanted), "name")
            raise UserError(f'{place}: expected an object such as {{"{example}": "..."}}. Fix or remove it.')
        yield place, value


def _json_values(path: Path, texts: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each value with the line on which it starts.

    A line of JSON Lines is one msgspec call. msgspec cannot stream an array or indented objects, and refuses the NaN
    and half surrogate pairs that Python writes, so the standard library reads those.
    """
    decoder = json.JSONDecoder()
    buffer, position, counted, line, arrays, exhausted = "", 0, 0, 1, 0, False
    while True:
        if gap := _BETWEEN_RECORDS.match(buffer, position):
            position, arrays = gap.end(), arrays + gap[0].count("[") - gap[0].count("]")
        line += buffer.count("\n", counted, position)
        counted = position
        if exhausted and position == len(buffer):
            if arrays > 0:
                raise UserError(f"{path} ends before its array does, so it was cut off. Fetch or write it again.")
            return
        if not arrays and (end := buffer.find("\n", position)) > 0:
            with suppress(ValueError, RecursionError, msgspec.DecodeError):
                value, position = msgspec.json.decode(buffer[position:end]), end
            if position == end:
                yield line, value
                continue
        try:
            value, position = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so only a fault on the buffer's last line can be cured by reading on.
            if exhausted or buffer.find("\n", error.pos) >= 0:
                fault = error.msg.removesuffix(" at").removesuffix(" starting")
                raise UserError(f"{path}, line {line}: not valid JSON ({fault}). Fix or remove it.") from None
            if len(buffer) - position > RECORD_CHARACTERS:
                raise UserError(
                    f"{path}, line {line}: no record ends within {RECORD_CHARACTERS:,} characters. "
                    "Split it, or save it as a text file."
                ) from None
            text = next(texts, None)
            buffer, position, counted, exhausted = buffer[position:] + (text or ""), 0, 0, text is None
        except (RecursionError, ValueError):
            raise UserError(f"{path}, line {line}: too deeply nested, or a number too long. Remove it.") from None
        else:
            yield line, value


def _arrow_rows(path: Path, kind: str, wanted: Collection[str], listener: Listener) -> Iterator[Record]:
    try:
        import pyarrow
    except ImportError:
        raise UserError(f"Reading {path} needs pyarrow. Run: pip install 'ssmjax[parquet]'") from None
    try:
        size, done = path.stat().st_size, 0
        with pyarrow.OSFile(str(path)) as file:
            for batch, share in (_parquet_batches if kind == "parquet" else _arrow_batches)(file, wanted):
                listener.advance(more := int(share * size) - done)
                done += more
                table = _without_nanoseconds(batch)
                for start in range(0, len(table), 256):
                    yield from table.slice(start, 256).to_pylist()
        listener.advance(size - done)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"Cannot read {path} as {kind.title()}: {cause}. Check that it is whole.") from error
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"{path} has a value that Python cannot hold ({error}). Save the table without that column."
        ) from error


def _without_nanoseconds(batch: Any) -> Any:
    """Only pandas has a type for them, and a file must read alike on every machine."""
    import pyarrow

    kinds = map(_in_microseconds, batch.schema.types)
    columns = [
        it if it.type == kind else it.cast(kind, safe=False) for it, kind in zip(batch.columns, kinds, strict=True)
    ]
    return pyarrow.RecordBatch.from_arrays(columns, names=batch.schema.names) if columns else batch


def _in_microseconds(kind: Any) -> Any:
    """An Arrow type, with no nanoseconds at any depth: each turn of a conversation may have a time of its own."""
    import pyarrow

    if getattr(kind, "unit", None) == "ns":
        if pyarrow.types.is_timestamp(kind):
            return pyarrow.timestamp("us", kind.tz)
        return pyarrow.duration("us") if pyarrow.types.is_duration(kind) else pyarrow.time64("us")
    fields = [kind.field(number) for number in range(kind.num_fields)]
    changed = [it.with_type(_in_microseconds(it.type)) for it in fields]
    if changed == fields:
        return kind
    if pyarrow.types.is_map(kind):
        return pyarrow.map_(*changed[0].type)
    return pyarrow.struct(changed) if pyarrow.types.is_struct(kind) else pyarrow.large_list(changed[0])


def _parquet_batches(file: Any, wanted: Collection[str]) -> Iterator[tuple[Any, float]]:
    """Each with the share of the file that has been read."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    rows = 0
    for batch in table.iter_batches(batch_size=256, columns=_columns(table.schema_arrow.names, wanted)):
        yield batch, (rows := rows + len(batch)) / max(1, table.metadata.num_rows)


def _arrow_batches(file: Any, wanted: Collection[str]) -> Iterator[tuple[Any, float]]:
    """Hugging Face's `save_to_disk` writes Arrow's stream format, and Feather is its file format."""
    import pyarrow.ipc

    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = pyarrow.ipc.open_file(file) if is_file else pyarrow.ipc.open_stream(file)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    for number, batch in enumerate(batches, 1):
        share = number / reader.num_record_batches if is_file else file.tell() / file.size()
        yield batch.select(_columns(reader.schema.names, wanted)), share


def _columns(present: list[str], wanted: Collection[str]) -> list[str]:
    """All of them if one is missing, so that the error can list them."""
    outer = [name if name in present else name.partition(".")[0] for name in wanted]
    return list(dict.fromkeys(outer)) if outer and set(outer) <= set(present) else present
