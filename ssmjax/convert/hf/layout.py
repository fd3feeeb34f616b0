"""A model's weights, block by block, under the names and with the axes that a family of transformers gives them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssmjax import arrays
from ssmjax.convert.checks import as_floats, check_shapes
from ssmjax.convert.hf.family import Family, Place
from ssmjax.convert.naming import unwrap
from ssmjax.formats.tensors import Tensors, read_tensors
from ssmjax.models.stack import Stack

HEAD = "lm_head.weight"


class Piece(NamedTuple):
    """Some of one of our weights."""

    weight: str
    rows: slice  # as the family has the weight's axes


class Tensor(NamedTuple):
    """One of theirs."""

    pieces: list[Piece]
    shape: tuple[int, ...]
    turns: int  # how often its pieces take turns along its rows

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """From an array for each piece."""
        if len(parts) == 1:
            return parts[0]
        rest = parts[0].shape[1:]
        return np.concatenate([part.reshape(self.turns, -1, *rest) for part in parts], axis=1).reshape(-1, *rest)

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        rest = tensor.shape[1:]
        ends = np.cumsum([(piece.rows.stop - piece.rows.start) // self.turns for piece in self.pieces])
        parts = np.split(tensor.reshape(self.turns, -1, *rest), ends[:-1], axis=1)
        return [part.reshape(-1, *rest) for part in parts]


def tensor_table(family: Family, model: Stack) -> dict[str, Tensor]:
    """The tensors of a checkpoint, without their prefix. Some may hold weights that the model lacks."""
    plan = arrays.flatten(family.completed(model).plan())
    config = family.write_config(model)
    table: dict[str, Tensor] = {}
    for weight, layer, place, interleaved in _places(family, model):
        rows, *others = _their_view(family, weight, np.broadcast_to(0, plan[weight].shape)).shape
        start = 0
        for name, count in _row_counts(place, rows, config).items():
            turns = config[interleaved[name]] if name in interleaved else 1
            before = table.get(layer + name, Tensor([], (0,), turns))
            piece = Piece(weight, slice(start, start + count))
            table[layer + name] = Tensor([*before.pieces, piece], (before.shape[0] + count, *others), turns)
            start += count
    return table


def _places(family: Family, model: Stack) -> Iterator[tuple[str, str, Place, Mapping[str, str]]]:
    """Each of our weights, the prefix of its layer, its place there, and the tensors there that are interleaved."""
    for weight, name in family.places.items():
        yield weight, "", name, {}
    for number, kind in enumerate(family.layer_types(model)):
        block = family.blocks[kind]
        for name, place in block.places.items():
            yield f"block_{number}.{name}", family.layer.format(number), place, block.interleaved
    if not is_tied(model):
        yield "head.weight", "", HEAD, {}


def _row_counts(place: Place, rows: int, config: Mapping[str, Any]) -> dict[str, int]:
    if isinstance(place, str):
        return {place: rows}
    stated = {name: math.prod(config[key] for key in keys) for name, keys in place.items() if keys}
    return {name: stated.get(name, rows - sum(stated.values())) for name in place}


def _their_view(family: Family, name: str, weight: np.ndarray) -> np.ndarray:
    """PyTorch keeps a matrix as [out, in], and a convolution as [channels, 1, taps], newest tap last."""
    if name.endswith(".taps"):
        return weight[::-1].T[:, None]
    is_as_ours = name in family.places or (family.inputs_first and name != "head.weight")
    return weight if is_as_ours else weight.T


def write_weights(family: Family, model: Stack, params: arrays.Params) -> Tensors:
    weights = _completed_weights(family, model, params)
    weights |= {name: weight - 1 for name, weight in weights.items() if name.endswith(family.less_one)}
    tensors: Tensors = {}
    for name, tensor in tensor_table(family, model).items():
        parts = [_their_view(family, weight, weights[weight])[rows] for weight, rows in tensor.pieces]
        tensors[name if name == HEAD else family.prefix + name] = tensor.join(parts)
    return tensors


def _completed_weights(family: Family, model: Stack, params: arrays.Params) -> Tensors:
    """With zeros for the biases, gates and MLPs that the family has and the model lacks."""
    weights, own = arrays.flatten(params), arrays.flatten(model.plan())
    for name, parameter in arrays.flatten(family.completed(model).plan()).items():
        if name not in own:
            weights[name] = np.zeros(parameter.shape, np.float32)
    for name in doubled_weights(family, model):
        weights[name] = 2 * weights[name]
    return weights


def doubled_weights(family: Family, model: Stack) -> list[str]:
    """Those of ours that an export doubles, because a gate of zeros halves their input."""
    plan = model.plan()
    return [
        f"block_{number}.{reader}"
        for number, kind in enumerate(family.layer_types(model))
        for gate, reader in family.blocks[kind].gates.items()
        if gate not in plan[f"block_{number}"]
    ]


def plain_tensors(family: Family, file: Path) -> Tensors:
    """Under their usual names, without prefixes. Older files hold RoPE's frequencies, which transformers ignores."""
    return {
        family.respelled.get(name, name): tensor
        for name, tensor in unwrap(read_tensors(file), file).items()
        if not name.endswith("inv_freq") and not name.startswith(family.ignored)
    }


def is_tied(model: Stack) -> bool:
    return "weight" not in model.plan()["head"]


def read_weights(family: Family, model: Stack, tensors: Tensors, file: Path) -> tuple[Stack, arrays.Params]:
    """Empties `tensors`, so that memory never holds two copies. Only they show whether the model's head is tied."""
    if is_tied(model) and HEAD in tensors:
        if np.array_equal(tensors[HEAD], tensors.setdefault(family.places["embedding.tokens"], tensors[HEAD])):
            del tensors[HEAD]
        else:  # a head that was saved with values of its own is the one that the model used
            model = dataclasses.replace(model, tied=False)  # type: ignore[call-arg]
    table = tensor_table(family, model)
    check_shapes(tensors, {name: tensor.shape for name, tensor in table.items()}, file)
    parts: dict[str, list[np.ndarray]] = {}
    for name, tensor in table.items():
        for piece, part in zip(tensor.pieces, tensor.split(as_floats(tensors.pop(name), name, file)), strict=True):
            parts.setdefault(piece.weight, []).append(part)
    return model, arrays.unflatten({name: _our_weight(family, name, parts.pop(name)) for name in list(parts)})


def _our_weight(family: Family, name: str, parts: list[np.ndarray]) -> np.ndarray:
    """A matrix keeps the type that it was saved in. In float32, it might take twice the memory."""
    kind = parts[0].dtype if all(part.ndim == 2 and part.dtype == parts[0].dtype for part in parts) else np.float32
    parts = [part.astype(kind, copy=False) for part in parts]
    whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
    if name.endswith(".taps"):
        return whole[:, 0].T[::-1]
    return _their_view(family, name, whole + 1 if name.endswith(family.less_one) else whole)
