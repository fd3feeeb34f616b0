"""`prepare`: tokenizing ahead of training."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.data import mixture
from ssmjax.data.chat import taught_by, with_chat_format
from ssmjax.data.corpus import Prepared
from ssmjax.data.replies import Passage
from ssmjax.data.tokenizers import Tokenizer, is_learned, named_tokenizer
from ssmjax.errors import UserError, blaming
from ssmjax.files import local_path
from ssmjax.formats.conversations import conversation, known_conversation
from ssmjax.formats.fields import find
from ssmjax.formats.records import Place, Record
from ssmjax.formats.streams import Listener
from ssmjax.reporting import Reporter
from ssmjax.settings import recipes
from ssmjax.settings.schema import DataSettings, Settings

_START_TOKENS, _START_CHARACTERS = 300, 300


def prepare(
    data: recipes.Paths = (),
    *,
    val_data: recipes.Paths = (),
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """Fill the cache, or the token store `out`. Returns its `path`, and its `train` and `validation` sizes in tokens.

    `sources` says what was read, with one entry for each source of a mixture, or else just one. If that is
    conversations, its `chat_example` is one as `train chat` would read it: passages, each a list of (text, is_learned).
    """
    reading = recipes.change_data(Settings(model={}), recipes.changes(settings, data, val_data))
    made = mixture.prepare_each(reading, None if out is None else local_path(out), reporter or Reporter())
    sources = [{"name": it.name, "share": it.share, **_summary(prepared)} for it, prepared in made]
    for source, (_, prepared) in zip(sources, made, strict=True):
        source["chat_example"] = _chat_example(prepared, reading, reporter or Reporter())
    sizes = {split: sum(it[split] for it in sources) for split in ("train", "validation")}
    return {"path": sources[0]["path"].parent if reading.weights else sources[0]["path"], **sizes, "sources": sources}


def _summary(prepared: Prepared) -> dict[str, Any]:
    corpus, files, tokenizer = prepared.corpus, prepared.files, prepared.corpus.tokenizer
    reading, start = corpus.reading, corpus.train[:_START_TOKENS]
    end = next((at for at in np.flatnonzero(start == tokenizer.end_of_text) if at), None)
    return {
        "path": prepared.path,
        "train": len(corpus.train),
        "validation": len(corpus.validation),
        "train_files": [it.path for it in files.used],
        "validation_files": [it.path for it in files.validation],
        "left_out": files.left_out,
        "tokenizer": tokenizer.name,
        "documents": reading.documents,
        "bytes_per_token": reading.bytes and reading.bytes / (len(corpus.train) + len(corpus.validation)),
        "unknown_tokens": reading.unknown_tokens,
        "start": tokenizer.decode(start[:end])[:_START_CHARACTERS],
    }


def _chat_example(prepared: Prepared, settings: DataSettings, reporter: Reporter) -> list[list[tuple[str, bool]]]:
    """Of the first conversation that teaches something."""
    for place, record in _conversations(prepared, settings):
        if find(record, settings.field) is not None:  # the records are text too, so their roles may not matter
            break
        with blaming(place):
            known_conversation(record)
    tokenizer = None
    for place, record in _conversations(prepared, settings):
        try:
            tokenizer = tokenizer or _chat_tokenizer(settings)
            if passages := taught_by(record, tokenizer):
                return [_marked(passage, tokenizer) for passage in passages]
        except UserError as error:  # the text can still be trained on
            reporter.warn(f"`train chat` would refuse {place}: {error}")
            break
    return []


def _conversations(prepared: Prepared, settings: DataSettings) -> Iterator[tuple[Place, Record]]:
    """Each file's records, for as long as they are conversations. None if `data.field` chooses other text."""
    for source in prepared.files.used:
        if settings.field == DataSettings.field and not source.is_running_text(settings):
            yield from itertools.takewhile(
                lambda found: _is_conversation(found[1]), source.records(settings, Listener())
            )


def _is_conversation(record: Record) -> bool:
    try:
        return conversation(record) is not None
    except UserError:  # a record with a text may mean something else by `messages`
        return False


def _chat_tokenizer(settings: DataSettings) -> Tokenizer:
    """A cached store is shared by tokenizers that differ only in their template, so a named one is loaded afresh."""
    name = "byte" if is_learned(settings.tokenizer) else settings.tokenizer
    return with_chat_format(named_tokenizer(name))


def _marked(passage: Passage, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    stream, pieces = tokenizer.stream(), []
    for is_reply, group in itertools.groupby(zip(*passage, strict=True), key=lambda pair: bool(pair[1])):
        pieces.append((stream.push([token for token, _ in group]), is_reply))
    pieces[-1] = pieces[-1][0] + stream.finish(), True
    return pieces
