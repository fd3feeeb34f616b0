"""The `ssm-small` step against the product ceiling and across windows, and decoding across positions.

python benchmarks/ssm_speed.py
"""

import tempfile
import time

import measure
import numpy as np

import ssmjax
from ssmjax import arrays


def step_against_ceiling() -> None:
    from ssmjax.hardware.memory import peak_memory_bytes
    from ssmjax.hardware.peaks import CEILING_OPERATIONS, ceiling

    step, stage = measure.stepper("ssm-small", None, {"data.tokenizer": "char"})
    seconds = measure.median_seconds({"step": step, "ceiling": ceiling(stage.model.precision)}, rounds=25)
    # Six operations a weight and token, in the model's products alone. Muon's are time, but do not count.
    plan = arrays.flatten(stage.model.plan())
    weights = arrays.count({name: it for name, it in plan.items() if it.hidden_matrix or name == "head.weight"})
    speed, peak = (
        6 * weights * stage.feed.counts(1, stage.layout)["tokens"] / seconds["step"],
        CEILING_OPERATIONS / seconds["ceiling"],
    )
    print(
        f"step: {1000 * seconds['step']:.1f} ms, {speed / peak:.0%} of the ceiling of {peak / 1e9:.0f} GFLOP/s "
        f"in {stage.model.precision}; peak memory {(peak_memory_bytes() or 0) / 1e6:.0f} MB"
    )


def windows(tokens: int = 4096) -> None:
    lengths = (128, 256, 512, 1024, 2048)
    sizes = [{"seq_len": length, "batch_size": tokens // length, "data.tokenizer": "char"} for length in lengths]
    seconds = measure.median_seconds({str(it["seq_len"]): measure.stepper("ssm-small", None, it)[0] for it in sizes})
    print(
        "time a token, relative to window 128:", {name: round(it / seconds["128"], 2) for name, it in seconds.items()}
    )


def positions() -> None:
    """One long stream of text, timed piece by piece."""
    with tempfile.TemporaryDirectory() as run:
        ssmjax.train("ssm-small", out=run, settings={"steps": 1, "data.tokenizer": "char"})
        trained = ssmjax.load(run)
    early, late = [], []
    for _ in range(15):
        times = np.diff([time.perf_counter() for _ in trained.stream(max_tokens=10_240)])  # 32 tokens a piece
        early.append(times[2:8].mean())
        late.append(times[-6:].mean())
    print(f"decoded tokens/s: {32 / np.median(early):,.0f} near position 100, {32 / np.median(late):,.0f} near 10,000")


if __name__ == "__main__":
    ssmjax.tune_process()
    print(measure.machine())
    step_against_ceiling()
    windows()
    positions()
