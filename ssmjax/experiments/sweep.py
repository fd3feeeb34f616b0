"""`sweep`: train a recipe for every combination of some settings and seeds. This process never starts JAX."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from ssmjax.errors import UserError
from ssmjax.experiments import folders, grid
from ssmjax.experiments.pool import Pool
from ssmjax.experiments.trials import Plan
from ssmjax.experiments.workers import Place, Stopped, places
from ssmjax.files import local_path
from ssmjax.reporting import Reporter
from ssmjax.runs import groups, manifest
from ssmjax.settings import overrides, recipes
from ssmjax.settings.validation import Count, build
from ssmjax.training.stopping import Stop

_SCORES = ("bits_per_byte", "loss", "parameters", "tokens", "seconds")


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
    stop, reporter, counts = (
        Stop(stop_after),
        reporter or Reporter(),
        build(_Counts, {"seeds": seeds, "parallel": parallel}),
    )
    folder, common = local_path(out), recipes.changes(settings, data, val_data)
    if folder.is_file() or (folder / manifest.NAME).exists():
        raise UserError(f"{folder} is a file or a run, so it is left alone. Give --out a folder for the trials.")
    if not isinstance(init_from, str | os.PathLike | None):
        raise UserError("Trials run in other processes, so init_from must be a path. Save the model first.")
    written = recipes.read_recipe(recipe)
    stages = [stages] if isinstance(stages, str) else stages
    plan = Plan(written if overrides.is_group(recipe) else recipe, common, stages, init_from, folder)
    first = recipes.load_recipe(written, {key: it for key, it in common.items() if key == "seed"}).seed
    trials = grid.trials(vary or {}, range(first, first + counts.seeds), common)
    # A value of the wrong type or range is refused at once.
    chosen = [plan.settings(written, trial.settings | {"seed": trial.seed}) for trial in trials]
    folders.refuse_repeats(trials, chosen)
    stored = folders.stored_runs(folder)
    plan = replace(plan, changes=folders.former_defaults(stored, written, chosen) | common)
    if not (trials := _own_share(folders.in_their_folders(trials, folder, stored), share)):
        reporter.note(f"There are more shares than trials, so share {share} has nothing to do.")
        return {"stopped_by": None, "trials": []}

    rows = {trial.name: _row(trial, folder) for trial in trials}
    with Pool(stop, reporter) as pool:
        try:
            mistakes, platform, devices = pool.call(plan.check, trials)
        except Stopped:
            return {"stopped_by": pool.stopped_by, "trials": _with_statistics(list(rows.values()))}
        if len(mistakes) == len(trials):
            raise UserError(next(iter(mistakes.values())))
        where = [Place()] if counts.parallel == 1 else places(platform, devices, counts.parallel, os.environ)
        with reporter.task("trials", len(trials)) as advance:

            def record(name: str, result: dict[str, Any]) -> None:
                row = rows[name] = rows[name] | result
                ended = f"[{sum(it['state'] != 'unfinished' for it in rows.values())}/{len(rows)}] {name}"
                if row["error"]:
                    reporter.warn(f"{ended} failed: {row['error']}")
                else:
                    reporter.note(f"{ended} finished" + (f", held-out loss {row['loss']:.4f}" if row["loss"] else ""))
                advance(1)

            for name, mistake in mistakes.items():
                record(name, {"state": "failed", "error": mistake})
            for name, result in pool.each(plan.run, {it.name: it for it in trials if it.name not in mistakes}, where):
                failed = isinstance(result, Exception)
                record(name, {"state": "failed", "error": str(result)} if failed else result)
    is_cut_short = any(row["state"] == "unfinished" for row in rows.values())
    return {"stopped_by": pool.stopped_by if is_cut_short else None, "trials": _with_statistics(list(rows.values()))}


def _own_share(trials: list[grid.Trial], share: str) -> list[grid.Trial]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(share))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--share {share} names no share. Write the second of eight as 2/8.")
    return trials[int(found[1]) - 1 :: int(found[2])]


def _row(trial: grid.Trial, folder: Path) -> dict[str, Any]:
    facts = {"run": str(folder / trial.name), "group": groups.label(trial.settings) or "all", "seed": trial.seed}
    return facts | {"settings": trial.settings, "state": "unfinished", "error": None} | dict.fromkeys(_SCORES)


def _with_statistics(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for members in groups.by(rows, lambda row: row["group"]).values():
        groups.add_statistics(members, _SCORES, lambda row: row["state"] == "finished")
    return rows
