"""The parts of accept.py, one to a process: accept_parts.py FOLDER FUNCTION ARGUMENTS...

Each returns its outcome, or raises. Whatever needs JAX is imported late, after the preset.
"""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import ssmjax

SHORT = bool(os.environ.get("ACCEPT_SHORT"))
Outcome = dict[str, Any]
_RUN = {"steps": 30, "save.every_steps": 10, "precision": "fp32", "samples.tokens": 0, "steps_per_call": 1}
_RUN |= {"model.width": 32, "model.dropout": 0.1, "batch_size": 4, "seq_len": 32}
_KILLED_AT = 15
_PEER_TOLERANCE = 0.04  # other libraries round their products, even of float32


def judged(passed: bool, summary: str, **details: Any) -> Outcome:
    return {"status": "passed" if passed else "failed", "summary": summary, **details}


def doctor(folder: Path) -> Outcome:
    report = ssmjax.doctor()
    words = [f"{it['cause']} {it['remedy']}" for it in report["problems"] + report["warnings"]]
    if devices := report.get("devices"):
        words.insert(0, f"{devices['count']} x {devices['kind']}, jax {report['versions'].get('jax')}.")
    return judged(not report["problems"], " ".join(words), **report)


def tests(folder: Path, *names: str) -> Outcome:
    if not (find_spec("pytest") and find_spec("hypothesis")):
        return judged(False, "The tests need pytest and hypothesis. Install ssmjax with its [accept] extra.")
    import pytest

    counts: Counter[str] = Counter()

    class Counting:
        def pytest_runtest_logreport(self, report: Any) -> None:
            counts[report.outcome] += report.when == "call" or not report.passed

    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}", "-m", ""]  # slow too
    status = pytest.main([*options, *(f"tests/{name}" for name in names)], [Counting()])
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "No test ran."
    return judged(status == 0 and counts["passed"] > 0, summary, tests=names, counts=counts)


def killed(folder: Path) -> Outcome:
    def kill(training: ssmjax.Training) -> None:
        if training.step == _KILLED_AT:
            training.wait_for_saves()
            os.kill(os.getpid(), signal.SIGKILL)

    ssmjax.train("ssm-tiny", out=folder / "killed", settings=_RUN, callbacks=[kill])
    return judged(False, "The run was never killed.")


def resume(folder: Path) -> Outcome:
    """A run that is killed between checkpoints, against one that is not. Only a CPU promises the same bits."""
    status = subprocess.run([sys.executable, __file__, folder, "killed"]).returncode
    if status != -signal.SIGKILL:
        raise RuntimeError(f"The run that was to be killed ended with status {status}.")
    taken: list[int] = []
    ssmjax.resume(folder / "killed", callbacks=[lambda training: taken.append(training.step)])
    ssmjax.train("ssm-tiny", out=folder / "calm", settings=_RUN)
    ours, calm = (np.array([it["loss"] for it in ssmjax.read_metrics(folder / run)]) for run in ("killed", "calm"))
    if taken != list(range(11, 31)) or len(ours) != len(calm):
        return judged(False, f"It took the steps {taken}, and its log has {len(ours)} lines.")
    error = float(np.abs(ours / calm - 1).max())
    summary = f"Killed at step {_KILLED_AT} and resumed from 10. The losses differ by {error:.1g} of their size."
    return judged(error <= (0 if os.environ["SSMJAX_DEVICE"] == "cpu" else 1e-3), summary, error=error)


def _trial(trial: Any) -> Outcome:
    """A kernel that is right but slow passes: training leaves it unused. A CPU interprets it."""
    import jax

    from ssmjax.ops import trials
    from ssmjax.ops.obstacles import obstacle

    if found := obstacle(trial.kernel):
        if found.remedy and jax.default_backend() != "cpu":
            return judged(False, f"It should run here, but {found.cause}. {found.remedy}.")
        return {"status": "skipped", "summary": f"Not tried: {found.cause}."}
    report = trials.compare(trial)
    verdict = "It matches, and" if report["matches"] else "No:"
    return judged(report["matches"] is True, f"{verdict} {report['reason']}.", trial=asdict(trial), **report)


def scan(folder: Path, name: str) -> Outcome:
    from ssmjax.ops.kernel_trials import ScanTrial

    return _trial(
        ScanTrial(name, width=16, rows=2, length=5) if SHORT else ScanTrial(name, width=64, rows=256)
    )  # heads of ssm-base


def attention(folder: Path, name: str) -> Outcome:
    from ssmjax.ops.kernel_trials import AttentionTrial

    return _trial(AttentionTrial(name, size=16, length=20) if SHORT else AttentionTrial(name))


def _matrix_trial(mixer: str) -> Any:
    """The mixer's own call in a model of the width of `mamba2-base`, at the precision that training would take."""
    from ssmjax.hardware.devices import resolve_precision
    from ssmjax.models.registry import build_model
    from ssmjax.ops.kernel_trials import MatrixTrial
    from ssmjax.settings import recipes

    changes = {"model.mixers": mixer, "model.depth": 1, "model.mixer_options": {}}
    (call,) = build_model(recipes.load_recipe("mamba2-base", changes), 256).kernel_calls()
    if SHORT:
        return MatrixTrial(call._replace(groups=1, heads=1, key_size=16, value_size=16), "fp32", rows=1, length=20)
    return MatrixTrial(call, resolve_precision("auto"), rows=8, length=1024)


def matrix(folder: Path, mixer: str) -> Outcome:
    return _trial(_matrix_trial(mixer))


def peer(folder: Path, library: str, mixer: str) -> Outcome:
    """Another library's time counts only if it has computed the same thing."""
    import accept_peers

    from ssmjax.ops.trials import largest_gap

    trial = _matrix_trial(mixer)
    outputs, seconds = getattr(accept_peers, library)(mixer, trial)
    example = trial.examples()[0]
    gap = largest_gap(outputs, trial.form(False)(*example.varied, *example.fixed)[0])
    if not gap <= _PEER_TOLERANCE:
        return judged(False, f"Its outputs differ from ours by {gap:.2g} of their size.")
    return judged(True, f"It matches, and takes {1000 * seconds:.3f} ms.", peer_seconds=seconds)


def profile(folder: Path) -> Outcome:
    """The device's own trace has to be read, and most of its busy time traced back to the model's parts."""
    recipe, changes = ("ssm-tiny", {"model.width": 32}) if SHORT else ("ssm-small", {})
    (found,) = ssmjax.profile(recipe, steps=5, settings=changes)["stages"].values()
    named = [found["shares"][direction] for direction in ("forward", "backward", "optimizer")]
    known = sum(named) / found["utilisation"]
    summary = (
        f"{recipe}: {found['operations']:,} operations a step, {found['utilisation']:.0%} busy, {known:.0%} named."
    )
    return judged(min(named) > 0 and known > 0.5, summary, **{key: found[key] for key in found.keys() - {"timeline"}})


def speed(folder: Path, recipe: str) -> Outcome:
    from ssmjax.diagnosis.checks import training_speed

    tiny = {"steps": 6, "batch_size": 2, "seq_len": 16, "model.width": 48 if recipe.startswith("gpt") else 64}
    tiny |= {} if recipe.startswith("dlm") else {"model.depth": 1}
    found = training_speed(recipe, tiny if SHORT else {})
    mfu = "unknown" if found["mfu"] is None else f"{found['mfu']:.1%}"
    kernels = f"kernels for {' and '.join(found['kernels'])}" if found["kernels"] else "no kernel"
    summary = f"{found['tokens_per_second']:,.0f} tokens/s in {found['precision']} with {kernels}, MFU {mfu}"
    words = [summary + (", at a tiny size." if SHORT else "."), *found["kernel_faults"]]
    return judged(not found["kernel_faults"], " ".join(words), **found)


if __name__ == "__main__":
    place, function, *arguments = sys.argv[1:]
    ssmjax.tune_process()
    if function != "doctor":  # which does this in its own children
        ssmjax.use_device(on_demand=function == "peer")  # PyTorch needs room on the card too
    result = globals()[function](Path(place), *arguments)
    Path(place, "outcome.json").write_text(json.dumps(result))
