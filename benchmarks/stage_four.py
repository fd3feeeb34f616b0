"""The notebook's stage 4 (width 512, rank 64, batch 32 x 128) beside a literal port and the product ceiling.

python benchmarks/stage_four.py
"""

from collections.abc import Callable
from typing import Any

import measure

import ssmjax

ssmjax.tune_process()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import optax  # noqa: E402

from ssmjax.hardware.devices import has_native_bf16  # noqa: E402
from ssmjax.hardware.peaks import CEILING_OPERATIONS, ceiling  # noqa: E402
from ssmjax.models.dlm.foresight import Memory  # noqa: E402
from ssmjax.ops.losses import cross_entropy  # noqa: E402

# The products that the equations call for, at each of 32 x 126 positions. Forward: three of the latent
# part's low-rank pairs and its valve, three square matrices, the read-out pair and the probe. Backward: three
# square products, and the read-out pair and the probe again.
PAIR, SQUARE, PROBE = 2 * 512 * 64, 512 * 512, 512 * 128
OPERATIONS = 2 * 32 * 126 * (5 * PAIR + 512 + 6 * SQUARE + 2 * PROBE)


def literal_port(params: dict, tokens: jax.Array) -> Callable[[], Any]:
    """One scan around the whole of the notebook's loop body."""

    def loss(adapter: dict, frozen: dict, tokens: jax.Array) -> jax.Array:
        model = ssmjax.DLM(vocabulary_size=128, width=512)
        base, latent, table = frozen["base"], frozen["latent"], model.embed(frozen["manifold"]["embeddings"])

        def position(carry: tuple, three: tuple) -> tuple[tuple, jax.Array]:
            one_back, two_back, top = carry
            state = model.base_cell(one_back, *model.base_inputs(base, table[three[0]]))
            target = model.base_cell(state, *model.base_inputs(base, table[three[1]]))
            top = model.latent_states(latent, state[None], Memory(one_back, two_back, top))[0]
            adapted = model.adapt(adapter, model.predict(latent, top))
            guess = cross_entropy(model.probes(base, adapted)[0], three[2]).mean()
            return (state, one_back, top), guess + 5 * jnp.mean((adapted - target) ** 2)

        zero = jnp.zeros((tokens.shape[1], 512))
        return jax.lax.scan(position, (zero, zero, zero), (tokens[:-2], tokens[1:-1], tokens[2:]))[1].mean()

    adam, params = optax.adam(3e-4), jax.device_put(params)
    state = (params["adapter"], adam.init(params["adapter"]))

    @jax.jit
    def update(adapter: dict, moments: Any, frozen: dict, tokens: jax.Array) -> tuple:
        value, gradients = jax.value_and_grad(loss)(adapter, frozen, tokens)
        updates, moments = adam.update(gradients, moments)
        return (optax.apply_updates(adapter, updates), moments), value

    def step() -> jax.Array:
        nonlocal state
        state, value = update(*state, params, tokens)
        return value

    return step


def main() -> None:
    precisions = ["fp32", "bf16"] if has_native_bf16() else ["fp32"]
    contenders = {}
    for precision in precisions:
        contenders[precision], stage = measure.stepper("dlm-notebook", "adapter", {"precision": precision})
        contenders[f"ceiling {precision}"] = ceiling(precision)
    contenders["literal"] = literal_port(stage.complete({}), stage.inputs(1).batch["tokens"][0].T)
    ours, theirs = float(contenders["fp32"]()), float(contenders["literal"]())
    if abs(ours - theirs) > 1e-4 * theirs:
        raise SystemExit(f"The two forms disagree: {ours} against {theirs}.")

    seconds = measure.median_seconds(contenders)
    print(measure.machine())
    print(f"literal port, fp32: {1000 * seconds['literal']:.0f} ms a step")
    for precision in precisions:
        speed = CEILING_OPERATIONS / seconds[f"ceiling {precision}"]
        print(
            f"ssmjax, {precision}: {1000 * seconds[precision]:.0f} ms a step, "
            f"{seconds['literal'] / seconds[precision]:.2f}x the literal port, "
            f"{OPERATIONS / seconds[precision] / speed:.0%} of the ceiling of {speed / 1e9:.0f} GFLOP/s"
        )


if __name__ == "__main__":
    main()
