"""`probe`: a sweep of mixers on a synthetic task, scored by accuracy at the trained length and beyond it."""

import dataclasses
import importlib.util
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ssmjax.errors import UserError, unknown
from ssmjax.experiments import figures, folders, matching, probe_figures, tuning
from ssmjax.experiments.pool import Pool, ThisProcess
from ssmjax.experiments.probe_models import Design, Model, match_sizes
from ssmjax.experiments.probe_scoring import Accuracy
from ssmjax.experiments.runner import run_trials
from ssmjax.experiments.tables import Row
from ssmjax.experiments.trials import Study
from ssmjax.files import local_path, write_atomically
from ssmjax.objectives.probes import PROBES
from ssmjax.reporting import Reporter
from ssmjax.runs import probe_results
from ssmjax.settings import recipes
from ssmjax.settings.probes import probe_defaults
from ssmjax.settings.validation import Count, Positive, build
from ssmjax.training.stopping import Stop

_FIRST_FAIR_RELEASE = 3
_MOST_EXTENSIONS = 3  # a mixer that stays at chance has no best rate, and its search must end
_PERFECT = -1.0  # a search lowers the negative of the accuracy


@dataclasses.dataclass(frozen=True)
class _Grid:
    seeds: Count
    rates: tuple[Positive, ...]
    lengths: tuple[Count, ...]


def probe(
    task: str,
    *,
    mixers: Sequence[Any] = (),
    vary: Mapping[str, Sequence[Any]] | None = None,
    match: str | None = "parameters",
    seeds: int = 1,
    rates: Sequence[float] = (),
    lengths: Sequence[int] = (),
    published: bool = False,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    plot: str | Path | None = None,
    reporter: Reporter | None = None,
) -> list[Row]:
    """Train each entry of `mixers` on `task`, and return a row with the `accuracy` for each seed and length.

        ssmjax.probe("parity", mixers=["exclusive", "mine.py:Mine,attention"], seeds=3)

    An entry is a value of `model.mixers`, and the default is every built-in mixer. The models get one head size, and
    `match` is as for `sweep`. Each seed is reported at the best of `rates`, or of a search, chosen on other rows than
    the test's. `settings` takes the keys of `--set`, and `vary` lists values for them. `plot` is a file for accuracy
    against length or, with `vary`, against the state's bytes. `out` keeps a run for each trial, and the same call then
    goes on where it stopped. A signal takes its usual effect once the trial is saved.
    """
    if task not in PROBES:
        raise unknown("probe", task, PROBES)
    reporter = reporter or Reporter()
    changes = recipes.changes(settings)
    is_fair = out is None or _began_fair(task, folders.for_trials(out))
    defaults = probe_defaults(task, published, is_fair)
    base = recipes.load_recipe(defaults.recipe, changes)
    grid = build(_Grid, {"seeds": seeds, "rates": rates, "lengths": lengths})
    design = Design(task, base, defaults.mixer_options, grid.lengths or defaults.lengths, is_fair)
    models = design.models(mixers, vary or {}, changes)
    figure = _figure_path(task, plot, out if vary else None)
    rate = base.stages[0].optimizer.learning_rate
    is_rate_given = any(key.endswith("optimizer.learning_rate") for key in changes)
    fixed_rates = list(dict.fromkeys(grid.rates)) or ([rate] if is_rate_given or not is_fair else [])
    searches = {
        (model.name, seed): _search(fixed_rates, rate)
        for model in models
        for seed in range(base.seed, base.seed + grid.seeds)
    }
    if not is_fair:
        reporter.warn(
            f"{out} goes on with the unmatched sizes and fixed rate that it began with. A new --out is fairer."
        )
    recipe = dataclasses.asdict(base)
    recipe["model"].pop("mixer_options", None)  # each model gets those that it has
    scorer = Accuracy(design.lengths, "context" in base.model or "model.context" in (vary or {}), {})

    with (
        tempfile.TemporaryDirectory() if out is None else nullcontext(out) as folder,
        ThisProcess(Stop(None), reporter) as pool,
    ):
        study = Study(recipe, folders.for_trials(folder), scorer)
        decision = match_sizes(models, study, match, pool) if match and is_fair else None
        try:
            rows = _at_best_rates(study, scorer, {model.name: model for model in models}, searches, pool)
        finally:
            if decision and folders.stored_runs(study.out):
                matching.store(decision, study)
        stopped_by = pool.stopped_by
    if stopped_by:
        reporter.note(f"Stopped by {stopped_by}." + (" The same command goes on from here." if out else ""))
        signal.raise_signal(signal.Signals[stopped_by])
        raise KeyboardInterrupt  # the caller's handler has returned, and there is no whole result to give
    probe_results.add_statistics(rows)
    if figure:
        _draw(rows, "state" if vary else "length", figure, reporter)
    elif vary:
        reporter.note("To draw accuracy against the state's bytes, add --plot FILE. It needs ssmjax's [plot] extra.")
    return rows


def _began_fair(task: str, out: Path) -> bool:
    own = [manifest for name, manifest in folders.stored_runs(out).items() if name.startswith(f"{task}-")]
    return all(manifest.release >= _FIRST_FAIR_RELEASE for manifest in own)


def _search(fixed_rates: Sequence[float], rate: float) -> tuning.Search:
    if fixed_rates:
        return tuning.Search(fixed_rates, perfect=_PERFECT, most_extensions=0)
    return tuning.Search([rate, 2 * rate, rate / 2], perfect=_PERFECT, most_extensions=_MOST_EXTENSIONS)


def _at_best_rates(
    study: Study,
    scorer: Accuracy,
    models: Mapping[str, Model],
    searches: Mapping[tuple[str, int], tuning.Search],
    pool: Pool,
) -> list[Row]:
    """A round tries one rate for each model and seed, so that one which gets everything right stops at once."""
    tried: dict[tuple[str, int, float], list[Row]] = {}
    while wanted := [(*key, rate) for key, search in searches.items() for rate in search.wanted()[:1]]:
        trials = [models[name].trial(seed, rate) for name, seed, rate in wanted]
        keys = {trial.name: key for trial, key in zip(trials, wanted, strict=True)}
        facts = {trial: models[name].facts(seed, rate) for trial, (name, seed, rate) in keys.items()}
        this_round = dataclasses.replace(study, scorer=dataclasses.replace(scorer, facts=facts))
        for trial, result in run_trials(this_round, trials, pool):
            if "error" in result:
                raise UserError(result["error"])
            name, seed, rate = keys[trial.name]
            rows = tried[name, seed, rate] = [row | {"group": name} for row in result["rows"]]
            searches[name, seed].record(rate, -probe_results.merit(rows))
            scores = ", ".join(f"{row['accuracy']:.3f} at length {row['length']:,}" for row in rows)
            pool.reporter.note(f"{name}, seed {seed}, rate {rate}: {scores} (chance {rows[0]['chance']:.3f})")
        if pool.stopped_by:
            return []
    for (name, seed), search in searches.items():
        if search.most_extensions and search.is_at_edge:
            pool.reporter.warn(
                f"The best rate of {name}, seed {seed}, is the last one tried: {search.best}. Try --rates."
            )
    return [row for key, search in searches.items() for row in tried[(*key, search.best)]]


def _figure_path(task: str, plot: str | Path | None, folder: str | Path | None) -> Path | None:
    """Without a `plot`, the figure goes into `folder` if there is one, and if it can be drawn."""
    if plot is not None:
        figures.check(local_path(plot))
        return local_path(plot)
    can_draw = importlib.util.find_spec("matplotlib") is not None
    return local_path(folder) / f"{task}-state.pdf" if folder is not None and can_draw else None


def _draw(rows: Sequence[Row], kind: str, path: Path, reporter: Reporter) -> None:
    # A figure by length tells its curves apart by their runs.
    panels = probe_figures.panels([row | {"run": row["seed"]} for row in rows], kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, figures.draw(panels, path.suffix))
    except OSError as error:  # the table is still worth having
        reporter.warn(f"{path} could not be written: {error.strerror}. Give --plot another file.")
    else:
        reporter.note(f"Drew {path}.")
