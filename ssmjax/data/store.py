"""The token store: a folder with the ids in one flat file, their tokenizer and a manifest."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ssmjax.data.tokenizers import Tokenizer, load_tokenizer
from ssmjax.errors import UserError
from ssmjax.files import cache_folder, limit_readers, write_atomically
from ssmjax.reporting import Reporter

FORMAT_VERSION = 1
MANIFEST_FILE = "ssmjax_store.json"
TOKENS_FILE = "tokens.bin"
LOCK_FILE = ".lock"
_STAGING_FOLDER = ".partial"

# Each message, with the digests of the files that it is about. Names are not kept, since files move.
Warnings = dict[str, list[str]]


@dataclass(frozen=True)
class Reading:
    """What became of the text. A store of release 1 does not say, nor can one that holds files of ids."""

    documents: int | None = None
    bytes: int | None = None
    unknown_tokens: int | None = None
    bytes_before: dict[int, int] = field(default_factory=dict)  # the tokens at which scoring may start


@dataclass(frozen=True)
class Corpus:
    """Token ids, memory-mapped, in the narrowest unsigned type that holds the vocabulary."""

    train: np.ndarray
    validation: np.ndarray  # may be empty
    tokenizer: Tokenizer
    train_hash: str
    validation_hash: str
    warnings: Warnings = field(default_factory=dict)
    reading: Reading = field(default_factory=Reading)

    def all_tokens(self) -> np.ndarray:
        """Without a copy, where none is held out."""
        return np.concatenate([self.train, self.validation]) if len(self.validation) else self.train

    def bytes_from(self, position: int) -> int | None:
        """Of the text, from that token of `train` and `validation` to their end, if the store knows."""
        before = self.reading.bytes_before.get(position)
        return None if before is None or self.reading.bytes is None else self.reading.bytes - before


def is_store(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST_FILE)


def is_vacant(folder: Path) -> bool:
    """Whether `folder` is new, or empty but for what an interrupted write or macOS's Finder left."""
    if not folder.is_dir():
        return not folder.exists()
    names = {entry.name for entry in folder.iterdir()}
    return names <= {LOCK_FILE, ".DS_Store"} or (_STAGING_FOLDER in names and not is_store(folder))


def id_type(tokenizer: Tokenizer) -> np.dtype:
    return np.min_scalar_type(tokenizer.vocabulary_size - 1).newbyteorder("<")


def _manifest(folder: Path) -> dict[str, Any]:
    """Brought up to date, in memory. Nothing else needs to know which release wrote a store."""
    manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
    if manifest["format"] > FORMAT_VERSION:
        raise UserError(f"The token store {folder} was written by a newer ssmjax. Upgrade to read it.")
    return {"reading": {}, "origin": None} | manifest


def recorded(folder: Path, name: str) -> Any:
    """One entry of the manifest, or None if that cannot be read."""
    try:
        return _manifest(folder)[name]
    except (OSError, ValueError, LookupError, TypeError, UserError):
        return None


def open_store(folder: Path, tokenizer: Tokenizer | None = None) -> Corpus:
    """Map a store, having checked its ids and its tokenizer (or the one given) against the manifest."""
    try:
        manifest = _manifest(folder)
        tokenizer = tokenizer or load_tokenizer(folder)
        corpus = _map(folder, tokenizer, manifest["train_tokens"], dict(manifest["warnings"]))
        corpus = replace(corpus, reading=msgspec.convert(manifest["reading"], Reading, str_keys=True))
        if any(manifest[key] != value for key, value in _facts(corpus).items()):
            raise ValueError("its content does not match its hashes")
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Ask its owner to share it.") from error
    except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise UserError(f"The token store {folder} is damaged ({error}). Prepare a new one.") from error
    return corpus


def cache_lock(entry: Path) -> Path:
    """Outside the entry, so that pruning never deletes a lock. Entries share these, which bounds their number."""
    return cache_folder("locks") / entry.name[:3]


@contextmanager
def locked(folder: Path, lock_file: Path, reporter: Reporter) -> Iterator[None]:
    """Be the folder's only writer. The system frees the lock of a process that is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file)  # which makes the folder that it is in
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        reporter.note(f"Waiting for another process that is writing {folder}.")
        held = lock.acquire()
    with held:
        folder.mkdir(parents=True, exist_ok=True)
        yield


@contextmanager
def staging(folder: Path, sources: Iterable[Path]) -> Iterator[Path]:
    """An empty folder whose files replace the locked `folder`'s if all goes well, the manifest last."""
    partial = folder / _STAGING_FOLDER
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(mode=0o700)
    try:
        yield partial
        keep_as_private_as(sources, partial)
        for file in sorted(partial.iterdir(), key=lambda file: file.name == MANIFEST_FILE):
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def keep_as_private_as(sources: Iterable[Path], folder: Path) -> None:
    """Close the store's files to all who cannot read every source. Its tokenizer, too, tells of the text."""
    limit_readers(folder / TOKENS_FILE, map(str, sources))
    for file in folder.iterdir():
        with suppress(OSError):  # some drives have no permissions
            shutil.copymode(folder / TOKENS_FILE, file)


def append_tokens(folder: Path, blocks: Iterable[np.ndarray], tokenizer: Tokenizer) -> int:
    """Add ids to the store being written, and return how many."""
    count = 0
    with (folder / TOKENS_FILE).open("ab") as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, id_type(tokenizer)).data)
            count += len(block)
    return count


def map_tokens(folder: Path, tokenizer: Tokenizer) -> np.ndarray:
    return np.memmap(folder / TOKENS_FILE, id_type(tokenizer), mode="r")


def seal(
    folder: Path, tokenizer: Tokenizer, train_tokens: int, warnings: Warnings, reading: Reading, origin: str
) -> None:
    """Finish a store whose first `train_tokens` ids are for training. `origin` is a hash of all that made it."""
    tokenizer.save(folder)
    facts = _facts(_map(folder, tokenizer, train_tokens, warnings))
    manifest = {"format": FORMAT_VERSION, **facts, "warnings": warnings, "reading": asdict(reading), "origin": origin}
    write_atomically(folder / MANIFEST_FILE, json.dumps(manifest, indent=2).encode())


def _map(folder: Path, tokenizer: Tokenizer, train_tokens: int, warnings: Warnings) -> Corpus:
    tokens = map_tokens(folder, tokenizer)
    train, validation = tokens[:train_tokens], tokens[train_tokens:]
    train_hash, validation_hash = (hashlib.sha256(ids.data).hexdigest() for ids in (train, validation))
    return Corpus(train, validation, tokenizer, train_hash, validation_hash, warnings)


def _facts(corpus: Corpus) -> dict[str, object]:
    return {
        "dtype": corpus.train.dtype.name,
        "train_tokens": len(corpus.train),
        "validation_tokens": len(corpus.validation),
        "train_hash": corpus.train_hash,
        "validation_hash": corpus.validation_hash,
        "tokenizer_fingerprint": corpus.tokenizer.fingerprint,
    }
