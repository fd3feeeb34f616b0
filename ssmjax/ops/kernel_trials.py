"""Each kernel's trial. The first example is what training mostly gives it, and the second ends within a block."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax.ops.attention import Span, attend
from ssmjax.ops.matrix.recurrence import MatrixCall, matrix_recurrence
from ssmjax.ops.obstacles import Kernel
from ssmjax.ops.products import activation_type
from ssmjax.ops.recurrences import find_recurrence
from ssmjax.ops.scans import find_scan
from ssmjax.ops.segments import Segments
from ssmjax.ops.trials import Example, Trial

_TOLERANCES = {"fp32": 1e-3, "bf16": 0.04}  # in bf16, both sides round


@dataclass(frozen=True)
class ScanTrial(Trial):
    recurrence: str = "exclusive"  # by name, so that another process can find a user's cell
    width: int = 512
    rows: int = 32
    length: int = 128

    @property
    def kernel(self) -> Kernel:
        return "scan"

    @property
    def tolerance(self) -> float:
        return _TOLERANCES["fp32"]

    def subject(self) -> str:
        # A cell is known by its arithmetic, so that an edited one is tried again.
        cell, row = find_recurrence(self.recurrence).cell, np.zeros(self.width, np.float32)
        arithmetic = jax.jit(cell).lower(row, row, row).as_text()
        return f"cell {hashlib.sha256(arithmetic.encode()).hexdigest()[:12]} width {self.width}"

    def form(self, fused: bool) -> Callable:
        recurrence = find_recurrence(self.recurrence)
        return find_scan("kernel", recurrence.cell) if fused else recurrence

    def examples(self) -> list[Example]:
        return [self._example(self.rows, self.length), self._example(self.rows + 3, self.length + 3)]

    def _example(self, rows: int, length: int) -> Example:
        chance, shape = np.random.default_rng(0), (length, rows, self.width)
        initial = chance.standard_normal(shape[1:], np.float32)
        decay = chance.uniform(0.5, 1, shape).astype(np.float32)
        drive = chance.standard_normal(shape, np.float32)
        keep = (chance.random((length, rows, 1)) > 0.05).astype(np.float32)
        return Example((initial, decay, drive), (keep,))


@dataclass(frozen=True)
class AttentionTrial(Trial):
    name: str = "kernel"  # in `FUSED`
    size: int = 64
    group: int = 1  # the query heads that share a head of keys
    length: int = 1024

    @property
    def kernel(self) -> Kernel:
        return "cudnn" if self.name == "cudnn" else "attention"

    @property
    def tolerance(self) -> float:
        return _TOLERANCES["bf16"]

    def subject(self) -> str:
        return f"{self.name} attention {self.group} x {self.size}"

    def form(self, fused: bool) -> Callable:
        return functools.partial(attend, precision="bf16", causal=True, fused=[self.name] if fused else [])

    def examples(self) -> list[Example]:
        window = self.length if self.name == "cudnn" else self.length // 10  # cuDNN takes no mask but the causal one
        return [self._example(self.length, self.length), self._example(self.length // 4 + 3, window)]

    def _example(self, length: int, window: int) -> Example:
        chance, last = np.random.default_rng(0), jnp.tile(jnp.arange(length), (2, 1))
        heads = (chance.normal(size=(2, 4 * it, length, self.size)).astype(jnp.bfloat16) for it in (self.group, 1, 1))
        return Example(tuple(heads), ([Span(jnp.maximum(0, last + 1 - window), last)],))


@dataclass(frozen=True)
class MatrixTrial(Trial):
    call: MatrixCall
    precision: Literal["fp32", "bf16"]
    rows: int = 4
    length: int = 512  # the plain form of KDA takes over 1 GB at twice this, which an 8 GB card may not have to spare

    def __post_init__(self) -> None:
        object.__setattr__(self, "call", MatrixCall(*self.call))  # JSON makes a list of it

    @property
    def kernel(self) -> Kernel:
        return "matrix"

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.precision]

    def subject(self) -> str:
        call = self.call
        words = [f"matrix {call.heads} heads in {call.groups} of {call.key_size} x {call.value_size}"]
        words += [f"writes {call.writes}", "by channel" * call.by_channel, "erasing" * call.erases]
        return " ".join(filter(None, [*words, f"chunk {call.chunk}" if call.chunk else "", self.precision]))

    def form(self, fused: bool) -> Callable:
        def run(inputs: tuple, state: Any, resets: Any) -> Any:
            segments = Segments(inputs[0].shape[:2], resets=resets)
            options: dict[str, Any] = {"chunk": self.call.chunk, "form": "kernel" if fused else "chunked"}
            return matrix_recurrence(*inputs, state=state, segments=segments, precision=self.precision, **options)

        return run

    def examples(self) -> list[Example]:
        resets = np.zeros((2, self.length // 4 + 3), bool)
        resets[0, 3] = resets[1, self.length // 8] = resets[1, self.length // 8 + 1] = True
        return [self._example(self.rows, self.length, None), self._example(*resets.shape, resets)]

    def _example(self, rows: int, length: int, resets: np.ndarray | None) -> Example:
        call, chance = self.call, np.random.default_rng(0)

        def unit(*shape: int) -> np.ndarray:
            x = chance.standard_normal((rows, length, *shape, call.key_size), np.float32)
            return x / np.linalg.norm(x, axis=-1, keepdims=True)

        query, key = unit(call.groups), unit(call.groups, call.writes)
        value = chance.standard_normal((rows, length, call.heads, call.writes, call.value_size), np.float32)
        strength = chance.uniform(0.1, 1, (*value.shape[:-1], 1))
        erase = strength * key.repeat(call.heads // call.groups, axis=2) if call.erases else None
        # Some heads remember for many chunks, so that the state which passes between them counts.
        rates = np.geomspace(1e-3, 1, call.heads)[:, None]
        log_decay = -rates * chance.random((rows, length, call.heads, call.key_size if call.by_channel else 1))
        state = chance.standard_normal((rows, call.heads, call.key_size, call.value_size), np.float32)
        dtype = activation_type(self.precision)
        query, key, value, erase = jax.tree.map(lambda it: it.astype(dtype), (query, key, value, erase))
        return Example(((query, key, value, log_decay.astype(np.float32), erase), state), (resets,))
