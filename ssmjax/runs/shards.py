"""Saves arrays that several processes share, with no exchange between them but through the run's folder.

Orbax's writer for many processes takes shards only from the devices, whose arrays the next step overwrites, and has
the processes wait for each other. So each saves its own copies in a temporary file, and the first joins them in the
background.
"""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.arrays import Shards
from ssmjax.files import sync
from ssmjax.runs.writing_arrays import write_arrays


def write(folder: Path, named: dict[str, np.ndarray | Shards], process: int) -> None:
    """This process's pieces, each as bytes under its array's name and the index of its first corner."""
    pieces: dict[str, Any] = {
        f"{name}@{'_'.join(str(axis.start or 0) for axis in index)}": np.frombuffer(piece.tobytes(), np.uint8)
        for name, array in named.items()
        if isinstance(array, Shards)
        for index, piece in array.pieces
    }
    if pieces:
        np.savez(file := folder.with_name(f"{folder.name}.{process}.npz"), **pieces)
        sync(file)  # no other host can do this for it


def join(folder: Path, named: dict[str, np.ndarray | Shards]) -> None:
    """Replace what all the processes wrote by one checkpoint of whole arrays. A missing shard is an error."""
    shared = {name: it for name, it in named.items() if isinstance(it, Shards)}
    whole = {name: np.empty(it.shape, it.pieces[0][1].dtype) for name, it in shared.items()}
    sizes: dict[str, dict[str, int]] = {name: {} for name in shared}
    for file in list(folder.parent.glob(f"{folder.name}.*.npz")):
        for label, content in _read(file):
            name, _, corner = label.rpartition("@")
            example = shared[name].pieces[0][1]
            spans = zip(map(int, corner.split("_")), example.shape, strict=False)
            place = tuple(slice(start, start + size) for start, size in spans)
            whole[name][place] = content.view(example.dtype).reshape(example.shape)
            sizes[name][corner] = example.size
        file.unlink()
    if lacking := [name for name, it in shared.items() if sum(sizes[name].values()) != it.size]:
        raise OSError(f"some shards of {lacking[0]} are missing, so the processes may not all see this folder")
    write_arrays(folder, named | whole)


def _read(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The archive has a checksum for each piece."""
    try:
        with np.load(file) as pieces:
            yield from pieces.items()
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise OSError(f"{file.name} was not read back as it was written ({error})") from error
