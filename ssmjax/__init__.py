"""Train small state-space language models with JAX.

The names in `__all__` are the public API; every other module is private. They load on first use, so importing
this package neither starts JAX nor changes anything about the process.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_HOMES = {name.name: line.module for line in _STUB.body for name in line.names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ssmjax' has no attribute {name!r}")
    if _HOMES[name] == __name__:  # a public module, listed as `from ssmjax import name as name`
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
