"""The tokenizer that lies beside a model's weights."""

import copy
import json
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers, processors

from ssmjax.convert.privacy import last_name
from ssmjax.data.tokenizers import Tokenizer, load_tokenizer, named_tokenizer
from ssmjax.data.tokenizers.base import DESCRIPTION_FILE
from ssmjax.data.tokenizers.definitions import definition_of, over_bytes
from ssmjax.data.tokenizers.simple import IdTokenizer
from ssmjax.data.tokenizers.subword import DEFINITION_FILE, END_OF_TEXT, SubwordTokenizer
from ssmjax.errors import UserError
from ssmjax.files import write_atomically
from ssmjax.formats.tensors import read_config, write_json
from ssmjax.reporting import Reporter

OLDER_FILES = ("vocab.json", "merges.txt")
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"


def find_tokenizer(folder: Path, name: str) -> Tokenizer | None:
    """The one in `folder` or in its `tokenizer`. It is called `name` unless ssmjax saved it."""
    for place in (folder, folder / "tokenizer"):
        if (place / DESCRIPTION_FILE).is_file():
            return load_tokenizer(place)
        if (place / DEFINITION_FILE).is_file():
            found = named_tokenizer(str(place.absolute() / DEFINITION_FILE))
            found.name = name
            return found
        if all((place / file).is_file() for file in OLDER_FILES):
            return SubwordTokenizer(name, _from_merges(place))
    return None


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (DESCRIPTION_FILE, DEFINITION_FILE, *OLDER_FILES))


def ids_only(size: int, source: object, reporter: Reporter) -> Tokenizer:
    reporter.warn(f"{source} comes with no tokenizer, so its text is token ids (ids:{size}). Import with --tokenizer.")
    return IdTokenizer(size)


def save(tokenizer: Tokenizer, folder: Path) -> None:
    shared = copy.copy(tokenizer)
    shared.name = last_name(tokenizer.name, tokenizer.name)
    shared.save(folder)


def save_for_transformers(tokenizer: Tokenizer, context: int | None, folder: Path) -> None:
    """Adds what AutoTokenizer needs. Bare ids have no such form."""
    save(tokenizer, folder)
    if isinstance(tokenizer, IdTokenizer):
        return
    if isinstance(tokenizer, SubwordTokenizer):
        _write_template(tokenizer, folder)
    else:
        write_atomically(folder / DEFINITION_FILE, _strict_definition(tokenizer).encode())
    ending = None if tokenizer.end_of_text is None else tokenizer.decode([tokenizer.end_of_text])
    start = tokenizer.decode(tokenizer.prompt_start[:1]) or ending
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # GPT-2's own class would replace the rules with its own
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
    }
    tokens = {"bos_token": start, "eos_token": ending}
    if template := tokenizer.chat_template:
        write_atomically(folder / CHAT_TEMPLATE, template.text.encode())
        # A name that the template uses but was not given must stay empty, or its prompts would change.
        tokens = {name: it for name, it in tokens.items() if name not in template.text} | template.tokens
    write_json(folder / TOKENIZER_CONFIG, options | tokens)


def _strict_definition(tokenizer: Tokenizer) -> str:
    """Bytes or characters, normalised as here. By default the library drops those that the vocabulary lacks."""
    inner = tokenizers.Tokenizer.from_str(definition_of(tokenizer))
    line_ends = normalizers.Replace(tokenizers.Regex("\r\n?"), "\n")
    inner.normalizer = normalizers.Sequence([normalizers.Replace("\ufeff", ""), normalizers.NFC(), line_ends])
    # It raises an error, which quotes this, when it needs an unknown token that is itself unknown.
    inner.model.unk_token = "a character of this text"
    return inner.to_str()


def _write_template(tokenizer: SubwordTokenizer, folder: Path) -> None:
    """Make transformers add to a prompt what we add. A model trained here never saw its tokenizer's own template."""
    inner = tokenizers.Tokenizer.from_str(tokenizer.definition)
    if inner.encode("a").ids == [*tokenizer.prompt_start, *inner.encode("a", add_special_tokens=False).ids]:
        return
    ids, definition = list(tokenizer.prompt_start), json.loads(tokenizer.definition)
    start = {"id": "start", "ids": ids, "tokens": [inner.id_to_token(it) for it in ids]}
    inner.post_processor = processors.TemplateProcessing("start $A", "start $A start:1 $B:1", [start])
    write_json(folder / DEFINITION_FILE, definition | {"post_processor": json.loads(inner.to_str())["post_processor"]})
    original = {"original": {"post_processor": definition.get("post_processor")}}  # which keeps the fingerprint
    write_json(folder / DESCRIPTION_FILE, read_config(folder / DESCRIPTION_FILE) | original)


def _from_merges(folder: Path) -> str:
    try:
        inner = over_bytes(models.BPE.from_file(*(str(folder / file) for file in OLDER_FILES)))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(
            f"{' or '.join(OLDER_FILES)} in {folder} is damaged ({error}). Copy them again, or give --tokenizer."
        ) from error
    if inner.token_to_id(END_OF_TEXT) is not None:
        inner.add_special_tokens([END_OF_TEXT])
    return inner.to_str()
