"""The process that holds trials: `python -P trial_child.py REQUEST REPORTS`. `trial_process` starts it.

It writes a line once its device works, and one after each trial.
"""

import importlib
import importlib.machinery
import json
import signal
import sys
from pathlib import Path
from typing import Any


class _Known:
    """Finds the modules that the parent has imported from its current folder, and nothing else that lies there."""

    def __init__(self, names: list[str], folder: str) -> None:
        self.names, self.folder = names, folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(name, [self.folder]) if name in self.names else None


def main(request: dict[str, Any], reports: Path) -> None:
    def tell(line: Any) -> None:
        with reports.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if hasattr(signal, "alarm"):  # should the parent be killed, a kernel that hangs must not keep the card
            signal.alarm(2 * request["seconds"] + 1)

    sys.meta_path.insert(0, _Known(request["modules"], request["folder"]))
    import jax

    from ssmjax.ops.trials import compare
    from ssmjax.settings import plugins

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


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2]))
