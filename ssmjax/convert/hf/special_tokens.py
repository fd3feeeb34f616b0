"""The tokens with which a model's prompts start and its replies end, and its chat template."""

from collections.abc import Sequence
from typing import Any

import tokenizers

from ssmjax.convert.hf.config import Config
from ssmjax.convert.hf.family import Family
from ssmjax.convert.hf.tokenizer_files import TokenizerFiles
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.simple import IdTokenizer
from ssmjax.data.tokenizers.subword import DEFINITION_FILE, SubwordTokenizer
from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.reporting import Reporter


def stated(tokenizer: Tokenizer) -> dict[str, Any]:
    """Their entries in config.json and generation_config.json."""
    endings = tokenizer.endings
    return {
        "bos_token_id": next(iter(tokenizer.prompt_start), tokenizer.end_of_text),
        "eos_token_id": list(endings) if len(endings) > 1 else next(iter(endings), None),
    }


def adopt(
    tokenizer: Tokenizer,
    files: TokenizerFiles,
    template: str | None,
    configs: Sequence[Config],
    family: Family,
    reporter: Reporter,
) -> None:
    """Give the tokenizer those of its model. `configs` may state an eos_token_id. Bytes and characters have none."""
    # A GPT-2's bare ids stay plain, so that they still match the token stores that were prepared for it.
    if isinstance(tokenizer, IdTokenizer) and family.model_type != "gpt2":
        tokenizer.other_endings = tuple(dict.fromkeys(it for config in configs for it in _ids(config, tokenizer)))
    if not isinstance(tokenizer, SubwordTokenizer):
        return
    named = files.named_tokens(tokenizer)
    own = tokenizer.token_id(named["eos_token"]) if "eos_token" in named else None
    meant = [it for config in configs if not _is_unmeant(config, tokenizer, family) for it in _ids(config, tokenizer)]
    # Between documents the model's ids beat the tokenizer's, which often only ends a turn.
    separators = meant or ([] if own is None else [own])
    if separators and tokenizer.end_of_text not in separators:  # otherwise, it is known by its spelling
        tokenizer.end_of_text = separators[0]
    endings = dict.fromkeys([*meant, own])
    tokenizer.other_endings = tuple(it for it in endings if it is not None and it != tokenizer.end_of_text)
    if not tokenizer.is_stored:
        tokenizer.prompt_start, after = _around_text(tokenizer, files, named)
        tokenizer.starts_documents = bool(tokenizer.prompt_start)
        if after:
            reporter.note(
                f"transformers puts {tokenizer.decode(after)} after every text of this model. Here an end token "
                "follows each document in training, but no prompt, since a prompt is to be continued."
            )
    if template:
        tokenizer.chat_template = ChatTemplate(template, named)


def _is_unmeant(config: Config, tokenizer: SubwordTokenizer, family: Family) -> bool:
    """transformers writes its default id whatever the vocabulary, so that id may be ordinary text."""
    default = family.default_ending
    return default is not None and config.get("eos_token_id") == default and not tokenizer.is_marker(default)


def _ids(config: Config, tokenizer: Tokenizer) -> list[int]:
    ids = config.get("eos_token_id")
    listed = ids if isinstance(ids, list) else [ids]
    return [it for it in listed if type(it) is int and 0 <= it < tokenizer.vocabulary_size]


def _around_text(
    tokenizer: SubwordTokenizer, files: TokenizerFiles, named: dict[str, str]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What transformers 5 puts before and after a text. It reads add_bos_token only if there is no tokenizer.json."""
    if not (files.folder / DEFINITION_FILE).is_file():
        asked = {name: tokenizer.token_id(it) for name, it in named.items() if files.options.get(f"add_{name}")}
        start, end = asked.get("bos_token"), asked.get("eos_token")
        if start is not None or end is not None:
            return () if start is None else (start,), () if end is None else (end,)
    if files.kind == "GPTNeoXTokenizer":  # this class discards what the file adds
        return (), ()
    inner = tokenizers.Tokenizer.from_str(tokenizer.definition)
    inner.no_padding()
    inner.no_truncation()
    encoding = inner.encode("a")
    text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence == 0]
    return (tuple(encoding.ids[: text[0]]), tuple(encoding.ids[text[-1] + 1 :])) if text else ((), ())
