"""Writes one step of a scan out as Triton source. Its tables are the list of what a fused cell may do.

Only text is made here, so this needs no Triton. The functions that the text calls are in `arithmetic.py`.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

_ELEMENTWISE = {
    "abs": "tl.abs({0})",
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "and": "{0} & {1}",
    "broadcast_in_dim": "{0}",  # Triton broadcasts a value where it is used
    "clamp": "tl.minimum(tl.maximum({0}, {1}, tl.PropagateNan.ALL), {2}, tl.PropagateNan.ALL)",
    "convert_element_type": "{0}",  # every result is converted to its type
    "cos": "tl.cos({0})",
    "div": "divide({0}, {1})",
    "eq": "{0} == {1}",
    "exp": "tl.exp({0})",
    "exp2": "tl.exp2({0})",
    "expm1": "expm1({0})",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "integer_pow": "integer_power({0}, {y})",
    "le": "{0} <= {1}",
    "log": "tl.log({0})",
    "log1p": "log1p({0})",
    "log2": "tl.log2({0})",
    "logistic": "1 / (1 + tl.exp(-{0}))",
    "lt": "{0} < {1}",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "neg": "-{0}",
    "not": "~{0}",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "or": "{0} | {1}",
    "pow": "power({0}, {1})",
    "reshape": "{0}",
    "rsqrt": "tl.rsqrt({0})",
    "select_n": "select({0}, ({others},))",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
    "sin": "tl.sin({0})",
    "sqrt": "tl.sqrt({0})",
    "square": "{0} * {0}",
    "stop_gradient": "{0}",
    "sub": "{0} - {1}",
    "tanh": "tanh({0})",
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # and the parameter that holds the body
_ROW_SUM = "tl.sum(tl.where(inside, {0}, 0), 1, keep_dims=True)"  # whatever the padding holds, it adds nothing

# Triton's functions take only float32, so a narrower number is rounded and then held as that.
_CONVERSIONS = {
    "bool": "({}) != 0",
    "bfloat16": "round_to_bfloat16({})",
    "float16": "({}).to(tl.float16).to(tl.float32)",
    **{it: f"({{}}).to(tl.{it})" for it in ("float32", "int8", "int16", "int32", "uint8", "uint16", "uint32")},
}


class UntranslatableError(ValueError):
    """The step does something that the tables do not have."""


def triton_source(step: Callable, width: int, row_sums: bool = True) -> str:
    """`step(*float32 rows of this width) -> tuple of rows`, as a function `step` of [rows, columns] blocks.

    Its last parameter is `keep`, one number for each row. The source takes one more, `inside`, false in the padding.
    """
    names = list(inspect.signature(step).parameters)
    rows = [jax.ShapeDtypeStruct((size,), np.float32) for size in [width] * (len(names) - 1) + [1]]
    lines: list[str] = []

    def assign(expression: str, kind: Any) -> str:
        if kind.shape not in ((), (1,), (width,)) or kind.dtype.name not in _CONVERSIONS:
            raise UntranslatableError(f"The fused scan cannot hold {kind}.")
        lines.append(f"value_{len(lines)} = {_CONVERSIONS[kind.dtype.name].format(expression)}")
        return f"value_{len(lines) - 1}"

    def constant(value: Any, kind: Any) -> str:
        if kind.shape:
            raise UntranslatableError("The fused scan cannot hold an array of constants.")
        if kind.dtype.kind in "biu":
            return assign(f"tl.full((1, 1), {int(value)}, tl.int64)", kind)
        return assign(f"tl.full((1, 1), float('{float(value)}'), tl.float32)", kind)

    def write(body: Any, arguments: Sequence[str]) -> list[str]:
        jaxpr = body.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {it: constant(value, it.aval) for it, value in zip(jaxpr.constvars, body.consts, strict=True)}

        def read(atom: Any) -> str:
            return constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, [read(it) for it in equation.invars]
            if name in _CALLS:
                known.update(zip(equation.outvars, write(equation.params[_CALLS[name]], operands), strict=True))
                continue
            if name == "reduce_sum" and row_sums:
                template = _ROW_SUM if equation.invars[0].aval.size > equation.outvars[0].aval.size else "{0}"
            elif name in _ELEMENTWISE:
                template = _ELEMENTWISE[name]
            else:
                raise UntranslatableError(f"The fused scan has no {name}.")
            expression = template.format(*operands, others=", ".join(operands[1:]), **equation.params)
            known[equation.outvars[0]] = assign(expression, equation.outvars[0].aval)
        return [read(it) for it in jaxpr.outvars]

    results = write(jax.make_jaxpr(step)(*rows), names)
    # A result may be a constant, but a loop's carry must keep its shape.
    lines.append("return " + "".join(f"tl.broadcast_to({it}, inside.shape), " for it in results))
    return "\n    ".join([f"def step({', '.join(names)}, inside):", *lines]) + "\n"
