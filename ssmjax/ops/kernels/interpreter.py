"""Runs a kernel's source on NumPy arrays, with Triton's interpreter.

Triton's own switch, TRITON_INTERPRET, must be set before it is imported and then rules out compiling. This one lasts
for a call.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

# The interpreter swaps the functions of `triton.language` for its own, so nothing else may use them meanwhile.
LANGUAGE = threading.Lock()

_TYPES = {"float32": tl.float32, "float16": tl.float16, "int32": tl.int32, "int8": tl.int8, "bool": tl.int1}


def run(
    kernel: triton.JITFunction,
    grid: tuple[int, ...],
    names: Sequence[str],
    results: Sequence[Any],
    constants: dict[str, Any],
    *given: Any,
) -> list[np.ndarray]:
    inputs = [np.ascontiguousarray(it) for it in given]
    # A card leaves outputs as it finds them. With NaN there, a place that the kernel misses shows.
    outputs = [np.full(it.shape, np.nan if it.dtype.kind == "f" else -1, it.dtype) for it in results]
    pointers = {name: _pointer(it) for name, it in zip(names, inputs + outputs, strict=True)}
    with LANGUAGE, _interpreting(), np.errstate(all="ignore"):
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in np.ndindex(grid):
            interpreter.interpreter_builder.set_grid_idx(*program)
            kernel(**pointers, **constants)
    return outputs


def _pointer(array: np.ndarray) -> tl.tensor:
    kind = tl.pointer_type(_TYPES[array.dtype.name])
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Within this, a `triton.jit` function can be called as a plain one."""
    with contextlib.ExitStack() as undo:
        for user in (_pointer, tl.sum.fn):  # one sees `triton.language`, and the other its `core`
            undo.callback(interpreter._patch_lang(user).restore)
        builder = interpreter.interpreter_builder
        undo.callback(setattr, builder, "options", builder.options)
        # Its checks of integers take most of the time, and report nothing outside Triton's debug mode.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
        undo.callback(setattr, triton.JITFunction, "__call__", triton.JITFunction.__call__)
        triton.JITFunction.__call__ = lambda self, *given, **named: _rewritten(self.fn)(*given, **named)
        yield


@functools.cache
def _rewritten(function: Callable) -> Callable:
    return interpreter.InterpretedFunction(function).rewrite()
