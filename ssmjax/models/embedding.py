"""A stack's first stream: each token's row, and perhaps rows for its position and for the n-grams that it ends."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ssmjax.arrays import Part, State
from ssmjax.models.design import Design
from ssmjax.models.layers import Noise, dropout, scramble
from ssmjax.models.parameters import Parameter, with_role, zeros
from ssmjax.ops.products import table_rows
from ssmjax.ops.segments import Segments


@dataclass(frozen=True)
class Embedding:
    design: Design
    vocabulary_size: int
    width: int
    context: int

    def plan(self) -> Part:
        design = self.design
        tables = {"tokens": Parameter((self.vocabulary_size, self.width), design.embedding, token_axis=0)}
        if design.learned_positions:
            tables["positions"] = Parameter((self.context, self.width), design.embedding)
        if design.ngrams:
            tables["ngrams"] = Parameter((design.ngrams * design.ngram_rows, self.width // design.ngrams), zeros)
        return with_role("tables", tables)

    def initial_state(self, batch_size: int) -> State:
        """For each n-gram table, the hash of the tokens before the next."""
        return [np.zeros((batch_size, 1), np.uint32)] * self.design.ngrams

    @jax.named_scope("embedding")
    def __call__(
        self, tables: Part, tokens: Array, state: State, segments: Segments, noise: Noise, places: Array | None
    ) -> tuple[Float[Array, "batch time width"], State]:
        """Where the n-gram tables hold only some of their rows, `places` has the place of each row among those."""
        design = self.design
        x = table_rows(tables["tokens"], tokens)
        if design.embedding_multiplier != 1:
            x *= design.embedding_multiplier
        if design.learned_positions:
            positions = jnp.arange(tokens.shape[1]) if segments.is_plain else segments.positions
            # A position past the context gets NaN, where indexing would quietly repeat the last one.
            x += jnp.take(tables["positions"], positions, axis=0, mode="fill")
        if design.ngrams:
            rows, state = self.ngram_rows(tokens, state, segments)
            rows = rows if places is None else places[rows]
            # Whole rows are dropped, as those of an n-gram that training never saw will be missing.
            kept = dropout(jnp.ones((*rows.shape, 1)), design.ngram_dropout, noise, design.noise_by_time)
            x += (table_rows(tables["ngrams"], rows) * kept).reshape(x.shape)  # each order fills a share of the width
        return dropout(x, design.embedding_dropout, noise, design.noise_by_time), state

    def ngram_rows(self, tokens: Array, state: State, segments: Segments) -> tuple[Array, State]:
        """For each token, the rows of the n-grams that it ends: one in each of the tables, which lie end to end."""
        size = self.design.ngram_rows
        hashes = [tokens[..., None].astype(jnp.uint32) + 1]
        onward = []
        for before in state:
            shorter, last = segments.delay(hashes[-1], before)
            hashes.append(scramble(scramble(shorter) + hashes[0]))
            onward.append(last)
        return (jnp.concatenate(hashes[1:], axis=-1) % size).astype(int) + size * np.arange(len(state)), onward
