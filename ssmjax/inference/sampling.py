"""The text half of generation: prompts in, pieces of continuation out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ssmjax.arrays import Params
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.inference.decoding import Filter, draw_tokens, read_prompts
from ssmjax.models.contract import LanguageModel
from ssmjax.validation import Count, Natural, NonNegative, Range

_TOKENS_A_CALL = 32


@dataclass(frozen=True)
class Sampling:
    max_tokens: Natural = 200
    temperature: NonNegative = 0.8  # 0 always takes the likeliest token
    top_k: Count | None = None
    top_p: Annotated[float, Range(lambda value: 0 < value <= 1, "above 0 and at most 1")] | None = None
    stop: tuple[str, ...] = ()
    seed: Natural | None = None


class Continuation:
    """One row's tokens as text. It holds back whatever may yet turn out to be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: np.ndarray, sampling: Sampling) -> None:
        self._end_of_text, self._stops = tokenizer.end_of_text, [stop for stop in sampling.stop if stop]
        self._decoder = tokenizer.stream(after=prompt)
        self._held, self._remaining = "", sampling.max_tokens

    @property
    def finished(self) -> bool:
        return self._remaining == 0

    def push(self, tokens: np.ndarray) -> str:
        tokens = tokens[: self._remaining]
        self._remaining -= len(tokens)
        if len(ends := np.flatnonzero(tokens == self._end_of_text)):
            tokens, self._remaining = tokens[: ends[0]], 0
        text = self._held + self._decoder.push(tokens) + (self._decoder.finish() if self.finished else "")
        if found := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            self._remaining = 0
            return text[: min(found)[1]]
        begun = (n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        certain = len(text) - (0 if self.finished else max(begun, default=0))
        self._held = text[certain:]
        return text[:certain]


def generate(
    model: LanguageModel, params: Params, tokenizer: Tokenizer, prompts: Sequence[str], sampling: Sampling
) -> Iterator[tuple[int, str]]:
    """Continue all `prompts` at once. Yields (the prompt's index, a piece of its continuation)."""
    encoded = [tokenizer.encode(prompt) for prompt in prompts]
    rows = [Continuation(tokenizer, ids, sampling) for ids in encoded]
    if all(row.finished for row in rows):
        return
    encoded = [ids if len(ids) else np.array([tokenizer.start_token]) for ids in encoded]
    state = read_prompts(model, params, [ids[:-1] for ids in encoded])
    token = np.array([ids[-1] for ids in encoded], np.int32)

    size = tokenizer.vocabulary_size
    randoms = np.random.default_rng(sampling.seed).spawn(len(rows))
    temperature = np.full(len(rows), sampling.temperature, np.float32)
    top_k = np.full(len(rows), min(sampling.top_k or size, size), np.int32)
    top_p = np.full(len(rows), sampling.top_p or 1, np.float32)
    limits = Filter(top_k, top_p) if sampling.top_k or sampling.top_p else None
    while not all(row.finished for row in rows):
        uniforms = np.stack([random.random(_TOKENS_A_CALL, np.float32) for random in randoms], axis=1)
        drawn, state = draw_tokens(model, size, params, token, state, uniforms, temperature, limits)
        tokens = np.asarray(drawn)
        token = tokens[-1]
        for index, row in enumerate(rows):
            if not row.finished and (piece := row.push(tokens[:, index])):
                yield index, piece


def complete(
    model: LanguageModel, params: Params, tokenizer: Tokenizer, prompts: Sequence[str], sampling: Sampling
) -> list[str]:
    """Each prompt's whole continuation."""
    texts = [""] * len(prompts)
    for index, piece in generate(model, params, tokenizer, prompts, sampling):
        texts[index] += piece
    return texts
