"""Which files of a downloaded data set are for training, which for validation, and which are not data."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from ssmjax.errors import UserError

Split = Literal["train", "validation", "test", "other"]

_WORDS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?:data)?(?:set)?(?![a-z])")
_CAPITAL = re.compile("(?<=[a-z])(?=[A-Z])")
_FILLER = re.compile("of|data|set|split|raw|[^a-z]")  # after the word, these leave a text's name that of a split
_TEXT_SUFFIXES = ("", ".txt", ".text", ".tokens", ".raw", ".md")
_ABOUT_THE_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|notice|citation|changelog|datasheet|(md5|sha\d+)sums?)([._-][\w.-]*)?"
    r"|(dataset_infos?|dataset_dict|state|croissant)\.json|cache-\w+\.arrow|.*\.(py|sh|ya?ml|lock|metadata|cff)"
)
_SHARD_OR_STAGE = re.compile(r"\d+-of-\d+.*|sft|prefs")  # as the Hugging Face hub names its files
_BESIDE_THE_DATA = re.compile(r"(?i)sample_?submission\.csv|.*\.vocab")


class _Name(NamedTuple):
    split: Split
    start: str  # what comes before the split's word
    is_plain: bool  # whether it can hardly be a title, as `training_tips` can


def assign(kinds: Mapping[Path, str], trusts_names: bool | None = None) -> dict[Path, Split]:
    """For each file's path within its folder, and its kind. A folder of ordinary texts is all for training.

    Unless names are to be trusted, only plain ones count, and a folder that could be read in two ways is refused.
    """
    named = {path: found for path, kind in kinds.items() if (found := _named(path, kind))}
    data = {path for path in kinds if not _ABOUT_THE_DATA.fullmatch(path.name)}
    if trusts_names:
        return _assign(kinds, data, named)
    data |= {path for path in kinds if kinds[path] in ("csv", "parquet") or ".jsonl" in path.suffixes}
    data -= {path for path in kinds if _BESIDE_THE_DATA.fullmatch(path.name)}
    plain = {path: name for path, name in named.items() if name.is_plain}
    unclear = [path for path in _paired(named) if path not in plain and path.suffix.lower() != ".md"]
    starts = {name.start for name in plain.values()}
    if len(starts) > 1 and all(start[-1:] not in ("", "/") for start in starts):
        plain = {path: plain[path] for path in _paired(plain)}  # titles, such as ghost-train and acid-test
    assigned = _assign(kinds, data, plain)
    if unclear := unclear or [path for path in data if assigned[path] == "other"]:
        raise UserError(
            f"some names are like those of a data set's splits, but it is unclear where {min(unclear)} belongs. "
            "To read every file, add --set data.keep_splits=false. To go by the names, and leave out test files and "
            "those of no split, add --set data.keep_splits=true."
        )
    return assigned


def _paired(named: Mapping[Path, _Name]) -> set[Path]:
    """Those whose names start as a training file's and another split's do."""
    starts: dict[str, set[Split]] = {}
    for name in named.values():
        starts.setdefault(name.start, set()).add(name.split)
    return {path for path, name in named.items() if "train" in starts[name.start] and len(starts[name.start]) > 1}


def _assign(kinds: Mapping[Path, str], data: set[Path], named: Mapping[Path, _Name]) -> dict[Path, Split]:
    # A title may have such a word in it. So a name counts only beside a counterpart that starts in the same way.
    # A table's also counts if it starts with the word, or if every table has such a word.
    paired = _paired(named)
    tables = {path for path in data if kinds[path] != "text"}
    are_all_named = tables <= named.keys()
    splits = {
        path: name.split
        for path, name in named.items()
        if path in paired or (path in tables and (name.start[-1:] in ("", "/") or are_all_named))
    }
    is_mostly_code = sum(path.suffix == ".py" for path in kinds) > max(1, len(data))
    if "train" not in splits.values() and (not data or data != tables or is_mostly_code):
        return {path: splits.get(path, "train") for path in kinds}
    rest: Split = "other" if "train" in splits.values() else "train"
    return {path: splits.get(path, rest) if path in data else "other" for path in kinds}


def _named(path: Path, kind: str) -> _Name | None:
    """The split that a folder's or the file's name gives."""
    parts = [_CAPITAL.sub("_", part).lower() for part in path.parts]
    plain_name = re.sub(r"\.(gz|bz2|xz|zstd?)$", "", parts[-1])
    suffix = Path(plain_name).suffix
    if kind == "text" and suffix not in _TEXT_SUFFIXES and suffix[1:] not in _WORDS:
        return None

    def name(word: re.Match[str], before: list[str], rest: str) -> _Name:
        is_topic = kind == "text" and word[0] in ("training", "testing")
        is_plain = not is_topic and not _FILLER.sub("", _SHARD_OR_STAGE.sub("", rest))
        return _Name(_WORDS[word[1]], "/".join([*before, word.string[: word.start()]]), is_plain)

    for depth, folder in enumerate(parts[:-1]):
        word = _WORD.search(folder := folder.removeprefix("split="))
        if word and (word[0] == folder.split("_")[0] or not _FILLER.sub("", folder[word.end() :])):
            return name(word, parts[:depth], folder[word.end() :])
    if not (words := list(_WORD.finditer(plain_name))):
        return None
    rest = plain_name[words[-1].end() :].removesuffix(suffix)
    return None if kind == "text" and _FILLER.sub("", rest) else name(words[-1], parts[:-1], rest)
