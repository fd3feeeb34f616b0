"""How often two copies of one model tie when only their seeds differ: a built-in mixer, and its file as a plug-in.

python benchmarks/ties.py TEXT FOLDER [--tries 10] [--seeds 3] [--steps 60]

Every run has a seed of its own and trains in this process. The runs stay in FOLDER, so the same command goes on after
a stop. A control with a hundredth of the learning rate shows that the same seeds can tell a real difference.
"""

import argparse
import collections
import inspect
import shutil
from pathlib import Path
from typing import Any

import ssmjax
from ssmjax.models.mixers.mamba2 import Mamba2

RATE = 0.02
TINY = {
    "model.depth": 1,
    "model.width": 32,
    "model.ngrams": 0,
    "model.mixer_options.state_size": 8,
    "batch_size": 8,
    "seq_len": 32,
    "precision": "fp32",
    "data.validation_fraction": 0.02,
    "samples.tokens": 0,
}


def train(options: argparse.Namespace, name: str, seeds: range, changes: dict[str, Any]) -> list[Path]:
    runs = []
    for seed in seeds:
        settings = TINY | {"steps": options.steps, "seed": seed, "optimizer.learning_rate": RATE} | changes
        summary = ssmjax.train("ssm-tiny", data=options.text, out=options.folder / f"{name}-{seed}", settings=settings)
        if summary.stopped_by:
            raise SystemExit(f"Stopped by {summary.stopped_by}.")
        runs.append(summary.run)
    return runs


def verdict(title: str, runs: list[Path]) -> str:
    last = ssmjax.compare(runs)[-1]
    interval = (
        "" if last["difference_low"] is None else f" ({last['difference_low']:+.4f} to {last['difference_high']:+.4f})"
    )
    print(f"{title}: {last['group']} is {last['difference']:+.4f} behind{interval}: {last['verdict']}", flush=True)
    return last["verdict"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tries", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3, help="for each side of a try")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    ssmjax.tune_process()
    options.folder.mkdir(parents=True, exist_ok=True)
    copy = shutil.copy(inspect.getfile(Mamba2), options.folder / "copied.py")

    verdicts: collections.Counter[str] = collections.Counter()
    for number in range(options.tries):
        seeds = range(2 * number * options.seeds, 2 * (number + 1) * options.seeds)
        originals = train(options, "original", seeds[: options.seeds], {"model.mixers": "mamba2"})
        copies = train(options, "copy", seeds[options.seeds :], {"model.mixers": f"{copy}:Mamba2"})
        verdicts[verdict(f"try {number + 1}", originals + copies)] += 1
    slower = {"model.mixers": "mamba2", "optimizer.learning_rate": RATE / 100}
    verdict("control", originals + train(options, "control", seeds[options.seeds :], slower))
    print(", ".join(f"{name}: {count} of {options.tries}" for name, count in verdicts.most_common()))


if __name__ == "__main__":
    main()
