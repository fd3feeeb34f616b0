"""What watching and saving cost the `dlm` recipe, and whether memory stays flat over 20,000 steps.

python benchmarks/long_run.py
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measure

import ssmjax


def overhead(folder: Path) -> None:
    """As if none of it overlapped a step. Saves wait their turn behind training, so they are timed again alone."""
    from ssmjax.runs.logs import Logs
    from ssmjax.runs.snapshots import Snapshots
    from ssmjax.training.stage import Stage

    spent: Counter[str] = Counter()

    def timed(name: str, function: Callable) -> Callable:
        def wrapper(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            spent[name] += time.perf_counter() - started
            return result

        return wrapper

    saves, save = [], Snapshots.save
    Snapshots.save = lambda self, *arguments: saves.append(arguments) or save(self, *arguments)
    Logs.write_step = timed("logging", Logs.write_step)
    Stage.to_host = staticmethod(timed("saving", Stage.to_host))
    summary = ssmjax.train("dlm", out=folder / "dlm")
    for arguments in saves:
        timed("saving", save)(Snapshots(folder / "again"), *arguments)
    steps = sum(stage["seconds"] for stage in summary.stages.values())
    waiting = sum(line["data_seconds"] for line in ssmjax.read_metrics(summary.run))
    print(f"the run took {summary.seconds:.1f} s, and its steps alone {steps:.1f} s")
    for name, seconds in {**spent, "both": spent.total(), "waiting for data": waiting}.items():
        print(
            f"{name}: {seconds:.2f} s, {seconds / summary.seconds:.1%} of the run, {seconds / steps:.1%} of its steps"
        )


def memory(folder: Path) -> None:
    settings = (
        "save.every_steps=500",
        "evaluation.every_steps=1000",
        "samples.every_steps=1000",
        "allow_untrained=true",
    )
    arguments = [piece for setting in settings for piece in ("--set", setting)]
    measure.command(
        "train", "--stage", "base", "--steps", 20_000, "--batch-size", 2, "--out", folder / "long", *arguments
    )
    peaks = [line["peak_memory_bytes"] / 1e6 for line in ssmjax.read_metrics(folder / "long")]
    print("peak memory:", ", ".join(f"{peaks[step - 1]:.0f} MB at step {step:,}" for step in (2000, 10_000, 20_000)))


def main() -> None:
    ssmjax.tune_process()
    with tempfile.TemporaryDirectory() as folder:
        memory(Path(folder))  # first, because a child process inherits its parent's peak
        overhead(Path(folder))
    print(measure.machine())


if __name__ == "__main__":
    main()
