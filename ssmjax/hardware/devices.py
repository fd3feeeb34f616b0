"""What JAX's devices are and can do."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import jax

from ssmjax.config import Precision
from ssmjax.errors import RunError


def describe_devices() -> dict[str, Any]:
    device = jax.local_devices()[0]
    return {"platform": device.platform, "kind": device.device_kind, "count": jax.device_count()}


def has_native_bf16() -> bool:
    """Whether bf16 products are faster than float32 ones here. Elsewhere they are emulated, and slower."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        information = Path("/proc/cpuinfo")
        return information.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(information.read_text().split())
    if device.platform == "gpu":
        capability = str(getattr(device, "compute_capability", "0"))
        if capability.startswith("gfx"):
            return capability.startswith(("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))
        return capability.split(".")[0].isdigit() and int(capability.split(".")[0]) >= 8
    return device.platform == "tpu"


def resolve_precision(precision: Precision) -> Literal["fp32", "bf16"]:
    if precision == "auto":
        return "bf16" if has_native_bf16() else "fp32"
    return precision


def peak_memory_bytes() -> int | None:
    """The most that the device has held; on a CPU, the most that the process has."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("peak_bytes_in_use")
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)):
            raise
        raise RunError(
            "Out of memory. Halve --batch-size and double the setting accumulation, which trains the same way; "
            "or --set rematerialize=true; or choose a smaller model."
        ) from error
