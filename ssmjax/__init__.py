"""Train small state-space language models with JAX.

The names in `__all__` are the public API; every module is private. They load on first use, so importing
this package neither starts JAX nor changes anything about the process.
"""

import importlib
from typing import Any

_HOMES = {
    "train": "training.trainer",
    "resume": "training.trainer",
    "Summary": "training.summary",
    "evaluate": "training.evaluator",
    "decide": "training.decider",
    "prepare": "data.preparation",
    "compare": "training.comparison",
    "describe": "training.description",
    "load": "inference.trained",
    "TrainedModel": "inference.trained",
    "import_nx": "transfer",
    "import_safetensors": "transfer",
    "import_hf": "transfer",
    "import_flat": "transfer",
    "export": "transfer",
    "dashboard": "web.watching",
    "report": "web.reports",
    "serve": "web.serving",
    "Server": "web.server",
    "profile": "training.profiler",
    "list_recipes": "recipes",
    "read_metrics": "runs.logs",
    "tune_process": "hardware.process",
    "use_device": "hardware.selection",
    "join_hosts": "hardware.hosts",
    "doctor": "diagnosis.doctor",
    "Reporter": "reporting",
    "UserError": "errors",
    "RunError": "errors",
    # For recurrences, objectives and models of your own.
    "Recurrence": "ops.recurrences",
    "Objective": "training.objectives.contract",
    "ExampleObjective": "training.objectives.contract",
    "LanguageModel": "models.contract",
    "Parameter": "models.parameters",
    "mean": "ops.losses",
    "cross_entropy": "ops.losses",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ssmjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ssmjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
