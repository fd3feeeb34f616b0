"""The DLM's token manifold on a plane."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.data.tokenizers import load_tokenizer
from ssmjax.errors import UserError
from ssmjax.runs.safe_files import own_file, own_tree
from ssmjax.runs.stored_arrays import UNREADABLE, open_arrays

_EMBEDDINGS = "manifold.embeddings"
_MOST_TOKENS = 1500


def token_map(run: Path, snapshot: str | None) -> dict[str, Any] | None:
    """The commonest tokens, first, along the two principal components of their unit embeddings."""
    try:
        folder, weights = own_tree(run, "tokenizer"), own_tree(run, f"{snapshot}/weights")
        if not (snapshot and folder and weights):
            return None
        if not (found := [it.read().result() for name, it in open_arrays(weights) if name == _EMBEDDINGS]):
            return None
        embeddings, tokenizer = found[0].astype(float), load_tokenizer(folder)
        ids = _commonest(run, len(embeddings))
        points = embeddings[ids] / np.maximum(np.linalg.norm(embeddings[ids], axis=1, keepdims=True), 1e-12)
        if len(ids) < 3 or not np.isfinite(points).all():
            return None
        points -= points.mean(axis=0)
        _, spreads, axes = np.linalg.svd(points, full_matrices=False)
        # An axis has no sign of its own. Fixing one keeps the map from flipping between checkpoints.
        plane = points @ axes[:2].T
        plane *= np.where(plane[0] < 0, -1, 1)
        return {
            "snapshot": Path(snapshot).name,
            "ids": ids.tolist(),
            "labels": [tokenizer.decode([it]) for it in ids],
            "x": plane[:, 0].round(4).tolist(),
            "y": plane[:, 1].round(4).tolist(),
            "explained": float((spreads[:2] ** 2).sum() / max((spreads**2).sum(), 1e-12)),
            "vocabulary": len(embeddings),
        }
    except (*UNREADABLE, UserError):
        return None


def _commonest(run: Path, vocabulary: int) -> np.ndarray:
    """Tokens that the data never held are left out, as their places mean nothing."""
    try:
        if path := own_file(run, "held_out.npz"):
            with np.load(path) as stored:
                counts = stored["singles"][:vocabulary].astype(float)
            if (seen := int(np.count_nonzero(counts))) >= 3:
                return np.argsort(-counts, kind="stable")[: min(seen, _MOST_TOKENS)]
    except (*UNREADABLE, EOFError, zipfile.BadZipFile):
        pass
    return np.arange(min(vocabulary, _MOST_TOKENS))
