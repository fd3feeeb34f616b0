"""Data that comes as separate records, each of which an objective turns into an example of its own."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ssmjax.data import holdout
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError, blaming
from ssmjax.formats.conversations import conversation
from ssmjax.formats.records import Place
from ssmjax.formats.sources import Source, find_files
from ssmjax.formats.streams import Listener
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import DataSettings

T = TypeVar("T")

_ONCE_GUESSED = ("cp1252", "windows-1252", "utf-16-le", "utf-16-be")
_SERIAL_NUMBER = re.compile(r"(?i)(.*_)?(id|idx|ind|index|uuid)|")  # or pandas's unnamed column


@dataclass(frozen=True)
class Examples:
    train: list[Any]
    validation: list[Any]
    tokenizer: Tokenizer
    digest: str
    guessed_digest: str | None = None  # what a run recorded if release 1 or 2 guessed the encoding that is now named


def load_examples(
    settings: DataSettings, tokenizer: Tokenizer, make: Callable[[dict[str, Any]], Any], reporter: Reporter
) -> Examples:
    """Without validation files, `validation_fraction` of the records is held out."""
    files = find_files(settings.paths, settings, reporter, "training")
    named = find_files(settings.validation_paths, settings, reporter, "validation")
    sources = [files.used, named.used or files.validation]
    if shared := {it.digest for it in sources[0]} & {it.digest for it in sources[1]}:
        name = next(it.path for it in sources[0] if it.digest in shared)
        raise UserError(f"{name} is named as both training and validation data. Leave it out of one.")
    ranks: list[float] = []

    def ranked(record: dict[str, Any]) -> Any:
        if (example := make(record)) is not None:
            ranks.append(_rank(record))
        return example

    is_spread = settings.split == "spread" and not sources[1]
    reader = ranked if is_spread else make
    train, validation = ([it for _, it in read_examples(some, settings, reader, reporter)] for some in sources)
    if empty := sum(it is None for it in train + validation):
        reporter.warn(
            f"{empty:,} of {len(train + validation):,} records have nothing to learn from, and are left out. "
            "In a chat, those have no reply to learn within objective.context_tokens, "
            "or turns that the chat template refuses."
        )
        train, validation = ([it for it in some if it is not None] for some in (train, validation))
    if is_spread:
        cutoff = holdout.cutoff(ranks, settings.validation_fraction)
        validation = [it for it, rank in zip(train, ranks, strict=True) if rank < cutoff]
        train = [it for it, rank in zip(train, ranks, strict=True) if rank >= cutoff]
    elif not sources[1]:
        split = len(train) - int(len(train) * settings.validation_fraction)
        train, validation = train[:split], train[split:]
    if train and settings.validation_fraction and not (validation or sources[1]):
        reporter.warn(
            f"{len(train):,} records are too few, or too alike, to hold any out. For a score, give --val-data."
        )

    def digest(encoding: str) -> str:
        identity = [[it.digest for it in some] for some in sources], len(train), encoding, *["spread"] * is_spread
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    could_be_guessed = not settings.strict and settings.encoding in _ONCE_GUESSED
    return Examples(
        train, validation, tokenizer, digest(settings.encoding), digest("auto") if could_be_guessed else None
    )


def fingerprint(examples: Examples) -> str:
    """A hash of the arrays, numbers and texts in the examples. A later version may make others of the same files."""
    digest = hashlib.sha256()
    for part in _parts([examples.train, examples.validation]):
        digest.update(part)
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[bytes]:
    """A plug-in's own classes are passed over, since their bytes may differ from one process to the next."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield repr(value.shape).encode() + value.tobytes()
    elif type(value) in (int, float, bool, str, bytes):
        yield ascii(value).encode()
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)


def _rank(record: dict[str, Any]) -> float:
    """Copies count as such whatever their serial numbers, and conversations whatever their layout."""
    content: Any = {name: it for name, it in record.items() if not _SERIAL_NUMBER.fullmatch(name)} or record
    with suppress(UserError):  # a plug-in may mean something else by `messages`
        if messages := conversation(record):
            content = [(message.role, message.content) for message in messages]
    return holdout.rank(json.dumps(content, sort_keys=True, default=str))


def read_examples(
    sources: Sequence[Source], settings: DataSettings, make: Callable[[dict[str, Any]], T], reporter: Reporter
) -> Iterator[tuple[Place, T]]:
    """What `make` refuses is reported with its file and line."""
    with reporter.task("Reading examples", sum(source.size for source in sources)) as advance:
        for source in sources:
            for place, record in source.records(settings, Listener(advance)):
                with blaming(place):
                    try:
                        yield place, make(record)
                    except KeyError as error:
                        raise UserError(f"the objective needs a field {error}. Fix or remove the record.") from error
