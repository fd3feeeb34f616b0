"""Child interpreters that import what this process does, and nothing else from the current folder.

This file is also the child's script, so it imports only the standard library.
"""

import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any


def python_command(program: str, *arguments: str) -> list[str]:
    """As `python -c program arguments`, which would run a `numpy.py` that came with someone's data."""
    folder = Path.cwd()
    path = [str(it) for entry in sys.path if (it := Path(entry).resolve()) != folder]
    names = [name for name, module in sys.modules.copy().items() if "." not in name and _home(module) == folder]
    # -E, since an empty entry in PYTHONPATH is the current folder too, and Python reads it while it starts.
    return [sys.executable, "-P", "-E", __file__, json.dumps([path, names, str(folder)]), program, *arguments]


def _home(module: object) -> Path | None:
    """The entry of `sys.path` that a top-level module came from."""
    if (spec := getattr(module, "__spec__", None)) is None:
        return None
    place = next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    return Path(os.path.dirname(place)).resolve() if place else None


class _Known:
    """Finds the modules that the parent has imported from its current folder, such as an uninstalled ssmjax."""

    def __init__(self, names: list[str], folder: str) -> None:
        self.names = names
        self.folder = folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self.folder]) if name in self.names else None


def _run() -> None:
    path, names, folder = json.loads(sys.argv.pop(1))
    sys.path[:0] = path
    sys.meta_path.insert(0, _Known(names, folder))
    exec(sys.argv.pop(1), {"__name__": "__main__"})


if __name__ == "__main__":
    _run()
