"""The files beside tokenizer.json, which name special tokens, add tokens and change how text is split."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from ssmjax.convert.hf.config import CONFIG, Config
from ssmjax.convert.hf.family import Family
from ssmjax.convert.vocabulary import CHAT_TEMPLATE, TOKENIZER_CONFIG
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.subword import DEFINITION_FILE, END_OF_TEXT, SubwordTokenizer
from ssmjax.errors import UserError
from ssmjax.reporting import Reporter

_TOKENS_MAP = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
NAMED_TEMPLATES = {name: f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")}
SIDE_FILES = (TOKENIZER_CONFIG, _TOKENS_MAP, _ADDED_TOKENS, CHAT_TEMPLATE)
UNREADABLE = ("tokenizer.model", "tekken.json", "vocab.txt")

# The classes whose rules we know, with the special tokens that each assumes. The first takes tokenizer.json as it is.
_PLAIN = "PreTrainedTokenizer"
_ONE_TOKEN = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)
_QWENS_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT)
_CLASSES = {
    _PLAIN: {},
    "TokenizersBackend": {},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": _ONE_TOKEN,
    "GPTNeoXTokenizer": _ONE_TOKEN | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _QWENS_TOKENS,
    "Qwen3_5Tokenizer": _QWENS_TOKENS,
}
_QWENS_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How a class splits text into words. Qwen3.5 counts combining marks as letters.
WORDS = {
    "Qwen2Tokenizer": _QWENS_WORDS % (r"\p{L}", r"\p{L}"),
    "Qwen3_5Tokenizer": _QWENS_WORDS % (r"[\p{L}\p{M}]", r"\p{L}\p{M}"),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_HARMLESS = (
    # Read by some classes only.
    *("add_prefix_space", "legacy", "add_bos_token", "add_eos_token", "trim_offsets", "errors", "sp_model_kwargs"),
    # Padding, cutting and tidying, which a caller of transformers asks for.
    *("model_max_length", "max_len", "max_length", "stride", "truncation_side", "truncation_strategy", "padding_side"),
    *("pad_to_multiple_of", "pad_token_type_id", "model_input_names", "clean_up_tokenization_spaces"),
    *("spaces_between_special_tokens", "use_default_system_prompt"),
    # Notes of the program that wrote the file.
    *("name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_size", "backend", "use_fast", "from_slow"),
    *("is_local", "local_files_only", "model_specific_special_tokens", "chat_template", "tokenizer_class"),
    *("processor_class", "pretokenize_regex"),
)


@dataclass(frozen=True)
class TokenizerFiles:
    folder: Path
    options: Config  # tokenizer_config.json
    kind: str  # the class of tokenizer that transformers would use

    @classmethod
    def read(cls, folder: Path, family: Family) -> "TokenizerFiles":
        options = Config.read(folder / TOKENIZER_CONFIG)
        if options.get("added_tokens_decoder") is None:  # which has taken the place of the older files
            options.values.update(Config.read(folder / _TOKENS_MAP).values)
        kind = options.get("tokenizer_class") or Config.read(folder / CONFIG).get("tokenizer_class")
        kind = str(kind or family.tokenizer_class or _PLAIN).removesuffix("Fast")
        if kind == "LlamaTokenizer":  # often named by mistake for a vocabulary of bytes, as transformers knows
            definition = Config.read(folder / DEFINITION_FILE)
            kind = _PLAIN if "ByteLevel" in f"{definition.get('pre_tokenizer')} {definition.get('decoder')}" else kind
        return cls(folder, options, kind if family.obeys_tokenizer_class else _PLAIN)

    def named_tokens(self, tokenizer: SubwordTokenizer) -> dict[str, str]:
        """The spelling of eos_token and its like. What a class assumes counts only if the vocabulary has it."""
        assumed = _CLASSES.get(self.kind, {}).items()
        named: dict[str, Any] = {name: it for name, it in assumed if tokenizer.token_id(it) is not None}
        named |= {name: self.options.get(name) for name in self.options.values if name.endswith("_token")}
        if isinstance(extra := self.options.get("extra_special_tokens"), dict):
            named |= extra
        return {name: spelling for name, it in named.items() if (spelling := _spelling(it))}

    def completed(self, tokenizer: SubwordTokenizer, rows: int, reporter: Reporter) -> SubwordTokenizer:
        """With the rules and the tokens that these files add. `rows` is the model's number of tokens."""
        self._check_class()
        inner = tokenizers.Tokenizer.from_str(tokenizer.definition)
        before = inner.to_str()
        if self.kind == "LlamaTokenizer" and (self.folder / DEFINITION_FILE).is_file():
            self._use_llamas_rules(inner)
        elif self.kind in ("GPT2Tokenizer", "GPTNeoXTokenizer"):
            inner = _with_prefix_space(inner, bool(self.options.get("add_prefix_space")))
        elif self.kind in WORDS and not (self.folder / DEFINITION_FILE).is_file():
            _use_qwens_rules(inner, WORDS[self.kind])
        if beyond := self._add_tokens(inner, tokenizer, rows):
            reporter.warn(f"The model has no weights for the tokens {', '.join(beyond[:5])}, so they stay text.")
        if unknown := self.options.unread(_HARMLESS):
            reporter.warn(f"{self.options.path} sets {', '.join(unknown)}, which ssmjax does not know and ignores.")
        # An unchanged definition keeps its fingerprint, and so still matches the token stores that were made with it.
        return tokenizer if inner.to_str() == before else SubwordTokenizer(tokenizer.name, inner.to_str())

    def _check_class(self) -> None:
        own_rules = [
            name for name in ("auto_map", "split_special_tokens", "fix_mistral_regex") if self.options.get(name)
        ]
        if own_rules or self.kind not in _CLASSES:
            cause = f"sets {own_rules[0]}" if own_rules else f"names the tokenizer_class {self.kind}"
            raise UserError(
                f"{self.options.path} {cause}, whose rules ssmjax lacks. "
                f"To use tokenizer.json as it is, import with --tokenizer {self.folder}."
            )

    def _use_llamas_rules(self, inner: tokenizers.Tokenizer) -> None:
        """The class keeps only the file's vocabulary. Unless it is `legacy`, no ▁ follows a special token."""
        has_prefix = bool(self.options.get("add_prefix_space", True))
        scheme = "never" if not has_prefix else "always" if self.options.get("legacy") else "first"
        inner.normalizer = None
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if has_prefix else steps)

    def _add_tokens(self, inner: tokenizers.Tokenizer, tokenizer: SubwordTokenizer, rows: int) -> list[str]:
        """Returns those that are left out, since the model has no row for them."""
        listed = [it for name in _LISTS if isinstance(self.options.get(name), list) for it in self.options.get(name)]
        specials = list(filter(None, [*self.named_tokens(tokenizer).values(), *map(_spelling, listed)]))
        beyond = []
        for index, token in sorted(self._numbered_tokens(inner, specials).items()):
            if index >= rows:
                beyond.append(token.content)
                continue
            inner.add_tokens([token])
            if (found := inner.token_to_id(token.content)) != index:
                raise UserError(
                    f"{self.folder} adds the token {token.content!r} as id {index}, but its vocabulary gives it "
                    f"{found}. Correct {TOKENIZER_CONFIG} or {_ADDED_TOKENS}, or give --tokenizer."
                )
        added = {token.content for token in inner.get_added_tokens_decoder().values()}
        for spelling in dict.fromkeys(it for it in specials if it not in added):
            if inner.token_to_id(spelling) is None and inner.get_vocab_size() >= rows:
                beyond.append(spelling)
            else:
                inner.add_special_tokens([spelling])
        return list(dict.fromkeys(beyond))

    def _numbered_tokens(self, inner: tokenizers.Tokenizer, specials: list[str]) -> dict[int, AddedToken]:
        described = self.options.typed("added_tokens_decoder", dict)
        try:
            if described is not None:
                return {int(index): _added_token(entry) for index, entry in described.items()}
            own = inner.get_added_tokens_decoder()
            older = Config.read(self.folder / _ADDED_TOKENS).values.items()
            return {
                int(index): AddedToken(spelling, special=spelling in specials)
                for spelling, index in older
                if index not in own
            }
        except (ValueError, TypeError, KeyError) as error:
            file = self.folder / _ADDED_TOKENS if described is None else self.options.path
            raise UserError(f"{file} has a damaged added token ({error!r}). Correct it, or copy it again.") from error

    def template(self) -> str | None:
        """The chat template. Files take the place of those in tokenizer_config.json."""
        files = [("default", CHAT_TEMPLATE), *NAMED_TEMPLATES.items()]
        found = [(name, self.folder / file) for name, file in files if (self.folder / file).is_file()]
        named = {name: path.read_text("utf-8-sig", errors="replace") for name, path in found}
        stated = named or self.options.typed("chat_template", str | list | dict, {})
        if isinstance(stated, list):
            stated = {str(it.get("name")): it.get("template") for it in stated if isinstance(it, dict)}
        if isinstance(stated, str):
            return stated
        default, for_tools = (it if isinstance(it := stated.get(name), str) else None for name in NAMED_TEMPLATES)
        return _either(for_tools, default) if for_tools and default else default or for_tools


def _either(for_tools: str, default: str) -> str:
    """One template that chooses as transformers does. Jinja drops a last newline, and the one after a tag."""
    for_tools, default = for_tools.removesuffix("\n"), default.removesuffix("\n")
    return f"{{% if tools is defined and tools is not none %}}\n{for_tools}{{% else %}}\n{default}{{% endif %}}"


def _spelling(entry: Any) -> str | None:
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    return spelling if isinstance(spelling, str) else None


def _added_token(entry: dict[str, Any]) -> AddedToken:
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})


def splits_as(kind: str, tokenizer: Tokenizer) -> bool:
    """Whether that class of Qwen's, which keeps only a vocabulary, finds the words that the tokenizer does."""
    if not isinstance(tokenizer, SubwordTokenizer):
        return False
    steps = (json.loads(tokenizer.definition)["pre_tokenizer"] or {}).get("pretokenizers") or [{}]
    return steps[0].get("pattern") == {"Regex": WORDS[kind]}


def _use_qwens_rules(inner: tokenizers.Tokenizer, words: str) -> None:
    inner.normalizer = normalizers.NFC()
    into_words = pre_tokenizers.Split(tokenizers.Regex(words), "isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])


def _with_prefix_space(inner: tokenizers.Tokenizer, has_prefix: bool) -> tokenizers.Tokenizer:
    definition = json.loads(inner.to_str())
    whole = definition["pre_tokenizer"] or {}
    for step in whole.get("pretokenizers") or [whole]:
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = has_prefix
    return tokenizers.Tokenizer.from_str(json.dumps(definition))
