"""Several sources with weights. Each has its own store and its own held-out text, and all share a tokenizer."""

import dataclasses
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from ssmjax.data import corpus, store
from ssmjax.data.store import Corpus
from ssmjax.data.tokenizers import Tokenizer, is_learned
from ssmjax.errors import UserError
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import DataSettings

_LEAST_SHARE = 1e-15


class Ingredient(NamedTuple):
    name: str
    share: float  # of the rows
    corpus: Corpus


def split_settings(settings: DataSettings) -> dict[str, tuple[float, DataSettings]]:
    """Each source's share and settings, by a name. Without weights, all the paths are one source."""
    paths, weights, held_out = settings.paths, settings.weights, settings.validation_paths
    if not weights:
        return {"": (1.0, settings)}
    if len(weights) != len(paths):
        raise UserError(f"data.weights has {len(weights)} weights for {len(paths)} sources. Give one for each --data.")
    if held_out and len(held_out) != len(paths):
        raise UserError("Each source of a mixture has its own validation. Give one --val-data for each, or none.")
    # Scaling by a power of two keeps their sum finite, and changes no share.
    exponent = math.frexp(max(weights))[1]
    weights = tuple(math.ldexp(it, -exponent) for it in weights)
    if min(weights) < _LEAST_SHARE * sum(weights):
        unread = paths[weights.index(min(weights))]
        raise UserError(f"data.weights gives {unread} too small a share for it ever to be read. Raise its weight.")
    found: dict[str, tuple[float, DataSettings]] = {}
    for number, (path, weight) in enumerate(zip(paths, weights, strict=True)):
        own = dataclasses.replace(settings, paths=(path,), validation_paths=held_out[number : number + 1], weights=())
        found[_name(path, number, found)] = weight / sum(weights), own
    return found


def prepare_each(
    settings: DataSettings, out: Path | None, reporter: Reporter, tokenizer: Tokenizer | None = None
) -> list[tuple[Ingredient, corpus.Prepared]]:
    """A mixture's stores go into folders of `out` that bear their names."""
    sources = split_settings(settings)
    if tokenizer is None and len(sources) > 1:
        tokenizer = _shared_tokenizer(list(sources.values()), reporter)
    made = {name: corpus.prepare(own, out and out / name, reporter, tokenizer) for name, (_, own) in sources.items()}
    return [(Ingredient(name, sources[name][0], it.corpus), it) for name, it in made.items()]


def load_mixture(settings: DataSettings, reporter: Reporter, tokenizer: Tokenizer | None = None) -> list[Ingredient]:
    return [ingredient for ingredient, _ in prepare_each(settings, None, reporter, tokenizer)]


def _shared_tokenizer(sources: list[tuple[float, DataSettings]], reporter: Reporter) -> Tokenizer | None:
    """That of a store among them, or else one learned from them all. None if the settings name a finished one."""
    if folder := next(filter(None, (corpus.named_store(own) for _, own in sources)), None):
        return store.open_store(folder).tokenizer
    if not is_learned(sources[0][1].tokenizer):
        return None
    builders = [corpus.preview_builder(own, reporter) for _, own in sources]
    return corpus.learn_shared(builders, [share for share, _ in sources])


def _name(path: str, number: int, taken: dict) -> str:
    """A word, since it names a term of the log and a folder."""
    last = next((it for it in reversed(Path(os.path.expanduser(path)).parts) if not re.search(r"[*?]", it)), "")
    name = re.sub(r"\W+", "_", last.partition(".")[0]).strip("_")[:40] or "source"
    while name in taken:
        name = f"{name}_{number + 1}"
    return name
