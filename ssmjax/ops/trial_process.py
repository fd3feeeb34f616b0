"""Holds trials in a child process, so that a crash, a wrong launch or a hang costs a message and not the run."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from ssmjax.hardware.children import python_command
from ssmjax.hardware.presets import PREALLOCATE
from ssmjax.ops.obstacles import one_line
from ssmjax.ops.trials import Report, Trial, failure
from ssmjax.settings import plugins

SECONDS_ALLOWED = 300  # for each trial, most of which is compiling
NOT_HELD = "its trial could not be held"  # which says nothing about the kernel
_PROGRAM = "from ssmjax.ops.trial_child import main; main()"
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")


def hold_apart(trials: Sequence[Trial]) -> Iterator[Report]:
    """A report for each. One child holds them all, unless a kernel fails: the rest then get a new one."""
    done = 0
    while done < len(trials):
        try:
            for report in _one_child(trials[done:]):
                done += 1
                yield report
        except OSError as error:
            yield from [failure(f"{NOT_HELD} ({one_line(error)})")] * (len(trials) - done)
            return


def _one_child(trials: Sequence[Trial]) -> Iterator[Report]:
    """At least one report."""
    with tempfile.TemporaryDirectory(prefix="ssmjax-trial-", ignore_cleanup_errors=True) as folder:
        request, reports, log = (Path(folder, name) for name in ("request", "reports", "log"))
        request.write_text(json.dumps(_request(trials)))
        reports.touch()
        with log.open("wb") as output:
            command = python_command(_PROGRAM, str(request), str(reports))
            variables = {**os.environ, PREALLOCATE.name: "false", "JAX_TRACEBACK_FILTERING": "off"}
            child = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            lines = _lines(child, reports)
            if next(lines, None) is None:
                yield from [failure(f"{NOT_HELD}, since a second process on the card {_end(child, log)}")] * len(trials)
                return
            for _ in trials:
                if (report := next(lines, None)) is None:
                    ending = _end(child, log)
                    was_stopped = any(f"by {name}" in ending for name in _FROM_OUTSIDE)
                    yield failure(f"{NOT_HELD}, since its process {ending}" if was_stopped else f"its trial {ending}")
                    return
                yield report
                if not report["matches"]:
                    return
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)  # so that it can clear up its own files
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver can hold on to a killed process
                child.wait(5)


def _lines(child: subprocess.Popen, reports: Path) -> Iterator[Any]:
    """They stop when the child ends, or takes too long over one."""
    seen, deadline = 0, time.monotonic() + SECONDS_ALLOWED
    while True:
        is_over = child.poll() is not None or time.monotonic() > deadline
        if whole := reports.read_text().split("\n")[seen:-1]:
            yield from map(json.loads, whole)
            seen, deadline = seen + len(whole), time.monotonic() + SECONDS_ALLOWED
        elif is_over:
            return
        time.sleep(0.05)


def _end(child: subprocess.Popen, log: Path) -> str:
    """How a child came to give no answer."""
    if (status := child.poll()) is None:
        return f"gave no answer in {SECONDS_ALLOWED} s"
    last_words = "".join(f" ({it[:200]})" for it in log.read_text(errors="replace").strip().splitlines()[-1:])
    name = next((it.name for it in signal.Signals if it == -status), None)
    return f"was ended by {name}{last_words}" if name else f"ended with status {status}{last_words}"


def _request(trials: Sequence[Trial]) -> dict[str, Any]:
    device = jax.local_devices()[0]
    options = {"jax_platforms": jax.config.values["jax_platforms"]}
    if device.platform == "gpu":  # where several processes share a host, the first card may be another's
        options |= dict.fromkeys(
            ("jax_cuda_visible_devices", "jax_rocm_visible_devices"), str(device.local_hardware_id)
        )
    return {
        "trials": [(type(it).__module__, type(it).__name__, dataclasses.asdict(it)) for it in trials],
        "jax": options,
        "device_kind": device.device_kind,
        "plugins": plugins.admitted(),
        "seconds": SECONDS_ALLOWED,
    }
