"""Carries trained weights over to a changed model: one with more tokens or positions, other mixers, or other code."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.errors import UserError
from ssmjax.models.contract import LanguageModel
from ssmjax.models.mixers.base import Mixer
from ssmjax.models.mixers.options import options_for
from ssmjax.models.mixers.registry import MIXERS, option_types, short_name
from ssmjax.models.parameters import Parameter
from ssmjax.models.registry import MODELS
from ssmjax.settings import plugins


class Transfer(NamedTuple):
    """Each field goes by the weights' dotted names."""

    kept: dict[str, np.ndarray]
    missing: dict[str, Parameter]  # of the new model, and so to be drawn
    dropped: dict[str, Parameter]  # of the old model


def resized(params: Params, old: LanguageModel, new: LanguageModel, fill: Literal["mean", "wrap"]) -> Params:
    """A weight that `new` plans larger is filled up with its mean, or by repeating itself. A smaller one is cut."""
    weights = arrays.flatten(params)
    for name, change in _growth(old, new, weights).items():
        padded = np.pad(weights[name], [(0, max(0, more)) for more in change], fill)
        weights[name] = padded[tuple(map(slice, weights[name].shape + change))]
    return arrays.unflatten(weights)


def with_spare_rows_filled(params: Params, model: LanguageModel, known: int, needed: int) -> Params:
    """The tokens from `known` to `needed` start as the mean of the known ones, whatever padding their rows held."""
    weights = arrays.flatten(params)
    larger = dataclasses.replace(model, vocabulary_size=model.vocabulary_size + 1)
    for name, change in _growth(model, larger, weights).items():
        weights[name] = weights[name].copy()
        for axis in np.flatnonzero(change == 1):
            rows = np.moveaxis(weights[name], axis, 0)  # a view
            rows[known:needed] = rows[:known].mean(axis=0)
    return arrays.unflatten(weights)


def _growth(old: LanguageModel, new: LanguageModel, names: Collection[str]) -> dict[str, np.ndarray]:
    """By how much each axis grows, for the weights that change. Comparing plans leaves a plug-in nothing to declare."""
    before, after = arrays.flatten(old.plan()), arrays.flatten(new.plan())
    changes = {name: np.subtract(after[name].shape, before[name].shape) for name in names}
    return {name: change for name, change in changes.items() if change.any()}


def transfer(params: Params, old: LanguageModel, new: LanguageModel) -> Transfer:
    """A weight is kept if the new model has one of its shape, in the same place, for the same purpose."""
    weights, before, after = arrays.flatten(params), arrays.flatten(old.plan()), arrays.flatten(new.plan())
    blocks = range(min(len(old.block_mixers()), len(new.block_mixers())))
    replaced = {f"block_{n}" for n in blocks if not _has_same_mixer(old, new, n)}
    usable = [name for name in weights if not (before[name].role == "mixer" and _part(name) in replaced)]
    by_purpose = {_purpose(name, before[name]): name for name in usable}
    # What the old run never had, such as a DLM's later parts, is left to the stages that train it.
    absent_parts = old.plan().keys() - params.keys()
    absent_groups = set(map(_group, before)) - set(map(_group, weights))

    kept, missing, dropped = {}, {}, {name: before[name] for name in weights}
    for name, planned in after.items():
        origin = by_purpose.get(_purpose(name, planned))
        # An imported weight may have a size of its own, which stays unless the plan has changed.
        if origin and planned.shape in (weights[origin].shape, before[origin].shape):
            kept[name] = weights[origin]
            dropped.pop(origin, None)
        elif _part(name) not in absent_parts and _group(name) not in absent_groups:
            missing[name] = planned
    return Transfer(kept, missing, dropped)


def _part(name: str) -> str:
    return name.partition(".")[0]


def _group(name: str) -> str:
    return name.rpartition(".")[0]


def _purpose(name: str, parameter: Parameter) -> tuple[str, bool, str]:
    """A name without what depends on the mixer's own: a plug-in's prefix, and the label of the norm before it."""
    part, _, rest = name.partition(".")
    if parameter.role == "mixer":
        return part, True, rest.removeprefix("mixer.")
    return part, False, re.sub(r"^(?!mlp_)[^.]+_norm\.", "mixer_norm.", rest) if parameter.role == "norms" else rest


def _has_same_mixer(old: Any, new: Any, block: int) -> bool:
    """Whether one block's mixer is the same in both models, or a subclass, or a copy under another name."""
    names = [model.block_mixers()[block] for model in (old, new)]
    mixers = [model.built_mixers()[block] for model in (old, new)]
    states = [_state_shapes(mixer) for mixer in mixers]
    if old.heads != new.heads and states[0] != states[1]:  # the same matrix would be cut into other heads
        return False
    if names[0] == names[1] or mixers[0].label == mixers[1].label != Mixer.label:
        return True
    first, second = (plugins.resolve("mixer", name, MIXERS) for name in names)
    if not MIXERS.keys() >= set(names) and (_descends(first, second) or _descends(second, first)):
        return True
    # A copy under another label is known by its weights and its state.
    shapes = [_mixer_shapes(model, block) for model in (old, new)]
    shared = shapes[0].keys() & shapes[1].keys()
    return (
        2 * len(shared) > max(map(len, shapes))
        and all(shapes[0][name] == shapes[1][name] for name in shared)
        and (states[0].keys() <= states[1].keys() or states[1].keys() <= states[0].keys())
    )


def _mixer_shapes(model: LanguageModel, block: int) -> dict[Any, tuple[int, ...]]:
    plan = arrays.flatten(model.plan()[f"block_{block}"], f"block_{block}.")
    return {_purpose(name, it): it.shape for name, it in plan.items() if it.role == "mixer"}


def _state_shapes(mixer: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(jax.eval_shape(lambda: mixer.initial_state(1)))
    return {jax.tree_util.keystr(path).replace("['mixer']", ""): leaf.shape for path, leaf in leaves}


def name_to_train(source: LanguageModel, theirs: str, ours: str, is_chosen: bool) -> str:
    """`ours`, a recipe's model, gives way to the source's, unless it is a subclass that the source is not."""
    old, new = type(source), plugins.resolve("model", ours, MODELS)
    if not is_chosen and _descends(old, new):
        return theirs
    if not isinstance(new, type) or _lineage(old) & _lineage(new):
        return ours
    if not is_chosen:
        raise UserError(
            f"--init-from holds a {theirs} model, but the recipe trains a {ours} one. Choose a recipe for that model."
        )
    if issubclass(new, tuple(MODELS.values())):
        raise UserError(
            f"--init-from holds a {theirs} model, whose weights mean nothing to a {ours} one. "
            f"Set model to {theirs} or a subclass of it, or leave --init-from out to train a new model."
        )
    return ours


def _descends(child: Any, parent: Any) -> bool:
    """As `issubclass`, but by name, because a run loads its own copy of a plug-in's file."""
    return inspect.isclass(child) and inspect.isclass(parent) and parent.__name__ in _lineage(child)


def _lineage(kind: type) -> set[str]:
    """The names of a class and of those that it builds on, without the abstract ones."""
    return {it.__name__ for it in kind.__mro__ if not inspect.isabstract(it)} - {"object", "ABC"}


def with_other_mixers(settings: Mapping[str, Any], old: Any, names: Sequence[str]) -> dict[str, Any]:
    """The settings of the stack `old`, made to suit the mixers `names`. A block that has an MLP keeps it."""
    if tuple(names) == old.mixer_names():
        return dict(settings)
    replaced: dict[str, list[str]] = {}  # each new mixer -> the old ones whose blocks it takes
    for block, before in enumerate(old.block_mixers()):
        replaced.setdefault(names[block % len(names)], []).append(before)
    without_mlp = [name for name in old.without_mlp if name in MIXERS or name in map(short_name, names)]
    options = dict(settings["mixer_options"])
    for name, predecessors in replaced.items():
        label = getattr(plugins.resolve("mixer", name, MIXERS), "label", None)
        without_mlp = [other for other in without_mlp if other not in (short_name(name), label)]
        if not any(map(old.has_mlp, predecessors)):
            without_mlp.append(short_name(name))
        # A copy or a subclass needs its original's options, or it would plan other shapes.
        for before in predecessors:
            if short_name(before) in options and option_types(before).keys() <= option_types(name).keys():
                options.setdefault(short_name(name), copy.copy(options[short_name(before)]))
    others = {key: value for key, value in settings.items() if key != "recurrence"}  # whose place `names` takes
    return others | {"without_mlp": without_mlp, "mixer_options": options_for(names, options)}
