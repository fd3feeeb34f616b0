"""`sweep`: train a recipe for every combination of some settings and seeds. This process never starts JAX."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

import ssmjax
from ssmjax.errors import RunError, UserError
from ssmjax.experiments import folders, grid, matching, tables
from ssmjax.experiments.held_out import HeldOutScores
from ssmjax.experiments.pool import Pool
from ssmjax.experiments.rounds import Rounds, tuned_value
from ssmjax.experiments.trials import Study
from ssmjax.reporting import Quiet, Reporter
from ssmjax.settings import overrides, recipes
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import Count, build
from ssmjax.training.stopping import Stop

_TIMED = ("steps", "batch_size", "seq_len", "accumulation")
_FIGURES = ("tokens", "seconds", "position")
_ONE_TEXT = "Give --test-data a text that none of them trains on."
_REMEDIES = {
    "terms": "To rank them together, give --by a term that they share, such as next_token.",
    "texts": _ONE_TEXT,
    "cuts": _ONE_TEXT,
    "tokenizers": "To rank them together, give --by bits_per_byte, unless they train on token ids.",
    "windows": "For a common one, use `ssmjax compare FOLDER --seq-len N`.",
    "seeds": "Run the same command with --seeds 3.",
}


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
    match: str | None = None,
    tune: str | None = None,
    by: str | None = None,
    data: recipes.Paths = (),
    val_data: recipes.Paths = (),
    test_data: recipes.Paths = (),
    stages: Sequence[str] = (),
    init_from: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    settings_for: Mapping[str, Mapping[str, Any]] | None = None,
    stop_after: str | float | None = None,
    parallel: int = 1,
    share: str = "1/1",
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """Train a run in the folder `out` for each trial, or go on with those that are already there.

        ssmjax.sweep("ssm-small", vary={"model.mixers": ["exclusive", "exclusive,attention"]}, seeds=3, out="runs/mix")

    `match` is "parameters", "state" or "seconds", perhaps with the size to adjust: "parameters:model.width".
    `tune` names a setting whose best value is searched for each group, on validation data and by the term `by`.
    With `test_data`, the rows have the scores on that text. `settings_for` gives settings to the trials that have one
    of the varied values, as in `{"mamba2": {"model.depth": 4}}`.

    `parallel` trials run at once, each on a device of its own. `share="2/8"` takes every eighth trial from the second.
    The other arguments are `train`'s. Returns `stopped_by`, as in its summary, and `trials`: a row for each, whose
    `state` is "finished", "failed" or "unfinished". Also `match`, a row for each trial of the `search`, and the
    tables and figures that were written, as `files`.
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
        plain_recipe if overrides.is_group(recipe) else recipe, folder, HeldOutScores(), changes, stages, init_from
    )
    first_seed = recipes.load_recipe(plain_recipe, {key: it for key, it in changes.items() if key == "seed"}).seed
    trials = grid.trials(vary or {}, range(first_seed, first_seed + counts.seeds), changes)
    trials = grid.with_own_settings(trials, settings_for or {})
    # A value of the wrong type or range is refused at once.
    each_settings = [recipes.load_recipe(plain_recipe, study.changes_of(trial), stages) for trial in trials]
    folders.refuse_repeats(trials, each_settings)
    first, shares = _read_share(share)
    _check_searches(match, tune, list(vary or {}), shares, each_settings)
    mixers = list(dict.fromkeys(name for it in each_settings for name in it.model.get("mixers", ())))
    changes = folders.former_defaults(folders.stored_runs(folder), plain_recipe, each_settings) | changes
    if tune and not any(key.startswith("samples.") for key in [*changes, *(vary or {})]):
        changes["samples.tokens"] = 0  # most trials of a search are never looked at
    study = replace(study, changes=changes, mixers=mixers)
    if first > len(trials):
        reporter.note(f"There are more shares than trials, so share {share} has nothing to do.")
        return {"stopped_by": None, "trials": []}

    with Pool(stop, reporter) as pool:
        rounds = Rounds(study, plain_recipe, pool, counts.parallel, tune, test_data, by)
        decision = rounds.match(trials, match) if match else None
        if tune:
            given = list(dict.fromkeys(trial.settings[tune] for trial in trials if tune in trial.settings))
            trials = rounds.tune([trial for trial in trials if trial.settings.get(tune) in (None, *given[:1])], given)
        rows = rounds.finish(trials[first - 1 :: shares])
        is_cut_short = any(row["state"] == "unfinished" for row in rows)
        caveats = tables.add_statistics(rows, lambda row: row["state"] == "finished", by)
        tables.explain(caveats, _REMEDIES, reporter)
        files = None
        if (match or tune or test_data) and shares == 1 and any(row["state"] == "finished" for row in rows):
            files = _write_results(folder, by, pool)
    return {
        "stopped_by": pool.stopped_by if is_cut_short else None,
        "trials": rows,
        "match": decision and msgspec.to_builtins(decision),
        "search": rounds.searched,
        "files": files or [],
    }


def _check_searches(
    match: str | None, tune: str | None, varied: Sequence[str], shares: int, settings: Sequence[Settings]
) -> None:
    kind, size = matching.read_wish(match) if match else (None, None)
    if shares > 1 and (tune or kind == "seconds"):
        search = "--tune" if tune else "--match seconds"
        raise UserError(f"{search} makes one choice from all the trials, so it takes no --share. Use --parallel.")
    if size and size in varied:
        raise UserError(f"{size} is both varied and matched. Name another size, such as --match {kind}:model.width.")
    for own in settings if tune else ():
        tuned_value(own, str(tune))
    is_size = tune and tune.startswith("model.") and not tune.endswith("dropout")
    if kind and (is_size or (kind == "seconds" and str(tune).endswith(_TIMED))):
        raise UserError(f"Tuning {tune} would undo --match {kind}. Give its values with --vary instead.")


def _read_share(share: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(share))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--share {share} names no share. Write the second of eight as 2/8.")
    return int(found[1]), int(found[2])


def _write_results(folder: Path, by: str | None, pool: Pool) -> list[str] | None:
    """The trials are safe by now, so a figure that cannot be drawn is only a warning."""
    try:
        return pool.one(functools.partial(_draw, by=by), folder)
    except (UserError, RunError) as error:
        pool.reporter.warn(f"The figures were not all written. {error}")
        return None


def _draw(folder: Path, by: str | None, reporter: Reporter) -> list[str]:
    files = [folder / "results.csv", folder / "results.tex"]
    ssmjax.compare([folder], by=by, csv=files[0], latex=files[1], reporter=Quiet(reporter))
    for figure in _FIGURES:
        files.append(folder / f"loss-by-{figure}.pdf")
        ssmjax.compare([folder], by=by, plot=files[-1], figure=figure, reporter=Quiet(reporter))
    return list(map(str, files))
