"""How the operations run when their caller does not say.

A model sets this around its mixers, so that one which knows nothing of the run still gets its precision and kernels.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

Form = Literal["step", "chunked", "kernel"]


class Defaults(NamedTuple):
    precision: Literal["fp32", "bf16"] = "fp32"
    scan: Literal["lax", "kernel"] = "lax"  # for `vector_recurrence`
    form: Form = "chunked"  # for `matrix_recurrence`
    fused_attention: tuple[str, ...] = ()  # for `attend`, best first
    notice: Callable[[Any], None] = lambda call: None  # is told of each call that a kernel could serve


defaults = jax.make_user_context(Defaults())  # `jit` traces again when it changes


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
