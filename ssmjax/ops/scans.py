"""Chooses between `lax.scan` and the fused kernel, which has to prove itself on each kind of device."""

import contextlib
import json
import re
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array

from ssmjax.files import cache_folder, write_atomically
from ssmjax.ops import kernels
from ssmjax.ops.exclusive import exclusive_scan

ScanName = Literal["lax", "kernel"]
Scan = Callable[[Array, Array, Array, Array | None], Array]

_TOLERANCE = 1e-3  # of an array's largest entry


def find_scan(name: ScanName) -> Scan:
    """Without Pallas, either name gives the one built on `lax.scan`."""
    if name == "kernel":
        with contextlib.suppress(ImportError):
            return _import_kernel()
    return exclusive_scan


def choose_scan(wanted: Literal["auto", "lax", "kernel"], width: int) -> tuple[ScanName, str | None]:
    """The scan to train with, and a line for the user if there is something to say."""
    on_cpu = jax.default_backend() == "cpu"
    if wanted == "lax" or (wanted == "auto" and on_cpu):
        return "lax", None
    if jax.device_count() > 1:
        return "lax", "Using lax.scan: the kernel cannot be split over several devices."
    try:
        _import_kernel()
    except ImportError as error:
        return "lax", f"Using lax.scan: Pallas cannot be imported ({_one_line(error)})."
    if wanted == "kernel":
        return "kernel", "Using the fused scan, which a CPU can only interpret, slowly." if on_cpu else None
    key = f"{jax.local_devices()[0].device_kind} jax {jax.__version__} kernel {kernels.VERSION} width {width}"
    path = cache_folder("scans") / (re.sub(r"[^\w.]+", "-", key) + ".json")
    wins, reason = _recall(path) or _probe(path, width)
    if wins:
        return "kernel", f"Using the fused scan: {reason}."
    return "lax", f"Using lax.scan: {reason}. Delete {path} to try it again."


def compare_scans(batch: int = 32, length: int = 128, width: int = 512) -> dict[str, Any]:
    """Both scans on this device, forward plus backward. A kernel that fails is reported, not raised."""
    timed = _example(batch, length, width)
    lax = _with_gradients(exclusive_scan)
    report: dict[str, Any] = {"lax_seconds": _seconds(lax, timed), "kernel_seconds": None, "matches": None}
    if jax.default_backend() == "cpu":
        return report | {"reason": "a CPU can only interpret the kernel"}
    try:
        kernel = _with_gradients(_import_kernel())
        ragged = _example(batch + 3, length + 3, width)  # ends part of the way through the kernel's blocks
        if not all(_agree(kernel(*example), lax(*example)) for example in (timed, ragged)):
            return report | {"matches": False, "reason": "the kernel's results differ from those of lax.scan"}
        seconds = _seconds(kernel, timed)
    except Exception as error:  # each compiler has errors of its own
        return report | {"reason": f"the kernel failed ({_one_line(error)})"}
    reason = f"the kernel ran at {report['lax_seconds'] / seconds:.2f} times the speed of lax.scan"
    return report | {"kernel_seconds": seconds, "matches": True, "reason": reason}


def _import_kernel() -> Scan:
    from ssmjax.ops.kernels.exclusive import fused_scan

    return fused_scan


def _probe(path: Path, width: int) -> tuple[bool, str]:
    # A compiler or driver can end the process. This verdict then stays, and the next run does not try again.
    _remember(path, False, "an earlier trial of the kernel never finished")
    try:
        report = compare_scans(width=width)
    except BaseException:  # such as Ctrl-C, which says nothing about the kernel
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    wins = bool(report["matches"]) and report["kernel_seconds"] < report["lax_seconds"]
    _remember(path, wins, report["reason"])
    return wins, report["reason"]


def _remember(path: Path, wins: bool, reason: str) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"wins": wins, "reason": reason}).encode())


def _recall(path: Path) -> tuple[bool, str] | None:
    with contextlib.suppress(OSError, ValueError):
        match json.loads(path.read_bytes()):
            case {"wins": bool(wins), "reason": str(reason)}:
                return wins, reason
    return None


def _example(batch: int, length: int, width: int) -> list[Array]:
    """An initial state, decays, drives, resets and cotangents."""
    chance, shape = np.random.default_rng(0), (length, batch, width)
    initial, drive, cotangents = (chance.normal(size=size) for size in (shape[1:], shape, shape))
    decay, keep = chance.uniform(0.5, 1, shape), chance.random((length, batch, 1)) > 0.05
    return [jax.device_put(x.astype(np.float32)) for x in (initial, decay, drive, keep, cotangents)]


def _with_gradients(scan: Scan) -> Callable:
    def run(initial: Array, decay: Array, drive: Array, keep: Array, cotangents: Array) -> tuple[Array, ...]:
        states, pull = jax.vjp(lambda h, a, b: scan(h, a, b, keep), initial, decay, drive)
        return states, *pull(cotangents)

    return jax.jit(run)


def _agree(actual: tuple[Array, ...], expected: tuple[Array, ...]) -> bool:
    pairs = zip(jax.device_get(actual), jax.device_get(expected), strict=True)
    return all(np.abs(ours - theirs).max() <= _TOLERANCE * np.abs(theirs).max() for ours, theirs in pairs)


def _seconds(function: Callable, arguments: list[Array]) -> float:
    """The best of several calls, which leaves out the one that compiles."""
    return min(timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=20))


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
