"""Puts a compiled Triton kernel into an XLA program. It is the kernels' only use of JAX's private names."""

import atexit
import fcntl
import functools
import os
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jaxtyping import Array

# What each plugin takes a warp to be, whatever the card. Those of RDNA have 32 threads, so a call names half as many.
THREADS_A_NAMED_WARP = {"cuda": 32, "hip": 64}
_FOLDER_DESCRIPTOR = 700  # one that is normally free, and below the usual limit of 1,024


def plugin(backend: str) -> Any:
    from jaxlib import gpu_triton  # importing it registers the call's target

    if not (found := getattr(gpu_triton, f"_{backend}_triton", None)):
        name = "CUDA" if backend == "cuda" else "ROCm"
        raise ImportError(f"JAX has no {name} plugin here that matches jaxlib's version and launches Triton kernels")
    return found


def call(
    compiled: Any, grid: Sequence[int], inputs: Sequence[Array], outputs: Sequence[Any], alignment: int
) -> Sequence[Array]:
    facts, target = compiled.metadata, compiled.metadata.target
    module = plugin(target.backend)
    warps = facts.num_warps * target.warp_size // THREADS_A_NAMED_WARP[target.backend]
    code, capability = (compiled.asm["ptx"], target.arch) if target.backend == "cuda" else (_code_file(compiled), 0)
    kernel = module.TritonKernel(facts.name, warps, 1, facts.shared, code, "", capability)
    parameters = [module.create_array_parameter(0, alignment) for _ in (*inputs, *outputs)]
    message = module.TritonKernelCall(kernel, *grid, parameters).to_proto(facts.name, b"")
    run = jax.ffi.ffi_call("triton_kernel_call_ffi", outputs, vmap_method="sequential")
    with jax.named_scope(facts.name):
        return run(*inputs, opaque=zlib.compress(message))


def _code_file(compiled: Any) -> str:
    """The ROCm plugin takes machine code as a file's path, and deletes the file once it has read it."""
    path = _own_folder() / f"{compiled.hash}.hsaco"
    if not path.exists():
        path.write_bytes(compiled.asm["hsaco"])
    return str(path)


@functools.cache
def _own_folder() -> Path:
    """A folder of this process's own, by a path that is the same in every process.

    The path is part of the program, so a random one would defeat the compilation cache.
    """
    folder = tempfile.mkdtemp(prefix="ssmjax-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    opened = os.open(folder, os.O_RDONLY)
    descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _FOLDER_DESCRIPTOR)
    os.close(opened)
    return Path(f"/proc/self/fd/{descriptor}")
