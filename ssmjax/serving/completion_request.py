"""The body of a request to `/v1/completions`, checked and turned into rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ssmjax.data.chat import TooLong
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.errors import UserError
from ssmjax.formats.text import normalise
from ssmjax.inference.decoding import MOST_ALTERNATIVES
from ssmjax.inference.sampling import REPLY_TOKENS, Row, Sampling, sampling_for
from ssmjax.serving.completion_fields import supported_fields
from ssmjax.serving.logprobs import Logprobs
from ssmjax.serving.tool_calls import CallReader
from ssmjax.settings.validation import Count, Natural, Pace, build

MOST_TOKENS = 8192  # of a prompt, and of a completion
MOST_CHARACTERS = 32 * MOST_TOKENS  # of a prompt, so that a hopeless one is not encoded first
MOST_CHOICES = 32
MOST_LOGPROBS = 500_000  # in a reply
MOST_STOPS, LONGEST_STOP = 8, 128


@dataclass(frozen=True)
class Delivery:
    n: Count = 1
    stream: bool = False
    echo: bool = False
    logprobs: Natural | None = None  # how many of the likeliest tokens to give beside each one
    include_usage: bool = False
    tokens_per_second: Pace | None = None


@dataclass(frozen=True)
class CompletionRequest:
    delivery: Delivery
    rows: list[Row]  # `n` for each prompt
    echoes: list[str]  # what comes before each row's text
    logprobs: list[Logprobs]  # for each row, if they were asked for
    is_chat: bool
    call_readers: Sequence[CallReader] = ()  # for each row, if it may call tools

    @classmethod
    def parse(
        cls,
        body: dict[str, Any],
        tokenizer: Tokenizer,
        context: int | None = None,
        is_chat: bool = False,
        continues: bool = False,
    ) -> "CompletionRequest":
        """`context` is the most tokens that the model reads. `is_chat` and `continues` are as for a `Row`."""
        with_start = body.get("add_special_tokens") is not False
        given = supported_fields(body | {"add_special_tokens": None} if tokenizer.prompt_start else body, tokenizer)
        if isinstance(given.get("stream_options"), dict):
            given["include_usage"] = given["stream_options"].get("include_usage") or False
        if isinstance(given.get("seed"), int):
            given["seed"] %= 2**32  # OpenAI's may be negative
        if given.get("top_p") == 0:
            given |= {"top_p": None, "top_k": 1}
        if is_chat and given.get("max_tokens") == -1:  # llama.cpp's and LM Studio's way to set no limit
            given["max_tokens"] = MOST_TOKENS
        chosen = {name: given[name] for name in Sampling.__dataclass_fields__ if name in given}
        sampling = sampling_for(tokenizer, chosen, max_tokens=REPLY_TOKENS if is_chat else 16, temperature=1.0)
        delivery = build(Delivery, {name: given[name] for name in Delivery.__dataclass_fields__ if name in given})
        prompts = given.get("prompt", "")
        if not isinstance(prompts, list) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if is_chat or "max_tokens" not in given:  # a chat's client sends a large number to mean a whole reply
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, MOST_TOKENS))
        _at_most(MOST_TOKENS, sampling.max_tokens, "tokens in max_tokens")
        _at_most(MOST_CHOICES, len(prompts) * delivery.n, "choices (prompts times n)")
        if "stop" in given:
            _at_most(MOST_STOPS, len(sampling.stop), "stop strings")
            _at_most(LONGEST_STOP, max(map(len, sampling.stop), default=0), "characters in a stop string")
        own = [_encode(prompt, tokenizer) for prompt in prompts]
        starts = [
            _missing_start(ids, tokenizer) if with_start and isinstance(prompt, str) else []
            for prompt, ids in zip(prompts, own, strict=True)
        ]
        whole = [np.array(start + ids, np.int32) for start, ids in zip(starts, own, strict=True)]
        _check_context(max(map(len, whole)), context, is_scored=delivery.echo and delivery.logprobs is not None)
        encoded = [ids for ids in whole for _ in range(delivery.n)]
        sampling = sampling.within(context, len(encoded[0])) if is_chat else sampling
        randoms = np.random.default_rng(sampling.seed).spawn(len(encoded))
        rows = [
            Row(tokenizer, ids, sampling, random, is_chat, continues)
            for ids, random in zip(encoded, randoms, strict=True)
        ]
        texts = [it if isinstance(it, str) else tokenizer.decode(it) for it in prompts for _ in range(delivery.n)]
        logprobs = []
        if delivery.logprobs is not None:
            for number, row in enumerate(rows):
                row.keep_scores(delivery.echo)
                added = len(starts[number // delivery.n])
                logprobs.append(Logprobs(tokenizer, row, texts[number], added, delivery.logprobs))
            _check_scoring(rows, delivery.logprobs)
        return cls(delivery, rows, texts if delivery.echo else [""] * len(rows), logprobs, is_chat)


def check_length(limit: int, count: int, what: str) -> None:
    """Against the server's own limits, which hold whatever the model's context."""
    if count > limit:
        raise TooLong(f"This server reads at most {limit:,} {what}, and this has {count:,}. Shorten it.")


def _check_context(tokens: int, context: int | None, is_scored: bool) -> None:
    most = min(context or MOST_TOKENS, MOST_TOKENS)
    if tokens > most:
        reader = "model" if most == context else "server"
        hint = f" For lm-evaluation-harness, add max_length={most} to --model_args." * is_scored
        raise TooLong(
            f"This {reader} reads at most {most:,} tokens in a prompt, and this has {tokens:,}. Shorten it.{hint}"
        )


def _check_scoring(rows: list[Row], alternatives: int) -> None:
    _at_most(MOST_ALTERNATIVES, alternatives, "in logprobs")
    tokens = sum(row.echoed_tokens + row.sampling.max_tokens for row in rows)
    _at_most(MOST_LOGPROBS, tokens * (alternatives + 1), "log-probabilities (tokens times one more than logprobs)")


def _encode(prompt: Any, tokenizer: Tokenizer) -> list[int]:
    if isinstance(prompt, list) and all(type(it) is int and 0 <= it < tokenizer.vocabulary_size for it in prompt):
        return prompt
    if not isinstance(prompt, str):
        raise UserError(f"A prompt must be text, or a list of token ids below {tokenizer.vocabulary_size:,}.")
    check_length(MOST_CHARACTERS, len(prompt), "characters in a prompt")
    if isinstance(tokenizer, SubwordTokenizer):  # a client that applies the chat template itself spells its markers
        return tokenizer.encode_each([normalise(prompt)], reads_specials=True)[0]
    return tokenizer.encode(prompt).tolist()


def _missing_start(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Most chat templates write the start token, and no model was trained on two of them."""
    start = list(tokenizer.prompt_start)
    return [] if ids[: len(start)] == start else start


def _at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise UserError(f"A request may have at most {limit:,} {what}, and this has {count:,}. Ask for less.")
