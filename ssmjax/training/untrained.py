"""Refuses to build on weights that nothing has trained, and tells the user which ones a warm start drew anew."""

import dataclasses
import re
from collections.abc import Collection, Mapping

from ssmjax import arrays
from ssmjax.errors import UserError
from ssmjax.models.contract import LanguageModel
from ssmjax.models.growing import Transfer
from ssmjax.models.parameters import Parameter
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import Settings, StageSettings
from ssmjax.training.selection import parts_of, select

Planned = Mapping[str, Parameter]  # by dotted name

_INSIST = "To insist, --set allow_untrained=true."


def report(found: Transfer, model: LanguageModel, reporter: Reporter) -> None:
    kept = _among(arrays.flatten(model.plan()), found.kept)
    divided = set(parts_of(kept)) & set(parts_of([*found.missing, *found.dropped]))
    for verb, weights in [("kept", kept), ("drew anew", found.missing), ("dropped", found.dropped)]:
        if weights:
            reporter.note(f"--init-from {verb} {arrays.count(weights):,} weights: {_summary(weights, divided)}.")


def check_trained(drawn: Planned, settings: Settings, model: LanguageModel) -> None:
    """A drawn weight is noise until a stage trains it. So one must, before any other stage builds on it."""
    for stage in settings.stages if drawn else ():
        chosen, frozen = _selected(stage, model)
        if stage.adapter_rank and not stage.adapt and (stuck := _among(drawn, {*chosen, *frozen})):
            raise UserError(
                f"Stage {stage.name} trains only adapters, so it would freeze {_summary(stuck)}, drawn anew and never "
                f"trained. Make a run without adapter_rank first, and put the adapters on that. {_INSIST}"
            )
        if stuck := _among(drawn, frozen):
            raise UserError(
                f"Stage {stage.name} would freeze {_summary(stuck)}, drawn anew and never trained. "
                f"{_remedy(stage, stuck, settings, model)} {_INSIST}"
            )
        drawn = _among(drawn, drawn.keys() - chosen)
    if drawn:
        raise UserError(f"No stage trains {_summary(drawn)}, drawn anew. Add a --stage that does. {_INSIST}")


def check_stages(
    settings: Settings, recipe: Settings, model: LanguageModel, given: Collection[str], reporter: Reporter
) -> None:
    """Neither adapters nor leaving out one of the `recipe`'s stages may freeze random weights. `given` are parts."""
    running = {stage.name for stage in settings.stages}
    absent = [stage for stage in recipe.stages if stage.name not in running]
    trained = set(arrays.flatten(arrays.split(model.plan(), given)[0]))
    for stage in () if settings.allow_untrained else settings.stages:
        chosen, frozen = _selected(stage, model)
        if stage.adapter_rank and not stage.adapt and (stuck := _among(chosen, chosen.keys() - trained)):
            raise UserError(
                f"Stage {stage.name} puts adapters on {_named(stuck, model)}, which nothing has trained. "
                "Give --init-from a run that has it, or leave adapter_rank out."
            )
        trained |= chosen.keys()
        for other in absent:
            if stuck := _among(_selected(other, model)[0], frozen.keys() - trained):
                raise UserError(
                    f"Stage {stage.name} builds on {_named(stuck, model)}, which nothing has trained. "
                    f"Give --init-from a run that has it, add --stage {other.name}, or --set allow_untrained=true."
                )
    for other in absent:
        _warn_if_outdated(other, settings, model, given, reporter)


def _warn_if_outdated(
    absent: StageSettings, settings: Settings, model: LanguageModel, given: Collection[str], reporter: Reporter
) -> None:
    retrained = {part for stage in settings.stages for part in parts_of(_selected(stage, model)[0])}
    beneath = retrained.intersection(build_objective(absent).parts(model))
    kept = set(parts_of(_selected(absent, model)[0])).intersection(given) - retrained
    if beneath and kept:
        reporter.warn(
            f"{', '.join(sorted(kept))} was trained on the old {', '.join(sorted(beneath))} and will no longer "
            f"match. Add --stage {absent.name} to train it again."
        )


def _named(weights: Planned, model: LanguageModel) -> str:
    """A part that is among them whole goes by its name alone."""
    return _summary(weights, divided=parts_of(arrays.flatten(model.plan()).keys() - weights.keys()))


def _remedy(stage: StageSettings, stuck: Planned, settings: Settings, model: LanguageModel) -> str:
    unfrozen, _ = _selected(dataclasses.replace(stage, freeze=()), model)
    if stuck.keys() <= set(unfrozen):
        return "Leave that out of freeze."
    patterns = ",".join(dict.fromkeys([*stage.train, *map(_label, stuck, stuck.values())]))
    setting = f"stages.{stage.name}.train" if len(settings.stages) > 1 else "train"
    also = ", and leave that out of freeze" if stage.freeze else ""
    return f"Train that in an earlier stage, or --set '{setting}={patterns}'{also}."


def _selected(stage: StageSettings, model: LanguageModel) -> list[Planned]:
    plan = model.plan()
    return [arrays.flatten(arrays.split(plan, names)[0]) for names in select(stage, model, build_objective(stage))]


def _among(weights: Planned, names: Collection[str]) -> Planned:
    return {name: parameter for name, parameter in weights.items() if name in names}


def _label(name: str, parameter: Parameter) -> str:
    """As `train` and `freeze` spell it."""
    return f"{name.partition('.')[0]}.{parameter.role}" if parameter.role else name


def _summary(weights: Planned, divided: Collection[str] | None = None) -> str:
    """Such as `embedding, block_{1,3}.mlp`. A part that is not among the `divided` goes by its name alone."""
    groups: dict[str, set[int]] = {}  # a label, with # for its block -> the blocks
    for name, parameter in weights.items():
        part = name.partition(".")[0]
        label = _label(name, parameter) if divided is None or part in divided else part
        if block := re.fullmatch(r"block_(\d+)", part):
            groups.setdefault(label.replace(part, "block_#", 1), set()).add(int(block[1]))
        else:
            groups[label] = set()
    return ", ".join(label.replace("#", _listed(sorted(blocks))) for label, blocks in groups.items())


def _listed(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    joined = ",".join(map(str, numbers))
    return f"{{{joined}}}" if len(numbers) > 1 else joined
