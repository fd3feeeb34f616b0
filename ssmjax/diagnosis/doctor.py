"""`doctor` runs its checks in child processes, so that a crash becomes a diagnosis. This one never starts JAX."""

import importlib
import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ssmjax.diagnosis import advice
from ssmjax.errors import RunError, UserError
from ssmjax.hardware import machine, selection
from ssmjax.hardware.process import tune_process
from ssmjax.hardware.workers import Ended, Worker
from ssmjax.reporting import Reporter

_PACKAGES = re.compile(
    r"ssmjax$|jax(lib)?$|jax-(cuda|rocm)|libtpu|rocm-sdk-core|flax$|optax$|orbax-check|numpy$|triton$"
)
_SECONDS_ALLOWED = 900


def doctor(device: str | None = None, *, bench: bool = False, reporter: Reporter | None = None) -> dict[str, Any]:
    """A report on this machine. Its `problems` each have a `cause` and a `remedy`; none means that all is well.

    Its `warnings` have the same form, and are what may go wrong in a longer run or explain a problem.
    """
    reporter = reporter or Reporter()
    name = selection.resolve_device(device, reporter)
    variables = selection.variables_for(name, os.environ)
    flags = variables.get("XLA_FLAGS", os.environ.get("XLA_FLAGS", "")).split()
    rejected = rejected_flags(flags)
    problems = [{"cause": f"XLA rejects {flag}.", "remedy": "Remove it from XLA_FLAGS."} for flag in rejected]
    warnings = [{"cause": cause, "remedy": remedy} for cause, remedy in advice.hazards(name, variables)]
    results: dict[str, Any] = {}
    try:
        selection.check_present(name, variables)
    except UserError as error:
        cause, _, remedy = str(error).partition(". ")
        problems.append({"cause": f"{cause}.", "remedy": remedy})
    else:
        checks = ["devices", "scan", "products", "kernels", *(["training_speed", "scan_speed"] if bench else [])]
        reporter.note(f"Checking {', '.join(checks)} ...")
        accepted = {"XLA_FLAGS": " ".join(flag for flag in flags if flag not in rejected)}
        accepted["JAX_TRACEBACK_FILTERING"] = "off"  # or the last line is JAX's note about filtering
        results, problem = _run_checks(name, checks, accepted)
        if problem and "kernels" in results and bench and "training_speed" not in results:
            # A kernel's crash must not cost the figure, and training without them shows whether one was to blame.
            plain, _ = _run_checks(name, ["plain_training_speed"], accepted)
            if plain:
                results["training_speed"], problem["remedy"] = plain["plain_training_speed"], advice.WITHOUT_KERNEL
        problems += [problem] if problem else []
        if results.get("scan_speed", {}).get("matches") is False:
            problems.append({"cause": "The fused scan gives wrong results here.", "remedy": advice.WITHOUT_KERNEL})
        faults = results.get("training_speed", {}).get("kernel_faults", ())
        warnings += [{"cause": line, "remedy": "Training works without it, more slowly."} for line in faults]
        blocked = [it for it in results.get("kernels", {}).values() if "remedy" in it]
        warnings += [{"cause": it["reason"], "remedy": it["remedy"]} for it in blocked]
    versions = {
        package: version for package, version in sorted(machine.installed().items()) if _PACKAGES.match(package)
    }
    system = {"system": platform.platform(), "python": platform.python_version(), "cores": os.cpu_count()}
    return {
        "machine": system | {"memory_bytes": machine.host_memory(), "accelerators": machine.accelerators()},
        "versions": versions,
        "preset": name,
        "variables": variables,
        "rejected_flags": rejected,
        **results,
        "warnings": warnings,
        "problems": problems,
    }


def rejected_flags(flags: list[str]) -> list[str]:
    """An unknown flag aborts the process that parses it."""
    # If JAX cannot start even without flags, the checks will say why.
    if not flags or _starts_with(flags) or not _starts_with([]):
        return []
    return [flag for flag in flags if not _starts_with([flag])]


def _starts_with(flags: list[str]) -> bool:
    variables = {"XLA_FLAGS": " ".join(flags), "JAX_PLATFORMS": "cpu"}
    with Worker(variables, seconds=_SECONDS_ALLOWED, keeps_log=True) as worker, suppress(RunError):
        return worker.call(_count_devices) > 0
    return False


def _run_checks(preset: str, checks: list[str], variables: Mapping[str, str]) -> tuple[dict, dict[str, str] | None]:
    """The results up to the first check that fails, and that one's problem."""
    results: dict[str, Any] = {}
    check = None
    with Worker(variables, seconds=_SECONDS_ALLOWED, keeps_log=True) as worker:
        try:
            worker.call(_load_checks, preset)
            for check in checks:
                results[check] = worker.call(_run_check, check)
        except (UserError, RunError) as error:
            return results, _problem(preset, check, error, worker.log())
    return results, None


def _problem(preset: str, check: str | None, error: Exception, log: str) -> dict[str, str]:
    ending = f"crashed with {error.signal}" if isinstance(error, Ended) and error.signal else "failed"
    has_died = isinstance(error, Ended) and not error.is_late
    if not has_died and str(error) not in log:
        log = f"{log}\n{error}".strip()
    place = f"The check of {check}" if check else "Loading JAX"
    last_words = f": {log.splitlines()[-1][:400]}" if log else "."
    general = advice.WITHOUT_KERNEL if check == "scan_speed" else advice.general_remedy(preset)
    return {"cause": f"{place} {ending}{last_words}", "remedy": advice.remedy_for(log) or general, "log": log[-4000:]}


# The rest runs in a child, which alone imports JAX.


def _count_devices() -> int:
    import jax

    return jax.device_count()


def _load_checks(preset: str) -> None:
    tune_process()
    selection.use_device(preset)
    importlib.import_module("ssmjax.diagnosis.checks")


def _run_check(name: str) -> Mapping[str, Any]:
    from ssmjax.diagnosis.checks import CHECKS

    return CHECKS[name]()
