"""Array types, and the nested dictionaries of arrays that cross every boundary.

Axis names in annotations:

    batch   rows of a batch           time    positions in a row
    width   channels of a state       vocab   tokens of the vocabulary

Public functions take `[batch, time, ...]`. Scans, and the code around them, take `[time, batch, ...]`.
"""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Part = dict[str, Any]  # name -> array, or a nested dictionary of them
Params = dict[str, Part]  # part name -> its weights
State = Any  # what a model remembers between calls: a pytree whose arrays all start with `batch`
Batch = dict[str, Any]


@dataclass(frozen=True)
class Shards:
    """This process's copies of its pieces of an array that several processes share. All pieces have one shape."""

    shape: tuple[int, ...]
    pieces: list[tuple[tuple[slice, ...], np.ndarray]]  # where each belongs, and its values

    @property
    def size(self) -> int:
        return math.prod(self.shape)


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
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()
