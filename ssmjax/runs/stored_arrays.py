"""Finds checkpoints, writes named arrays into them with Orbax, and reads those through TensorStore.

Orbax's own reader would import JAX, which the dashboard must not, and cannot open what it saved under a path with
brackets in it.
"""

import json
import re
from collections.abc import Iterator, Mapping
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


def checkpointer() -> Any:
    import jax
    import orbax.checkpoint as orbax

    # Each folder is written by one process, so Orbax must wait for no other.
    own = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    return orbax.Checkpointer(
        orbax.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


def write_arrays(folder: Path, named: Mapping[str, Any]) -> None:
    """Returns only if they can be read back as they were given."""
    checkpointer().save(folder, named)
    try:
        same = {name for name, array in read_arrays(folder) if array.tobytes() == named[name].tobytes()}
    except UNREADABLE as error:
        raise OSError(f"what was written cannot be read back ({error})") from error
    if same != named.keys():
        raise OSError(f"{min(named.keys() - same)} was not read back as it was written")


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
