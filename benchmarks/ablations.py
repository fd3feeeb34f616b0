"""Where the stacked SSM's loss comes from: its recipe with one thing changed at a time, over three seeds.

python benchmarks/ablations.py TEXT [--recipe ssm-tiny] [--only linear adamw]
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import measure

import ssmjax

VARIANTS: dict[str, dict] = {
    "recipe": {},
    "linear": {"model.recurrence": "linear"},
    "adamw": {"optimizer.name": "adamw"},  # for the hidden matrices; the rest keep their settings
    "no-ngrams": {"model.ngrams": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--recipe", default="ssm-tiny")
    parser.add_argument("--only", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--adamw-rates", nargs="+", type=float, default=[0.002, 0.004, 0.01, 0.025])
    options = parser.parse_args()
    ssmjax.tune_process()

    @functools.cache
    def loss(name: str, seed: int, rate: float | None) -> float:
        settings = VARIANTS[name] | {"seed": seed, "data.tokenizer": "char", "samples.tokens": 0}
        with tempfile.TemporaryDirectory() as run:
            own_rate = {"optimizer.learning_rate": rate} if rate else {}
            summary = ssmjax.train(options.recipe, data=options.text, out=run, settings=settings | own_rate)
        return summary.stages["pretrain"]["scores"]["loss"]["value"]

    for name in options.only:
        rate = None
        if name == "adamw":  # Muon's learning rate means nothing to AdamW, so it gets a search of its own
            print("adamw, seed 0, by rate:", {it: round(loss(name, 0, it), 4) for it in options.adamw_rates})
            rate = min(options.adamw_rates, key=lambda it: loss("adamw", 0, it))
        losses = [loss(name, seed, rate) for seed in range(3)]
        print(f"{name}: {statistics.median(losses):.4f} ({', '.join(f'{it:.4f}' for it in losses)})", flush=True)
    print(measure.machine())


if __name__ == "__main__":
    main()
