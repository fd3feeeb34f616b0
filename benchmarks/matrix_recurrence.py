"""The matrix recurrence alone, with its gradient, against jax-linear-attention's chunked form in float32.

The peer pins its own JAX and needs Python 3.12, so give it an environment of its own:

    pip install . jax-linear-attention
    python benchmarks/matrix_recurrence.py [mamba2] [deltanet] [kda]
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import measure
import numpy as np

import ssmjax

HEADS = 4
HEAD_SIZE = 64
SHAPES = ((8, 256), (1, 2048))
CHUNKS = (32, 64)
TURNS = 7
SETTLING_SECONDS = 0.12
RECURRENCES = ("mamba2", "deltanet", "kda")


def example(recurrence: str, batch: int, time: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Query, key, value, log decay and, where it erases, beta. Then a gradient for the outputs."""
    chance = np.random.default_rng(0)
    query, key, value, cotangent = chance.standard_normal((4, batch, time, HEADS, HEAD_SIZE), np.float32)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    log_decay = -np.exp(chance.standard_normal(key.shape if recurrence == "kda" else key.shape[:3], np.float32) - 3)
    beta = [] if recurrence == "mamba2" else [chance.random(key.shape[:3], np.float32)]
    return [query, key, value, log_decay, *beta], cotangent


def ours(chunk: int, query: Any, key: Any, value: Any, log_decay: Any, beta: Any = None) -> Any:
    if beta is None:
        return ssmjax.matrix_recurrence(query, key, value, log_decay, chunk=chunk)[0]
    beta = beta[..., None]
    return ssmjax.matrix_recurrence(query, key, beta * value, log_decay, beta * key, chunk=chunk)[0]


def peer(recurrence: str, chunk: int, *inputs: Any) -> Any:
    from jla.ops import chunked

    operation = {"mamba2": chunked.simple_gla, "deltanet": chunked.gated_delta_rule, "kda": chunked.kda}[recurrence]
    return operation(*inputs, scale=1.0, chunk_size=chunk)[0]


def with_gradient(operation: Callable, inputs: list[np.ndarray], cotangent: np.ndarray) -> Callable[[], Any]:
    """A call that gives the outputs too, as training needs them. XLA would otherwise drop part of the forward pass."""
    import jax

    def both(inputs: list[jax.Array], cotangent: jax.Array) -> tuple[jax.Array, ...]:
        outputs, pull = jax.vjp(operation, *inputs)
        return outputs, *pull(cotangent)

    return functools.partial(jax.jit(both), *jax.device_put((inputs, cotangent)))


def race(recurrence: str, batch: int, time: int) -> None:
    given = example(recurrence, batch, time)
    operations: dict[str, Callable] = {"ssmjax": ours, "jax-linear-attention": functools.partial(peer, recurrence)}
    contenders = {
        f"{name} {chunk}": with_gradient(functools.partial(operation, chunk), *given)
        for name, operation in operations.items()
        for chunk in CHUNKS
    }
    expected, *others = (contender() for contender in contenders.values())
    difference = max(
        np.abs(found - wanted).max() / np.abs(wanted).max()
        for results in others
        for found, wanted in zip(results, expected, strict=True)
    )
    if not difference < 1e-4:
        raise SystemExit(f"The outputs or gradients of {recurrence} differ by {difference:.0e} of their largest value.")
    seconds = measure.median_seconds(contenders, TURNS, 1, SETTLING_SECONDS)
    best = {name: min(seconds[f"{name} {chunk}"] for chunk in CHUNKS) for name in operations}
    print(f"{recurrence}, {batch} x {time:,}: results agree to {difference:.0e}")
    for name in operations:
        times = ", ".join(f"{1000 * seconds[f'{name} {chunk}']:.1f} ms at chunk {chunk}" for chunk in CHUNKS)
        print(f"  {name}: {times}; {best[name] / best['ssmjax']:.2f} times our time")


if __name__ == "__main__":
    ssmjax.tune_process()
    print(measure.machine())
    for recurrence in sys.argv[1:] or RECURRENCES:
        for shape in SHAPES:
            race(recurrence, *shape)
