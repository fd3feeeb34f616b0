"""Needles: a fact that cannot be guessed, hidden in real text and asked for at its end."""

import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.reporting import Reporter

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)  # the share of the text that comes before the fact

# The question is the fact's own beginning, so a model needs no instruction to complete it.
_CUE = "\nThe secret password of the amber gate is"
_ENDING = ".\n"
_SECRET_LENGTH = 6
_TOKENS_DRAWN_FROM = 4_000_000


class Fact(NamedTuple):
    cue: np.ndarray
    secret: np.ndarray
    ending: np.ndarray


class Needle(NamedTuple):
    tokens: np.ndarray  # the text with the fact in it, then the cue again, then the secret
    secret: np.ndarray
    depth: float
    distance: int  # in tokens, from the secret to its repetition


class Haystack:
    """Makes needles of any of `lengths`. Each depends only on the text, the tokenizer, its length and its number."""

    def __init__(self, text: np.ndarray, tokenizer: Tokenizer, lengths: Sequence[int], reporter: Reporter) -> None:
        self._tokenizer = tokenizer
        self._start = np.array(tokenizer.prompt_start, np.int32)
        # A model may have learned to forget everything where a document ends.
        head = np.asarray(text[:_TOKENS_DRAWN_FROM], np.int32)
        self._text = head[~np.isin(head, [*tokenizer.endings, *tokenizer.prompt_start])]
        if len(self._text) < max(lengths):
            raise UserError(
                f"That text gives {len(self._text):,} tokens, too few for a length of {max(lengths):,}. "
                "Give --data more text, or lower --lengths."
            )
        self._can_spell = _can_spell(tokenizer, _CUE + string.ascii_lowercase + _ENDING)
        if not self._can_spell:
            reporter.warn("This tokenizer cannot write the needle's sentence, so each fact is a row of random tokens.")

    def needle(self, length: int, number: int) -> Needle:
        fact = self._fact(np.random.default_rng(number))
        stated, asked = np.concatenate(fact), np.concatenate([fact.cue, fact.secret])
        room = length - len(self._start) - len(stated) - len(asked)
        if room < 0:
            raise UserError(
                f"A needle and its question take {length - room} tokens, more than the length of {length}. "
                "Raise --lengths, which may need a model with a larger model.context."
            )
        first = np.random.default_rng([length, number]).integers(len(self._text) - room + 1)
        depth = DEPTHS[number % len(DEPTHS)]
        before, after = np.split(self._text[first : first + room], [round(depth * room)])
        tokens = np.concatenate([self._start, before, stated, after, asked])
        return Needle(tokens, fact.secret, depth, len(stated) + len(after))

    def _fact(self, random: np.random.Generator) -> Fact:
        if not self._can_spell:
            cue, secret = random.choice(np.unique(self._text), (2, _SECRET_LENGTH))
            return Fact(cue, secret, secret[:0])
        statement = f"{_CUE} {''.join(random.choice(list(string.ascii_lowercase), _SECRET_LENGTH))}"
        # Each part gets the tokens that it has within the sentence.
        ends = [len(self._tokenizer.encode(it)) for it in (_CUE, statement)]
        return Fact(*np.split(self._tokenizer.encode(statement + _ENDING), ends))


def _can_spell(tokenizer: Tokenizer, text: str) -> bool:
    try:
        return tokenizer.decode(tokenizer.encode(text)).lower().split() == text.lower().split()
    except UserError:
        return False
