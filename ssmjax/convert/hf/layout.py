"""A model's weights, block by block, under the names and with the axes that a family of transformers gives them."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssmjax import arrays
from ssmjax.convert.checks import checked_tensors
from ssmjax.convert.hf.family import Family
from ssmjax.convert.naming import unwrap
from ssmjax.formats.tensors import Tensors, read_tensors
from ssmjax.models.stack import Stack

HEAD = "lm_head.weight"


class _Weight(NamedTuple):
    """One of ours. PyTorch keeps a matrix as [out, in], and a convolution as [channels, 1, taps], newest tap last."""

    name: str
    shape: tuple[int, ...]
    rows: dict[str, int | None]  # of each tensor that holds it. None: all of them
    is_transposed: bool

    def their_shapes(self) -> dict[str, tuple[int, ...]]:
        rows, *others = self.to_theirs(np.broadcast_to(0, self.shape)).shape
        return {name: (count or rows, *others) for name, count in self.rows.items()}

    def to_theirs(self, weight: np.ndarray) -> np.ndarray:
        if self.name.endswith(".taps"):
            return weight[::-1].T[:, None]
        return weight.T if self.is_transposed else weight

    def to_ours(self, tensor: np.ndarray) -> np.ndarray:
        if self.name.endswith(".taps"):
            return tensor[:, 0].T[::-1]
        return tensor.T if self.is_transposed else tensor


def write_weights(family: Family, model: Stack, params: arrays.Params) -> Tensors:
    """The family may have biases that the model lacks. They are written as zeros."""
    ours = arrays.flatten(params)
    tensors: Tensors = {}
    for weight in _weights(family, dataclasses.replace(model, **family.imported_with)):
        is_absent_bias = weight.name not in ours and weight.name.endswith(".bias")
        tensor = weight.to_theirs(np.zeros(weight.shape, np.float32) if is_absent_bias else ours[weight.name])
        ends = np.cumsum([shape[0] for shape in weight.their_shapes().values()])
        tensors |= zip(weight.rows, np.split(tensor, ends[:-1]), strict=True)
    return {name if name == HEAD else family.prefix + name: tensor for name, tensor in tensors.items()}


def plain_tensors(family: Family, file: Path) -> Tensors:
    """Under their usual names, without prefixes. Older files hold RoPE's frequencies, which transformers ignores."""
    tensors = unwrap(read_tensors(file), file)
    return {family.respelled.get(name, name): it for name, it in tensors.items() if not name.endswith("inv_freq")}


def is_tied(model: Stack) -> bool:
    return "weight" not in model.plan()["head"]


def read_weights(family: Family, model: Stack, tensors: Tensors, file: Path) -> tuple[Stack, arrays.Params]:
    """Empties `tensors`, so that memory never holds two copies. Only they show whether the model's head is tied."""
    if is_tied(model) and HEAD in tensors:
        if np.array_equal(tensors[HEAD], tensors.setdefault(family.places["embedding.tokens"], tensors[HEAD])):
            del tensors[HEAD]
        else:  # a head that was saved with values of its own is the one that the model used
            model = dataclasses.replace(model, tied=False)  # type: ignore[call-arg]
    weights = list(_weights(family, model))
    checked = checked_tensors(
        tensors, {name: shape for it in weights for name, shape in it.their_shapes().items()}, file
    )
    tensors.clear()
    ours = {}
    for weight in weights:
        pieces = [checked.pop(name) for name in weight.rows]
        ours[weight.name] = np.ascontiguousarray(weight.to_ours(np.concatenate(pieces)))
    return model, arrays.unflatten(ours)


def _weights(family: Family, model: Stack) -> Iterator[_Weight]:
    plan, config = arrays.flatten(model.plan()), family.write_config(model)
    for ours, theirs in family.places.items():
        yield _Weight(ours, plan[ours].shape, {theirs: None}, is_transposed=False)
    for number, kind in enumerate(family.layer_types(model)):
        layer = family.layer.format(number)
        for name, place in family.blocks[kind].places.items():
            rows: dict[str, int | None]
            if isinstance(place, str):
                rows = {layer + place: None}
            else:
                rows = {layer + piece: math.prod(config[key] for key in keys) for piece, keys in place.items()}
            ours = f"block_{number}.{name}"
            yield _Weight(ours, plan[ours].shape, rows, is_transposed=not family.inputs_first)
    if "head.weight" in plan:
        yield _Weight("head.weight", plan["head.weight"].shape, {HEAD: None}, is_transposed=True)
