"""Which weights a stage's `train` and `freeze` mean.

A pattern names parts (`block_*`), a role within them (`block_*.mixer`), or weights by their dotted names.
"""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from ssmjax import arrays
from ssmjax.errors import UserError, unknown
from ssmjax.models.contract import LanguageModel
from ssmjax.models.parameters import Parameter, Plan
from ssmjax.objectives.contract import Objective
from ssmjax.settings.schema import StageSettings


def select(settings: StageSettings, model: LanguageModel, objective: Objective) -> tuple[tuple[str, ...], ...]:
    """The weights that the stage trains or puts adapters on, and the others that its objective reads."""
    if not objective.suits(model):
        raise UserError(
            f"The objective {settings.objective['name']} is for another kind of model. "
            f"Give stage {settings.name} another, such as next_token."
        )
    plan, parts = model.plan(), objective.parts(model)
    used = arrays.flatten({part: plan[part] for part in parts})
    train = _matching(settings.train, plan)
    if unused := [name.partition(".")[0] for name in train if name not in used]:
        raise UserError(f"Stage {settings.name} cannot train {unused[0]}: its objective uses only {', '.join(parts)}.")
    chosen = set(train or used) - set(_matching(settings.freeze, plan))
    if not chosen:
        raise UserError(f"Stage {settings.name} has every part frozen. Free one, or leave it out with --stage.")
    return _shortest(chosen, plan, parts), _shortest(used.keys() - chosen, plan, parts)


def parts_of(names: Collection[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.partition(".")[0] for name in names))


def _shortest(names: Collection[str], plan: Plan, parts: Collection[str]) -> tuple[str, ...]:
    """A part's name stands for all of its weights."""
    found = []
    for part in parts:
        own = list(arrays.flatten(plan[part], f"{part}."))
        among = [name for name in own if name in names]
        found += [part] if among and among == own else among
    return tuple(found)


def _matching(patterns: tuple[str, ...], plan: Plan) -> list[str]:
    parameters, names = arrays.flatten(plan), []
    for pattern in patterns:
        found = [name for name, parameter in parameters.items() if _matches(pattern, name, parameter)]
        if not found and "." in pattern:
            raise unknown("role or weight", pattern, _dotted_patterns(parameters))
        if not found:
            raise unknown("part", pattern, [*plan, *_role_patterns(parameters)])
        names += found
    return names


def _matches(pattern: str, name: str, parameter: Parameter) -> bool:
    """A `*` stops at a dot, so a pattern without one matches parts alone. `.mlp` is short for `*.mlp`."""
    wanted = [word or "*" for word in pattern.split(".")]
    path = name.split(".")
    spellings = [path, [path[0], parameter.role]] if parameter.role else [path]
    return any(len(words) >= len(wanted) and all(map(fnmatchcase, words, wanted)) for words in spellings)


def _role_patterns(parameters: Mapping[str, Parameter]) -> list[str]:
    return _for_every_block([f"{name.partition('.')[0]}.{it.role}" for name, it in parameters.items() if it.role])


def _dotted_patterns(parameters: Mapping[str, Parameter]) -> list[str]:
    return [*_role_patterns(parameters), *_for_every_block(parameters)]


def _for_every_block(names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"^([^.]*_)\d+\.", r"\1*.", name) for name in names))
