"""Describes weights before they exist, so that they can be counted, labelled and drawn.

They are drawn with NumPy: XLA takes seconds to compile its random number generator for a model's shapes.
"""

import dataclasses
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ssmjax import arrays

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
Plan = dict[str, dict[str, Any]]  # shaped like the weights, with a Parameter in place of each array


@jax.tree_util.register_static
@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    draw: Draw
    hidden_matrix: bool = False  # maps one hidden space to another, so it suits Muon
    inner_name: str = ""  # its name inside a Flax module, all of whose weights are drawn from one seed
    free_axis: int | None = None  # along which stored weights may have any size
    role: str = ""  # its job within its part, such as "mixer", by which a stage can train or freeze it
    token_axis: int | None = None  # along which it has a row or a column for each token

    def accepts(self, shape: tuple[int, ...]) -> bool:
        sizes = enumerate(zip(shape, self.shape, strict=False))
        return len(shape) == len(self.shape) and all(a == b or axis == self.free_axis for axis, (a, b) in sizes)


def normal(deviation: float) -> Draw:
    return lambda random, shape: deviation * random.standard_normal(shape, np.float32)


def constant(value: Any) -> Draw:
    return lambda random, shape: np.full(shape, value)


def log_uniform(low: float, high: float) -> Draw:
    return lambda random, shape: np.exp(random.uniform(np.log(low), np.log(high), shape))


zeros = constant(0)


def matrix(inputs: int, outputs: int, gain: float = 1.0) -> Parameter:
    """A hidden matrix that scales the size of its input by about `gain`."""
    return Parameter((inputs, outputs), normal(gain * inputs**-0.5), hidden_matrix=True)


def taps(count: int, width: int) -> Parameter:
    """The weights of a short convolution, with most on the current token."""
    return Parameter((count, width), constant(np.array([1.0] + [0.3] * (count - 1))[:, None]))


def with_role(role: str, plan: dict[str, Any]) -> dict[str, Any]:
    return jax.tree.map(lambda it: dataclasses.replace(it, role=role), plan, is_leaf=lambda it: hasattr(it, "shape"))


def draw(plan: Plan, seed: int, existing: arrays.Params | None = None) -> arrays.Params:
    """`existing`, plus the weights of `plan` that it lacks. Each depends only on the seed and its own name."""
    weights = arrays.flatten(existing or {})
    for name, parameter in arrays.flatten(plan).items():
        if name not in weights:
            random = np.random.default_rng([seed, zlib.crc32(name.removesuffix(parameter.inner_name).encode())])
            weights[name] = parameter.draw(random, parameter.shape).astype(np.float32)
    return arrays.unflatten(weights)
