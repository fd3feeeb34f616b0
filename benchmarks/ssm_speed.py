"""The `ssm-small` step against the product ceiling and across windows, and decoding across positions.

python benchmarks/ssm_speed.py
"""

from collections.abc import Callable

import measure
import numpy as np

import ssmjax
from ssmjax import arrays


def step_against_ceiling() -> None:
    from ssmjax.hardware.devices import peak_memory_bytes

    step, stage = measure.stepper("ssm-small", None, {"data.tokenizer": "char"})
    seconds = measure.median_seconds({"step": step, "ceiling": measure.ceiling(stage.model.precision)}, rounds=25)
    # Six operations a weight and token, in the model's products alone. Muon's are time, but do not count.
    plan = arrays.flatten(stage.model.plan())
    weights = arrays.count({name: it for name, it in plan.items() if it.hidden_matrix or name == "head.weight"})
    speed, ceiling = (
        6 * weights * stage.tokens_a_step / seconds["step"],
        measure.CEILING_OPERATIONS / seconds["ceiling"],
    )
    print(
        f"step: {1000 * seconds['step']:.1f} ms, {speed / ceiling:.0%} of the ceiling of {ceiling / 1e9:.0f} GFLOP/s "
        f"in {stage.model.precision}; peak memory {(peak_memory_bytes() or 0) / 1e6:.0f} MB"
    )


def windows(tokens: int = 4096) -> None:
    lengths = (128, 256, 512, 1024, 2048)
    sizes = [{"seq_len": length, "batch_size": tokens // length, "data.tokenizer": "char"} for length in lengths]
    seconds = measure.median_seconds({str(it["seq_len"]): measure.stepper("ssm-small", None, it)[0] for it in sizes})
    print(
        "time a token, relative to window 128:", {name: round(it / seconds["128"], 2) for name, it in seconds.items()}
    )


def positions() -> None:
    import jax

    from ssmjax.inference.decoding import draw_tokens, read_prompts

    _, stage = measure.stepper("ssm-small", None, {"data.tokenizer": "char"})
    model, params, chance = stage.model, jax.device_put(stage.complete({})), np.random.default_rng(0)
    uniforms, one = chance.random((256, 1), np.float32), np.ones(1, np.float32)

    def from_position(position: int) -> Callable:
        state = read_prompts(model, params, [chance.integers(model.vocabulary_size, size=position)])
        return lambda: draw_tokens(
            model, model.vocabulary_size, params, np.ones(1, np.int32), state, uniforms, one, None
        )

    seconds = measure.median_seconds({f"{position:,}": from_position(position) for position in (100, 10_000)}, 15)
    print("decoded tokens/s at position", {name: round(256 / it) for name, it in seconds.items()})


if __name__ == "__main__":
    ssmjax.tune_process()
    print(measure.machine())
    step_against_ceiling()
    windows()
    positions()
