"""Calls a Triton kernel from a JAX program. A GPU runs its compiled code, and a CPU interprets the same source."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
from jaxtyping import Array
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ssmjax.ops.kernels import interpreter, jaxlib_call

_POINTERS = {"float32": "*fp32", "bfloat16": "*bf16", "float16": "*fp16", "int32": "*i32", "int8": "*i8", "bool": "*i1"}
_ALIGNMENT = 16  # bytes. XLA's buffers have at least this, which lets Triton load whole vectors
_PTX_VERSION = 85  # JAX's assembler may be older than Triton's, but every one that JAX accepts reads this
_LARGEST_ARRAY = 2**31 - 1  # offsets are int32


class Target(NamedTuple):
    backend: str  # "cuda", "hip" or "cpu"
    arch: int | str = 0  # such as 80, or "gfx1102"
    warp_size: int = 32


def current_target() -> Target:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Target("cpu")
    capability = str(device.compute_capability).partition(":")[0]
    if capability.startswith("gfx"):
        return Target("hip", capability, 64 if capability.startswith("gfx9") else 32)
    return Target("cuda", int(capability.replace(".", "")))


def exact_products() -> str:
    """The `input_precision` that gives `tl.dot` float32's accuracy. Its default on NVIDIA keeps 10 bits."""
    return "tf32x3" if current_target().backend == "cuda" else "ieee"


def check_launcher() -> None:
    """Raises an ImportError if this device's plugin cannot launch a kernel."""
    if (backend := current_target().backend) != "cpu":
        jaxlib_call.plugin(backend)


def launch(
    kernel: triton.JITFunction,
    grid: Sequence[int],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    warps: int = 4,
    stages: int = 2,
    **constants: Any,
) -> list[Any]:
    """The kernel takes a pointer for each input, then one for each output, then the `constants` by name.

    `outputs` need only shapes and types. Any of either may be None, which the kernel sees as a constant.
    """
    named = dict(zip(kernel.arg_names, [*inputs, *outputs], strict=False))
    constants |= {name: None for name, it in named.items() if it is None}
    pointers = {name: jax.ShapeDtypeStruct(it.shape, it.dtype) for name, it in named.items() if it is not None}
    if (largest := max(it.size for it in pointers.values())) > _LARGEST_ARRAY:
        # XLA's words for it, so that a smaller micro-batch is tried.
        raise RuntimeError(f"RESOURCE_EXHAUSTED: a kernel cannot address {largest:,} numbers. Lower --batch-size.")
    arrays = [it for it in inputs if it is not None]
    results = list(pointers.values())[len(arrays) :]
    grid, target = (*grid, 1, 1)[:3], current_target()
    if target.backend == "cpu":
        found = _interpret(kernel, grid, list(pointers), arrays, results, constants)
    else:
        types = tuple((name, _POINTERS[it.dtype.name]) for name, it in pointers.items())
        warps = max(warps, jaxlib_call.THREADS_A_NAMED_WARP[target.backend] // target.warp_size)
        is_small = all(it.size * it.dtype.itemsize <= _LARGEST_ARRAY for it in pointers.values())
        compiled = compile_kernel(kernel, target, types, tuple(constants.items()), warps, stages, is_small)
        found = jaxlib_call.call(compiled, grid, arrays, results, _ALIGNMENT)
    remaining = iter(found)
    return [None if it is None else next(remaining) for it in outputs]


@functools.cache
def compile_kernel(
    kernel: triton.JITFunction, target: Target, types: tuple, constants: tuple, warps: int, stages: int, is_small: bool
) -> CompiledKernel:
    signature = {name: dict(types).get(name, "constexpr") for name in kernel.arg_names}
    # Within 2 GB, an AMD card addresses by 32-bit offsets, which take half the registers.
    promises = [["tt.divisibility", _ALIGNMENT]] + [["tt.pointer_range", 32]] * (is_small and target.backend == "hip")
    attributes = {(kernel.arg_names.index(name),): promises for name, _ in types}
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    if target.backend == "cuda" and int(target.arch) < 100:
        options["ptx_version"] = _PTX_VERSION
    with interpreter.LANGUAGE:
        return triton.compile(ASTSource(kernel, signature, dict(constants), attributes), GPUTarget(*target), options)


def _interpret(
    kernel: triton.JITFunction,
    grid: Sequence[int],
    names: list[str],
    arrays: list[Array],
    results: list[jax.ShapeDtypeStruct],
    constants: dict[str, Any],
) -> Sequence[Array]:
    def widened(dtype: Any) -> Any:
        return jnp.float32 if dtype == jnp.bfloat16 else dtype  # the interpreter has no bf16 arithmetic

    wide = [jax.ShapeDtypeStruct(it.shape, widened(it.dtype)) for it in results]
    run = functools.partial(interpreter.run, kernel, tuple(grid), names, wide, constants)
    found = jax.pure_callback(run, wide, *(it.astype(widened(it.dtype)) for it in arrays), vmap_method="sequential")
    return [it.astype(result.dtype) for it, result in zip(found, results, strict=True)]
