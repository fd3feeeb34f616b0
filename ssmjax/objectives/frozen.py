"""An objective's own frozen weights, such as a teacher's, from its `frozen_weights` to its `context.frozen`.

On the devices they are one more part beside the model's frozen ones, so they are arguments of the compiled step.
They never reach a checkpoint: the objective loads them again, and the run knows them by their hash.
"""

import os
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Batch, Params, State
from ssmjax.errors import UserError
from ssmjax.models.contract import LanguageModel
from ssmjax.models.storage import for_model, large_matrices
from ssmjax.objectives.contract import Context, FrozenModel, Objective, Terms

OF_OBJECTIVE = "objective_weights"  # the part's name


@dataclass(frozen=True, eq=False)
class Loaded:
    """One entry of `frozen_weights`, on the host."""

    model: LanguageModel | None
    weights: dict[str, np.ndarray]  # by dotted names that start with the entry's
    digest: str
    folder: Path | None  # that a model was loaded from


# Stages that have one teacher keep one copy of it.
_loaded: weakref.WeakValueDictionary[tuple, Loaded] = weakref.WeakValueDictionary()


def load_frozen(objective: Objective, model: LanguageModel) -> dict[str, Loaded]:
    return {name: _load(name, given) for name, given in objective.frozen_weights(model).items()}


def _load(name: str, given: Any) -> Loaded:
    model = getattr(given, "model", None)
    tree = {name: given if model is None else given.params}
    weights = arrays.flatten(tree)
    if not (name.isidentifier() and all(isinstance(it, np.ndarray | jax.Array) for it in weights.values())):
        raise UserError(
            f"The objective's frozen_weights has {name!r}, a {type(given).__name__}. Under a name of one word, give "
            "a model from ssmjax.load, an array, or nested dictionaries of arrays."
        )
    weights = {key: np.asarray(it, jax.dtypes.canonicalize_dtype(it.dtype)) for key, it in weights.items()}
    folder = None if model is None else getattr(given, "path", None)
    loaded = Loaded(model, weights, arrays.digest(weights), folder and folder.absolute())
    return _loaded.setdefault((model, loaded.digest, loaded.folder), loaded)


def located_options(objective: Objective, entries: Mapping[str, Loaded]) -> dict[str, Any]:
    """Its options, with an absolute path in any that led to a teacher, so that the run resumes from any folder."""
    folders = [entry.folder for entry in entries.values() if entry.folder]
    options = asdict(objective)
    for name, value in options.items():
        if isinstance(value, str) and value and any(map(Path(value).absolute().is_relative_to, folders)):
            options[name] = os.path.abspath(value) if os.path.exists(value) else value
    return options


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """All of an objective's weights, less those that equal a frozen weight of the model."""

    weights: dict[str, Any]
    shared: tuple[tuple[str, str], ...] = field(metadata={"static": True})  # its name, and the model's for the same
    models: tuple[tuple[str, LanguageModel], ...] = field(metadata={"static": True})

    def in_bf16(self) -> "Packed":
        names = _large_matrices(dict(self.models))
        return replace(
            self, weights={name: it.astype(jnp.bfloat16) if name in names else it for name, it in self.weights.items()}
        )

    def unpack(self, params: Params) -> dict[str, Any]:
        """As `context.frozen` has them. `params` are the model's stored weights."""
        of_model = arrays.flatten(params)
        entries = arrays.unflatten(self.weights | {name: of_model[same] for name, same in self.shared})
        return entries | {name: FrozenModel(model, for_model(model, entries[name])) for name, model in self.models}


def pack(entries: Mapping[str, Loaded], model: LanguageModel, frozen: Params, is_rounded: bool = False) -> Packed:
    """`frozen` are the model's frozen weights. Where matrices will be rounded to bf16, both or neither must be."""
    models = {name: it.model for name, it in entries.items() if it.model is not None}
    ours = _large_matrices(models) if is_rounded else ()
    theirs = large_matrices(model) if is_rounded else ()
    candidates = defaultdict(list)
    for name, weight in arrays.flatten(frozen).items():
        if isinstance(weight, np.ndarray | jax.Array):  # and no mere shape
            weight = np.asarray(weight)
            candidates[_outline(weight), name in theirs].append((name, weight))
    own, shared = {}, {}
    for name, weight in (pair for entry in entries.values() for pair in entry.weights.items()):
        equal = (other for other, it in candidates[_outline(weight), name in ours] if np.array_equal(it, weight))
        if same := next(equal, None):
            shared[name] = same
        else:
            own[name] = weight
    return Packed(own, tuple(shared.items()), tuple(models.items()))


def _outline(weight: np.ndarray) -> tuple:
    """What tells most arrays apart without reading them."""
    return weight.shape, weight.dtype, weight.flat[:16].tobytes()


def _large_matrices(models: Mapping[str, LanguageModel]) -> Collection[str]:
    return {f"{entry}.{name}" for entry, model in models.items() for name in large_matrices(model)}


def call_objective(
    objective: Objective, model: LanguageModel, stored: Params, batch: Batch, context: Context
) -> tuple[Terms, State]:
    """The one way from the weights as a stage stores them to an objective's terms."""
    params: dict[str, Any] = dict(stored)
    if packed := params.pop(OF_OBJECTIVE, None):
        context = context._replace(frozen=packed.unpack(params))
    return objective(model, for_model(model, params), batch, context)
