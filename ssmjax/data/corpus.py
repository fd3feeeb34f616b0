"""From data settings to token ids: which files, which tokenizer, and whether the cache has them already."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from ssmjax.data import store
from ssmjax.data.builder import Builder, learn
from ssmjax.data.builtin import BuiltinSource
from ssmjax.data.store import Corpus
from ssmjax.data.tokenizers import Tokenizer, is_learned, named_tokenizer
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.data.tokenizers.simple import CharacterTokenizer
from ssmjax.errors import RunError, UserError
from ssmjax.files import cache_folder
from ssmjax.formats.sources import Files, Purpose, Source, find_files
from ssmjax.formats.token_files import NANOGPT_FILES
from ssmjax.reporting import Quiet, Reporter
from ssmjax.settings.schema import DataSettings

SOURCES_FILE = "sources.txt"  # in the cache, for `ssmjax cache` to show
_RULES = 4  # raise it when the same files would give other tokens, so that the cache is not trusted


class Prepared(NamedTuple):
    corpus: Corpus
    path: Path
    files: Files


def load_corpus(settings: DataSettings, reporter: Reporter, tokenizer: Tokenizer | None = None) -> Corpus:
    """The data as ids, from the cache if possible. `tokenizer` takes the place of the one in `settings`."""
    return prepare(settings, None, reporter, tokenizer).corpus


def prepare_to_score(settings: DataSettings, reporter: Reporter, tokenizer: Tokenizer) -> Prepared:
    """With no fraction held out. Of a data set with splits, the validation files are read."""
    return prepare(replace(settings, validation_paths=(), validation_fraction=0), None, reporter, tokenizer, "scoring")


def prepare(
    settings: DataSettings,
    out: Path | None,
    reporter: Reporter,
    tokenizer: Tokenizer | None = None,
    purpose: Purpose = "training",
) -> Prepared:
    """Tokenize into the cache, or into a store at `out` that can then be named as the data."""
    if folder := named_store(settings):
        if out is not None and out.resolve() != folder.resolve():
            raise UserError(f"{folder} is a token store already. Copy the folder to have another.")
        return Prepared(_open_named(folder, settings, tokenizer, reporter), folder, Files())
    if tokenizer is None and not is_learned(settings.tokenizer):
        tokenizer = with_tokens(named_tokenizer(settings.tokenizer), settings.add_tokens)
    if settings.conversations == "auto" and tokenizer and tokenizer.chat_template:
        settings = replace(settings, conversations="template")
    files = choose_files(settings, reporter, purpose)
    builder = Builder(files.used, files.validation, settings, reporter)
    corpus, folder = _through_cache(builder, tokenizer) if out is None else _into_folder(builder, tokenizer, out)
    _show_warnings(corpus, files.used + files.validation, reporter)
    return Prepared(corpus, folder, files)


def preview_builder(settings: DataSettings, reporter: Reporter) -> Builder:
    """For a look at the text before `prepare`, which says all that there is to say about its files."""
    files = choose_files(settings, Quiet(reporter))
    return Builder(files.used, files.validation, settings, reporter)


def alphabet(settings: DataSettings, reporter: Reporter) -> str:
    """The characters of the data, where that is text."""
    builder = None if named_store(settings) else preview_builder(settings, reporter)
    if not builder or any(source.kind == "ids" for source in builder.train + builder.validation):
        return ""
    return CharacterTokenizer.learn(builder.texts(between="")).characters


def named_store(settings: DataSettings) -> Path | None:
    paths = [Path(os.path.expanduser(path)) for path in settings.paths + settings.validation_paths]
    folder = next(filter(store.is_store, paths), None)
    if folder and (len(paths) > 1 or settings.validation_paths):
        raise UserError(f"The token store {folder} has its own split. Give it as the only --data, with no --val-data.")
    return folder


def _open_named(folder: Path, settings: DataSettings, tokenizer: Tokenizer | None, reporter: Reporter) -> Corpus:
    corpus = store.open_store(folder)
    own = corpus.tokenizer
    if tokenizer is not None and tokenizer.fingerprint != own.fingerprint:
        raise UserError(
            f"The token store {folder} was made with another tokenizer ({own.name}) than the model's "
            f"({tokenizer.name}). Give --data the original files."
        )
    if tokenizer is None and settings.tokenizer not in (DataSettings.tokenizer, own.name, own.name.split(":")[0]):
        reporter.warn(f"The token store {folder} keeps its tokenizer, {own.name}, in place of {settings.tokenizer}.")
    if with_tokens(own, settings.add_tokens) is not own:
        raise UserError(f"The token store {folder} lacks some of data.add_tokens. Give --data the original files.")
    _show_warnings(corpus, [], reporter)
    return replace(corpus, tokenizer=tokenizer or own)  # the model's may have a chat template


def choose_files(settings: DataSettings, reporter: Reporter, purpose: Purpose = "training") -> Files:
    """The training and validation files, with no content twice if that can be avoided."""
    train_paths, validation_paths = [], []
    for path in settings.paths:
        train_file, validation_file = (os.path.join(os.path.expanduser(path), name) for name in NANOGPT_FILES)
        is_nanogpt = os.path.isfile(train_file)
        train_paths.append(train_file if is_nanogpt else path)
        validation_paths += [validation_file] if is_nanogpt and os.path.isfile(validation_file) else []
    files = find_files(train_paths, settings, reporter, purpose)
    named = find_files(settings.validation_paths or validation_paths, settings, reporter, "validation")
    train, validation = files.used or [BuiltinSource()], named.used + files.validation * (not settings.validation_paths)
    left_out = files.left_out | named.left_out | {it.path: "--val-data takes its place" for it in files.validation}

    with reporter.task("Checking the data", sum(source.size for source in train + validation)) as advance:
        for source in train + validation:
            source.digest  # noqa: B018 - hashed here, where the wait shows
            advance(source.size)
    held_out = {source.digest for source in validation}
    if shared := [source for source in train if source.digest in held_out]:
        others = [source for source in train if source.digest not in held_out]
        both = f"{_names(shared)}: named as both training and validation data."
        if others:
            reporter.note(f"{both} It is left out of training.")
        elif settings.strict:
            raise UserError(f"{both} Leave --val-data out, and some of it is held out of training.")
        train, left_out = others or train, left_out | {it.path: "also validation data" for it in shared}
    used = {it.path for it in train + validation}
    left_out = {path: reason for path, reason in left_out.items() if path not in used}
    return Files(train, validation, left_out, files.leaves_training_out and used.isdisjoint(files.left_out))


def _data_key(builder: Builder, tokenizer: Tokenizer | None = None) -> str:
    settings = builder.settings
    has_records = not all(source.is_running_text(settings) for source in builder.train + builder.validation)
    template = tokenizer.chat_template if tokenizer else None  # which is no part of a tokenizer's fingerprint
    return _key(
        _RULES,
        [[source.kind, source.digest, _width_hint(source)] for source in builder.train],
        [[source.kind, source.digest, _width_hint(source)] for source in builder.validation],
        [settings.field, settings.encoding, settings.token_bits],
        [float(settings.validation_fraction), settings.validation_limit],
        [settings.join_rows, settings.special_tokens, settings.split, settings.separator, settings.strict],
        *sorted(settings.roles.items()),
        *([template and asdict(template)] if has_records and settings.conversations == "template" else []),
    )


def learn_shared(builders: list[Builder], shares: list[float]) -> Tokenizer:
    """One tokenizer from several sources. A mark in one of the stores that it made finds it the next time."""
    settings = builders[0].settings
    mark = f"shared-{_key(list(map(_data_key, builders)), shares, settings.tokenizer, *settings.add_tokens)}"
    for found in cache_folder("tokens").glob(f"*/{mark}"):
        with suppress(OSError):  # it may be pruned at any moment
            if (corpus := _cached(found.parent, None)) and corpus.tokenizer.name == found.read_text("ascii"):
                return corpus.tokenizer
    while True:
        tokenizer = learn(builders, shares)
        made = [_through_cache(it, tokenizer) for it in builders]
        leaks = [it.learned_from(own.validation, tokenizer) for it, (own, _) in zip(builders, made, strict=True)]
        if not any(leaks):
            with suppress(OSError):  # a cache may be read-only
                (made[0][1] / mark).write_text(tokenizer.name)  # an older store may have its ids under another
            return tokenizer


def _origin(builder: Builder, tokenizer: Tokenizer | None) -> str:
    settings = builder.settings
    tokenizer_key = _key(tokenizer.fingerprint) if tokenizer else _key(settings.tokenizer, *settings.add_tokens)
    return f"{_data_key(builder, tokenizer)}-{tokenizer_key}"


def _through_cache(builder: Builder, tokenizer: Tokenizer | None) -> tuple[Corpus, Path]:
    cache = cache_folder("tokens")
    folder = cache / _origin(builder, tokenizer)
    with _writing(cache, "Free some space, or set SSMJAX_CACHE to another folder."):
        # A resumed run brings a tokenizer that was learned, and so filed under its name, the first time.
        for entry in sorted(cache.glob(f"{_data_key(builder, tokenizer)}-*")) if tokenizer else [folder]:
            if corpus := _cached(entry, tokenizer):
                with suppress(OSError):  # a cache may be read-only
                    os.utime(entry)  # for pruning by age
                    store.keep_as_private_as(_paths(builder), entry)  # a source may have become private since
                return corpus, entry
        with store.locked(folder, store.cache_lock(folder), builder.reporter):
            # Whoever held the lock before may have done the work.
            return _cached(folder, tokenizer) or _build(builder, tokenizer, folder, is_listed=True), folder


def _cached(folder: Path, tokenizer: Tokenizer | None) -> Corpus | None:
    if tokenizer is None or store.recorded(folder, "tokenizer_fingerprint") == tokenizer.fingerprint:
        with suppress(UserError):  # a missing or damaged entry is simply built again
            return store.open_store(folder, tokenizer)
    return None


def _into_folder(builder: Builder, tokenizer: Tokenizer | None, out: Path) -> tuple[Corpus, Path]:
    def check() -> None:
        """A store may be the only copy of its text, so only the same data may be written over it."""
        if not store.is_vacant(out) and store.recorded(out, "origin") != _origin(builder, tokenizer):
            found = "holds another token store" if store.is_store(out) else "exists and is not a token store"
            raise UserError(f"{out} {found}. Choose a new or empty folder for --out, or delete that one yourself.")

    with _writing(out, "Free some space, or choose another --out."):
        check()  # before a lock is left in a stranger's folder
        with store.locked(out, out / store.LOCK_FILE, builder.reporter):
            check()
            return _build(builder, tokenizer, out), out


def _build(builder: Builder, tokenizer: Tokenizer | None, folder: Path, is_listed: bool = False) -> Corpus:
    with store.staging(folder, _paths(builder)) as partial:
        used = builder.build(partial, tokenizer, _origin(builder, tokenizer))
        if is_listed:
            (partial / SOURCES_FILE).write_text(f"{_names(builder.train)} ({used.name})", "utf-8", "replace")
    return store.open_store(folder, tokenizer)


def _paths(builder: Builder) -> list[Path]:
    return [it.path for it in builder.train + builder.validation if not isinstance(it, BuiltinSource)]


@contextmanager
def _writing(folder: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # the readers have turned their own into UserError
        raise RunError(f"Cannot write tokens to {folder}: {error.strerror or error}. {remedy}") from error


def _show_warnings(corpus: Corpus, sources: list[Source], reporter: Reporter) -> None:
    for message, digests in corpus.warnings.items():
        concerned = set(digests)
        names = _names([source for source in sources if source.digest in concerned])
        reporter.warn(f"{names}: {message}" if digests else message)


def _names(sources: list[Source]) -> str:
    more = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
    return f"{sources[0].path}{more}" if sources else "One of the store's source files"


def _width_hint(source: Source) -> list[object]:
    """The part of a token file's name that bears on how its bytes are read."""
    return [source.path.suffix, source.path.name in NANOGPT_FILES] if source.kind == "ids" else []


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]
