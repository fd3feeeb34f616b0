"""A tokenizer as the entries `tokenizer.ggml.*`. llama.cpp reads no rules from a file: it picks one of its own."""

import json
from typing import Any

import tokenizers

from ssmjax.convert.hf.tokenizer_files import WORDS
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.simple import ByteTokenizer, CharacterTokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.errors import UserError
from ssmjax.reporting import Reporter

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 3, 4, 5, 6
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_GPT4_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# The steps of a tokenizer.json, as `_steps` spells them, and the entries that make llama.cpp do the same.
_RULES: dict[tuple[str, ...], dict[str, Any]] = {
    ("bytes in words",): {"model": "gpt2", "pre": "gpt-2"},
    ("digits", "bytes in words"): {"model": "gpt2", "pre": "smollm"},
    (_GPT4_WORDS, "bytes"): {"model": "gpt2", "pre": "dbrx"},
    (_GPT4_WORDS, "bytes", "ignore_merges"): {"model": "gpt2", "pre": "llama-bpe"},
    (WORDS["Qwen2Tokenizer"], "bytes"): {"model": "gpt2", "pre": "qwen2"},
    (WORDS["Qwen3_5Tokenizer"], "bytes"): {"model": "gpt2", "pre": "qwen35"},
    ("prefix", "spaces", "byte_fallback"): {"model": "llama", "add_space_prefix": True},
    ("spaces", "byte_fallback"): {"model": "llama", "add_space_prefix": False},
}


def describe_tokens(tokenizer: Tokenizer, reporter: Reporter) -> dict[str, Any]:
    if isinstance(tokenizer, SubwordTokenizer):
        return _subwords(tokenizer) | _special_ids(tokenizer)
    if isinstance(tokenizer, ByteTokenizer):
        pieces = [bytes([byte]) for byte in range(tokenizer.vocabulary_size)]
    elif isinstance(tokenizer, CharacterTokenizer):
        pieces = [character.encode() for character in tokenizer.characters]
    else:
        reporter.note(f"The tokenizer {tokenizer.name} has no text, so llama.cpp cannot give this model a text prompt.")
        return {"model": "no_vocab"}
    # RWKV's tokenizer looks bytes up in a plain list. The others would take one of our tokens for the end of the text.
    return {"model": "rwkv", "tokens": ["".join(f"\\x{byte:02x}" for byte in piece) for piece in pieces]}


def _subwords(tokenizer: SubwordTokenizer) -> dict[str, Any]:
    inner = tokenizers.Tokenizer.from_str(tokenizer.definition)
    definition = json.loads(inner.to_str())  # in today's spelling, however old the file
    model = definition["model"]
    steps = [*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])]
    options = ("ignore_merges", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
    rules = _RULES.get((*steps, *(name for name in options if model.get(name))))
    if model["type"] != "BPE" or rules is None:
        raise _refusal(tokenizer, "splits text in a way that llama.cpp is not known to share")
    tokens = [inner.id_to_token(index) for index in range(tokenizer.vocabulary_size)]
    kinds = [_NORMAL if token else _UNUSED for token in tokens]
    for added in definition["added_tokens"]:
        kinds[added["id"]] = _CONTROL if added["special"] else _USER_DEFINED
    entries = rules | {"tokens": [it or f"[PAD{index}]" for index, it in enumerate(tokens)], "token_type": kinds}
    if rules["model"] == "gpt2":
        # The list may not be empty, and no text holds these two words.
        return entries | {"merges": [" ".join(pair) for pair in model["merges"]] or ["[PAD] [PAD]"]}
    if not model["vocab"].keys() >= set(_BYTE_TOKENS):
        raise _refusal(tokenizer, "lacks tokens for some bytes")
    for token in _BYTE_TOKENS:
        kinds[model["vocab"][token]] = _BYTE
    # This tokenizer has no merges. It joins the pair whose token has the highest score.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    return entries | {"scores": [-float(ranks.get(token or "", len(model["merges"]))) for token in tokens]}


def _steps(step: dict[str, Any] | None) -> list[str]:
    """A normalizer or a pre-tokenizer, as a word for each thing that it does."""
    match step:
        case None | {"type": "NFC"}:  # llama.cpp takes text to be composed already
            return []
        case {"normalizers": parts} | {"pretokenizers": parts}:
            return [word for part in parts for word in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": in_words}:
            return ["bytes in words" if in_words else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert} if (
            behavior == "Isolated" or (behavior == "Removed" and invert)
        ):
            return [pattern]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["prefix"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["spaces"]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return ["spaces"] if scheme == "never" else ["prefix", "spaces"]
    return ["unknown"]


def _special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    if not tokenizer.endings:
        raise _refusal(tokenizer, "has no end-of-text token, so llama.cpp would stop at an ordinary one")
    if len(tokenizer.prompt_start) > 1:
        raise _refusal(tokenizer, "starts a prompt with several tokens, and llama.cpp with at most one")
    if len(tokenizer.endings) > len(_END_KEYS):
        raise _refusal(tokenizer, f"has {len(tokenizer.endings)} end tokens, and GGUF holds at most {len(_END_KEYS)}")
    start = {"bos_token_id": tokenizer.start_token, "add_bos_token": bool(tokenizer.prompt_start)}
    return start | {"add_eos_token": False} | dict(zip(_END_KEYS, tokenizer.endings, strict=False))


def _refusal(tokenizer: Tokenizer, reason: str) -> UserError:
    return UserError(
        f"The tokenizer {tokenizer.name} {reason}. Use --format hf, or train with --tokenizer byte, char, bpe or gpt2."
    )
