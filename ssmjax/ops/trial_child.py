"""The process that holds trials. `trial_process` starts it, with the paths of a request and of the reports.

It writes a line once its device works, and one after each trial.
"""

import importlib
import json
import signal
import sys
from pathlib import Path
from typing import Any

import jax

from ssmjax.ops.trials import compare
from ssmjax.settings import plugins


def main() -> None:
    request, reports = json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2])

    def tell(line: Any) -> None:
        with reports.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if hasattr(signal, "alarm"):  # should the parent be killed, a kernel that hangs must not keep the card
            signal.alarm(2 * request["seconds"] + 1)

    for name, value in request["jax"].items():
        jax.config.update(name, value)
    if (kind := jax.local_devices()[0].device_kind) != request["device_kind"]:
        sys.exit(f"It was given a {kind}, and not the {request['device_kind']}")
    plugins.inherit(request["plugins"])
    tell("ready")
    for module, name, fields in request["trials"]:
        tell(report := compare(getattr(importlib.import_module(module), name)(**fields)))
        if not report["matches"]:  # a bad launch can spoil all that follows it in this process
            return
