"""Where a stage's batches come from."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ssmjax.arrays import Batch
from ssmjax.config import StageSettings
from ssmjax.data.corpus import Corpus
from ssmjax.data.orders import Windows, batch_order, row_length
from ssmjax.training.scoring import with_resets

_MOST_RESIDENT_BYTES = 2**30


class TextFeed:
    """Windows of a corpus. If that is `resident` on the device, a batch is only where its rows start."""

    def __init__(
        self, settings: StageSettings, corpus: Corpus, seed: list[int], boundary: int | None, reside: bool
    ) -> None:
        self._rows = batch_order(settings, corpus.train, corpus.tokenizer, seed)
        self._length, self._boundary = row_length(settings), boundary
        fits = isinstance(self._rows, Windows) and corpus.train.nbytes <= _MOST_RESIDENT_BYTES
        self.resident = corpus.train if reside and fits else None

    def batch(self, step: int, rows: np.ndarray) -> Batch:
        if self.resident is not None and isinstance(self._rows, Windows):
            return {"starts": self._rows.starts(step - 1)[rows].astype(np.int32)}
        return self._of(self._rows(step - 1, rows))

    def expand(self, resident: Any, batch: Batch) -> Batch:
        """The whole batch, made on the device."""
        if resident is None:
            return batch
        return self._of(resident[batch["starts"][..., None] + jnp.arange(self._length)].astype(jnp.int32))

    def _of(self, tokens: Any) -> Batch:
        return with_resets({"tokens": tokens, "mask": np.ones(tokens.shape, bool)}, self._boundary)
