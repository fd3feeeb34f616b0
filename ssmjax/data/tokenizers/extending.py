"""Larger vocabularies, in which every earlier token keeps its id."""

from collections.abc import Iterable, Sequence

from ssmjax.data.tokenizers.base import SPECIAL_IDS, Tokenizer
from ssmjax.data.tokenizers.simple import CharacterTokenizer, IdTokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.errors import UserError
from ssmjax.formats.text import normalise


def with_characters(tokenizer: CharacterTokenizer, characters: Iterable[str]) -> Tokenizer:
    new = sorted(set(characters) - set(tokenizer.characters))
    return inheriting(CharacterTokenizer(tokenizer.characters + "".join(new)), tokenizer) if new else tokenizer


def with_tokens(tokenizer: Tokenizer, spellings: Sequence[str], special: bool = False) -> Tokenizer:
    """Each spelling is one token wherever text has it, unless it is `special`: text never turns into one of those."""
    if not (spellings := [normalise(it) for it in spellings]):
        return tokenizer
    if isinstance(tokenizer, IdTokenizer):
        remedy = "Import the model with its --tokenizer." if special else "Give --tokenizer a larger ids:N."
        raise UserError(f"The {tokenizer.name} tokenizer has no text, so it takes no {spellings[0]}. {remedy}")
    if isinstance(tokenizer, CharacterTokenizer):
        tokenizer = with_characters(tokenizer, (it for it in spellings if len(it) == 1))
        if not (spellings := [it for it in spellings if len(it) > 1]):
            return tokenizer
    import tokenizers  # slow to import, and bytes never need it

    from ssmjax.data.tokenizers.definitions import definition_of

    inner = tokenizers.Tokenizer.from_str(definition_of(tokenizer))
    if isinstance(tokenizer, CharacterTokenizer):
        inner.model.unk_token = "a character that it lacks"  # no such token, so that it is refused and not dropped
    known = set() if special else {token.content for token in inner.get_added_tokens_decoder().values()}
    if not (
        new := [tokenizers.AddedToken(it, normalized=False, special=special) for it in spellings if it not in known]
    ):
        return tokenizer
    inner.add_tokens(new)
    larger = SubwordTokenizer(tokenizer.name, inner.to_str())
    ids = larger.encode_each([it.content for it in new], reads_specials=True)
    if changed := [it.content for it, own in zip(new, ids, strict=True) if larger.decode(own) != it.content]:
        raise UserError(f"{tokenizer.name} would not decode the added token {changed[0]!r} as it is. Leave it out.")
    return inheriting(larger, tokenizer)


def inheriting(larger: Tokenizer, earlier: Tokenizer) -> Tokenizer:
    """With the chat format, the sampling settings, and the start and end tokens of `earlier`."""
    for name in (*SPECIAL_IDS, "starts_documents", "chat_template", "generation"):
        setattr(larger, name, getattr(earlier, name))
    if earlier.end_of_text is not None:
        larger.end_of_text = earlier.end_of_text
    return larger


def extends(larger: Tokenizer, earlier: Tokenizer) -> bool:
    """Whether `larger` has every token of `earlier`, under the same id."""
    if isinstance(larger, IdTokenizer) or isinstance(earlier, IdTokenizer):
        return isinstance(earlier, IdTokenizer) and larger.vocabulary_size >= earlier.vocabulary_size
    return _vocabulary(earlier).items() <= _vocabulary(larger).items()


def _vocabulary(tokenizer: Tokenizer) -> dict[str, int]:
    import tokenizers

    from ssmjax.data.tokenizers.definitions import definition_of

    return tokenizers.Tokenizer.from_str(definition_of(tokenizer)).get_vocab()
