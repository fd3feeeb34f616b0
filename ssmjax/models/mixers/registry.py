"""Builds the mixers that `model.mixers` names."""

import functools
import typing
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import flax.linen as nn

from ssmjax.errors import UserError
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.mixers.base import Mixer, option_fields, own_fields
from ssmjax.models.mixers.deltanet import DeltaNet, DeltaProduct
from ssmjax.models.mixers.kda import KDA
from ssmjax.models.mixers.mamba2 import Mamba2
from ssmjax.models.mixers.mamba3 import Mamba3
from ssmjax.models.mixers.plugged_in import PluggedIn
from ssmjax.models.mixers.recurrent import Recurrent
from ssmjax.models.mixers.window import SlidingWindow, WindowState
from ssmjax.models.user_code import blaming_code
from ssmjax.ops.recurrences import RECURRENCES, check_recurrence
from ssmjax.settings import plugins

MIXERS: dict[str, Any] = {
    **RECURRENCES,
    "mamba2": Mamba2,
    "mamba3": Mamba3,
    "deltanet": DeltaNet,
    "kda": KDA,
    "deltaproduct": DeltaProduct,
    "attention": Attention,
    "sliding_window": SlidingWindow,
    "window_state": WindowState,
}


def build_mixer(name: str, model: Any) -> Mixer:
    """A class's fields come from `model.mixer_options` or, if they have no default, from the model, as `host` does.

    A cell and a plain Flax module are short ways to write a Mixer, and are put into one.
    """
    found = plugins.resolve("mixer", name, MIXERS)
    if callable(found) and not isinstance(found, type | nn.Module):
        with blaming_code(name):
            check_recurrence(name, (2, model.heads, model.width // model.heads))
        return Recurrent(model.host, name, parent=None)
    if not (_is_module(found) and hasattr(found, "initial_state")):
        raise UserError(
            f"The mixer {name} must be a flax.linen.Module class with a method initial_state(batch_size), "
            "or a function (state, decay, drive) -> state."
        )
    needed = [field.name for field in own_fields(found) if field not in option_fields(found)]
    if missing := [key for key in needed if not hasattr(model, key)]:
        raise UserError(f"The mixer {name} needs {missing[0]}, which is no setting of the model. Give it a default.")
    fields = {key: getattr(model, key) for key in needed} | _options_of(name, model.mixer_options)
    if issubclass(found, Mixer):
        with nullcontext() if name in MIXERS else blaming_code(name):
            return found(**fields, name=found.label, parent=None)
    return PluggedIn(model.host, functools.partial(found, **fields), name=PluggedIn.label, parent=None)


def short_name(mixer: str) -> str:
    """NAME of FILE.py:NAME, which stays the same when a run stores its own copy of the file."""
    return mixer.rpartition(":")[2]


def option_types(name: str) -> dict[str, Any]:
    found = plugins.resolve("mixer", name, MIXERS)
    fields = option_fields(found) if _is_module(found) else []
    hints = typing.get_type_hints(found, include_extras=True) if fields else {}
    return {field.name: hints[field.name] for field in fields}


def _options_of(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """One that is given for this mixer beats one that is given for all."""
    own = options.get(short_name(name))
    given = {**options, **own} if isinstance(own, Mapping) else options
    return {key: given[key] for key in option_types(name) if key in given}


def _is_module(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, nn.Module)
