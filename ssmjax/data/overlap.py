"""How much of the validation data also occurs in the training data."""

import numpy as np

PASSAGE_BYTES = 128  # of stored ids: long enough that ordinary phrases do not count
_VALIDATION_TOKENS = 1_000_000
_BLOCK_TOKENS = 1 << 24
_MULTIPLIERS = np.cumprod(np.full(PASSAGE_BYTES // 8, 0x9E3779B97F4A7C15, np.uint64))


def shared_fraction(train: np.ndarray, validation: np.ndarray) -> float:
    """The share of `validation` (its start, if it is long) that lies in passages found in `train`.

    Validation passages start at every token, so those of the training data need only lie end to end.
    """
    validation = validation[:_VALIDATION_TOKENS]
    length = PASSAGE_BYTES // train.itemsize
    if len(validation) < length:
        return 0.0
    hashes, positions = np.unique(_passage_hashes(validation, step=1), return_inverse=True)
    found = np.zeros(len(hashes), bool)
    for start in range(0, len(train) - length + 1, _BLOCK_TOKENS):
        seen = np.sort(_passage_hashes(train[start : start + _BLOCK_TOKENS], step=length))
        nearest = np.searchsorted(hashes, seen).clip(max=len(hashes) - 1)
        found[nearest[hashes[nearest] == seen]] = True
    gaps = np.diff(np.flatnonzero(found[positions]), append=len(validation))
    return float(gaps.clip(max=length).sum() / len(validation))


def _passage_hashes(ids: np.ndarray, step: int) -> np.ndarray:
    stride = step * ids.itemsize
    shape = ((ids.nbytes - PASSAGE_BYTES) // stride + 1, len(_MULTIPLIERS))
    words = np.ndarray(shape, np.uint64, buffer=ids.data, strides=(stride, 8))
    return np.einsum("pw,w->p", words, _MULTIPLIERS)
