"""The table of docs/probes.md: every built-in mixer, and two hybrids, on every probe.

python benchmarks/probes.py FOLDER [--tasks parity ...] [--seeds N]

The runs stay in FOLDER, so the same command goes on after a stop.
"""

import argparse
import statistics
from pathlib import Path

import ssmjax

MIXERS = ["exclusive", "linear", "mamba2", "mamba3", "deltanet", "kda", "deltaproduct", "attention"]
HYBRIDS = ["exclusive,kda", "exclusive,attention"]
VARY = {"model.mixer_options.deltanet.negative_eigenvalues": [False, True]}
TASKS = ["parity", "recall", "modular", "permutations", "copying", "induction"]
LENGTHS = (32, 256)
PASS = 0.9


def cell(rows: list[dict], group: str) -> str:
    """The mean at each length and, of several seeds, how many pass at the longest."""
    own = [row for row in rows if row["group"] == group]
    by_length = [[row["accuracy"] for row in own if row["length"] == length] for length in LENGTHS]
    means = " / ".join(f"{statistics.fmean(it):.2f}" for it in by_length)
    longest = by_length[-1]
    return f"{means} ({sum(it >= PASS for it in longest)})" if len(longest) > 1 else means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    ssmjax.tune_process()
    grid = {"mixers": MIXERS + HYBRIDS, "vary": VARY, "seeds": options.seeds, "lengths": LENGTHS}
    found = {task: ssmjax.probe(task, **grid, out=options.folder / task) for task in options.tasks}
    groups = dict.fromkeys(row["group"] for row in found[options.tasks[0]])
    table = [["Mixers", *(f"`{task}`" for task in found)], ["---"] * (1 + len(found))]
    table += [[f"`{group}`", *(cell(rows, group) for rows in found.values())] for group in groups]
    table.append(["Chance", *(f"{rows[0]['chance']:.2f}" for rows in found.values())])
    for row in table:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
