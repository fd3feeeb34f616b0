"""A new model's context is the window that it is trained on. Beyond that, its text would quietly get worse."""

import dataclasses
from collections.abc import Collection

from ssmjax.models.registry import MODELS, build_model
from ssmjax.objectives.registry import build_objective
from ssmjax.settings import plugins
from ssmjax.settings.schema import Settings


def with_trained_context(settings: Settings, changed: Collection[str]) -> Settings:
    """A context that the user chose stays. So does a recipe's, as long as the recipe's windows do."""
    has_new_window = any(key.rpartition(".")[2] == "seq_len" for key in changed)
    if "model.context" in changed or ("context" in settings.model and not has_new_window):
        return settings
    if "name" not in settings.model or not settings.stages:
        return settings
    if not all(build_objective(it).reads_text for it in settings.stages):
        return settings
    if "context" not in getattr(plugins.resolve("model", settings.model["name"], MODELS), "__dataclass_fields__", ()):
        return settings
    window = max(it.seq_len for it in settings.stages)
    if window == settings.model.get("context"):
        return settings
    fitted = dataclasses.replace(settings, model=settings.model | {"context": window})
    return fitted if build_model(fitted, 1).is_limited_by_context() else settings
