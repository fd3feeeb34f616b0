"""Builds the mixers that `model.mixers` names."""

import dataclasses
import functools
import typing
from collections.abc import Sequence
from typing import Any

import flax.linen as nn

from ssmjax.errors import UserError, unknown
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.mixers.base import Mixer
from ssmjax.models.mixers.deltanet import DeltaNet, DeltaProduct
from ssmjax.models.mixers.kda import KDA
from ssmjax.models.mixers.mamba2 import Mamba2
from ssmjax.models.mixers.plugged_in import PluggedIn
from ssmjax.models.mixers.recurrent import Recurrent
from ssmjax.models.user_code import blaming_code
from ssmjax.ops.recurrences import RECURRENCES, check_recurrence
from ssmjax.settings import plugins
from ssmjax.settings.validation import build

MIXERS: dict[str, Any] = {
    **RECURRENCES,
    "mamba2": Mamba2,
    "deltanet": DeltaNet,
    "kda": KDA,
    "deltaproduct": DeltaProduct,
    "attention": Attention,
}


def build_mixer(name: str, model: Any) -> Mixer:
    """A module's fields come from `model.mixer_options` or, if they have no default, from the model's settings."""
    found = plugins.resolve("mixer", name, MIXERS)
    if not isinstance(found, type) and not isinstance(found, nn.Module) and callable(found):
        with blaming_code(name):
            check_recurrence(name, (2, model.heads, model.width // model.heads))
        return Recurrent(model, name, parent=None)
    if not (_is_module(found) and hasattr(found, "initial_state")):
        raise UserError(
            f"The mixer {name} must be a flax.linen.Module class with a method initial_state(batch_size), "
            "or a function (state, decay, drive) -> state."
        )
    options = {key: value for key, value in model.mixer_options.items() if key in option_types(name)}
    if name in MIXERS:
        return found(model, **options, name=name, parent=None)
    needed = [field.name for field in _fields(found) if not _has_default(field)]
    if missing := [key for key in needed if not hasattr(model, key)]:
        raise UserError(f"The mixer {name} needs {missing[0]}, which is no setting of the model. Give it a default.")
    make = functools.partial(found, **{key: getattr(model, key) for key in needed}, **options)
    mixer = PluggedIn(model, make, name="mixer", parent=None)
    with blaming_code(name, f"The mixer {name} does not fit. "):
        mixer.plan()
    return mixer


def read_options(names: Sequence[str], given: Any) -> dict[str, Any]:
    """`model.mixer_options`, each as the type of the field that it sets."""
    types = {key: hint for name in names for key, hint in option_types(name).items()}
    if extra := sorted(given.keys() - types.keys()):
        if not types:
            raise UserError(f"No mixer of this model has settings. Leave model.mixer_options.{extra[0]} out.")
        raise unknown("setting", f"model.mixer_options.{extra[0]}", [f"model.mixer_options.{key}" for key in types])
    schema = dataclasses.make_dataclass("MixerOptions", [(key, types[key]) for key in sorted(given)])
    return dict(vars(build(schema, given, "model.mixer_options.")))


def option_types(name: str) -> dict[str, Any]:
    if not _is_module(found := plugins.resolve("mixer", name, MIXERS)):
        return {}
    own = [field.name for field in _fields(found) if _has_default(field)]
    hints = typing.get_type_hints(found, include_extras=True) if own else {}
    return {key: hints[key] for key in own}


def _is_module(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, nn.Module)


def _fields(module: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(module) if field.name not in ("parent", "name")]


def _has_default(field: dataclasses.Field) -> bool:
    return not field.default is field.default_factory is dataclasses.MISSING
