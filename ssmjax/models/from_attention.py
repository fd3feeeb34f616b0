"""Starts a mixer from the attention that it replaces. It goes by the names of the mixer's weights:

    query, key, value   the teacher's, also as q, k and v, or as `pieces` of the matrix `input`
    gate                as a piece: open for every token. Any other piece starts near zero
    taps                a convolution that passes its input through
    output              the teacher's, and then the matrix that best gives the teacher's result on a sample

Any other weight stays as it was drawn.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Part
from ssmjax.models.mixers.base import Stream
from ssmjax.models.stack import Stack
from ssmjax.ops.segments import Segments

_FIRST_TOKENS = 16  # one in so many
_OPEN = 1.3  # silu of this is about 1
_PASSED = {"query": 1.0, "key": 1.0, "value": 0.3}  # by the taps. The silu after them hardly bends a small value
_OTHER_PIECES = 0.1  # of their drawn values
_RIDGE = 0.03  # of the mean square of what is regressed on


def with_first_tokens(shape: tuple[int, ...]) -> Segments:
    """For rows whose last few tokens each count as the first of a text.

    A transformer turns its first token into a sink, on which all its attention depends. A new mixer must treat that
    token as the teacher does, and would hardly learn to from one example in a row.
    """
    return Segments(shape, resets=jnp.broadcast_to(jnp.arange(shape[1]) >= shape[1] - shape[1] // _FIRST_TOKENS, shape))


def started_from_attention(
    student: Stack, drawn: Part, teacher: Stack, theirs: Part, number: int, stream: Stream
) -> Part:
    """The weights of the student's block `number`. `stream` is a sample of what the teacher's block reads,
    `with_first_tokens`.
    """
    read, wanted = map(np.asarray, _mix(teacher, teacher.first_block_like(number), theirs, stream))
    maps = _attention_maps(teacher, theirs, number)
    weights = arrays.flatten(drawn)
    names = {
        _plain(name): name
        for name, it in arrays.flatten(student.plan()[f"block_{number}"]).items()
        if it.role == "mixer"
    }

    for role in ("query", "key", "value"):
        name = names.get(role) or names.get(role[0])
        if name and weights[name].shape[:-1] == (student.width,):
            weights[name] = _fitted(maps[role], weights[name].shape[1])
    pieces = getattr(student.built_mixers()[number], "pieces", {})
    if "input" in names and weights[names["input"]].shape == (student.width, sum(pieces.values())):
        weights[names["input"]] = _input_matrix(weights[names["input"]], pieces, maps, _rows(read))
        passing = np.array([_PASSED[name] for name, size in pieces.items() if name in _PASSED for _ in range(size)])
        if "taps" in names and weights[names["taps"]].shape[1:] == passing.shape:
            weights[names["taps"]] = np.pad(passing[None], [(0, len(weights[names["taps"]]) - 1), (0, 0)])

    if "output" in names and weights[names["output"]].shape[1:] == (student.width,):

        def result(output: np.ndarray) -> np.ndarray:
            part = arrays.unflatten(weights | {names["output"]: output})
            return _rows(_mix(student, student.first_block_like(number), part, stream)[1])

        start = _fitted(maps["output"], len(weights[names["output"]])).T
        importance = 1 / (np.linalg.norm(_rows(stream + wanted), axis=1, keepdims=True) + 1e-6)
        weights[names["output"]] = _best_output(result, start, _rows(wanted), importance)
    return arrays.unflatten({name: np.ascontiguousarray(it, np.float32) for name, it in weights.items()})


def _plain(name: str) -> str:
    """Without what a plug-in's wrapper, Flax or a model with biases adds."""
    return name.removeprefix("mixer.").removesuffix(".kernel").removesuffix(".weight")


def _rows(x: Any) -> np.ndarray:
    return np.asarray(x).reshape(-1, x.shape[-1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mix(model: Stack, number: int, weights: Part, stream: Stream) -> tuple[Stream, Stream]:
    params = {f"block_{number}": weights}
    read = model.mixer_input(params, number, stream)
    return read, model.mix(params, number, read, segments=with_first_tokens(stream.shape[:2]))[0]


def _attention_maps(teacher: Stack, weights: Part, number: int) -> dict[str, np.ndarray]:
    """Each as [width, heads, size], with a copy of its keys and values for every head."""
    plain = {_plain(name): it for name, it in arrays.flatten(weights).items()}
    shared, size = teacher.built_mixers()[number].cached_heads
    query, key, value = np.split(
        plain["qkv"].reshape(teacher.width, -1, size), [teacher.heads, teacher.heads + shared], 1
    )
    key, value = (np.repeat(it, teacher.heads // shared, axis=1) for it in (key, value))
    return {"query": query, "key": key, "value": value, "output": plain["attention_output"].T.reshape(query.shape)}


def _fitted(by_head: np.ndarray, columns: int) -> np.ndarray:
    """Evenly chosen heads, for that many columns. A second copy is negated, as silu(x) - silu(-x) gives x back."""
    width, heads, size = by_head.shape
    count = -(-columns // size)
    chosen = np.arange(count) * heads // count
    signs = np.where(np.diff(chosen, prepend=-1), 1, -1).astype(np.float32)
    return (by_head[:, chosen] * signs[:, None]).reshape(width, -1)[:, :columns]


def _input_matrix(
    drawn: np.ndarray, pieces: dict[str, int], maps: dict[str, np.ndarray], read: np.ndarray
) -> np.ndarray:
    columns = []
    for name, own in zip(pieces, np.split(drawn, np.cumsum(list(pieces.values()))[:-1], axis=1), strict=True):
        if name in ("query", "key", "value"):
            columns.append(_fitted(maps[name], own.shape[1]))
        elif name == "gate":  # it has no bias, but a trained stream has a direction in which it hardly varies
            columns.append(_OTHER_PIECES * own + _regressed(read, np.full((len(read), 1), _OPEN, np.float32)))
        else:
            columns.append(_OTHER_PIECES * own)
    return np.concatenate(columns, axis=1)


def _best_output(result: Any, start: np.ndarray, wanted: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """`result(matrix)` is the mixer's output. Slices of an identity matrix show what that matrix multiplies."""
    inner, width = start.shape
    selectors = (np.eye(inner, width, -at, np.float32) for at in range(0, inner, width))
    found = importance * np.concatenate([result(it) for it in selectors], axis=1)[:, :inner]
    given = found @ start
    start = start * (np.vdot(given, importance * wanted) / (np.vdot(given, given) + 1e-12))
    best = start + _regressed(found, importance * wanted - found @ start)
    # A user's mixer need not be linear in that matrix.
    is_better = np.linalg.norm(importance * (result(best) - wanted)) < np.linalg.norm(importance * wanted)
    return best if is_better else start


def _regressed(given: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    products = (given.T @ given).astype(np.float64)
    ridge = _RIDGE * np.trace(products) / len(products) + 1e-12
    return np.linalg.solve(products + ridge * np.eye(len(products)), given.T @ wanted).astype(np.float32)
