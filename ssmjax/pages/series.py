"""A stage's columns as the few hundred points that a chart can show."""

import math
from typing import Any

import numpy as np

from ssmjax.runs.metric_log import StageLog

_UNCHARTED = ("step", "tokens_seen", "lr_factor")


def chart_series(log: StageLog, buckets: int, first: float = -math.inf, last: float = math.inf) -> dict[str, Any]:
    """For each column that has a value between two steps: its extremes (`x`, `y`) and its `mean`, by bucket.

    Extremes keep every spike at its own step and height, however many steps share a pixel.
    """
    steps = log.column("step")
    # One step beyond each end, so that lines reach the chart's edges.
    shown = slice(max(0, int(np.searchsorted(steps, first)) - 1), int(np.searchsorted(steps, last, "right")) + 1)
    steps, series = steps[shown], {}
    for name in log.names():
        values = log.column(name)[shown]
        if name not in _UNCHARTED and (known := np.isfinite(values)).any():
            places = slice(None) if known.all() else np.flatnonzero(known)
            series[name] = _thin(steps[places], values[places], buckets)
    lost = steps[~np.isfinite(log.column("loss")[shown])]
    return {"series": series, "not_finite": lost[:: max(1, len(lost) // buckets)].tolist()}


def _thin(steps: np.ndarray, values: np.ndarray, buckets: int) -> dict[str, Any]:
    if len(values) <= 2 * buckets:
        whole = {"x": steps.tolist(), "y": _rounded(values)}
        return whole | {"mean": whole}
    size = math.ceil(len(values) / buckets)
    starts = np.arange(0, len(values), size)
    body, rest = values[: starts[-1]].reshape(-1, size), values[starts[-1] :]
    lowest = starts + np.append(body.argmin(axis=1), rest.argmin())
    highest = starts + np.append(body.argmax(axis=1), rest.argmax())
    kept = sorted({0, len(values) - 1, *lowest.tolist(), *highest.tolist()})
    means = np.append(body.mean(axis=1, dtype=float), rest.mean(dtype=float))
    middles = steps[(starts + np.append(starts[1:], len(values)) - 1) // 2]
    return {
        "x": steps[kept].tolist(),
        "y": _rounded(values[kept]),
        "mean": {"x": middles.tolist(), "y": _rounded(means)},
    }


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
