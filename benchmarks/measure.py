"""What the benchmarks share: timing steps and whole processes."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def machine() -> str:
    information = Path("/proc/cpuinfo")
    lines = information.read_text().splitlines() if information.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    import jax

    from ssmjax.hardware.devices import has_native_bf16

    device = jax.devices()[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    where = f"{cores} cores of {name}" if device.platform == "cpu" else device.device_kind
    return f"{where}, {'with' if has_native_bf16() else 'no'} native bf16, jax {jax.__version__}"


def median_seconds(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 7, calls: int = 3, settling: float = 0
) -> dict[str, float]:
    """Seconds a call. The contenders take turns, so that a drift in the machine's speed reaches them all.

    Each first runs untimed for `settling` seconds: another library's threads go on spinning after its call.
    """
    import jax

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            settled = time.perf_counter() + settling
            while time.perf_counter() < settled:
                jax.block_until_ready(contender())
            started = time.perf_counter()
            jax.block_until_ready([contender() for _ in range(calls)])
            times[name].append((time.perf_counter() - started) / calls)
    return {name: statistics.median(measured[1:]) for name, measured in times.items()}


def stepper(recipe: Any, stage_name: str | None, changes: Mapping[str, Any]) -> tuple[Callable[[], Any], Any]:
    """The trainer's own step on fresh weights, as a function of nothing, and its stage."""
    from ssmjax import Reporter
    from ssmjax.settings import recipes
    from ssmjax.training.experiment import Experiment

    settings = recipes.load_recipe(recipe, changes, [stage_name] if stage_name else [])
    stage = Experiment(settings, None, Reporter()).stages[0]
    weights = stage.complete({})
    state, frozen = stage.start(weights, {})
    compiled, inputs = stage.trace(weights).lower().compile(), stage.inputs(1)

    def step() -> Any:
        nonlocal state
        state, metrics = compiled(state, frozen, inputs)
        return metrics["loss"]

    return step, stage


def command(*arguments: Any, environment: Mapping[str, str] | None = None) -> tuple[float, str]:
    """The wall time and the output of one `ssmjax` process."""
    started = time.perf_counter()
    line = [sys.executable, "-P", "-m", "ssmjax", *map(str, arguments)]
    done = subprocess.run(line, env={**os.environ, **(environment or {})}, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, done.stdout


def evaluation(run: Path, *arguments: Any) -> dict[str, Any]:
    return json.loads(command("eval", run, "--json", *arguments)[1])
