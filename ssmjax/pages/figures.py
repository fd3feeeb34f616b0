"""The single numbers on a run's page. None means that it was not measured."""

from typing import Any

import numpy as np

from ssmjax.runs.metric_log import StageLog

_RECENT_STEPS = 100
_PAUSES = ("evaluation_seconds", "sample_seconds", "save_seconds")


def stage_figures(log: StageLog) -> dict[str, Any]:
    steps, losses, held_out = log.column("step"), log.column("loss"), log.column("val_loss")
    first, loss = _first(losses), _last(log, "loss")
    seconds, tokens, mfu = (log.column(name) for name in ("seconds", "tokens", "mfu"))
    step_seconds, memory = _mean(seconds), _known(log.column("peak_memory_bytes"))
    return {
        "loss": loss,
        # Every line has these two, so a gap in them is not for want of measuring.
        "not_finite": [it for it in ("loss", "gradient_norm") if it in log.names() and _last(log, it) is None],
        "first_loss": first,
        "best_loss": _lowest(steps, losses),
        "change": None if loss is None or first is None else loss - first,
        "val_loss": _latest(steps, held_out),
        "best_val_loss": _lowest(steps, held_out),
        "learning_rate": _last(log, "learning_rate"),
        "tokens_per_second": _ratio(_mean(tokens), step_seconds),
        "step_seconds": step_seconds,
        "gradient_norm": _last(log, "gradient_norm"),
        "tokens_seen": _last(log, "tokens_seen"),
        # Weighted by time, as the rate is.
        "mfu": _ratio(_mean(mfu * seconds), step_seconds),
        # Not the latest, because a resumed process starts counting again.
        "peak_memory_bytes": float(memory.max()) if len(memory) else None,
    }


def elapsed_seconds(log: StageLog) -> float:
    """What the log accounts for, so the time between a stop and a resume is left out."""
    stepping = (_mean(log.column("seconds")) or 0.0) * log.count
    return stepping + sum(_total(log.column(name)) for name in ("compile_seconds", *_PAUSES) if name in log.names())


def seconds_a_step(log: StageLog) -> float | None:
    """The recent pace, with each step's share of the pauses."""
    recent = _mean(log.column("seconds")[-_RECENT_STEPS:])
    return recent and recent + sum(_total(log.column(name)) for name in _PAUSES if name in log.names()) / log.count


def _known(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _first(values: np.ndarray) -> float | None:
    return float(known[0]) if len(known := _known(values)) else None


def _last(log: StageLog, name: str) -> float | None:
    return _first(log.column(name)[-1:])


def _total(values: np.ndarray) -> float:
    return float(_known(values).sum(dtype=float))


def _mean(values: np.ndarray) -> float | None:
    return float(known.mean(dtype=float)) if len(known := _known(values)) else None


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _latest(steps: np.ndarray, values: np.ndarray) -> dict[str, float] | None:
    known = np.flatnonzero(np.isfinite(values))
    return {"value": float(values[known[-1]]), "step": float(steps[known[-1]])} if len(known) else None


def _lowest(steps: np.ndarray, values: np.ndarray) -> dict[str, float] | None:
    place = np.where(np.isfinite(values), values, np.inf).argmin()
    return _latest(steps[place : place + 1], values[place : place + 1])
