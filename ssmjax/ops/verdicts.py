"""Whether a kernel has matched and beaten the plain form on this kind of device. Each trial is held once."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import filelock
import jax

from ssmjax.files import cache_folder, write_atomically
from ssmjax.ops import kernels
from ssmjax.ops.obstacles import TITLES
from ssmjax.ops.trial_process import NOT_HELD, hold_apart
from ssmjax.ops.trials import Report, Trial, compare


class Verdict(NamedTuple):
    wins: bool
    matches: bool  # a kernel that matches and does not win is merely slow
    reason: str


def verdicts(trials: Sequence[Trial], announce: Callable[[str], None] = lambda line: None) -> list[Verdict]:
    """One for each trial. `announce` is told before any is held."""
    paths = [_path(it.kernel, it.subject()) for it in trials]
    is_settled = all((known := _recall(path)) and known.matches for path in paths)  # then there is no need to wait
    with contextlib.nullcontext() if is_settled else _alone():
        found = {path: _recall(path) for path in paths}
        if untried := {path: trial for path, trial in zip(paths, trials, strict=True) if found[path] is None}:
            titles = " and ".join(dict.fromkeys(TITLES[it.kernel] for it in untried.values()))
            announce(f"Trying {titles} on this device. That happens once, and may take a few minutes.")
            reports = _hold_here(untried) if jax.default_backend() == "tpu" else hold_apart(list(untried.values()))
            found |= {path: _judge(path, report) for path, report in zip(untried, reports, strict=True)}
    return [_with_advice(path, verdict) for path in paths if (verdict := found[path])]


def remembered(kernel: str) -> dict[str, Verdict]:
    """The verdicts of earlier trials that still hold, by their subjects."""
    start = _path(kernel, "")
    found = {path: _recall(path) for path in sorted(start.parent.glob(f"{start.stem}*.json"))}
    return {path.stem.removeprefix(start.stem): _with_advice(path, it) for path, it in found.items() if it}


def _path(kernel: str, subject: str) -> Path:
    triton = next((it.version for it in metadata.distributions(name="triton")), "none")
    key = f"{jax.local_devices()[0].device_kind} jax {jax.__version__} triton {triton} kernel {kernels.VERSION}"
    return cache_folder("scans") / (re.sub(r"[^\w.]+", "-", f"{key} {kernel} {subject}") + ".json")


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Two trials at once would spoil each other's times, and one under way on a TPU would pass for a crash."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            held.enter_context(filelock.FileLock(cache_folder("scans") / "trials.lock"))
        yield


def _hold_here(untried: dict[Path, Trial]) -> Iterator[Report]:
    """A TPU belongs to one process. If a trial ends that, the verdict which is written beforehand stays."""
    for path, trial in untried.items():
        _remember(path, Verdict(False, False, "an earlier trial of the kernel never finished"))
        try:
            report = compare(trial)
        finally:  # Ctrl-C says nothing about the kernel
            with contextlib.suppress(OSError):
                path.unlink()
        yield report


def _judge(path: Path, report: Report) -> Verdict:
    plain, fused, reason = report["lax_seconds"], report["kernel_seconds"], report["reason"]
    verdict = Verdict(bool(plain and fused and fused < plain), bool(report["matches"]), reason)
    # A card that another job has filled says nothing about the kernel.
    if not re.search(f"^{NOT_HELD}|out.of.memory|RESOURCE_EXHAUSTED", reason, re.IGNORECASE):
        _remember(path, verdict)
    return verdict


def _with_advice(path: Path, verdict: Verdict) -> Verdict:
    if verdict.wins:
        return verdict
    advice = f"Delete {path} to try it again" if path.exists() else "The next run tries it again"
    return verdict._replace(reason=f"{verdict.reason}. {advice}")


def _remember(path: Path, verdict: Verdict) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(verdict._asdict()).encode())


def _recall(path: Path) -> Verdict | None:
    with contextlib.suppress(OSError, ValueError):
        match json.loads(path.read_bytes()):
            case {"wins": bool(wins), "matches": bool(matches), "reason": str(reason)}:
                return Verdict(wins, matches, reason)
    return None
