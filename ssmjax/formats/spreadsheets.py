"""CSV and TSV files, as spreadsheets save them and as data sets are published."""

import csv
import io
import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ssmjax.errors import UserError
from ssmjax.formats.streams import Listener
from ssmjax.formats.text import decode_file

# The first occurs in no text. It reads a single column, in which a spreadsheet need not quote the other three.
_DELIMITERS = "\x1f,;\t|"
_ROWS_SURVEYED = 100


class _Layout(NamedTuple):
    """The order of the fields is that in which two readings of a file are compared."""

    columns_found: int  # of those that are wanted
    has_columns: bool
    regular: float  # the share of the rows below the header that fit it
    rank: tuple[int, int, int]  # fewer titles, then more columns, then the likelier delimiter
    delimiter: str
    titles: int  # rows above the header
    header: list[str]


def read_rows(
    path: Path, encoding: str, listener: Listener, wanted: Collection[str], most_characters: int
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row by the names in its header, with its line. With numbers for `wanted`, a file needs no header."""
    csv.field_size_limit(max(csv.field_size_limit(), most_characters))

    def lines(listener: Listener) -> Iterator[str]:
        return _lines(path, decode_file(path, encoding, listener), most_characters)

    start = list(itertools.islice(lines(Listener()), 20 * _ROWS_SURVEYED))
    layout = max(_layout(start, delimiter, wanted) for delimiter in _DELIMITERS)
    is_quoted = layout.delimiter != "\t" or _is_quoted(lines(Listener()), layout)
    is_spaced = all(cell.startswith(" ") for cell in layout.header[1:] or [""])  # typed by hand, as in `id, text`
    rows = _rows(path, lines(listener), layout.delimiter, is_quoted, is_spaced)
    names, header = _names(layout.header, wanted), [it.strip() for it in layout.header]
    if is_numbered := wanted and not layout.columns_found and all(it.isdecimal() for it in wanted):
        names = [str(number + 1) for number in range(len(layout.header))]
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    for line, row in itertools.islice(rows, layout.titles + (not is_numbered), None):
        if any(cell.strip() for cell in row[len(names) :]):
            raise UserError(
                f"{path}, line {line}: {len(row)} cells, under a header of {len(names)}. Put quotes round a cell that "
                f"holds {layout.delimiter!r}, or read the file as plain text with --set data.format=text."
            )
        if (
            is_numbered or len(names) == 1 or [it.strip() for it in row] != header
        ):  # files that were joined repeat their header
            yield line, dict(zip(names, row + [""] * len(names), strict=False))


def _layout(lines: list[str], delimiter: str, wanted: Collection[str]) -> _Layout:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += itertools.islice(filter(_is_data, csv.reader(lines, delimiter=delimiter)), _ROWS_SURVEYED)
    rows = rows or [[]]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    # Titles fill fewer cells than the header. Below a row as full as itself, a row is data, whatever it says.
    found = [
        len(set(wanted) & set(_names(row, wanted))) * (max(filled[:number], default=0) < max(2, filled[number]))
        for number, row in enumerate(rows[:20])
    ]
    if max(found) and not all(it.isdecimal() for it in wanted):
        titles = found.index(max(found))
    else:  # a title fills one cell, and a header more
        titles, found = next((number for number, count in enumerate(filled[:20]) if count > 1), 0), [0]
    header, below = rows[titles], rows[titles + 1 :]
    regular = sum(len(row) == len(header) for row in below) / len(below) if below else not titles
    has_columns = len(header) > 1 and regular >= 0.5
    rank = -titles, len(header), -_DELIMITERS.index(delimiter)
    return _Layout(max(found), has_columns, regular, rank, delimiter, titles, header)


def _names(header: list[str], wanted: Collection[str]) -> list[str]:
    """A wanted name may be written with other capitals, unless another column has it exactly."""
    names = [cell.strip() for cell in header]
    spellings = {name.casefold(): name for name in wanted if name not in names}
    return [spellings.get(name.casefold(), name) for name in names]


def _is_data(row: list[str]) -> bool:
    """Not an empty row, nor Excel's line that names the delimiter."""
    return any(cell.strip() for cell in row) and not (row[0].startswith("sep=") and len("".join(row)) <= 5)


def _is_quoted(lines: Iterable[str], layout: _Layout) -> bool:
    """Many published TSV files use no quoting, and have cells that start with a quotation.

    Two such cells can pass for the ends of one. That shows where quotes would join lines that are all whole rows.
    """
    tabs = len(layout.header) - 1
    for_reader, as_written = itertools.tee(lines)
    reader = csv.reader(for_reader, delimiter="\t", strict=True)
    lines_read, joins_lines, all_are_rows = 0, False, tabs > 0
    try:
        for number, _ in enumerate(reader):
            own = list(itertools.islice(as_written, reader.line_num - lines_read))
            lines_read = reader.line_num
            joins_lines |= len(own) > 1
            if number >= layout.titles and "".join(own).strip():
                all_are_rows &= all(line.count("\t") == tabs for line in own)
                all_are_rows &= not any(line.startswith("\t") for line in own[1:])  # as indented code does
    except csv.Error:
        return False
    return not (joins_lines and all_are_rows)


def _rows(
    path: Path, lines: Iterable[str], delimiter: str, is_quoted: bool, is_spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": is_spaced}
    reader, line = csv.reader(lines, strict=True, **dialect), 1
    try:
        for row in reader:
            if _is_data(row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}: not valid CSV ({error}). Check that it is whole, and write a quote in a cell as "".'
        ) from None


def _lines(path: Path, texts: Iterable[str], most_characters: int) -> Iterator[str]:
    rest = ""
    for text in texts:
        *whole, rest = io.StringIO(rest + text.replace("\ufeff", ""), newline="").readlines() or [""]
        if len(rest) > most_characters:
            raise UserError(f"{path} has a line of over {most_characters:,} characters. Save it as a text file.")
        yield from whole
    yield rest.rstrip("\x1a")
