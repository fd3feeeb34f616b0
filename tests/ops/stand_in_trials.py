"""Trials whose kernel is faulty in one way. A child process imports them from here."""

import ctypes
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax.ops.trials import Example, Trial


def slowly(x):
    return x + 0 * jax.lax.fori_loop(0, 200_000, lambda _, y: jnp.cos(y), jax.lax.stop_gradient(x.sum()))


@dataclass(frozen=True)
class StandIn(Trial):
    fault: str = "none"
    diary: str = os.devnull  # it gets the id of each process that runs the kernel, and how that takes memory

    kernel = "scan"
    tolerance = 1e-3

    def subject(self):
        return self.fault

    def examples(self):
        return [Example((np.ones(length, np.float32),)) for length in (4, 5)]

    def form(self, fused):
        return self._kernel if fused else (lambda x: 2 * x) if self.fault == "slow" else lambda x: 2 * slowly(x)

    def _kernel(self, x):
        with Path(self.diary).open("a") as diary:
            print(os.getpid(), os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"), file=diary)
        match self.fault:
            case "gradient":
                return x + jax.lax.stop_gradient(x)
            case "odd length":
                return x * (2 if len(x) == 4 else jnp.nan)
            case "slow":
                return 2 * slowly(x)
            case "error":
                raise NotImplementedError("no such\ninstruction")
            case "full card":
                raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            case "crash":
                ctypes.string_at(0)
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(600)
            case "interrupted":
                raise KeyboardInterrupt
        return 2 * x
