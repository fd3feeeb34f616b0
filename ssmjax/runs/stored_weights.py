"""A checkpoint's arrays through TensorStore, which unlike Orbax does not import JAX."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.runs.confined import own_tree, read_object

UNREADABLE = (OSError, ValueError, LookupError, TypeError)  # training may prune a checkpoint while it is being read
_NAME = re.compile(r"(\d+)-\w+-(\d+)")


def newest_snapshot(run: Path) -> str | None:
    """Its path within the run."""
    folder = run / "snapshots"
    if not os.path.isdir(folder) or folder.is_symlink():
        return None
    places = [(int(it[1]), int(it[2]), it[0]) for it in map(_NAME.fullmatch, os.listdir(folder)) if it]
    return f"snapshots/{max(places)[2]}" if places else None


class StoredWeights:
    def __init__(self, run: Path, snapshot: str) -> None:
        self._folder = own_tree(run, f"{snapshot}/weights")
        described = read_object(self._folder, "_METADATA") if self._folder else {}
        self._driver = "zarr3" if described.get("use_zarr3") else "zarr"
        self.names = [it["key_metadata"][0]["key"] for it in described.get("tree_metadata", {}).values()]

    def shapes(self) -> dict[str, list[int]]:
        opening = {name: self._open(name) for name in self.names}
        return {name: list(it.result().shape) for name, it in opening.items()}

    def read(self, name: str) -> np.ndarray:
        return self._open(name).result().read().result()

    def _open(self, name: str) -> Any:
        import tensorstore

        base = {"driver": "file", "path": f"{os.path.realpath(str(self._folder))}/"}
        store = {"driver": "ocdbt", "base": base, "path": name}
        return tensorstore.open({"driver": self._driver, "kvstore": store}, read=True, write=False)
