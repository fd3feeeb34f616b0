"""From the paths, folders and globs that a user names to the files behind them, each of a known kind."""

import glob
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from ssmjax.errors import UserError, blaming
from ssmjax.files import RUN_LOCK
from ssmjax.formats import splits, text, token_files
from ssmjax.formats.conversations import Conversation, with_roles
from ssmjax.formats.fields import Fields
from ssmjax.formats.records import Place, Record, read_records
from ssmjax.formats.streams import COMPRESSED_SUFFIXES, Listener, read_blocks, reading
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import DataSettings

Kind = Literal["text", "json", "csv", "parquet", "arrow", "ids"]
Purpose = Literal["training", "validation", "scoring"]

_CSV_SUFFIXES = (".csv", ".tsv", ".tab")
_ARROW = rb"ARROW1\x00\x00|\xff{4}"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_FORMATS = {
    rb"%PDF-": "a PDF. Save its text as a .txt file",
    rb"\{\\rtf": "rich text. Save it as plain text",
    rb"PK\x03\x04": "a zip archive or an office document. Unpack it, or save it as plain text or CSV",
    rb"(?s).{257}ustar[ \x00]": "a tar archive. Unpack it and name the folder",
    rb"\x80[\x02-\x05]": "a pickle, which could run code if loaded. Save its content as text or .npy",
}
_TEXT_SUFFIXES = (".txt", ".text", ".md", *_CSV_SUFFIXES, *_JSON_SUFFIXES)


class NotData(UserError):
    """A file of no kind that can be trained on. Inside a folder, it is skipped."""


class Unreadable(NotData):
    """A file that is meant as data, so that skipping it would lose text."""


@dataclass(frozen=True)
class Source:
    path: Path
    kind: Kind
    size: int

    @cached_property
    def digest(self) -> str:
        """A hash of the content, because size and time miss some edits."""
        with reading(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def records(
        self, settings: DataSettings, listener: Listener, wanted: Collection[str] = ()
    ) -> Iterator[tuple[Place, Record]]:
        found = read_records(self.path, self.kind, settings, listener, wanted)
        return ((place, with_roles(it, settings.roles)) for place, it in found) if settings.roles else found

    def is_running_text(self, settings: DataSettings) -> bool:
        """Whether it is one stretch of text or ids, and not a table of records."""
        return self.kind in ("text", "ids") or settings.join_rows

    def documents(self, settings: DataSettings, listener: Listener) -> Iterator[Iterable[str]]:
        """Each document as pieces of normalised text."""
        separator = settings.separator
        if self.kind == "text":
            yield from text.read_documents(self.path, settings.encoding, separator, listener)
        elif settings.join_rows:
            lines = (it.removesuffix("\n") + "\n" for it in self._texts(settings, listener))
            yield from text.cut_into_documents(lines, separator)
        else:
            for found in self._texts(settings, listener):
                if isinstance(found, Conversation):
                    yield [found]
                elif separator and separator in found:
                    yield from text.cut_into_documents([found], separator)
                else:  # much faster, for millions of records
                    yield text.cut_into_pieces([found])

    def _texts(self, settings: DataSettings, listener: Listener) -> Iterator[str]:
        fields, empty, lines, rows = Fields(settings.field), 0, 0, 0
        for place, record in self.records(settings, listener, fields.names):
            try:
                found = text.normalise(fields.text(record))
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            if settings.conversations == "template" and found and fields.reads_conversation(record):
                found = Conversation(found)
                found.record = record
                found.place = place
            rows, empty, lines = rows + 1, empty + (not found), lines + (found.find("\n") == len(found) - 1)
            yield found
        if lines == rows and empty > rows / 10 and rows >= 20 and not settings.join_rows:
            listener.warn("each row is one line, yet becomes a document. To join them, add --set data.join_rows=true.")


@dataclass
class Files:
    used: list[Source] = field(default_factory=list)
    validation: list[Source] = field(default_factory=list)  # by the splits of a folder that is for training
    left_out: dict[Path, str] = field(default_factory=dict)  # each with the reason
    leaves_training_out: bool = False  # whether those include the train split of a data set


def find_files(
    patterns: Iterable[str], settings: DataSettings, reporter: Reporter, purpose: Purpose, prefers_test: bool = False
) -> Files:
    """The patterns' files in the order given, and within a folder or glob in order of name."""
    files = Files()
    for pattern in patterns:
        (base, paths), found, skipped = _expand(pattern), [], {}
        for path in paths:
            try:
                found.append(_recognise(path, settings))
            except NotData as error:
                if path == base or (isinstance(error, Unreadable) and settings.strict):
                    raise
                skipped[path] = str(error)
        if not found:
            reason = next(iter(skipped.values()), "Name a text, JSONL, CSV, Parquet or token file.")
            raise UserError(f"{pattern} holds no data. {reason}")
        if skipped:
            first = next(iter(skipped.values()))
            reporter.warn(f"Skipped {len(skipped):,} of the files in {pattern}. The first: {first}")
        files.left_out |= {path: why.removeprefix(f"{path} is ").partition(". ")[0] for path, why in skipped.items()}
        if len(found) > 1 and settings.keep_splits is not False:
            with blaming(base):
                assigned = splits.assign({it.path.relative_to(base): it.kind for it in found}, settings.keep_splits)
            split_of = {it: assigned[it.path.relative_to(base)] for it in found}
            found = _by_split(split_of, base, purpose, prefers_test, files, reporter)
        if settings.field != DataSettings.field and all(it.kind == "text" for it in found):
            reporter.warn(
                f"{pattern} is read as plain text, without data.field. If it is a table, set data.format=csv."
            )
        files.used += found
    return files


def _by_split(
    split_of: dict[Source, splits.Split],
    base: Path,
    purpose: Purpose,
    prefers_test: bool,
    files: Files,
    reporter: Reporter,
) -> list[Source]:
    """Those that serve the purpose. The others are added to `files`."""
    found = list(split_of)
    held_out = ("test", "validation") if prefers_test else ("validation", "test")
    order = ("train", *held_out) if purpose == "training" else (*held_out, "train")
    chosen = next((split for split in order if split in split_of.values()), "other")
    beside = "validation" if (purpose, chosen) == ("training", "train") else None
    files.validation += [it for it in found if split_of[it] == beside]
    if others := [it for it in found if split_of[it] not in (chosen, beside)]:
        reasons = {"other": "not in a split"} | {split: f"the {split} split" for split in order}
        files.left_out |= {it.path: reasons[split_of[it]] for it in others}
        files.leaves_training_out |= any(split_of[it] == "train" for it in others)
        names = ", ".join(str(it.path.relative_to(base)) for it in others[:5]) + ", and more" * (len(others) > 5)
        reporter.note(
            f"{base} is a data set, so {purpose} uses its {chosen} files. Left out: {names}. "
            "To read all of it, add --set data.keep_splits=false."
        )
    return [it for it in found if split_of[it] == chosen]


def _expand(pattern: str) -> tuple[Path, list[Path]]:
    """As much of the pattern as exists, which is meant literally, brackets and all; and its files."""
    pattern = os.path.expanduser(pattern)
    literal = next((it for it in (Path(pattern), *Path(pattern).parents) if os.path.exists(it)), Path())
    matches = sorted(glob.glob(str(glob.escape(str(literal)) / Path(pattern).relative_to(literal)), recursive=True))
    if not matches:
        remedy = "Download it first" if "://" in pattern else "Check the path given to --data or --val-data"
        raise UserError(f"No file matches {pattern!r}. {remedy}.")
    files: list[Path] = []
    for match in map(Path, matches):
        files += sorted(_walk(match)) if match.is_dir() else [match]
    return literal, list(dict.fromkeys(files))  # ** matches both a folder and its files


def _is_run(folder: Path) -> bool:
    """Its lock comes first, but some versions of filelock have deleted that."""
    return os.path.exists(folder / RUN_LOCK) or all(os.path.exists(folder / it) for it in ("run.json", "tokenizer"))


def _walk(folder: Path) -> Iterator[Path]:
    with reading(folder):
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    for entry in entries:
        if entry.is_dir() and _is_run(entry):  # `--data .` must not read its own run
            continue
        if entry.is_dir() and not entry.is_symlink():  # following links could go round for ever
            yield from _walk(entry)
        else:
            yield entry


def _recognise(path: Path, settings: DataSettings) -> Source:
    if not path.is_file():
        raise NotData(f"{path} is not a regular file, and data is read more than once. Save it to a file.")
    head = next(read_blocks(path, Listener(), text.HEAD_BYTES), b"")
    if not head:
        raise NotData(f"{path} is empty. Name a file that holds data.")
    return Source(path, _kind(path, head, settings), path.stat().st_size)


def _kind(path: Path, head: bytes, settings: DataSettings) -> Kind:
    compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    suffix = Path(path.stem if compressed else path).suffix.lower()
    if head.startswith(token_files.NUMPY_MAGIC) or suffix in (".bin", ".npy", *token_files.SUFFIX_BITS):
        if compressed:
            raise UserError(f"{path} is a compressed token file. Unpack it first.")
        return "ids"
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if re.match(_ARROW, head):
        return "arrow"
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable(f"{path} is a Git LFS pointer. Fetch the real file with git lfs pull.")
    for magic, description in _OTHER_FORMATS.items():
        if re.match(magic, head):
            raise NotData(f"{path} is {description}.")
    start = text.preview(head, settings.encoding)
    if start is None:
        from ssmjax.formats import nx  # slow to import, and text never needs it

        is_shard = head[:4] in token_files.SHARD_BITS
        if not compressed and (settings.token_bits or nx.looks_like_nx(head) or is_shard):
            return "ids"
        offset = next((at for at, byte in enumerate(head) if byte < 32 and byte not in b"\t\n\r"), 0)
        raise (Unreadable if suffix in _TEXT_SUFFIXES else NotData)(
            f"{path} is not text. See byte 0x{head[offset]:02x} at offset {offset:,}. If it holds token ids, add "
            "--set data.token_bits=16 (or their width); if it is text after all, name its encoding, as in "
            "--set data.encoding=utf-16-le."
        )
    if settings.format != "auto":
        return settings.format
    name = re.escape(Fields(settings.field).names[0])
    if suffix in _JSON_SUFFIXES or re.match(rf'\s*\{{(.*,)?\s*"{name}"\s*:', start):
        return "json"
    # Excel's "Unicode text" is a TSV file that ends in .txt.
    has_header = re.match(rf"(?i)(?=.*\t)(.*\t)?\"?{name}\"?[\t\r\n]", start)
    return "csv" if suffix in _CSV_SUFFIXES or has_header else "text"
