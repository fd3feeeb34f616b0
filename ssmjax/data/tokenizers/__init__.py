"""Tokenizers by name, and from the folders in which they were saved."""

import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from ssmjax.data.tokenizers.base import DESCRIPTION_FILE, FORMAT_VERSION, MOST_IDS, SPECIAL_IDS, TextStream, Tokenizer
from ssmjax.data.tokenizers.simple import AsciiTokenizer, ByteTokenizer, CharacterTokenizer, IdTokenizer
from ssmjax.data.tokenizers.subword import DEFINITION_FILE, SubwordTokenizer, download_definition
from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.errors import UserError, unknown
from ssmjax.formats.streams import Listener
from ssmjax.formats.text import decode_file

__all__ = ["HUB_NAME", "TextStream", "Tokenizer", "bpe_size", "is_learned", "load_tokenizer", "named_tokenizer"]

DEFAULT_BPE_SIZE = 4096
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.json)")
_ON_THE_HUB = {"gpt2": "openai-community/gpt2", "cl100k": "Xenova/gpt-4"}
_CHOICES = ("byte", "ascii", "char", "bpe", "bpe:N", "ids:N", *_ON_THE_HUB, "a tokenizer.json", "a hub OWNER/NAME")


def is_learned(name: str) -> bool:
    """Whether the name asks for a vocabulary that is made from the data."""
    return name == "char" or name.partition(":")[0] == "bpe"


def bpe_size(name: str) -> int:
    return DEFAULT_BPE_SIZE if name == "bpe" else _size(name, 257, 1 << 20)


def named_tokenizer(name: str) -> Tokenizer:
    """A tokenizer that needs no data: byte, ascii, ids:N, a file, a folder, a run, or a name on the hub."""
    if name in ("byte", "ascii"):
        return ByteTokenizer() if name == "byte" else AsciiTokenizer()
    if name.partition(":")[0] == "ids":
        return IdTokenizer(_size(name, 1, MOST_IDS))
    if is_learned(name):
        raise UserError(f"The {name} tokenizer is made from data. Give --tokenizer a saved one's folder instead.")
    path = Path(os.path.expanduser(name))
    repository = _ON_THE_HUB.get(name, name)
    for folder in (path, path / "tokenizer"):  # the second is a run's
        if os.path.isfile(folder / DESCRIPTION_FILE):
            return load_tokenizer(folder)
    if os.path.exists(path) and HUB_NAME.fullmatch(name):
        name = f"./{name}"  # so that it is never taken for a public name
    if os.path.isdir(path) and name:
        path /= DEFINITION_FILE
    elif not os.path.exists(path) and HUB_NAME.fullmatch(repository):
        path = download_definition(repository)
    elif not os.path.isfile(path) and not path.suffix and len(path.parts) < 2:
        raise unknown("tokenizer", name, _CHOICES)
    if not os.path.isfile(path) or path.suffix != ".json":
        raise UserError(f"There is no tokenizer at {path}. Give --tokenizer a {DEFINITION_FILE} or its folder.")
    return SubwordTokenizer(name, _read(path))


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote to `folder`."""
    path = folder / DESCRIPTION_FILE
    try:
        saved = json.loads(_read(path))
        if saved["format"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer ssmjax. Upgrade to read it.")
        tokenizer = _described(saved, folder)
        for name in SPECIAL_IDS:
            ids = tuple(saved.get(name, ()))
            if not all(type(it) is int and 0 <= it < tokenizer.vocabulary_size for it in ids):
                raise ValueError(name)
            setattr(tokenizer, name, ids)
        if isinstance(tokenizer, SubwordTokenizer):
            tokenizer.chat_template = msgspec.convert(saved.get("chat_template"), ChatTemplate | None)
        tokenizer.starts_documents = msgspec.convert(saved.get("starts_documents", False), bool)
        tokenizer.generation = msgspec.convert(saved.get("generation", {}), dict[str, Any])
        tokenizer.is_stored = True
        return tokenizer
    except (ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error


def _described(saved: dict[str, Any], folder: Path) -> Tokenizer:
    match saved["kind"]:
        case "byte" | "ascii":
            return named_tokenizer(saved["kind"])
        case "char":
            return CharacterTokenizer(saved["characters"])
        case "ids":
            return IdTokenizer(int(saved["size"]))
        case "subword":
            tokenizer = SubwordTokenizer(str(folder / DEFINITION_FILE), _read(folder / DEFINITION_FILE))
            if "original" in saved:  # the entries of the definition that an export changed for transformers
                tokenizer.definition = json.dumps(json.loads(tokenizer.definition) | saved["original"])
            tokenizer.name, tokenizer.end_of_text = saved["name"], saved["end_of_text"]
            return tokenizer
    raise ValueError(saved["kind"])


def _read(path: Path) -> str:
    return "".join(decode_file(path, "auto", Listener())).removeprefix("\ufeff")


def _size(name: str, least: int, most: int) -> int:
    kind, _, digits = name.partition(":")
    if not (re.fullmatch("[0-9]{1,10}", digits) and least <= int(digits) <= most):
        raise UserError(f"The tokenizer {name!r} needs a size from {least} to {most}, as in {kind}:4096.")
    return int(digits)
