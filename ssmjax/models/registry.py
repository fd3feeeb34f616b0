"""Builds the model that a run's settings name."""

import dataclasses
from collections.abc import Collection
from typing import Any

from ssmjax.errors import UserError
from ssmjax.hardware.devices import resolve_precision
from ssmjax.models.contract import LanguageModel
from ssmjax.models.dlm.model import DLM
from ssmjax.models.gpt import GPT
from ssmjax.models.modern import Modern
from ssmjax.models.ssm import SSM
from ssmjax.settings import plugins
from ssmjax.settings.schema import Settings

MODELS: dict[str, type[LanguageModel]] = {"dlm": DLM, "ssm": SSM, "gpt": GPT, "stack": Modern}
_OF_THE_RUN = ("precision", "rematerialize", "scan", "fused_attention", "matrix_kernel")
# Far beyond any real model. Past these, merely listing the weights could exhaust the memory.
_LARGEST = {"depth": 2**12, "width": 2**20, "expansion": 2**10} | dict.fromkeys(
    ("mlp_width", "context", "vocabulary_size"), 2**31 - 1
)


def build_model(settings: Settings, vocabulary_size: int) -> LanguageModel:
    """`vocabulary_size` is the tokenizer's. The settings may ask for more rows than that, as padding."""
    if "name" not in settings.model and settings.swap:
        raise UserError("This recipe's model is made from its teacher as it trains. Train it, and use that run here.")
    if "name" not in settings.model:
        raise UserError("This recipe has no model of its own. Give --init-from the run whose model it is to train.")
    for name in settings.model.keys() & _OF_THE_RUN:
        raise UserError(f"{name} is a setting of the run. Write {name} in place of model.{name}.")
    of_the_run = {
        "precision": resolve_precision(settings.precision),
        "rematerialize": settings.rematerialize,
        "scan": "kernel" if settings.scan == "kernel" else "lax",
    }
    options = {"vocabulary_size": vocabulary_size, **settings.model, **of_the_run}
    model = plugins.create(LanguageModel, options, MODELS, "model")  # type: ignore[type-abstract]
    for name, largest in _LARGEST.items():
        if isinstance(size := getattr(model, name, None), int | float) and size > largest:
            raise UserError(f"The model claims a {name} of {size:,}, which no real model has. Correct it.")
    if model.vocabulary_size < vocabulary_size:
        raise UserError(
            f"The tokenizer has {vocabulary_size:,} tokens, but the model only {model.vocabulary_size:,}. "
            "Raise model.vocabulary_size or choose another --tokenizer."
        )
    return model


def model_settings(settings: Settings, model: LanguageModel) -> dict[str, Any]:
    """The model's settings with every default written out, as a run stores them."""
    values = {name: value for name, value in dataclasses.asdict(model).items() if name not in _OF_THE_RUN}
    return {"name": str(settings.model["name"]), **values}


def setting_names(name: str) -> Collection[str]:
    """Those that the model of that name takes."""
    return getattr(plugins.resolve("model", name, MODELS), "__dataclass_fields__", ())


def check_named(model: LanguageModel, name: str) -> None:
    """Its class is what the weights are run with, and a run or an export records only the name."""
    if type(model) is not plugins.resolve("model", name, MODELS):
        raise UserError(
            f"This model's class, {type(model).__name__}, is not the {name} that its settings name. Make it "
            "with ssmjax.new_model, naming that class as model.name, and give it the weights with with_params."
        )


def built_in_name(model: LanguageModel) -> str | None:
    """None for a user's model, even a subclass of a built-in one, since that may compute anything."""
    return next((name for name, kind in MODELS.items() if type(model) is kind), None)
