"""Compiles a recipe's step for an NVIDIA card with XLA's real compiler, on a machine that has no card.

    pip install ".[cuda]"
    python benchmarks/compile_for_gpu.py --card a100 --recipe ssm-base [--devices 4] [--memory 8GB] [--json]

The figures are the compiler's counts, for one batch with its optimizer step and on each device. They are not times.
"""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import gpu_programs
import jax
import numpy as np
from jax.experimental import topologies

import ssmjax
from ssmjax.hardware import peaks
from ssmjax.hardware.memory import memory_needed
from ssmjax.ops import verdicts
from ssmjax.settings import recipes
from ssmjax.training.experiment import Experiment
from ssmjax.training.fitting import fit, stage_budget
from ssmjax.training.stage import Stage


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    cores: int
    threads: int  # in each core
    shared_kib: int  # in each core
    cache_mib: int
    memory: float
    bandwidth: float


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 2048, 164, 40, 42.3e9, 1555e9),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 228, 50, 85.0e9, 3352e9),
    "t4": Card("Tesla T4", (7, 5), 40, 1024, 64, 4, 15.8e9, 320e9),
}


def description(card: Card) -> str:
    """As XLA's GpuTargetConfigProto."""
    (major, minor), shared = card.capability, 1024 * card.shared_kib
    limits = {"core_count": card.cores, "fpus_per_core": 128 if major == 9 else 64, "clock_rate_ghz": 1.5}
    limits |= {"threads_per_core_limit": card.threads, "threads_per_block_limit": 1024, "threads_per_warp": 32}
    limits |= {"block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 2**16 - 1, "block_dim_limit_z": 2**16 - 1}
    limits |= {"registers_per_core_limit": 2**16, "registers_per_block_limit": 2**16}
    limits |= {"shared_memory_per_core": shared, "shared_memory_per_block": 48 * 1024}
    limits |= {"shared_memory_per_block_optin": shared - 1024 * (major >= 8), "l2_cache_size": card.cache_mib * 2**20}
    limits |= {"device_memory_size": int(card.memory), "memory_bandwidth": int(card.bandwidth)}
    fields = " ".join(f"{name}: {value}" for name, value in limits.items())
    return (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} minor: {minor} }} }} "
        f'platform_name: "CUDA" device_description_str: "{card.name}" '
        "dnn_version_info { major: 9 minor: 29 } runtime_version { major: 12 minor: 9 }"
    )


def _assumed(trials: list[Any], announce: Any) -> list[verdicts.Verdict]:
    """No trial can run here. Our kernels count as having passed, and cuDNN, which needs a card to compile, not."""
    return [verdicts.Verdict(wins=it.kernel != "cudnn", matches=True, reason="assumed") for it in trials]


@contextlib.contextmanager
def pretending(card: Card, count: int = 1) -> Iterator[list[Any]]:
    """ssmjax sees `count` of these cards, and so makes the choices that it would make on them."""
    jax.devices()  # loads the plugin
    devices = topologies.get_topology_desc(platform="cuda", target_config=description(card), topology=f"1x1x{count}")
    first = SimpleNamespace(
        platform="gpu",
        device_kind=card.name,
        compute_capability="{}.{}".format(*card.capability),
        memory_stats=lambda: {"bytes_limit": int(0.75 * card.memory)},  # what JAX takes by default
    )
    seen = {"devices": devices.devices, "local_devices": [first], "device_count": count, "default_backend": "gpu"}
    verdict = mock.patch.object(verdicts, "verdicts", _assumed)
    answers = mock.patch.multiple(jax, **{name: mock.Mock(return_value=it) for name, it in seen.items()})
    with answers, verdict:
        yield devices.devices
    jax.clear_caches()  # what was traced for this card must not serve another


def plan(recipe: str, changes: dict[str, Any]) -> tuple[Experiment, Any]:
    """The recipe at its tokenizer's size, with weights that take no memory. Nothing is downloaded."""
    settings = recipes.load_recipe(recipe, changes)
    kind, _, size = settings.data.tokenizer.partition(":")
    sizes = {"model.vocabulary_size": int(size)} if kind == "bpe" and "vocabulary_size" not in settings.model else {}
    plain = {"data.tokenizer": "ascii" if kind == "ascii" else "byte", "accumulation": 1}
    experiment = Experiment(recipes.change(settings, sizes | plain), None, ssmjax.Reporter())
    if faults := [it.line for it in experiment.kernels if it.is_fault]:  # the counts would be the plain form's
        raise ssmjax.UserError(" ".join(faults))
    zeros = jax.tree.map(
        lambda it: np.broadcast_to(np.float32(0), it.shape),
        {part: it for stage in experiment.stages for part, it in stage.plan.items()},
        is_leaf=lambda it: hasattr(it, "shape"),
    )
    return experiment, zeros


def measure(stage: Stage, weights: Any, memory: str | None) -> dict[str, Any]:
    stage, compiled = fit(stage, weights, stage_budget(stage, memory))
    cost, peak = gpu_programs.count(compiled.as_text()), peaks.peak_operations(stage.model.precision)
    operations = peaks.model_operations(stage.trace(weights)) / stage.placement.device_count
    return {
        "stage": stage.settings.name,
        "tokens": stage.settings.batch_size * stage.settings.seq_len,
        "micro_batch": stage.micro_batch,
        **{name: getattr(stage.model, name) for name in ("precision", "scan", "rematerialize")},
        "matrix": "kernel" if getattr(stage.model, "matrix_kernel", False) else "plain",
        "attention": next(iter(getattr(stage.model, "fused_attention", ())), "plain"),
        "memory_bytes": sum(memory_needed(compiled)),
        "launches": cost.launches.total(),
        "bytes_moved": cost.moved.total(),
        "loops_counted_once": cost.loops_counted_once,
        "product_floor_seconds": operations / peak,
        "largest_movers": [
            {"name": name, "bytes": moved, "launches": cost.launches[name]}
            for name, moved in cost.moved.most_common(12)
        ],
    }


def show(report: dict[str, Any]) -> None:
    print(
        "{recipe}, stage {stage}, on {devices} x {card}: {tokens:,} tokens, {micro_batch} rows at a time, in "
        "{precision}; scan {scan}, matrix {matrix}, attention {attention}, rematerialize {rematerialize}".format(
            **report
        )
    )
    print(f"  {report['memory_bytes'] / 1e9:.2f} GB of memory, {report['launches']:,} launches, ", end="")
    print(f"{report['bytes_moved'] / 1e9:.1f} GB moved; the products' floor is ", end="")
    print(f"{1000 * report['product_floor_seconds']:.1f} ms at the maker's peak")
    if loops := report["loops_counted_once"]:
        print(f"  The data decides how often {loops} loops turn. Each counts once, so launches and bytes are too low.")
    for it in report["largest_movers"]:
        print(f"  {it['bytes'] / 1e9:8.2f} GB {it['launches']:7,}  {it['name']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", choices=CARDS, required=True)
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--stage", help="by default, the last")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--memory", help="fit the batch as if each card had this much, such as 8GB")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        with pretending(CARDS[options.card], options.devices):
            experiment, weights = plan(options.recipe, dict(it.partition("=")[::2] for it in options.set))
            stages = {it.settings.name: it for it in experiment.stages}
            if options.stage not in (None, *stages):
                parser.error(f"--stage must be one of {', '.join(stages)}.")
            report = measure(stages.get(options.stage, experiment.stages[-1]), weights, options.memory)
    except ssmjax.UserError as error:
        parser.error(str(error))
    report = {"recipe": options.recipe, "card": options.card, "devices": options.devices} | report
    print(json.dumps(report)) if options.json else show(report)


if __name__ == "__main__":
    main()
