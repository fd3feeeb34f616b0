"""Trains the `dlm` recipe, and asks what its manifold is worth against a random table.

python benchmarks/dlm_quality.py TEXT [--seeds 3]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import measure
import numpy as np

import ssmjax


def describe_manifold(run: Path, text: Path) -> None:
    table = ssmjax.load(run).params["manifold"]["embeddings"]
    table = table / np.linalg.norm(table, axis=1, keepdims=True)

    def cosines(left: bytes, right: bytes) -> list[float]:
        return [float(table[a] @ table[b]) for a in left for b in right if a != b]

    used, vowels, consonants = bytes(sorted(set(text.read_bytes()))), b"aeiou", b"bcdfghjklmnpqrstvwxz"
    energies = np.linalg.svd(table[list(used)], compute_uv=False) ** 2
    print(
        f"mean cosine: among vowels {np.mean(cosines(vowels, vowels)):.2f}, vowels to consonants "
        f"{np.mean(cosines(vowels, consonants)):.2f}, all {len(used)} in use {np.mean(cosines(used, used)):.2f}; "
        f"effective dimensions {energies.sum() ** 2 / (energies**2).sum():.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(measure.machine())
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "whole")
        print(measure.command("train", "dlm", "--data", options.text, "--out", run)[1])
        describe_manifold(run, options.text)
        for name, arguments in {
            "trained manifold": ("--stage", "manifold", "--stage", "base"),
            "random table": ("--stage", "base", "--set", "allow_untrained=true"),
        }.items():
            losses = []
            for seed in range(options.seeds):
                run = Path(folder, f"{name} {seed}")
                quiet = ("--set", "samples.tokens=0")
                measure.command(
                    "train", "dlm", "--data", options.text, "--out", run, "--seed", seed, *arguments, *quiet
                )
                losses.append(list(ssmjax.read_metrics(run))[-1]["val_next_token"])
            each = ", ".join(f"{loss:.3f}" for loss in losses)
            print(f"base on a {name}: next token {statistics.mean(losses):.3f} ({each})")


if __name__ == "__main__":
    main()
