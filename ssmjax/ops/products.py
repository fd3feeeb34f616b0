"""Matrix products in either precision. They sum in float32, and a weight and its gradient are float32."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ssmjax.ops.defaults import on_cpu

ROUNDING_BACKENDS = ("gpu", "tpu")
Precision = Literal["fp32", "bf16"]


class Stored(ABC):
    """A matrix that is not kept as one array, such as one with an adapter. A subclass is a pytree.

    A `Weight` is one of these, or an array of float32 or bf16. The functions below read any of them.
    """

    @abstractmethod
    def multiply(self, x: Array, precision: Precision, rounded: bool) -> Array: ...

    @abstractmethod
    def rows(self, indices: Array) -> Array: ...

    @abstractmethod
    def plain(self) -> Array: ...

    @property
    @abstractmethod
    def T(self) -> "Stored": ...


Weight = Array | Stored


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank(Stored):
    """The matrix `weight + left @ right`. Products take the factors in turn, so that it is never formed."""

    weight: Array
    left: Array
    right: Array

    def multiply(self, x: Array, precision: Precision, rounded: bool) -> Array:
        change = product(product(x, self.left, precision, rounded), self.right, precision, rounded)
        return product(x, self.weight, precision, rounded) + change

    def rows(self, indices: Array) -> Array:
        return table_rows(self.weight, indices) + product(table_rows(self.left, indices), self.right)

    def plain(self) -> Array:
        return plain(self.weight) + jnp.dot(self.left, self.right, precision="highest")

    @property
    def T(self) -> "LowRank":
        return LowRank(self.weight.T, self.right.T, self.left.T)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ByOutput(Stored):
    """A matrix that decoding holds as `[outer, inner]`, so that each output's weights lie together."""

    turned: Array

    def multiply(self, x: Array, precision: Precision, rounded: bool) -> Array:
        if not on_cpu():
            return product(x, self.turned.T, precision, rounded)
        rows = x.reshape(-1, x.shape[-1])
        if self.turned.dtype == jnp.float32:
            result = jax.lax.dot_general(rows, self.turned, (((1,), (1,)), ((), ())))
        elif len(rows) == 1 and precision == "fp32":
            # XLA has no fast bf16 product for one row. With `ONE_ROW_OPTIONS`, this sum runs at the memory's speed.
            rows, turned = jax.lax.optimization_barrier((rows, self.turned))  # or the cast leaves the loop, as a copy
            result = (turned.astype(jnp.float32) * computed_once(rows)).sum(axis=1)
        else:
            columns = transposed(rows.astype(jnp.bfloat16))
            result = transposed(jnp.dot(self.turned, columns, preferred_element_type=jnp.float32))
        return result.reshape(*x.shape[:-1], -1)

    def rows(self, indices: Array) -> Array:
        return table_rows(self.turned.T, indices)

    def plain(self) -> Array:
        return plain(self.turned.T)

    @property
    def T(self) -> "ByOutput":
        return ByOutput(self.turned.T)


def plain(weights: Any) -> Any:
    """A weight, or dictionaries of them, as float32 arrays: for code that does its own arithmetic."""
    if isinstance(weights, Mapping):
        return {name: plain(weight) for name, weight in weights.items()}
    if isinstance(weights, Stored):
        return weights.plain()
    return weights.astype(jnp.float32) if getattr(weights, "dtype", None) == jnp.bfloat16 else weights


def table_rows(table: Weight, indices: Array) -> Array:
    """In float32, however the table is stored."""
    return table.rows(indices) if isinstance(table, Stored) else jnp.asarray(table)[indices].astype(jnp.float32)


def product(
    x: Float[Array, "*rows inner"], weight: Weight, precision: Precision = "fp32", rounded: bool = False
) -> Float[Array, "*rows outer"]:
    """The result is float32, unless it is `rounded` to the `activation_type`."""
    if isinstance(weight, Stored):
        return weight.multiply(x, precision, rounded)
    # With one axis of rows, a CPU takes the weight's gradient without transposing anything. But merging
    # axes would undo the batch's split across several devices.
    rows = x.reshape(-1, x.shape[-1]) if jax.device_count() == 1 else x
    if weight.dtype == jnp.bfloat16 and precision == "fp32":
        return _held_product(rows, weight).reshape(*x.shape[:-1], -1)
    # Without "highest", a GPU rounds float32 operands to tf32 and a TPU to bf16.
    if precision == "bf16":
        returned = activation_type(precision) if rounded else jnp.float32
        result = _bf16_product((rows.dtype, weight.dtype), returned, rows, weight)
    else:
        result = jnp.dot(rows, weight, precision="highest")
    return result.reshape(*x.shape[:-1], weight.shape[-1])


def activation_type(precision: str) -> Any:
    """A CPU has bf16 arithmetic only in products. Rounding what lies between them would just add conversions."""
    return jnp.bfloat16 if precision == "bf16" and jax.default_backend() in ROUNDING_BACKENDS else jnp.float32


def _held_product(rows: Array, weight: Array) -> Array:
    """For decoding on a CPU, from a weight that is held in bf16."""
    if rows.size > len(weight) or len(weight) % 8:
        return _bf16_product((rows.dtype, weight.dtype), jnp.float32, rows, weight)
    # XLA has no fast bf16 product for one row. It fuses up to eight terms into one pass over the weight, though.
    rows, weight = jax.lax.optimization_barrier((rows, weight))  # or the casts leave the loop, as float32 copies
    factors, groups = rows.reshape(-1, 8, 1).astype(jnp.float32), weight.reshape(-1, 8, weight.shape[1])
    sums = jax.lax.optimization_barrier(sum(factors[:, n] * groups[:, n] for n in range(8)))
    return jnp.ones((1, len(factors))) @ sums


def computed_once(x: Array) -> Array:
    """`x`, for a loop that reads each of its values many times.

    XLA's CPU compiler would move the steps that give `x` into that loop, even past a barrier. It leaves a division out.
    """
    return x / jax.lax.optimization_barrier(jnp.ones_like(x))


def stored(x: Array) -> Array:
    """Makes XLA keep a bf16 `x` in memory as bf16. It would otherwise keep the float32 that it was computed in."""
    return jax.lax.optimization_barrier(x) if x.dtype == jnp.bfloat16 else x


def keeping_bf16(function: Callable) -> Callable:
    """For a function of bf16 activations. Its gradient computes again all that is neither costly nor rounded.

    XLA would write the float32 steps of a gate or a norm to memory, and reading those back takes longer.
    """

    def is_kept(primitive: Any, *operands: Any, **settings: Any) -> bool:
        if primitive.name == "convert_element_type":
            return settings["new_dtype"] == jnp.bfloat16
        return primitive.name in ("dot_general", "ffi_call", "optimization_barrier")

    return jax.checkpoint(function, policy=is_kept)


def scaled(x: Array, factors: Array) -> Array:
    """`x * factors`. Without the broadcast, XLA's CPU runtime sums its gradient ten times slower for a batch of one."""
    return x * jnp.broadcast_to(factors, x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _bf16_product(given: Any, returned: Any, x: Array, weight: Array) -> Array:
    """`given` holds the types of `x` and `weight`, and `returned` is that of the result."""
    return _forward(given, returned, x, weight)[0]


def _forward(given: Any, returned: Any, x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    x, weight = x.astype(jnp.bfloat16), weight.astype(jnp.bfloat16)
    return jnp.dot(x, weight, preferred_element_type=returned), (x, weight)


def _backward(given: Any, returned: Any, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # Autodiff would leave the cotangent in float32, and with it two of the three products.
    x, weight = operands
    cotangent = cotangent.astype(jnp.bfloat16)
    if jax.default_backend() == "cpu" and x.ndim == 2:
        narrow, wide = sorted((x, cotangent), key=lambda it: it.shape[1])
        to_weight = jnp.dot(transposed(narrow), wide, preferred_element_type=jnp.float32)
        to_x = jnp.dot(cotangent, transposed(weight), preferred_element_type=given[0])
        # XLA would fold a later transposition into these products too, and then fail to run them.
        to_x, to_weight = (jnp.minimum(it, jnp.finfo(it.dtype).max) for it in (to_x, to_weight))
        return to_x, (to_weight if narrow is x else to_weight.T).astype(given[1])
    rows = tuple(range(x.ndim - 1))
    to_weight = jnp.tensordot(x, cotangent, (rows, rows), preferred_element_type=jnp.float32)
    return jnp.dot(cotangent, weight.T, preferred_element_type=given[0]), to_weight.astype(given[1])


_bf16_product.defvjp(_forward, _backward)


def transposed(x: Array) -> Array:
    """`x.mT`, in two halves. XLA folds a plain transposition into a product, which a CPU then does without bf16."""
    if jax.default_backend() != "cpu":
        return x.mT
    *stack, rows, columns = x.shape
    halves = jnp.pad(x, [(0, 0)] * len(stack) + [(0, rows % 2), (0, 0)]).reshape(*stack, 2, -1, columns)
    return jnp.moveaxis(halves, -1, -3).reshape(*stack, columns, -1)[..., :rows]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def contract(equation: str, left: Array, right: Array, precision: str = "fp32") -> Array:
    """An einsum of two activations, each of whose axes is in the other or in the result.

    Its gradients are einsums too, which come out in the right order where autodiff's would need transposing.
    """
    if precision == "fp32":
        return _einsum(equation, left, right, precision="highest")
    # XLA's CPU runtime lacks most batched bf16 products. It gets the same rounded numbers as float32.
    carrier = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    rounded = (jax.lax.reduce_precision(it, 8, 7).astype(carrier) for it in (left, right))
    return _einsum(equation, *rounded, preferred_element_type=jnp.float32)


def _einsum(equation: str, *operands: Array, **options: Any) -> Array:
    """A CPU's quick product of two stacks of matrices needs the result's rows to be the rows of an operand."""
    *axes, result = equation.replace("->", ",").split(",")
    arrays = list(operands)
    for n, names in enumerate(axes):
        if jax.default_backend() == "cpu" and len(names) == len(result) == 3 and names[::2] == result[:2]:
            axes[n] = result[:2] + names[1]
            arrays[n] = transposed(arrays[n])
    return jnp.einsum(f"{','.join(axes)}->{result}", *arrays, **options)


def _contraction_forward(equation: str, left: Array, right: Array, precision: str) -> tuple[Array, list[Array]]:
    saved = [it.astype(jnp.bfloat16) if precision == "bf16" else it for it in (left, right)]
    return contract(equation, left, right, precision), saved


def _contraction_backward(equation: str, precision: str, saved: list[Array], cotangent: Array) -> tuple[Array, Array]:
    left, right, result = equation.replace("->", ",").split(",")
    return (
        contract(f"{result},{right}->{left}", cotangent, saved[1], precision),
        contract(f"{left},{result}->{right}", saved[0], cotangent, precision),
    )


contract.defvjp(_contraction_forward, _contraction_backward)
