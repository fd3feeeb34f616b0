"""`--match`: adjusts one size of each model until they agree in parameters, in state or in training time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from ssmjax.errors import UserError, unknown
from ssmjax.experiments import folders, sizing
from ssmjax.experiments.grid import Trial
from ssmjax.experiments.pool import Pool
from ssmjax.experiments.trials import Study
from ssmjax.files import write_atomically
from ssmjax.reporting import Reporter
from ssmjax.runs.safe_files import conform, read_object
from ssmjax.settings import recipes

NAME = "match.json"


class _Kind(NamedTuple):
    unit: str
    tolerance: float
    # Tried in turn until the models agree. Within one, a model takes the first size that changes its amount.
    sizes: tuple[tuple[str, ...], ...]


_OF_MIXERS = tuple(f"model.mixer_options.{name}" for name in ("state_size", "head_size", "window"))
_OF_MODELS = (("model.mlp_width", "model.expansion"), ("model.width",))
KINDS = {
    "parameters": _Kind("parameters", 0.03, _OF_MODELS),
    "state": _Kind("bytes of state", 0.1, (_OF_MIXERS, ("model.width",))),
    "seconds": _Kind("seconds of training", 0.1, (("steps",),)),
}


class Match(msgspec.Struct):
    wish: str  # as `--match` takes it
    changes: dict[str, dict[str, Any]]  # by model: one setting, or none
    amounts: dict[str, float]  # by model. One that cannot be built is left out, and its trials report why
    steps: dict[str, int] = {}  # by model, as they were given
    complaint: str | None = None  # if they do not agree: how far off they are, and what would do better

    def lines(self) -> list[str]:
        unit = KINDS[read_wish(self.wish)[0]].unit
        lines = []
        for name, amount in self.amounts.items():
            change = ", ".join(f"{key}={value}" for key, value in self.changes[name].items())
            figure = f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"
            lines.append(f"{name} has {figure} {unit}" + (f" with {change}." if change else ", unchanged."))
        return lines


def read_wish(wish: str) -> tuple[str, str | None]:
    """What is to agree, and the size that the user has named for it."""
    kind, _, key = str(wish).partition(":")
    if kind not in KINDS:
        raise unknown("thing to match", kind, KINDS)
    return kind, key or None


def match(study: Study, models: Mapping[str, Trial], wish: str, pool: Pool) -> Match | None:
    """`models` has one trial of each, by name. None if the pool was stopped first.

    Once a trial has begun, the stored decision holds, and only new models are adjusted.
    """
    kept = conform(read_object(study.out, NAME), Match, None) if folders.stored_runs(study.out) else None
    if kept and kept.wish != wish:
        raise UserError(f"{study.out} began with --match {kept.wish}. Give that again, or choose a new --out.")
    steps = {name: _given_steps(study, trial) for name, trial in models.items()}
    if kept and read_wish(wish)[0] == "seconds":
        _lengthen(kept, steps)
    is_decided = kept and models.keys() <= kept.amounts.keys()
    if found := kept if is_decided else pool.one(_Task(study, wish, kept).decide, models):
        found.steps = (kept.steps if kept else {}) | steps
    return found


def _given_steps(study: Study, trial: Trial) -> int:
    return recipes.load_recipe(study.recipe, study.changes_of(trial), study.stages).stages[-1].steps  # type: ignore[arg-type]


def _lengthen(kept: Match, steps: Mapping[str, int]) -> None:
    """A sweep that is given more steps keeps its timings, so every model's steps grow in proportion."""
    for name in steps.keys() & kept.steps.keys() & kept.amounts.keys():
        factor = steps[name] / kept.steps[name]
        kept.amounts[name] *= factor
        if "steps" in kept.changes[name]:
            kept.changes[name]["steps"] = round(kept.changes[name]["steps"] * factor)


def store(decision: Match, study: Study) -> None:
    study.out.mkdir(parents=True, exist_ok=True)
    write_atomically(study.out / NAME, msgspec.json.encode(decision) + b"\n")


class _Task(NamedTuple):
    study: Study
    wish: str
    kept: Match | None

    def decide(self, models: Mapping[str, Trial], reporter: Reporter) -> Match:
        from ssmjax.experiments.gauges import gauges_for  # which imports JAX

        kind, key = read_wish(self.wish)
        defaults = KINDS[kind].sizes
        with gauges_for(self.study, models, kind, reporter) as gauges:
            if key and not any(gauge.dial(key) for gauge in gauges.values()):
                raise UserError(f"{key} changes the {kind} of none of these models. Name a size such as model.width.")
            tried = []
            for keys in [(key,)] if key else defaults:
                tried.append(self._with_sizes(gauges, keys))
                if self._agrees(tried[-1]):
                    return tried[-1]
            best = min(tried, key=lambda it: sizing.spread(it.amounts))
            better = next((it for it in defaults if key and self._agrees(self._with_sizes(gauges, it))), None)
        remedy = f"--match {kind} would do better, since it adjusts {' or '.join(better)}." if better else _REMEDY
        best.complaint = (
            f"These models still differ by {sizing.spread(best.amounts):.1%} in {kind}, and the aim is "
            f"{KINDS[kind].tolerance:.0%}. {' '.join(best.lines())} {remedy}"
        )
        return best

    def _agrees(self, found: Match) -> bool:
        return sizing.spread(found.amounts) <= KINDS[read_wish(self.wish)[0]].tolerance

    def _with_sizes(self, gauges: Mapping[str, Any], keys: Sequence[str]) -> Match:
        kept = self.kept.changes if self.kept else {}
        key_of = {name: next(filter(gauges[name].dial, keys), None) for name in gauges if name not in kept}
        dials = {name: gauges[name].dial(key) for name, key in key_of.items() if key}
        changes: dict[str, dict[str, Any]] = {name: {} for name in gauges} | kept
        amounts = dict(self.kept.amounts) if self.kept else {}
        amounts |= {name: gauge.amount(changes[name]) for name, gauge in gauges.items()}
        fixed = {name: amount for name, amount in amounts.items() if name not in dials}
        for name, choice in sizing.agree(dials, fixed, KINDS[read_wish(self.wish)[0]].tolerance).items():
            amounts[name] = choice.amount
            if choice.size != dials[name].start:
                changes[name] = gauges[name].change(key_of[name], choice.size)
        return Match(self.wish, changes, amounts)


_REMEDY = (
    "No size tried does better. A block without an MLP has no fine size: give it one with --set model.without_mlp=, "
    "or bring that model nearer with a setting of its own, such as its depth."
)
