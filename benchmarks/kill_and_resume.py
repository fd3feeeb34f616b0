"""Kills a run with SIGKILL at random moments, restarts it each time, and compares it with an undisturbed one.

python benchmarks/kill_and_resume.py [--kills 20] [arguments of ssmjax train]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import ssmjax
from ssmjax.arrays import digest

DEFAULT = ["--steps", "200", "--set", "save.every_steps=20", "--set", "evaluation.every_steps=100"]


class Outcome(NamedTuple):
    identical: bool
    moments: list[str]


def logged(run: Path) -> list[tuple]:
    return [(line["stage"], line["step"], line["loss"], line.get("val_loss")) for line in ssmjax.read_metrics(run)]


def trial(arguments: list[str], folder: Path, kills: int, seed: int) -> Outcome:
    chance, calm, killed = random.Random(seed), folder / "calm", folder / "killed"
    command = [sys.executable, "-m", "ssmjax", "train", *arguments, "--out"]
    subprocess.run([*command, calm], check=True, capture_output=True)
    log, partial, moments = killed / "metrics.jsonl", killed / "snapshots" / "partial", []
    size = (calm / "metrics.jsonl").stat().st_size

    # Places in the log spread the kills over the whole run, however fast the machine is.
    for place in sorted(chance.uniform(0, 0.85 * size) for _ in range(kills)):
        moment, started = chance.choice(["start-up", "step", "step", "save", "save"]), time.time()
        process = subprocess.Popen([*command, killed], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        def reached(moment: str = moment, place: float = place, started: float = started) -> bool:
            try:
                written = log.stat().st_mtime > started and log.stat().st_size > place
                return written and (moment == "step" or partial.stat().st_mtime > started)
            except FileNotFoundError:
                return False

        while moment != "start-up" and process.poll() is None and not reached():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 2.5 if moment == "start-up" else 0.02))
        if process.poll() is not None:
            raise SystemExit(f"The run ended by itself, with status {process.returncode}. Give it more --steps.")
        process.kill()
        process.wait()
        writing = partial.exists() and partial.stat().st_mtime > started
        moments.append("start-up" if moment == "start-up" else "save" if writing else "step")

    subprocess.run([*command, killed], check=True, capture_output=True)
    same_weights = digest(ssmjax.load(calm).params) == digest(ssmjax.load(killed).params)
    return Outcome(same_weights and logged(calm) == logged(killed), moments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--kill-seed", type=int, default=0)
    options, arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = trial(arguments or DEFAULT, Path(folder), options.kills, options.kill_seed)
    print("killed during:", {moment: outcome.moments.count(moment) for moment in sorted(set(outcome.moments))})
    print("weights and logged losses:", "identical" if outcome.identical else "DIFFERENT")
    sys.exit(not outcome.identical)


if __name__ == "__main__":
    main()
