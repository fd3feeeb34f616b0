"""Speculative decoding for the DLM: its adapter drafts the token after the next, and its base checks the draft.

A draft is the adapter's likeliest token, and is accepted if the base draws that very token. The base uses the random
numbers of plain decoding, so drafts change how many passes a text takes, and not the text.
"""

import dataclasses
import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Params
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.inference.decoding import Filter, Penalties, choose, for_decoding, having_seen
from ssmjax.inference.sampling import Decoder, Row, Sampling
from ssmjax.models.dlm.foresight import Drafter, Memory
from ssmjax.models.dlm.model import DLM


class Drafted(NamedTuple):
    text: str
    drafts: int
    accepted: int
    tokens_per_second: float
    plain_tokens_per_second: float  # of the same text without drafts


class DraftDecoder(Decoder):
    """For one row."""

    def __init__(self, model: DLM, tokenizer: Tokenizer) -> None:
        super().__init__(model.drafter(), tokenizer, [1])
        self.drafts = self.accepted = 0

    def _draw(self, *arguments: Any) -> tuple[Array, None, Memory]:
        tokens, tally, memory = _draw_with_drafts(self._model, self._known, *arguments[:-1])
        self.drafts, self.accepted = (np.asarray(tally) + np.array([self.drafts, self.accepted])).tolist()
        return tokens, None, memory


def sample_with_drafts(model: DLM, params: Params, tokenizer: Tokenizer, prompt: str, sampling: Sampling) -> Drafted:
    """Decodes the text with drafts and without, to time both."""
    seed = np.random.SeedSequence(sampling.seed).entropy

    def decode(decoder: Decoder, sampling: Sampling) -> tuple[str, float]:
        row, text, drawn = Row(tokenizer, prompt, sampling, np.random.default_rng(seed).spawn(1)[0]), "", 0
        while not decoder.prefill(params, row):
            pass
        started = time.perf_counter()
        while not row.text.finished:
            [tokens] = decoder.advance(params, [row])
            text, drawn = text + row.text.push(tokens), drawn + len(tokens)
        return text, drawn / max(time.perf_counter() - started, 1e-9)

    for decoder in (DraftDecoder(model, tokenizer), Decoder(model, tokenizer, [1])):
        decode(decoder, dataclasses.replace(sampling, max_tokens=64, stop=()))  # so that no compilation is timed
    drafting = DraftDecoder(model, tokenizer)
    text, speed = decode(drafting, sampling)
    return Drafted(text, drafting.drafts, drafting.accepted, speed, decode(Decoder(model, tokenizer, [1]), sampling)[1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_with_drafts(
    model: Drafter,
    known_tokens: int,
    params: Params,
    token: Array,
    memory: Memory,
    uniforms: Array,
    count: Array,
    temperature: Array,
    limits: Filter | None,
    penalties: Penalties | None,
) -> tuple[Array, Array, Memory]:
    """As `draw_tokens`, but with the numbers of drafts made and accepted in place of scores."""
    model = for_decoding(model)

    def one_pass(carry: tuple) -> tuple:
        time, token, penalties, tokens, tally, memory = carry
        # The memory has not read `token` yet, so its draft is of the token after that one.
        draft = model.draft_logits(params, memory)[:, :known_tokens].argmax(axis=-1)
        logits, memories = model.read_together(params, jnp.stack([token, draft]), memory)
        outcomes = []
        for ahead, memory in enumerate(memories):
            token = choose(logits[ahead, :, :known_tokens], uniforms[time + ahead], temperature, limits, penalties)
            penalties, tokens = having_seen(penalties, token), tokens.at[time + ahead].set(token, mode="drop")
            outcomes.append((time + ahead + 1, token, penalties, memory))
        accepted = outcomes[0][1][0] == draft[0]
        taken = jax.tree.map(functools.partial(jnp.where, accepted & (time + 1 < count)), outcomes[1], outcomes[0])
        return *taken[:3], tokens, tally + jnp.array([1, accepted]), taken[3]

    start = 0, token, penalties, jnp.zeros(uniforms.shape, token.dtype), jnp.zeros(2, int), memory
    return jax.lax.while_loop(lambda carry: carry[0] < count, one_pass, start)[3:]
