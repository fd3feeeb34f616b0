"""Saves arrays that several processes share, with no exchange between them but through the run's folder.

Orbax's writer for many processes takes shards only from the devices, whose arrays the next step overwrites, and has
the processes wait for each other. So each saves its own copies, and the first joins them in the background.
"""

import shutil
from pathlib import Path

import numpy as np

from ssmjax.arrays import Shards
from ssmjax.files import sync
from ssmjax.runs.stored_arrays import read_arrays
from ssmjax.runs.writing_arrays import write_arrays


def write(folder: Path, named: dict[str, np.ndarray | Shards], process: int) -> None:
    """This process's pieces, each under its array's name and the index of its first corner."""
    pieces = {
        f"{name}@{'_'.join(str(axis.start or 0) for axis in index)}": piece
        for name, array in named.items()
        if isinstance(array, Shards)
        for index, piece in array.pieces
    }
    if pieces:
        write_arrays(place := folder.with_name(f"{folder.name}.{process}"), pieces)
        for path in place.rglob("*"):  # no other host can do this for it
            sync(path)


def join(folder: Path, named: dict[str, np.ndarray | Shards]) -> None:
    """Replace what all the processes wrote by one checkpoint of whole arrays. A missing shard is an error."""
    shared = {name: it for name, it in named.items() if isinstance(it, Shards)}
    whole = {name: np.empty(it.shape, it.pieces[0][1].dtype) for name, it in shared.items()}
    sizes: dict[str, dict[str, int]] = {name: {} for name in shared}
    for place in list(folder.parent.glob(f"{folder.name}.*")):
        for label, piece in read_arrays(place):
            name, _, corner = label.rpartition("@")
            spans = zip(map(int, corner.split("_")), piece.shape, strict=False)
            whole[name][tuple(slice(start, start + size) for start, size in spans)] = piece
            sizes[name][corner] = piece.size
        shutil.rmtree(place)
    if lacking := [name for name, it in shared.items() if sum(sizes[name].values()) != it.size]:
        raise OSError(f"some shards of {lacking[0]} are missing, so the processes may not all see this folder")
    write_arrays(folder, named | whole)
