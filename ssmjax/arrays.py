"""Array types, and the nested dictionaries of arrays that cross every boundary.

Axis names in annotations:

    batch   rows of a batch           time    positions in a row
    width   channels of a state       vocab   tokens of the vocabulary

Public functions take `[batch, time, ...]`. Scans, and the code around them, take `[time, batch, ...]`.
"""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Part = dict[str, Any]  # name -> array, or a nested dictionary of them
Params = dict[str, Part]  # part name -> its weights
State = Any  # what a model remembers between calls: a pytree whose arrays all start with `batch`
Batch = dict[str, Any]

_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Shards:
    """This process's copies of its pieces of an array that several processes share. All pieces have one shape."""

    shape: tuple[int, ...]
    pieces: list[tuple[tuple[slice, ...], np.ndarray]]  # where each belongs, and its values

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Widened:
    """Counts as float32 for `digest` and for saving, which convert it piece by piece, so that it never grows whole."""

    values: np.ndarray
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def size(self) -> int:
        return self.values.size

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.values[index], self.dtype, order="C")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": x}}` as `{"a.b": x}`."""
    flat = {}
    for name, value in tree.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value})
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def merge(*trees: Mapping[str, Any]) -> dict[str, Any]:
    """One tree with the leaves of all. Where several have a leaf, the last wins."""
    merged: dict[str, Any] = {}
    for tree in trees:
        for name, value in tree.items():
            merged[name] = merge(merged.get(name, {}), value) if isinstance(value, Mapping) else value
    return merged


def split(tree: Mapping[str, Any], names: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The leaves that `names` cover, and the rest. A name is a part's, or a leaf's dotted one."""
    names, flat = set(names), flatten(tree)
    chosen = {name: leaf for name, leaf in flat.items() if name in names or name.partition(".")[0] in names}
    return unflatten(chosen), unflatten({name: leaf for name, leaf in flat.items() if name not in chosen})


def count(tree: Mapping[str, Any]) -> int:
    """The number of values in a tree of anything with a shape."""
    return sum(math.prod(leaf.shape) for leaf in flatten(tree).values())


def digest(tree: Mapping[str, Any]) -> str:
    """A hash of names, shapes and values."""
    hashed = hashlib.sha256()
    for name, array in sorted(flatten(tree).items()):
        hashed.update(f"{name}{array.shape}{array.dtype}".encode())
        for rows in _runs_of_rows(array):
            hashed.update(np.ascontiguousarray(rows).view(np.uint8).data)
    return hashed.hexdigest()


def _runs_of_rows(array: Any) -> Iterable[Any]:
    if not array.shape or not array.size:
        return [array[...]]
    step = math.ceil(_VALUES_AT_ONCE * array.shape[0] / array.size)
    return (array[start : start + step] for start in range(0, array.shape[0], step))
