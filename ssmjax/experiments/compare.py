"""`compare`: several runs side by side, grouped by what differs, as a table, CSV and a figure."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ssmjax import arrays
from ssmjax.api.evaluate import evaluate
from ssmjax.api.load import Source, load
from ssmjax.convert.folders import is_export, origin
from ssmjax.data.corpus import prepare_to_score
from ssmjax.errors import UserError, unknown
from ssmjax.experiments import curves, figures, probe_results, tables
from ssmjax.experiments.tables import Row
from ssmjax.files import local_path
from ssmjax.inference.trained import TrainedModel
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Reporter
from ssmjax.runs import groups, reader
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.manifest import IMPORTED
from ssmjax.settings import recipes
from ssmjax.training.budget import awaits_its_steps


def compare(
    runs: Sequence[Source],
    *,
    data: recipes.Paths = (),
    seq_len: int | None = None,
    csv: str | Path | None = None,
    plot: str | Path | None = None,
    figure: str | None = None,
    reporter: Reporter | None = None,
) -> list[Row]:
    """A row for each run, best first: its held-out scores, `parameters`, and training `tokens` and `seconds`.

    A folder stands for the runs in it. Those that have not finished come last, and their `unfinished` says how far they
    are. Runs that differ only in their `seed` share a `group`, and each row has its group's `mean` and `spread`.
    A probe's runs get a row for each length, with its `accuracy`.

    `csv` and `plot` are files to write. `figure` is "tokens", "seconds" or "position"; for probes, "length".
    """
    reporter = reporter or Reporter()
    csv, plot = (None if it is None else _destination(it) for it in (csv, plot))
    if plot:
        figures.check(plot)
    elif figure:
        raise UserError("--figure says what to draw. Add --plot FILE.")
    found = _expand([runs] if isinstance(runs, Source) else runs, reporter)
    if plot and not found:
        raise UserError("There is nothing to draw. Name at least one run.")
    probes = [Path(it) for it in found if not isinstance(it, TrainedModel) and Path(it, probe_results.NAME).is_file()]
    kinds = ("length",) if probes else ("tokens", "seconds", "position")
    if figure and figure not in kinds:
        raise unknown("figure for probes" if probes else "figure for runs on text", figure, kinds)

    if probes:
        if data or seq_len:
            raise UserError("A probe's runs have their scores already. Leave --data and --seq-len out.")
        if others := [it for it in found if isinstance(it, TrainedModel) or Path(it) not in probes]:
            reporter.warn(f"Left out, as not finished trials of a probe: {', '.join(map(str, others))}.")
        rows = probe_results.rows(probes)
        panels = probe_results.panels(rows)
    else:
        rows, panels = _score(found, data, seq_len, (figure or kinds[0]) if plot else None, reporter)
    if csv:
        _write(csv, tables.as_csv(rows))
    if plot:
        _write(plot, figures.draw(panels, plot.suffix))
    return rows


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
            ready = [it for it in inner if reader.newest_snapshot(it) or (it / probe_results.NAME).is_file()]
            if not ready:
                raise UserError(f"No run in {source} has a checkpoint yet. Let them train until one has saved.")
            if early := [str(it) for it in inner if it not in ready]:
                reporter.warn(f"Left out, for want of a checkpoint: {', '.join(early)}.")
            found += ready
    return found


def _score(
    runs: Sequence[Source], data: recipes.Paths, seq_len: int | None, figure: str | None, reporter: Reporter
) -> tuple[list[Row], list[figures.Panel]]:
    rows = []
    texts = set()
    traits = []
    drawn = []
    with reporter.task("runs", len(runs)) as advance:
        for number, run in enumerate(runs, 1):
            trained = load(run, reporter=reporter)
            name = str(run) if trained.path else f"model {number}"
            if trained.origin.get("parents") or trained.origin["recipe"] == IMPORTED or not trained.path:
                reporter.warn(f"{name} started from other weights, whose training is not in its tokens or seconds.")
            if not data:
                texts.add(hash(trained.tokenizer.decode(trained.read_held_out().tokens)))
            limit = trained.model.context_limit() if figure == "position" else None
            scores = evaluate(trained, data=data, seq_len=seq_len and min(seq_len, limit or seq_len), reporter=reporter)
            row = _row(name, trained, scores, reporter)
            rows.append(row)
            traits.append((name, reader.traits(trained.path)))
            if figure == "position":
                curve = curves.by_position(trained, _text(trained, data, reporter), seq_len, reporter)
                drawn.append(curves.Drawn(row, trained.tokenizer.fingerprint, trained.window, {"Held-out": curve}, {}))
            elif figure:
                logged = curves.over_training(trained.path, figure) if trained.path else ({}, {})
                drawn.append(curves.Drawn(row, trained.tokenizer.fingerprint, trained.window, *logged))
            advance(1)
    if len(texts) > 1:
        reporter.warn("These runs hold out different text. Give --data a text that none of them trained on.")
    if len({row["seq_len"] for row in rows}) > 1:
        reporter.warn("These runs were scored in windows of different lengths. Give --seq-len for a common one.")
    for row, facts in zip(rows, groups.group(traits), strict=True):
        row |= facts
    tables.add_statistics(rows, lambda row: not row["unfinished"])
    rows.sort(key=lambda row: (bool(row["unfinished"]), tables.rank(row)))
    return rows, [curves.panel(drawn, figure, reporter)] if figure else []


def _row(name: str, trained: TrainedModel, scores: Row, reporter: Reporter) -> Row:
    row = {"run": name} | {key: scores[key] for key in ("bits_per_byte", "loss", "seq_len")}
    main_scores = (build_objective(stage).main_score for stage in reversed(trained.settings.stages))
    term = next((it for it in main_scores if it in scores["terms"]), "next_token")
    if term != "next_token":  # by the text of the model that it began with, the run that had learned least would win
        reporter.note(f"The objective of {name} is judged by its {term!r} term, so that is the loss shown.")
        row |= {"loss": scores["terms"][term]["value"], "bits_per_byte": None}
    elif not scores["tokens"]:
        reporter.note(f"{name} was trained on records, so its loss is that of its held-out ones.")
        row["loss"] = trained.progress.val_loss
    row["parameters"] = arrays.count(trained.params)
    return row | tables.cost(trained.progress.stages) | {"unfinished": _unfinished(trained)}


def _text(trained: TrainedModel, data: recipes.Paths, reporter: Reporter) -> np.ndarray:
    if not data:
        if len(tokens := trained.read_held_out().tokens) < 2:
            raise UserError(f"{trained} has no held-out text to draw. Give one with --data.")
        return tokens
    reading = recipes.change_data(trained.settings, recipes.changes({}, data))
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
