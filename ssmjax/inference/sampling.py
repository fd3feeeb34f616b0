"""The text half of generation: prompts in, pieces of continuation out."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from msgspec import Meta

from ssmjax.arrays import Params, State
from ssmjax.data.chat_format import chat_format
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.inference.decoding import (
    PROMPT_LENGTHS,
    Filter,
    Penalties,
    Scores,
    draw_tokens,
    prefill,
    prefill_and_score,
    put_row,
    spare_bytes,
    states_that_fit,
    take_rows,
)
from ssmjax.inference.prefix_cache import PrefixCache
from ssmjax.models.caches import resized, room_for
from ssmjax.models.contract import LanguageModel
from ssmjax.settings.validation import Fraction, Natural, NonNegative, Positive, Share, build

TOKENS_A_CALL = 32
REPLY_TOKENS = 1024  # the most in a chat's reply, unless the caller says otherwise
_LARGEST = 1e30  # temperature or penalty: a float32 still holds a logit times this
# The entries of a generation_config.json that are honoured besides do_sample, and the field that each sets.
GENERATION_KEYS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
GENERATION_KEYS |= {"max_new_tokens": "max_tokens", "stop_strings": "stop"}

TopK = Annotated[int, Meta(ge=-1, description="at least 1, or 0 or -1 for no limit")]


@dataclass(frozen=True)
class Sampling:
    max_tokens: Natural = 200
    temperature: NonNegative = 0.8  # 0 always takes the likeliest token
    top_k: TopK | None = None
    top_p: Share | None = None
    stop: tuple[str, ...] = ()
    seed: Natural | None = None
    min_p: Fraction | None = None  # drops the tokens that are less than this share as likely as the likeliest
    repetition_penalty: Positive | None = None  # above 1, makes every token of the text so far less likely

    def within(self, context: int | None, prompt_tokens: int) -> "Sampling":
        """For a reply, which ends where the context does. Going on would forget how the conversation began."""
        return replace(self, max_tokens=min(self.max_tokens, context - prompt_tokens)) if context else self


def model_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Sampling` that the entries of a model's generation_config.json set."""
    entries = dict(generation)
    if entries.get("do_sample"):  # the file leaves out whatever equals transformers' own defaults
        entries = {"temperature": 1.0, "top_k": 50} | entries
    elif "do_sample" in entries:
        entries["temperature"] = 0.0
    if entries.get("top_p") == 0:  # keeps the likeliest token alone
        entries |= {"top_p": 1.0, "top_k": 1}
    defaults = {field: entries[key] for key, field in GENERATION_KEYS.items() if key in entries}
    checked = build(Sampling, defaults, "generation_config.")
    return {field: getattr(checked, field) for field in defaults}


def sampling_for(tokenizer: Tokenizer, options: Mapping[str, Any], **fallback: Any) -> Sampling:
    """The caller's `options`. Where one is None or absent, the model's default holds, and otherwise `fallback`."""
    given = {name: value for name, value in options.items() if value is not None}
    return build(Sampling, fallback | model_defaults(tokenizer.generation) | given)


class Continuation:
    """One row's tokens as text. It holds back whatever may yet turn out to be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: np.ndarray, sampling: Sampling) -> None:
        self._endings, self._stops = tokenizer.endings, [stop for stop in sampling.stop if stop]
        self._decoder = tokenizer.stream(after=() if tuple(prompt) == tokenizer.prompt_start else prompt)
        self._held, self.remaining = "", sampling.max_tokens
        self.tokens = 0  # generated so far
        self.stopped = False  # by a stop string or the end of the text, rather than by its length
        self.ended = False  # by a token that ends the text, which `tokens` does not count

    @property
    def finished(self) -> bool:
        return self.remaining == 0

    def push(self, tokens: np.ndarray) -> str:
        # One at a time where a stop string may come, so that the count ends with it.
        pieces = tokens[:, None] if self._stops else [tokens]
        return "".join(self._push(piece) for piece in pieces if not self.finished)

    def _push(self, tokens: np.ndarray) -> str:
        tokens = tokens[: self.remaining]
        self.remaining -= len(tokens)
        if len(ends := np.flatnonzero(np.isin(tokens, self._endings))):
            tokens, self.remaining, self.stopped, self.ended = tokens[: ends[0]], 0, True, True
        self.tokens += len(tokens)
        text = self._held + self._decoder.push(tokens)
        if self.finished:
            text += self._decoder.finish(is_cut=not self.ended)
        if found := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            self.remaining, self.stopped = 0, True
            return text[: min(found)[1]]
        begun = (n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        certain = len(text) - (0 if self.finished else max(begun, default=0))
        self._held = text[certain:]
        return text[:certain]


class Row:
    """One prompt and what it has generated. Making one checks the prompt.

    `is_reply` marks a turn of a chat, and `continues` one whose start is in the prompt, so that a first space is kept.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: str | np.ndarray,
        sampling: Sampling,
        random: np.random.Generator,
        is_reply: bool = False,
        continues: bool = False,
    ) -> None:
        ids = tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt
        self.sampling, self.random, self.prompt_tokens = sampling, random, len(ids)
        self.is_new_turn = is_reply  # until its state has been kept for the next turn
        self.passing_tokens = chat_format(tokenizer).passing_tokens if is_reply and tokenizer.chat_template else 0
        self.text = Continuation(tokenizer, ids[:0] if is_reply and not continues else ids, sampling)
        self.window: list[int] = ids.tolist() or [tokenizer.start_token]  # the state has read all but the last
        # Kept apart from the window, which forgets what a model with a limited context can no longer read.
        self.seen = np.zeros(tokenizer.vocabulary_size, bool)
        self.seen[self.window] = True
        self.scores: list[Scores] | None = None  # of the echoed tokens, and then of those drawn
        self.echoed_tokens = 0

    @property
    def most_tokens(self) -> int:
        """That its state will ever need room for."""
        return self.prompt_tokens + self.sampling.max_tokens + TOKENS_A_CALL

    def keep_scores(self, echo: bool) -> None:
        """With `echo`, those of the prompt too, which must fit the model's context. Its first token has none."""
        self.echoed_tokens = self.prompt_tokens if echo else 0
        self.scores = [Scores(self.window[0], None, None, None)] if self.echoed_tokens else []


class Decoder:
    """Generates rows as one batch, which they join and leave at any time. `sizes` are the batches it may compile."""

    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, sizes: Sequence[int], prefixes: PrefixCache | None = None
    ) -> None:
        self._prefixes = prefixes or PrefixCache(0, 0)
        self._model, self._known, self._sizes = model, tokenizer.vocabulary_size, sizes
        self._limit = model.context_limit() or sys.maxsize
        self._places: dict[Row, int] = {}
        # Rows outside the batch: each one's state, and how much of its window that holds.
        self._parked: WeakKeyDictionary[Row, tuple[State, int]] = WeakKeyDictionary()
        self._size = 0
        self._state: State = None

    def advance(self, params: Params, rows: Sequence[Row], most: int = TOKENS_A_CALL) -> list[np.ndarray]:
        """The next tokens of each of `rows`: at least one, and at most `most`."""
        self._seat(params, rows)
        until_limit = min(self._limit + 1 - len(row.window) for row in rows)
        count = min(most, TOKENS_A_CALL, until_limit, max(row.text.remaining for row in rows))
        token, top_k = np.zeros(self._size, np.int32), np.full(self._size, self._known, np.int32)
        temperature, top_p = np.ones((2, self._size), np.float32)
        uniforms = np.zeros((TOKENS_A_CALL, self._size), np.float32)
        for row, place in self._places.items():
            token[place], temperature[place] = row.window[-1], min(row.sampling.temperature, _LARGEST)
            top_p[place] = row.sampling.top_p or 1
            if row.sampling.top_k and 0 < row.sampling.top_k < self._known:
                top_k[place] = row.sampling.top_k
            uniforms[:count, place] = row.random.random(count, np.float32)
        limits = Filter(top_k, top_p) if (top_k < self._known).any() or (top_p < 1).any() else None
        options = temperature, limits, self._penalties(), any(row.scores is not None for row in rows)
        drawn, scores, self._state = self._draw(params, token, self._state, uniforms, np.int32(count), *options)
        tokens, scores = np.asarray(drawn)[:count], jax.device_get(scores)
        found = [tokens[:, self._places[row]] for row in rows]
        for row, new in zip(rows, found, strict=True):
            row.window += new.tolist()
            row.seen[new] = True
            if row.scores is not None:
                row.scores += map(Scores, *(it[:count, self._places[row]] for it in scores))
            if len(row.window) > self._limit:
                # Learned positions cannot slide. Reading the later half afresh costs one more token's work a token.
                del self._places[row], row.window[: -max(1, self._limit // 2)]
        return found

    def prefill(self, params: Params, row: Row) -> bool:
        """Read one more piece of what the row's state lacks. Returns whether that was all."""
        if row in self._places:
            return True
        del row.window[: -self._limit]
        if row.is_new_turn and row not in self._parked:
            self._parked[row] = self._prefixes.recall(row.window[:-1])
        state, done = self._parked.get(row, (None, 0))
        lasting = len(row.window) - max(1, row.passing_tokens)  # the tokens that the next turn will begin with
        piece = row.window[done : lasting if row.is_new_turn and done < lasting else -1][: PROMPT_LENGTHS[-1]]
        if piece and row.scores and len(row.scores) < row.echoed_tokens:
            scores, state = prefill_and_score(
                self._model, self._known, params, row.window[done:][: len(piece) + 1], state, done
            )
            row.scores[done + 1 :] = map(Scores, *scores)
            self._parked[row] = state, done + len(piece)
        elif piece or state is None:
            state = jax.block_until_ready(prefill(self._model, params, [np.array(piece, np.int32)], state, done))
            self._parked[row] = state, done + len(piece)
        done += len(piece)
        # Kept here, and not after the reply: that state has run past the reply's end, and a client may edit the reply.
        if row.is_new_turn and done >= lasting:
            self._prefixes.keep(row.window[:done], state)
            row.is_new_turn = False
        return done == len(row.window) - 1

    def unread(self, row: Row) -> int:
        """How many tokens `prefill` has yet to read, for a row outside the batch."""
        _, done = self._parked.get(row, (None, 0))
        return min(len(row.window), self._limit) - 1 - done

    def _draw(self, *arguments: Any) -> tuple[Any, Any, State]:
        return draw_tokens(self._model, self._known, *arguments)

    def _penalties(self) -> Penalties | None:
        """None if no row has any, so that such a batch runs a program without them."""
        repetition, min_p = np.ones(self._size, np.float32), np.zeros(self._size, np.float32)
        for row, place in self._places.items():
            repetition[place] = min(max(row.sampling.repetition_penalty or 1, 1 / _LARGEST), _LARGEST)
            min_p[place] = row.sampling.min_p or 0
        if (repetition == 1).all() and not min_p.any():
            return None
        seen = np.zeros((self._size, self._known), bool)
        for row, place in self._places.items():
            seen[place] = row.seen
        return Penalties(*jax.device_put((repetition, min_p, seen)))

    def _seat(self, params: Params, rows: Sequence[Row]) -> None:
        """Make the batch of `rows`, with room for the longest of them and its next tokens."""
        room = room_for(min(max(len(row.window) for row in rows), self._limit) + TOKENS_A_CALL - 1)
        places = {row: self._places[row] for row in rows if row in self._places}
        for row in (row for row in self._places if row not in places and not row.text.finished):
            own = take_rows(self._state, np.array([self._places[row]]))
            self._parked[row] = resized(self._model, own, room_for(len(row.window))), len(row.window) - 1
        size = next(size for size in self._sizes if size >= len(rows))
        if places and size < self._size:
            places = self._rebatch(places, size)
        # Between the two, so that the larger batch never has the larger room.
        self._state = resized(self._model, self._state, room) if places else None
        if places and size > self._size:
            places = self._rebatch(places, size)
        for row in (row for row in rows if row not in places):
            while not self.prefill(params, row):
                pass
            read = resized(self._model, self._parked.pop(row)[0], room)
            place = min(set(range(size)) - set(places.values()))
            if places:
                self._state = put_row(self._state, place, read)
            else:
                self._state = read if size == 1 else take_rows(read, np.zeros(size, int))
            places[row] = place
        self._places, self._size = places, size

    def _rebatch(self, places: dict[Row, int], size: int) -> dict[Row, int]:
        self._state = take_rows(self._state, np.resize(list(places.values()), size))
        return {row: place for place, row in enumerate(places)}


def generate(
    model: LanguageModel, params: Params, tokenizer: Tokenizer, prompts: Sequence[str], sampling: Sampling
) -> Iterator[tuple[int, str]]:
    """Continue `prompts`, as many at once as fit. Yields (the prompt's index, a piece of its continuation)."""
    randoms = np.random.default_rng(sampling.seed).spawn(len(prompts))
    rows = [Row(tokenizer, prompt, sampling, random) for prompt, random in zip(prompts, randoms, strict=True)]
    size = len(rows)
    if size > 1:
        fitting = states_that_fit(model, max(row.most_tokens for row in rows), spare_bytes(model))
        size = min(size, max(1, fitting - 2))  # a row is read beside the batch
    decoder = Decoder(model, tokenizer, [size])
    while going := dict([(index, row) for index, row in enumerate(rows) if not row.text.finished][:size]):
        for (index, row), tokens in zip(going.items(), decoder.advance(params, list(going.values())), strict=True):
            if piece := row.text.push(tokens):
                yield index, piece


def reply(
    model: LanguageModel,
    params: Params,
    tokenizer: Tokenizer,
    prompt: np.ndarray,
    sampling: Sampling,
    prefixes: PrefixCache,
    continues: bool = False,
) -> Iterator[str]:
    """The next turn of the chat whose ids are `prompt`, in pieces."""
    row = Row(
        tokenizer,
        prompt,
        sampling,
        np.random.default_rng(sampling.seed).spawn(1)[0],
        is_reply=True,
        continues=continues,
    )
    decoder = Decoder(model, tokenizer, [1], prefixes)
    while not row.text.finished:
        # Few at a time, so that a slow model's words flow, and little is drawn past the reply's end.
        if piece := row.text.push(decoder.advance(params, [row], TOKENS_A_CALL // 8)[0]):
            yield piece


def complete(
    model: LanguageModel, params: Params, tokenizer: Tokenizer, prompts: Sequence[str], sampling: Sampling
) -> list[str]:
    """Each prompt's whole continuation."""
    texts = [""] * len(prompts)
    for index, piece in generate(model, params, tokenizer, prompts, sampling):
        texts[index] += piece
    return texts
