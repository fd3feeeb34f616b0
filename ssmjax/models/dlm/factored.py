"""A wide array that is only ever multiplied by matrices, and so need not be formed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array

from ssmjax.ops.products import product


@dataclass(frozen=True)
class Factored:
    """`plus + lefts[0] @ rights[0] + lefts[1] @ rights[1] + ...`, where each left has few channels."""

    lefts: Sequence[Array]
    rights: Sequence[Array]
    precision: Literal["fp32", "bf16"]
    plus: Array | None = None

    @property
    def value(self) -> Array:
        terms = [product(left, right, self.precision) for left, right in zip(self.lefts, self.rights, strict=True)]
        return sum(terms[1:], terms[0] if self.plus is None else self.plus + terms[0])

    def __matmul__(self, weight: Array) -> Array:
        """`value @ weight`. With more positions than the rank, it is cheaper to multiply the weights together first."""
        positions = self.lefts[0].size // self.lefts[0].shape[-1]
        if positions <= sum(len(right) for right in self.rights):
            return product(self.value, weight, self.precision)
        folded = product(jnp.concatenate(self.rights), weight)
        result = product(jnp.concatenate(self.lefts, axis=-1), folded, self.precision)
        return result if self.plus is None else product(self.plus, weight, self.precision) + result
