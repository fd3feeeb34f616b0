"""`compare`: several runs side by side, grouped by what differs, as a table, CSV and a figure."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssmjax import arrays
from ssmjax.api.evaluate import evaluate
from ssmjax.api.load import Source, load
from ssmjax.convert.folders import is_export, origin
from ssmjax.data.corpus import prepare_to_score
from ssmjax.errors import UserError, unknown
from ssmjax.experiments import curves, figures, measuring, probe_figures, tables, typesetting
from ssmjax.experiments.tables import Row
from ssmjax.files import local_path
from ssmjax.inference.trained import TrainedModel
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Quiet, Reporter
from ssmjax.runs import probe_results, ranking, reader, scores
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import IMPORTED
from ssmjax.settings import recipes
from ssmjax.training.budget import awaits_its_steps

_ONE_TEXT = "Give --data a text that none of them trained on."
_REMEDIES = {
    "terms": "To rank them together, give --by next_token and --data a text that none of them trained on.",
    "texts": _ONE_TEXT,
    "cuts": _ONE_TEXT,
    "tokenizers": "To rank them together, give --by bits_per_byte and --data a text that none of them trained on.",
    "windows": "Give --seq-len for a common one.",
    "seeds": "Train each again with two more values of --seed, or use `ssmjax sweep --seeds 3`.",
}


class _Text(NamedTuple):
    """What to score the runs on, as `evaluate` takes it."""

    data: recipes.Paths
    seq_len: int | None
    settings: dict[str, Any] | None
    rare_in: recipes.Paths


def compare(
    runs: Sequence[Source],
    *,
    data: recipes.Paths = (),
    seq_len: int | None = None,
    rare_in: recipes.Paths = (),
    settings: dict[str, Any] | None = None,
    by: str | None = None,
    csv: str | Path | None = None,
    latex: str | Path | None = None,
    plot: str | Path | None = None,
    figure: str | None = None,
    reporter: Reporter | None = None,
) -> list[Row]:
    """A row for each run, best first: its held-out scores, `parameters`, and training `tokens` and `seconds`.

    A folder stands for the runs in it. Those that have not finished come last, and their `unfinished` says how far they
    are. Runs that differ only in their `seed` share a `group`, and each row has its group's `mean` and `spread`.
    A probe's runs get a row for each length, with its `accuracy`.

    Groups are ranked by the main score of the last stage's objective, or by the term `by`. Each row has its group's
    `difference` from the best, with an interval, and a `verdict`: "best", "tie", "worse" or "undecided".

    `data`, `seq_len`, `rare_in` and `settings` are as for `evaluate`.
    `csv`, `latex` and `plot` are files to write. `figure` is "tokens", "seconds" or "position"; for probes, "length"
    or "state".
    """
    reporter = reporter or Reporter()
    csv, latex, plot = (None if it is None else _destination(it) for it in (csv, latex, plot))
    if plot:
        figures.check(plot)
    elif figure:
        raise UserError("--figure says what to draw. Add --plot FILE.")
    found = _expand([runs] if isinstance(runs, Source) else runs, reporter)
    if (plot or latex) and not found:
        raise UserError("There is nothing to draw or typeset. Name at least one run.")
    probes = [Path(it) for it in found if not isinstance(it, TrainedModel) and Path(it, probe_results.NAME).is_file()]
    kinds = probe_figures.KINDS if probes else ("tokens", "seconds", "position")
    if figure and figure not in kinds:
        raise unknown("figure for probes" if probes else "figure for runs on text", figure, kinds)

    if probes:
        if data or seq_len or rare_in or settings or by not in (None, "accuracy"):
            raise UserError("A probe's runs have their scores. Leave --data, --seq-len, --rare-in, --set and --by out.")
        if others := [it for it in found if isinstance(it, TrainedModel) or Path(it) not in probes]:
            reporter.warn(f"Left out, as not finished trials of a probe: {', '.join(map(str, others))}.")
        rows = probe_results.rows(probes)
        panels = probe_figures.panels(rows, figure or "length")
    else:
        figure = (figure or kinds[0]) if plot else None
        rows, drawn = _score(found, _Text(data, seq_len, settings, rare_in), figure, reporter)
        _rank(rows, by, reporter)
        panels = [curves.panel(drawn, figure, reporter)] if figure else []
    if latex:
        _write(latex, typesetting.as_latex(tables.of_probes(rows) if probes else tables.of_groups(rows)))
    if csv:
        _write(csv, tables.as_csv(rows))
    if plot:
        _write(plot, figures.draw(panels, plot.suffix))
    return rows


def _rank(rows: list[Row], by: str | None, reporter: Reporter) -> None:
    caveats = tables.add_statistics(rows, lambda row: not row["unfinished"], by)
    tables.explain(caveats, _REMEDIES, reporter)
    if len({row["decoded_on"] for row in rows} - {None}) > 1:
        reporter.warn(
            f"These runs' decoding was timed on different devices. Delete their {scores.MEASURED} to redo it."
        )
    rows.sort(key=lambda row: (bool(row["unfinished"]), *ranking.order(row), ranking.cost(row, by)))


def _expand(sources: Sequence[Source], reporter: Reporter) -> list[Source]:
    """Each folder of runs is replaced by those runs. A wrong path is reported here, before any slow evaluation."""
    found: list[Source] = []
    for source in sources:
        if isinstance(source, TrainedModel):
            found.append(source)
        elif (
            (folder := RunFolder(source)).exists()
            or is_export(folder)
            or not (inner := list(reader.runs_in(folder.path)))
        ):
            origin(folder)
            found.append(source)
        else:
            inner = [it for it in inner if not scores.is_of_a_search(it)] or inner
            ready = [it for it in inner if reader.newest_snapshot(it) or (it / probe_results.NAME).is_file()]
            if not ready:
                raise UserError(f"No run in {source} has a checkpoint yet. Let them train until one has saved.")
            if early := [str(it) for it in inner if it not in ready]:
                reporter.warn(f"Left out, for want of a checkpoint: {', '.join(early)}.")
            found += ready
    return found


def _score(
    runs: Sequence[Source], text: _Text, figure: str | None, reporter: Reporter
) -> tuple[list[Row], list[curves.Drawn]]:
    rows = []
    folders = []
    drawn = []
    with reporter.task("runs", len(runs)) as advance:
        for number, run in enumerate(runs, 1):
            trained = load(run, reporter=reporter)
            name = str(run) if trained.path else f"model {number}"
            if trained.origin.get("parents") or trained.origin["recipe"] == IMPORTED or not trained.path:
                reporter.warn(f"{name} started from other weights, whose training is not in its tokens or seconds.")
            limit = trained.model.context_limit() if figure == "position" else None
            seq_len = text.seq_len and min(text.seq_len, limit or text.seq_len)
            row = {"run": name} | _row(trained, text._replace(seq_len=seq_len), reporter)
            rows.append(row)
            folders.append((name, trained.path))
            if figure == "position":
                curve = curves.by_position(trained, _tokens(trained, text, reporter), text.seq_len, reporter)
                drawn.append(curves.Drawn(row, trained.window, {"Held-out": curve}, {}))
            elif figure:
                logged = curves.over_training(trained.path, figure) if trained.path else ({}, {})
                drawn.append(curves.Drawn(row, trained.window, *logged))
            advance(1)
    for row, facts in zip(rows, scores.in_groups(folders), strict=True):
        row |= facts
    return rows, drawn


def _row(trained: TrainedModel, text: _Text, reporter: Reporter) -> Row:
    run = trained.path if trained.path and RunFolder(trained.path).exists() else None
    unfinished = _unfinished(trained)
    row = _tested(trained, run, text, reporter) or _evaluated(trained, text, reporter)
    row |= _main_score(trained, row["terms"], Quiet(reporter) if unfinished else reporter)

    kept = scores.Measured.read(run) if run else scores.Measured()
    measured = measuring.with_costs(kept, trained, reporter)
    if run and measured != kept and not unfinished:  # or training might be slowing it
        measured.keep(run)
    facts = {"tokenizer": trained.tokenizer.fingerprint, "parameters": arrays.count(trained.params)}
    costs = scores.training_costs(trained.progress.stages.values()) | measured.costs()
    recorded = scores.adjustments(run) | ({} if unfinished else scores.of_student(run))
    return scores.headline(row) | row | facts | costs | recorded | {"unfinished": unfinished}


def _tested(trained: TrainedModel, run: Path | None, text: _Text, reporter: Reporter) -> Row:
    """The scores that a sweep took of these weights on its test text, unless others are asked for."""
    if text.data or not run or not (tested := scores.test_scores(run)):
        return {}
    if text.rare_in or text.seq_len not in (None, tested["seq_len"]):
        reporter.warn(f"{run} keeps no test text, so it is scored on validation text. Give the test text as --data.")
        return {}
    newest, own = (scores.training_costs(it.values()) for it in (scores.saved_stages(run), trained.progress.stages))
    return tested if own["tokens"] == newest["tokens"] else {}


def _evaluated(trained: TrainedModel, text: _Text, reporter: Reporter) -> Row:
    result = evaluate(trained, **text._asdict(), reporter=reporter)
    if text.data:
        return scores.of_evaluation(result) | {"held_out": None, "scored_on": "data"}
    # `evaluate` leaves out the sum that the last objective minimises, which training recorded.
    is_recorded = trained.progress.val_loss is not None and text.seq_len in (None, trained.window)
    recorded = {"loss": trained.progress.val_loss} if is_recorded else {}
    records = scores.of_records(trained.origin.get("hashes", {}), trained.progress.stage)
    held_out = records or scores.of_text(trained.tokenizer, trained.read_held_out().tokens)
    return scores.of_evaluation(result, recorded) | {"held_out": held_out, "scored_on": "validation"}


def _main_score(trained: TrainedModel, terms: Collection[str], reporter: Reporter) -> Row:
    """That of the last stage which has one among `terms`. A chat's replies, say, are not scored on a plain text."""
    for stage in reversed(trained.settings.stages):
        reported = trained.progress.stages.get(stage.name, {}).get("scores", ())
        if (term := ranking.main_term(build_objective(stage).main_score, reported)) in terms:
            return {"main_score": term, "objective": stage.objective["name"]}
        reporter.warn(f"{trained} has no {term!r} score on this data, so its stage {stage.name} is not what is ranked.")
    return {"main_score": ranking.NEXT_TOKEN, "objective": None}


def _tokens(trained: TrainedModel, text: _Text, reporter: Reporter) -> np.ndarray:
    if not text.data:
        if len(tokens := trained.read_held_out().tokens) < 2:
            raise UserError(f"{trained} has no held-out text to draw. Give one with --data.")
        return tokens
    reading = recipes.change_data(trained.settings, recipes.changes(text.settings, text.data))
    return prepare_to_score(reading, reporter, trained.tokenizer).corpus.train


def _destination(name: str | Path) -> Path:
    if os.path.isdir(path := local_path(name)):
        raise UserError(f"{path} is a folder. Give the name of a file to write.")
    return path


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Check the permissions, or name another.") from error


def _unfinished(trained: TrainedModel) -> str | None:
    taken = {name: stage["steps"] for name, stage in trained.progress.stages.items()}
    for stage in () if trained.origin["recipe"] == IMPORTED else trained.settings.stages:
        if (steps := taken.get(stage.name, 0)) < stage.steps:
            return f"{stage.name} is at step {steps:,} of {stage.steps:,}"
    is_trained_here = trained.path and trained.origin["recipe"] != IMPORTED and RunFolder(trained.path).exists()
    return "its budget has not set its steps" if is_trained_here and awaits_its_steps(trained.settings) else None
