"""Finds checkpoints, and reads the named arrays that Orbax wrote into them through TensorStore.

Orbax's own reader would import JAX, which the dashboard must not, and cannot open what it saved under a path with
brackets in it.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.files import pinned

UNREADABLE = (OSError, ValueError, LookupError, TypeError)
_NAME = re.compile(r"(\d+)-\w+-(\d+)")  # the stage's position, its name, and the step


def snapshot_paths(folder: Path) -> list[Path]:
    """Newest first."""
    places = {path: (int(it[1]), int(it[2])) for path in folder.glob("*") if (it := _NAME.fullmatch(path.name))}
    return sorted(places, key=places.__getitem__, reverse=True)


def read_arrays(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    return ((name, stored.read().result()) for name, stored in open_arrays(folder))


def open_arrays(folder: Path) -> Iterator[tuple[str, Any]]:
    """Each name with a TensorStore, which has a `shape` and can `read()` until the iteration ends."""
    import tensorstore

    with pinned(folder) as place:
        described, context = json.loads((place / "_METADATA").read_bytes()), tensorstore.Context()
        # Orbax takes brackets in a path for a pattern, finds no process's index, and so writes no merged one.
        index = place if (place / "manifest.ocdbt").exists() else place / "ocdbt.process_0"
        base, driver = {"driver": "file", "path": f"{index}/"}, "zarr3" if described.get("use_zarr3") else "zarr"
        for entry in described["tree_metadata"].values():
            store = {"driver": "ocdbt", "base": base, "path": (name := entry["key_metadata"][0]["key"])}
            opening = tensorstore.open({"driver": driver, "kvstore": store}, read=True, write=False, context=context)
            yield name, opening.result()
    # TensorStore gives zeros for an array whose files went while it was being read.
    if not folder.exists():
        raise FileNotFoundError(folder)


def chunks(stored: Any) -> Iterator[tuple[slice, ...]]:
    """The index of each piece that a TensorStore reads or writes as one."""
    axes = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(stored.shape, stored.chunk_layout.read_chunk.shape or (), strict=True)
    ]
    return itertools.product(*axes)
