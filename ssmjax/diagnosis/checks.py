"""What the doctor checks and times, in its child process."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import jax
import numpy as np

from ssmjax.api.describe import describe
from ssmjax.hardware.devices import describe_devices, resolve_precision, start_devices
from ssmjax.hardware.peaks import measure_ceiling
from ssmjax.ops import trials, verdicts
from ssmjax.ops.exclusive import EPSILON, exclusive_scan
from ssmjax.ops.kernel_trials import ScanTrial
from ssmjax.ops.obstacles import ASKED_BY, TITLES, Kernel, obstacle
from ssmjax.ops.products import product
from ssmjax.reporting import Reporter
from ssmjax.settings import recipes
from ssmjax.training.experiment import Experiment
from ssmjax.training.rehearsal import Rehearsal

_WARM_UP = 3  # steps that are not timed
_ENOUGH_SECONDS = 4


def devices() -> dict[str, Any]:
    start_devices()
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return describe_devices() | {"memory_bytes": limit, "precision": resolve_precision("auto")}


def _verdict(errors: dict[str, float], tolerance: float) -> dict[str, Any]:
    if not all(error < tolerance for error in errors.values()):
        raise ArithmeticError(f"wrong results: relative errors {errors}")
    return errors


def _error(actual: Any, expected: Any) -> float:
    return float(np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max())


def scan() -> dict[str, Any]:
    """States against float64 NumPy, and the gradient against its finite difference along a random direction."""
    random, shape = np.random.default_rng(0), (65, 3, 96)
    inputs = [random.normal(size=shape[1:]), random.uniform(0.5, 1, shape), random.normal(size=shape)]
    cotangent = random.normal(size=shape)

    def reference(state: np.ndarray, decays: np.ndarray, drives: np.ndarray) -> np.ndarray:
        states = []
        for decay, drive in zip(decays, drives, strict=True):
            overlap = (drive * state).sum(-1, keepdims=True) / ((state * state).sum(-1, keepdims=True) + EPSILON)
            states.append(state := decay * state + drive - overlap * state)
        return np.array(states)

    states, pull = jax.vjp(jax.jit(lambda *given: exclusive_scan(*given, None)), *map(np.float32, inputs))
    gradients = [np.asarray(gradient, float) for gradient in pull(cotangent.astype(np.float32))]
    # The signs are the gradient's, so that the slope is no small difference of large terms.
    direction = [np.sign(gradient) * random.random(gradient.shape) for gradient in gradients]
    up, down = (reference(*(x + by * d for x, d in zip(inputs, direction, strict=True))) for by in (1e-7, -1e-7))
    slope = sum((gradient * d).sum() for gradient, d in zip(gradients, direction, strict=True))
    expected = ((up - down) * cotangent).sum() / 2e-7
    return _verdict({"states": _error(states, reference(*inputs)), "gradient": _error(slope, expected)}, 1e-4)


def products() -> dict[str, Any]:
    left, right = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    errors = {it: _error(product(left, right, it), left.astype(float) @ right) for it in ("fp32", "bf16")}
    return _verdict({"fp32": errors["fp32"]}, 1e-4) | _verdict({"bf16": errors["bf16"]}, 0.02)


def kernels() -> dict[str, Any]:
    """For each: whether `auto` may choose it here, why, and what earlier trials found. It holds no trial itself."""
    return {kernel: _outlook(kernel) for kernel in TITLES}


def _outlook(kernel: Kernel) -> dict[str, Any]:
    precision, title = resolve_precision("auto"), TITLES[kernel]
    if found := obstacle(kernel, precision):
        is_wanted = jax.default_backend() != "cpu" and kernel != "cudnn"  # a CPU loses nothing without Triton
        remedy = {"remedy": f"{found.remedy}."} if found.remedy and is_wanted else {}
        return {"runs": False, "reason": f"Not using {title}: {found.cause}.", **remedy}
    if jax.default_backend() == "cpu":
        return {"runs": False, "reason": f"A CPU only interprets {title}, slowly, if you set {ASKED_BY[kernel]}."}
    if kernel == "attention" and precision != "bf16":
        return {"runs": False, "reason": f"In fp32, {title} runs only if you set {ASKED_BY[kernel]}."}
    known = verdicts.remembered(kernel)
    lines = [f"{'Used' if it.wins else 'Not used'} for {subject}: {it.reason}." for subject, it in known.items()]
    if known and not any(it.wins for it in known.values()):
        return {"runs": False, "reason": f"So far, {title} has won no trial on this device.", "trials": lines}
    return {"runs": True, "reason": f"Using {title} for each size at which it wins its trial.", "trials": lines}


def scan_speed() -> trials.Report:
    trial, found = ScanTrial(), obstacle("scan")
    if jax.default_backend() != "cpu" and not found:
        return trials.compare(trial)
    plain, arguments = trials.with_gradients(trial.form(False)), trials.arguments_of(trial, trial.examples()[0])
    jax.block_until_ready(plain(*arguments))
    report = trials.failure(found.cause if found else "a CPU can only interpret the kernel")
    report["lax_seconds"] = trials.best_seconds(lambda: jax.block_until_ready(plain(*arguments)))
    return report


def training_speed(recipe: str | None = None, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Real steps of one batch each, with the kernels that training chooses. Of several stages, it takes the last."""
    on_cpu = jax.local_devices()[0].platform == "cpu"
    recipe = recipe or ("ssm-small" if on_cpu else "ssm-base")
    brief: dict[str, Any] = {"steps": 25, "accumulation": 1, "samples.tokens": 0, "data.validation_fraction": 0}
    # The recipe's own size, without the wait for its tokenizer.
    size = describe(recipe)["settings"]["model"]["vocabulary_size"]
    brief |= {"data.tokenizer": "byte" if size >= 256 else "ascii", "model.vocabulary_size": size}
    settings, notes, reporter = recipes.load_recipe(recipe, brief | dict(changes or {})), list[str](), Reporter()
    reporter.note = notes.append  # type: ignore[method-assign,assignment]
    experiment = Experiment(settings, None, reporter)
    if on_cpu:
        measure_ceiling(experiment.model.precision)
    with closing(Rehearsal(experiment, experiment.stages[-1])) as rehearsal:
        stage = rehearsal.stage
        lines = rehearsal.take(_WARM_UP + 3)
        while len(lines) < stage.settings.steps and sum(line["seconds"] for line in lines[_WARM_UP:]) < _ENOUGH_SECONDS:
            lines += rehearsal.take(3)
    if skipped := [line["step"] for line in lines if line["skipped"]]:
        raise ArithmeticError(f"wrong results: the gradient of step {skipped[0]} is not finite")
    first, timed = lines[0], lines[_WARM_UP:]
    return {
        "recipe": recipe,
        "tokens_per_second": statistics.median(line["tokens_per_second"] for line in timed),
        "mfu": None if first["mfu"] is None else statistics.median(line["mfu"] for line in timed),
        "scan": stage.model.scan,
        "kernels": [it.kernel for it in experiment.kernels if it.used],
        "kernel_faults": [it.line for it in experiment.kernels if it.is_fault],
        "precision": stage.model.precision,
        "tokens_a_step": first["tokens"],
        "timed_steps": len(timed),
        "first_loss": first["loss"],
        "last_loss": timed[-1]["loss"],
        "peak_memory_bytes": timed[-1]["peak_memory_bytes"],
        "notes": notes,
    }


CHECKS: dict[str, Callable[[], Mapping[str, Any]]] = {
    "devices": devices,
    "scan": scan,
    "products": products,
    "kernels": kernels,
    "scan_speed": scan_speed,
    "training_speed": training_speed,
    "plain_training_speed": lambda: training_speed(changes={"scan": "lax", "attention": "plain"}),
}
