"""Times other libraries' matrix recurrences on the first example of our own trial, forward and backward.

Each takes the trial and returns its outputs and its seconds, or raises. Both libraries have fla's layout.
"""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssmjax.ops import trials
from ssmjax.ops.kernel_trials import MatrixTrial

_JLA = {"mamba2": "simple_gla", "deltanet": "gated_deltanet", "kda": "kda", "deltaproduct": "gated_deltaproduct"}
_FLA = {"mamba2": "simple_gla", "deltanet": "gated_delta_rule", "kda": "kda", "deltaproduct": "gated_delta_product"}


def arguments(trial: MatrixTrial) -> dict[str, np.ndarray]:
    """Every head has keys of its own, a token's writes follow each other in time, and `beta` is given apart."""
    call = trial.call
    (query, key, value, log_decay, erase), state = trial.examples()[0].varied
    query, key = (it.repeat(call.heads // call.groups, axis=2) for it in (query, key))
    written = {"k": key, "v": value}
    if erase is not None:
        wide_key = key.astype(np.float32)
        beta = (erase * wide_key).sum(-1) / (wide_key * wide_key).sum(-1)
        written |= {"v": (value / beta[..., None]).astype(value.dtype), "beta": beta}
    in_turn = {name: it.swapaxes(2, 3).reshape(len(it), -1, call.heads, *it.shape[4:]) for name, it in written.items()}
    return {"q": query, **in_turn, "g": log_decay if call.by_channel else log_decay[..., 0], "initial_state": state}


def jla(mixer: str, trial: MatrixTrial) -> tuple[Any, float]:
    from jla.ops import linear_attention

    def run(given: dict[str, Any]) -> Any:
        return linear_attention(_JLA[mixer], **given, scale=1.0, output_final_state=True)

    example = jax.device_put(trials.Example((arguments(trial),)))
    cotangents = jax.tree.map(jnp.ones_like, jax.eval_shape(run, *example.varied))
    both = trials.with_gradients(run)
    (outputs, _), _ = jax.block_until_ready(both(cotangents, example))
    return outputs, trials.best_seconds(lambda: jax.block_until_ready(both(cotangents, example)))


def fla(mixer: str, trial: MatrixTrial) -> tuple[Any, float]:
    import torch

    def tensor(x: np.ndarray) -> Any:
        dtype = torch.float32 if x.dtype == np.float32 else torch.bfloat16
        return torch.tensor(np.ascontiguousarray(x, np.float32), dtype=dtype, device="cuda", requires_grad=True)

    run = getattr(importlib.import_module(f"fla.ops.{_FLA[mixer]}"), f"chunk_{_FLA[mixer]}")
    given = {name: tensor(it) for name, it in arguments(trial).items()}
    options = {"num_householder": trial.call.writes} if mixer == "deltaproduct" else {}
    options |= {"scale": 1.0, "output_final_state": True}
    first = run(**given, **options)
    cotangents = [torch.ones_like(it) for it in first]

    def both() -> None:
        torch.autograd.grad(run(**given, **options), list(given.values()), cotangents)
        torch.cuda.synchronize()

    both()  # it tunes itself on the first call
    return first[0].detach().float().cpu().numpy(), trials.best_seconds(both)
