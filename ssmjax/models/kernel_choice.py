"""Which kernels a model runs with: under `auto` those that win their trials, and otherwise those that are named."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from ssmjax.models.contract import LanguageModel
from ssmjax.models.stack import Stack
from ssmjax.ops import verdicts
from ssmjax.ops.attention import AttentionCall
from ssmjax.ops.kernel_trials import AttentionTrial, MatrixTrial, ScanTrial
from ssmjax.ops.matrix.recurrence import MatrixCall
from ssmjax.ops.obstacles import ASKED_BY, TITLES, Kernel, Obstacle, obstacle, refusal
from ssmjax.ops.recurrences import ScanCall, find_recurrence
from ssmjax.ops.trials import Trial
from ssmjax.settings.schema import Settings

Call = TypeVar("Call")

_NO_USE: dict[Kernel, str] = {
    "scan": "this model has no vector scan and no matrix recurrence",
    "attention": "this model has no attention",
    "cudnn": "this model has no attention without a window",
}


class Choice(NamedTuple):
    kernel: Kernel
    used: bool
    line: str | None = None  # for the user
    is_fault: bool = False  # it should run on this device, and does not


def with_kernels(
    model: LanguageModel,
    settings: Settings,
    announce: Callable[[str], None] = lambda line: None,
    agree: Callable[[int], int] = int,
) -> tuple[LanguageModel, list[Choice]]:
    """The model with its kernels, and how each was chosen. One that is named and cannot run is refused.

    `announce` is told of a wait for trials. Processes that run one program give an `agree` that
    returns the least of their numbers.
    """
    model = without_kernels(model)
    choices = [*_named(model, f"scan={settings.scan}"), *_named(model, f"attention={settings.attention}")]
    if jax.default_backend() != "cpu":
        automatic: list[Kernel] = ["scan", "matrix"] if settings.scan == "auto" else []
        automatic += ["cudnn", "attention"] if settings.attention == "auto" and model.precision == "bf16" else []
        choices += [_agreed(it, agree) for it in _by_trial(model, automatic, announce)]
    return _using(model, [it.kernel for it in choices if it.used]), choices


def for_stored_run(model: LanguageModel, settings: Settings, note: Callable[[str], None]) -> LanguageModel:
    """A run names the kernels of the machine that trained it. Where one cannot run at speed, `auto` takes its place."""
    for name in ("scan", "attention"):
        asked = f"{name}={getattr(settings, name)}"
        if asked in ASKED_BY.values() and (cause := _why_not_as_stored(without_kernels(model), asked)):
            note(f"The run was trained with {asked}. It is opened with {name}=auto, since {cause}.")
            settings = dataclasses.replace(settings, **{name: "auto"})  # type: ignore[arg-type]
    model, choices = with_kernels(model, settings, note)
    for line in (it.line for it in choices if it.is_fault and it.line):
        note(line)
    return model


def without_kernels(model: LanguageModel) -> LanguageModel:
    return _using(model, [])


def _using(model: LanguageModel, kernels: Sequence[Kernel]) -> LanguageModel:
    fields: dict[str, Any] = {"scan": "kernel" if "scan" in kernels else "lax"}
    if isinstance(model, Stack):
        fields["matrix_kernel"] = "matrix" in kernels
        fields["fused_attention"] = ("cudnn",) * ("cudnn" in kernels) + ("kernel",) * ("attention" in kernels)
    is_unchanged = all(getattr(model, name) == value for name, value in fields.items())
    return model if is_unchanged else dataclasses.replace(model, **fields)


def _why_not_as_stored(model: LanguageModel, asked: str) -> str | None:
    if jax.default_backend() == "cpu":
        return "a CPU has no fast kernels"
    refused = _why_refused(model, _obstacles(model, asked), asked)
    return refused and f"{TITLES[refused[0]]} cannot run here: {refused[1].cause}"


def _named(model: LanguageModel, asked: str) -> list[Choice]:
    if asked not in ASKED_BY.values():
        return []
    obstacles = _obstacles(model, asked)
    if refused := _why_refused(model, obstacles, asked):
        raise refusal(*refused)
    return [_blocked(kernel, found) if found else _without_trial(kernel) for kernel, found in obstacles.items()]


def _obstacles(model: LanguageModel, asked: str) -> dict[Kernel, Obstacle | None]:
    """For each kernel that the setting names and the model has a use for."""
    return {it: obstacle(it, model.precision) for it in ASKED_BY if ASKED_BY[it] == asked and _trials(model, it)}


def _why_refused(
    model: LanguageModel, obstacles: dict[Kernel, Obstacle | None], asked: str
) -> tuple[Kernel, Obstacle] | None:
    first = next(kernel for kernel in ASKED_BY if ASKED_BY[kernel] == asked)
    scanned = [call.recurrence for call in _calls(model, ScanCall)]
    if first == "scan" and (cells := [name for name in scanned if not find_recurrence(name).has_kernel]):
        return first, Obstacle(f"the cell {cells[0]} is not elementwise, or brings a scan of its own")
    if not obstacles:
        return first, Obstacle(_NO_USE[first])
    blocked = [(kernel, found) for kernel, found in obstacles.items() if found]
    return blocked[0] if len(blocked) == len(obstacles) else None  # a TPU has one of the two that `scan` names


def _without_trial(kernel: Kernel) -> Choice:
    if jax.default_backend() == "cpu":
        return Choice(kernel, True, f"Using {TITLES[kernel]}, which a CPU can only interpret, slowly.")
    if kernel == "cudnn":
        return Choice(kernel, True, "Using cuDNN's attention, except with resets, forks or a cache, which it lacks.")
    return Choice(kernel, True)


def _blocked(kernel: Kernel, found: Obstacle) -> Choice:
    line = f"Not using {TITLES[kernel]}: {found.cause}." + (f" {found.remedy}." if found.remedy else "")
    return Choice(kernel, False, line, is_fault=found.remedy is not None)


def _by_trial(model: LanguageModel, kernels: Sequence[Kernel], announce: Callable[[str], None]) -> list[Choice]:
    wanted = {kernel: trials for kernel in kernels if (trials := _trials(model, kernel))}
    obstacles = {kernel: obstacle(kernel) for kernel in wanted}
    trials = [trial for kernel in wanted if not obstacles[kernel] for trial in wanted[kernel]]
    found = dict(zip(trials, verdicts.verdicts(trials, announce), strict=True)) if trials else {}

    def choose(kernel: Kernel) -> Choice:
        if blocked := obstacles[kernel]:
            # cuDNN is only an alternative to our kernel, so its absence is no news.
            return Choice(kernel, False) if kernel == "cudnn" else _blocked(kernel, blocked)
        worst = min((found[it] for it in wanted[kernel]), key=lambda it: (it.matches, it.wins))
        line = f"{'Using' if worst.wins else 'Not using'} {TITLES[kernel]}: {worst.reason}."
        return Choice(kernel, worst.wins, line, is_fault=not worst.matches)

    return [choose(kernel) for kernel in wanted]


def _agreed(choice: Choice, agree: Callable[[int], int]) -> Choice:
    if agree(choice.used) or not choice.used:
        return choice
    return Choice(choice.kernel, False, f"Not using {TITLES[choice.kernel]}: another process of this run cannot.")


def _trials(model: LanguageModel, kernel: Kernel) -> Sequence[Trial]:
    """One for each use that the model has for the kernel."""
    if kernel == "scan":
        scans = _calls(model, ScanCall)
        return [ScanTrial(call.recurrence, call.width) for call in scans if find_recurrence(call.recurrence).has_kernel]
    if kernel == "matrix":
        return [MatrixTrial(call, call.precision or model.precision) for call in _calls(model, MatrixCall)]
    name = "cudnn" if kernel == "cudnn" else "kernel"
    served = [call for call in _calls(model, AttentionCall) if call.complete or kernel != "cudnn"]
    return list(dict.fromkeys(AttentionTrial(name, call.size, call.group) for call in served))


def _calls(model: LanguageModel, kind: type[Call]) -> list[Call]:
    return [call for call in model.kernel_calls() if isinstance(call, kind)]
