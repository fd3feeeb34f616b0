"""What `compare` draws of text runs: loss as training goes on, and loss by position in a long text."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ssmjax.arrays import Params
from ssmjax.data import kneser_ney
from ssmjax.data.feeds import windows
from ssmjax.errors import UserError
from ssmjax.experiments.figures import Curve, Panel
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.contract import LanguageModel
from ssmjax.ops.losses import cross_entropy
from ssmjax.reporting import Reporter
from ssmjax.runs import groups
from ssmjax.runs.metric_log import MetricLog

_TIMES_THE_WINDOW = 8
_FEWEST_EVALUATIONS, _POINTS = 3, 60
_TOKENS_A_BATCH, _MOST_TOKENS = 2048, 2**18


class Drawn(NamedTuple):
    """What a figure needs of one run, so that its weights need not be kept."""

    row: dict[str, Any]
    window: int
    curves: dict[str, Curve]  # by the kind of loss
    counted: dict[str, float]  # the Kneser-Ney baseline, if that is of the same loss


def over_training(run: Path, x: str) -> tuple[dict[str, Curve], dict[str, float]]:
    """The last stage's losses against "tokens" or "seconds", and the baseline."""
    log = MetricLog(run)
    log.update()
    if not log.stages:
        return {}, {}
    stage = [*log.stages.values()][-1]
    spent = np.nancumsum(stage.column(x), dtype=float)
    term = "next_token" if "next_token" in stage.names() else "loss"
    # Means of equal stretches, since one batch's loss is mostly noise.
    stretches = np.array_split(np.arange(stage.count), min(stage.count, _POINTS))
    means = (np.array([values[it].mean() for it in stretches]) for values in (spent, stage.column(term)))
    curves, held_out = {"Training": Curve(*means)}, stage.column(f"val_{term}")
    if (known := np.isfinite(held_out)).sum() >= _FEWEST_EVALUATIONS:
        curves["Held-out"] = Curve(spent[known], held_out[known])
    return curves, {name: it for name, it in stage.baselines.get(term, {}).items() if name.startswith(kneser_ney.NAME)}


def by_position(trained: TrainedModel, tokens: np.ndarray, length: int | None, reporter: Reporter) -> Curve:
    """The mean loss of each stretch of positions, at its last one. Stretches double, and one ends with the window."""
    tokens, window = tokens[: _MOST_TOKENS + 1], trained.window
    length = min(length or _TIMES_THE_WINDOW * window, trained.model.context_limit() or len(tokens), len(tokens) - 1)
    # Early positions come from short rows, which the same text has many more of.
    losses = _position_losses(trained, tokens, min(window, length), reporter)
    if length > window:
        losses = np.append(losses, _position_losses(trained, tokens, length, reporter)[window:])
    ends = np.unique(np.clip(np.ceil(window * 2.0 ** np.arange(-32, 32)), 1, length).astype(int))
    shown = ends >= min(window, length) / 16  # with next to no context, every model does badly
    return Curve(ends[shown], np.array([it.mean() for it in np.split(losses, ends[:-1])])[shown])


def _position_losses(trained: TrainedModel, tokens: np.ndarray, length: int, reporter: Reporter) -> np.ndarray:
    batches = windows(tokens, (max(1, _TOKENS_A_BATCH // length), length), 2, None)
    sums, counts = np.zeros(length), np.zeros(length)
    with reporter.task(f"scoring rows of {length:,}", batches.total) as advance:
        for batch in batches.each:
            real = batch["mask"][:, 1:]
            sums += np.where(real, _losses(trained.model, trained.language_params, batch["tokens"]), 0).sum(0)
            counts += real.sum(0)
            advance(1)
    return sums / counts


@functools.partial(jax.jit, static_argnums=0)
def _losses(model: LanguageModel, params: Params, tokens: Array) -> Array:
    return cross_entropy(model(params, tokens[:, :-1])[0], tokens[:, 1:])


def panel(runs: Sequence[Drawn], figure: str, reporter: Reporter) -> Panel:
    if absent := [run.row["run"] for run in runs if not run.curves]:
        if len(absent) == len(runs):
            raise UserError("None of these has a training log to draw. Give runs, or --figure position.")
        reporter.warn(f"The figure leaves out {', '.join(absent)}, for want of a training log.")
    runs = [run for run in runs if run.curves and not (run.row["unfinished"] and run.row["seeds"])]
    kind = "Held-out" if all("Held-out" in run.curves for run in runs) else "Training"
    if kind == "Training":
        reporter.note("The figure shows training loss. For held-out loss, train with --set evaluation.every_steps=N.")
    # Nats for each token do not compare across tokenizers.
    in_bits = len({run.row["tokenizer"] for run in runs}) > 1 and all(run.row["bytes_per_token"] for run in runs)

    def curve(run: Drawn) -> Curve:
        x, y = run.curves[kind]
        return Curve(x, y / math.log(2) / run.row["bytes_per_token"] if in_bits else y)

    curves = {name: list(map(curve, some)) for name, some in groups.by(runs, lambda run: run.row["group"]).items()}
    y_label = f"{kind} loss ({'bits per byte' if in_bits else 'nats per token'})"
    if figure == "position":
        return Panel("Position in the text (tokens)", y_label, curves, trained=tuple({run.window for run in runs}))
    is_shared = kind == "Held-out" and not in_bits and all(run.counted == runs[0].counted for run in runs)
    x_label = {"tokens": "Training tokens", "seconds": "Seconds of training steps"}[figure]
    found = Panel(x_label, y_label, curves, levels=runs[0].counted if is_shared else {})
    # The first steps' losses would squeeze the rest into a corner.
    late = [y for some in curves.values() for it in some for y in it.y[it.x >= it.x[-1] / 10] if math.isfinite(y)]
    if len(set(heights := late + list(found.levels.values()))) > 1:
        margin = (max(heights) - min(heights)) / 15
        found.y_limits = (min(heights) - margin, max(heights) + margin)
    return found
