"""The recall slice of Zoology (Arora and others, 2023): tokens that are best predicted by looking back."""

import numpy as np

from ssmjax.arrays import Batch
from ssmjax.data.counts import Counts

RARE_SHARE = 1e-5  # of the counted tokens. A more common bigram could be known by heart


def with_recall_slice(batch: Batch, counts: Counts, end_of_text: int | None) -> Batch:
    """Adds `recalled`: true where a token ends a rare bigram that came earlier in its row and its document."""
    tokens = np.asarray(batch["tokens"], np.int64)
    first, second = tokens[:, :-1], tokens[:, 1:]
    begins = first == end_of_text
    begins[:, 0] = True
    bigrams = np.stack([begins.cumsum(), first.ravel(), second.ravel()])
    is_repeat = np.ones(first.size, bool)
    is_repeat[np.unique(bigrams, axis=1, return_index=True)[1]] = False
    is_rare = counts.of_pairs(first, second) <= RARE_SHARE * counts.singles.sum()
    return batch | {"recalled": np.pad(is_repeat.reshape(first.shape) & is_rare, ((0, 0), (1, 0)))}
