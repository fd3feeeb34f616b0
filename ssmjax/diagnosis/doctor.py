"""Runs the checks in child processes, so that a crash becomes a diagnosis. This process never starts JAX."""

import json
import os
import platform
import re
import signal
import subprocess
from collections.abc import Mapping
from typing import Any

from ssmjax.diagnosis import advice
from ssmjax.errors import UserError
from ssmjax.hardware import machine, selection
from ssmjax.hardware.children import python_command
from ssmjax.reporting import Reporter

_PACKAGES = re.compile(
    r"ssmjax$|jax(lib)?$|jax-(cuda|rocm)|libtpu|rocm-sdk-core|flax$|optax$|orbax-check|numpy$|triton$"
)
_SECONDS_ALLOWED = 900
_CHILD = (
    "import sys, ssmjax; ssmjax.tune_process(); ssmjax.use_device(sys.argv[1]);"
    "from ssmjax.diagnosis import checks; checks.main(sys.argv[2:])"
)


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

    def starts(flags: list[str]) -> bool:
        variables = {"XLA_FLAGS": " ".join(flags), "JAX_PLATFORMS": "cpu"}
        return _child("import jax; jax.devices()", [], variables).returncode == 0

    # If JAX cannot start even without flags, the checks will say why.
    return [] if not flags or starts(flags) or not starts([]) else [flag for flag in flags if not starts([flag])]


def _child(program: str, arguments: list[str], variables: Mapping[str, str]) -> subprocess.CompletedProcess[bytes]:
    command = python_command(program, *arguments)
    try:
        return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, timeout=_SECONDS_ALLOWED)
    except subprocess.TimeoutExpired as late:
        return subprocess.CompletedProcess(command, 1, late.stdout or b"", f"no answer in {late.timeout} s".encode())


def _run_checks(name: str, checks: list[str], variables: Mapping[str, str]) -> tuple[dict, dict[str, str] | None]:
    done = _child(_CHILD, [name, *checks], variables)
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b'{"check"')]
    results = {line["check"]: line["result"] for line in lines if "result" in line}
    if done.returncode == 0:
        return results, None
    errors = done.stderr.decode(errors="replace").strip()
    ending = f"crashed with {signal.Signals(-done.returncode).name}" if done.returncode < 0 else "failed"
    place = f"The check of {lines[-1]['check']}" if lines else "Loading JAX"
    general = advice.WITHOUT_KERNEL if lines and lines[-1]["check"] == "scan_speed" else advice.general_remedy(name)
    remedy = advice.remedy_for(errors) or general
    last_words = f": {errors.splitlines()[-1][:400]}" if errors else "."
    return results, {"cause": f"{place} {ending}{last_words}", "remedy": remedy, "log": errors[-4000:]}
