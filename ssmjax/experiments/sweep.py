"""`sweep`: train a recipe for every combination of some settings and seeds. This process never starts JAX."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

import ssmjax
from ssmjax.errors import RunError, UserError
from ssmjax.experiments import folders, grid, tables
from ssmjax.experiments.pool import Pool
from ssmjax.experiments.runner import run_trials
from ssmjax.experiments.trials import Scorer, Study
from ssmjax.reporting import Reporter
from ssmjax.runs import groups, reader
from ssmjax.settings import overrides, recipes
from ssmjax.settings.validation import Count, build
from ssmjax.training.stopping import Stop


@dataclass(frozen=True)
class _Counts:
    seeds: Annotated[int, Meta(ge=1, le=grid.MOST_TRIALS, description=f"between 1 and {grid.MOST_TRIALS:,}")]
    parallel: Count


def sweep(
    recipe: recipes.Recipe,
    *,
    out: str | Path,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 1,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    stages: Sequence[str] = (),
    init_from: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    stop_after: str | float | None = None,
    parallel: int = 1,
    share: str = "1/1",
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """Train a run in the folder `out` for each trial, or go on with those that are already there.

        ssmjax.sweep("ssm-small", vary={"model.mixers": ["exclusive", "exclusive,attention"]}, seeds=3, out="runs/mix")

    `parallel` trials run at once, each on a device of its own. `share="2/8"` takes every eighth trial from the second.
    The other arguments are `train`'s. Returns `stopped_by`, as in its summary, and `trials`: a row for each, whose
    `state` is "finished", "failed" or "unfinished".
    """
    stop = Stop(stop_after)
    reporter = reporter or Reporter()
    counts = build(_Counts, {"seeds": seeds, "parallel": parallel})
    changes = recipes.changes(settings, data, val_data)
    folder = folders.for_trials(out)
    if not isinstance(init_from, str | os.PathLike | None):
        raise UserError("Trials run in other processes, so init_from must be a path. Save the model first.")
    plain_recipe = recipes.read_recipe(recipe)
    stages = [stages] if isinstance(stages, str) else stages
    study = Study(
        plain_recipe if overrides.is_group(recipe) else recipe, folder, HeldOutLoss(), changes, stages, init_from
    )
    first_seed = recipes.load_recipe(plain_recipe, {key: it for key, it in changes.items() if key == "seed"}).seed
    trials = grid.trials(vary or {}, range(first_seed, first_seed + counts.seeds), changes)
    # A value of the wrong type or range is refused at once.
    each_settings = [recipes.load_recipe(plain_recipe, study.changes_of(trial), stages) for trial in trials]
    folders.refuse_repeats(trials, each_settings)
    stored = folders.stored_runs(folder)
    mixers = list(dict.fromkeys(name for it in each_settings for name in it.model.get("mixers", ())))
    changes = folders.former_defaults(stored, plain_recipe, each_settings) | changes
    study = replace(study, changes=changes, mixers=mixers)
    if not (trials := _own_share(folders.in_their_folders(trials, folder, stored), share)):
        reporter.note(f"There are more shares than trials, so share {share} has nothing to do.")
        return {"stopped_by": None, "trials": []}

    rows = {trial.name: _row(trial, folder) for trial in trials}
    with Pool(stop, reporter) as pool:
        for number, (trial, result) in enumerate(run_trials(study, trials, pool, counts.parallel), 1):
            row = rows[trial.name]
            row |= result | {"state": "failed" if "error" in result else "finished"}
            title = f"[{number}/{len(rows)}] {trial.name}"
            if row["error"]:
                reporter.warn(f"{title} failed: {row['error']}")
            else:
                reporter.note(f"{title} finished" + (f", held-out loss {row['loss']:.4f}" if row["loss"] else ""))
    tables.add_statistics(rows.values(), lambda row: row["state"] == "finished")
    is_cut_short = any(row["state"] == "unfinished" for row in rows.values())
    return {"stopped_by": pool.stopped_by if is_cut_short else None, "trials": list(rows.values())}


class HeldOutLoss(Scorer):
    """The last evaluation of the last stage, and what the trial cost."""

    def score(self, trial: grid.Trial, summary: "ssmjax.Summary", reporter: Reporter) -> dict[str, Any]:
        from ssmjax.runs.folder import RunFolder  # which imports JAX

        scores = [*summary.stages.values()][-1]["scores"]
        names = (reader.description(summary.run).get("main_score"), "next_token", "loss")
        term = next((name for name in names if name in scores), None)
        loss = scores[term]["value"] if term else None
        if scores and (loss is None or not math.isfinite(loss)):
            raise RunError("Its held-out loss is not finite. Try a lower learning rate.")
        row = {"loss": loss, "parameters": reader.outline(summary.run)["parameters"]} | tables.cost(summary.stages)
        if term == "next_token":
            folder = RunFolder(summary.run)
            row["bits_per_byte"] = folder.held_out().bits_per_byte(loss, folder.tokenizer().byte_lengths())
        return row


def _own_share(trials: list[grid.Trial], share: str) -> list[grid.Trial]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(share))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--share {share} names no share. Write the second of eight as 2/8.")
    return trials[int(found[1]) - 1 :: int(found[2])]


def _row(trial: grid.Trial, folder: Path) -> dict[str, Any]:
    facts = {"run": str(folder / trial.name), "group": groups.label(trial.settings) or "all", "seed": trial.seed}
    return facts | {"settings": trial.settings, "state": "unfinished", "error": None} | dict.fromkeys(tables.SCORES)
