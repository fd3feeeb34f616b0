"""How much memory a device offers, how much a program needs, and what to say when it runs out."""

import re
import sys
from typing import Any

import jax

from ssmjax.errors import UserError
from ssmjax.hardware.hosts import least

_SHARE_OF_A_CARD = 0.75  # as the presets leave a quarter to the desktop and the driver
_SHARE_OF_THE_ALLOCATOR = 0.9  # the rest is for fragmentation, prefetched batches and evaluation
_UNITS = {"mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}


def memory_budget(memory: str | None) -> int | None:
    """The bytes that a step may use on each device, or None where there is no stated limit, as on a CPU."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    budgets = [_SHARE_OF_THE_ALLOCATOR * limit] if limit else []
    if memory is not None:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mg]i?b)", memory.strip().lower())
        if not match:
            raise UserError(f"--memory {memory!r} is not a size. Write it like 8GB or 512MiB.")
        budgets.append(_SHARE_OF_A_CARD * float(match[1]) * _UNITS[match[2]])
    return least(int(min(budgets))) if budgets else None  # every host must split the batch alike


def memory_needed(compiled: Any) -> tuple[int, int]:
    """Bytes on each device: those that stay between steps, and a step's scratch."""
    sizes = compiled.memory_analysis()
    lasting = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return lasting, sizes.temp_size_in_bytes


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)))


def peak_memory_bytes() -> int | None:
    """The most that the device has held; on a CPU, the most that the process has."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics.get("peak_bytes_in_use")
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
