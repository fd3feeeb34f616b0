"""Holds kernels' trials in a child process, so that a crash, a wrong launch or a hang costs a message, not the run."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from ssmjax.errors import RunError, UserError
from ssmjax.hardware.presets import PREALLOCATE
from ssmjax.hardware.workers import STOP_SIGNALS, Ended, Worker
from ssmjax.ops.obstacles import one_line
from ssmjax.ops.trials import Report, Trial, compare, failure
from ssmjax.settings import plugins

SECONDS_ALLOWED = 300  # for each trial, most of which is compiling
NOT_HELD = "its trial could not be held"  # which says nothing about the kernel


def hold_apart(trials: Sequence[Trial]) -> list[Report]:
    """A report for each. One child holds them all, unless a kernel fails: the rest then get a new one."""
    reports: list[Report] = []
    while waiting := trials[len(reports) :]:
        try:
            reports += list(_in_one_child(waiting))
        except OSError as error:
            reports += [failure(f"{NOT_HELD} ({one_line(error)})")] * len(waiting)
    return reports


def _in_one_child(trials: Sequence[Trial]) -> Iterator[Report]:
    """At least one report."""
    variables = {PREALLOCATE.name: "false", "JAX_TRACEBACK_FILTERING": "off"}
    with Worker(variables, seconds=SECONDS_ALLOWED, keeps_log=True) as worker:
        try:
            worker.call(_take_device, _jax_options(), jax.local_devices()[0].device_kind, plugins.admitted())
        except (UserError, RunError) as error:
            yield from [failure(f"{NOT_HELD}, since a second process on the card {_how(error, worker)}")] * len(trials)
            return
        for trial in trials:
            try:
                report = worker.call(compare, trial)
            except (UserError, RunError) as error:
                is_from_outside = isinstance(error, Ended) and error.signal in ("SIGKILL", *STOP_SIGNALS)
                subject = f"{NOT_HELD}, since its process" if is_from_outside else "its trial"
                report = failure(f"{subject} {_how(error, worker)}")
            yield report
            if not report["matches"]:  # a bad launch can spoil all that follows it in that process
                return


def _how(error: Exception, worker: Worker) -> str:
    """How a child came to give no report."""
    if not isinstance(error, Ended):
        return f"failed ({one_line(error)})"
    lines = [] if error.is_late else worker.log().splitlines()
    return f"{error.how} ({lines[-1][:200]})" if lines else error.how


def _jax_options() -> dict[str, Any]:
    device = jax.local_devices()[0]
    options = {"jax_platforms": jax.config.values["jax_platforms"]}
    if device.platform == "gpu":  # where several processes share a host, the first card may be another's
        options["jax_cuda_visible_devices"] = options["jax_rocm_visible_devices"] = str(device.local_hardware_id)
    return options


def _take_device(options: dict[str, Any], device_kind: str, admitted_code: dict[str, Any]) -> None:
    """The child's first call."""
    for name, value in options.items():
        jax.config.update(name, value)
    if (kind := jax.local_devices()[0].device_kind) != device_kind:
        raise RunError(f"It was given a {kind}, and not the {device_kind}")
    plugins.inherit(admitted_code)
