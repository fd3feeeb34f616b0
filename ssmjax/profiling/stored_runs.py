"""What profiling a stored run takes: the stages to trace, and keeping the result with the run."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ssmjax import arrays
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import RunError, unknown
from ssmjax.models.registry import build_model
from ssmjax.reporting import Reporter
from ssmjax.runs.profiles import save_profile
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings, StageSettings

_RECIPES = {"dlm": "dlm", "ssm": "ssm-small", "gpt": "gpt-nano"}  # whose stages an imported model borrows


def with_stages(settings: Settings, names: Sequence[str], tokenizer: Tokenizer, reporter: Reporter) -> Settings:
    """With the stages that are named, or else all."""
    stages = settings.stages or _borrowed_stages(settings, tokenizer, reporter)
    known = [stage.name for stage in stages]
    if absent := [name for name in names if name not in known]:
        raise unknown("stage", absent[0], known)
    named = tuple(stage for stage in stages if stage.name in (names or known))
    return recipes.change(dataclasses.replace(settings, stages=named), {})


def _borrowed_stages(settings: Settings, tokenizer: Tokenizer, reporter: Reporter) -> Sequence[StageSettings]:
    recipe = _RECIPES.get(settings.model["name"], _RECIPES["gpt"])
    reporter.note(f"This model has no stages of its own, so it is profiled with those of the recipe {recipe}.")
    limit = build_model(settings, tokenizer.vocabulary_size).context_limit()
    stages = recipes.load_recipe(recipe, {}).stages
    return [dataclasses.replace(stage, seq_len=min(stage.seq_len, limit or stage.seq_len)) for stage in stages]


def changed_settings(own: Settings, used: Settings, stage: str) -> dict[str, dict[str, Any]]:
    """The settings of one stage's profile that are not the run's, under the names that `--set` takes."""
    before = _flat(own, stage)
    after = _flat(used, stage)
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return {name: {"run": before.get(name), "profile": after.get(name)} for name in changed}


def _flat(settings: Settings, name: str) -> dict[str, Any]:
    values = json.loads(json.dumps(dataclasses.asdict(settings)))
    stages = {stage["name"]: stage for stage in values.pop("stages")}
    return arrays.flatten(values) | arrays.flatten(stages.get(name, {}))


def save_profiles(run: Path, profiles: Mapping[str, dict[str, Any]], reporter: Reporter) -> None:
    try:
        for name, measured in profiles.items():
            save_profile(run, name, None, measured)
    except RunError as error:
        reporter.warn(f"{error} The profile is not kept with the run.")
        return
    if changed := sorted({name for it in profiles.values() for name in it.get("changed_settings", ())}):
        reporter.warn(
            f"The run's page now shows this profile, marked as taken with other settings: {', '.join(changed)}."
        )
