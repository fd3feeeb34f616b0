"""A run's state, decoding time and loss as a text grows, for a model that has no limit on its context.

    python benchmarks/constant_memory.py RUN TEXT [--lengths 1000 32000]

The text is read once. Decoding then goes on from each length in turn. The loss is that of the 500 tokens before
each length, beside the loss of the same tokens when only the 500 before those were read.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from measure import machine, median_seconds

import ssmjax
from ssmjax.arrays import State
from ssmjax.inference import decoding

PIECE = 500
DRAWN = 16


def read(
    trained: ssmjax.TrainedModel, tokens: np.ndarray, start: int, state: State, earlier: int
) -> tuple[float, State]:
    piece = tokens[start : start + PIECE + 1].tolist()
    known = trained.tokenizer.vocabulary_size
    scores, state = decoding.prefill_and_score(trained.model, known, trained.language_params, piece, state, earlier)
    return -float(scores.log_probability.mean()), state


def draw(trained: ssmjax.TrainedModel, state: State) -> jax.Array:
    token, uniforms, greedy = np.zeros(1, np.int32), np.full((DRAWN, 1), 0.5, np.float32), np.zeros(1, np.float32)
    arguments = token, jax.tree.map(jnp.copy, state), uniforms, DRAWN, greedy, None, None
    return decoding.draw_tokens(trained.model, trained.tokenizer.vocabulary_size, trained.language_params, *arguments)[
        0
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("text", type=Path)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1000, 32000], help="multiples of 500")
    options = parser.parse_args()
    ssmjax.tune_process()
    trained = ssmjax.load(options.run)
    tokens = trained.tokenizer.encode(options.text.read_text(encoding="utf-8"))
    if len(tokens) <= max(options.lengths):
        parser.error(f"The text has only {len(tokens):,} tokens.")

    state, states, losses = None, {}, {}
    for start in range(0, max(options.lengths), PIECE):
        if (length := start + PIECE) not in options.lengths:
            state = decoding.prefill(trained.model, trained.language_params, [tokens[start:length]], state, start)
            continue
        loss, state = read(trained, tokens, start, state, start)
        states[length] = jax.tree.map(jnp.copy, state)
        fresh = decoding.prefill(trained.model, trained.language_params, [tokens[start - PIECE : start]])
        losses[length] = loss, read(trained, tokens, start, fresh, PIECE)[0]
    seconds = median_seconds({str(n): functools.partial(draw, trained, it) for n, it in states.items()}, calls=1)

    print(machine())
    for length, held in states.items():
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(held))
        print(
            f"{length:7,} tokens: {size:,} bytes, {1000 * seconds[str(length)] / DRAWN:.1f} ms a token, "
            "loss {:.3f}, and {:.3f} from a fresh state".format(*losses[length])
        )


if __name__ == "__main__":
    main()
