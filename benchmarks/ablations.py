"""Where the stacked SSM's loss comes from: its recipe with one thing changed at a time, over three seeds.

python benchmarks/ablations.py TEXT [--recipe ssm-tiny] [--only linear adamw]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import measure

import ssmjax

VARIANTS: dict[str, dict] = {
    "recipe": {},
    "linear": {"model.recurrence": "linear"},
    "adamw": {"optimizer.name": "adamw"},
    "no-ngrams": {"model.ngrams": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--recipe", default="ssm-tiny")
    parser.add_argument("--only", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    parser.add_argument("--adamw-rates", nargs="+", type=float, default=[0.003, 0.006, 0.012])
    parser.add_argument("--seq-len", type=int, help="of the evaluation")
    options = parser.parse_args()
    ssmjax.tune_process()

    def report(name: str, changes: dict) -> None:
        losses = []
        for seed in range(3):
            with tempfile.TemporaryDirectory() as run:
                settings = changes | {"seed": seed, "data.tokenizer": "char", "samples.tokens": 0}
                ssmjax.train(options.recipe, data=options.text, out=run, settings=settings)
                losses.append(ssmjax.evaluate(run, seq_len=options.seq_len)["loss"])
        print(f"{name}: {statistics.median(losses):.4f} ({', '.join(f'{it:.4f}' for it in losses)})", flush=True)

    for name in options.only:
        # Muon's learning rate means nothing to AdamW, so AdamW gets a search of its own.
        for rate in options.adamw_rates if name == "adamw" else [None]:
            own_rate = {"optimizer.learning_rate": rate} if rate else {}
            report(f"{name} at {rate}" if rate else name, VARIANTS[name] | own_rate)
    print(measure.machine())


if __name__ == "__main__":
    main()
