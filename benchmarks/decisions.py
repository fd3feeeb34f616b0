"""Fine-tunes on decisions made from a text, and times packed scoring against scoring each branch alone.

python benchmarks/decisions.py TEXT

The model is pretrained on the first 80% of the text. The decisions to tune on come from the next 10%, and those
to test on from the last 10%. Each sets a true continuation among one to four others from the same tenth.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import jax
import measure
import numpy as np

import ssmjax
from ssmjax.data.decisions import Decision
from ssmjax.inference.branches import score_decisions
from ssmjax.models.gpt import GPT
from ssmjax.models.parameters import draw
from ssmjax.models.ssm import SSM


def write_decisions(text: str, count: int, path: Path) -> Path:
    chance, starts = random.Random(0), [at for at in range(100, len(text) - 40) if text[at] == " "]
    with path.open("w") as file:
        for _ in range(count):
            places = chance.sample(starts, chance.randint(2, 5))
            answer = chance.randrange(len(places))
            # A decision's choices are of one length, or tuning would only have to learn to ignore it.
            size, end = chance.randint(8, 32), places[answer]
            row = {
                "context": text[end - chance.randint(30, 100) : end],
                "choices": [text[at : at + size] for at in places],
            }
            print(json.dumps(row | {"answer": answer}), file=file)
    return path


def tune(text: str, recipe: str, folder: Path) -> None:
    tenth = len(text) // 10
    (folder / "text.txt").write_text(text[: 8 * tenth])
    tuning = write_decisions(text[8 * tenth : 9 * tenth], 4400, folder / "tune.jsonl")
    testing = write_decisions(text[9 * tenth :], 2000, folder / "test.jsonl")
    start = ssmjax.train(recipe, data=folder / "text.txt", out=folder / "start").run
    for score in ("sum", "mean"):
        scoring = {"objective.score": score}
        tuned = ssmjax.train("decisions", data=tuning, init_from=start, out=folder / score, settings=scoring).run
        for name, run in (("before", start), ("after", tuned)):
            summary = ssmjax.decide(run, data=testing, settings=scoring)["summary"]
            print(score, name, *(f"{key} {summary[key]:.3f}" for key in ("accuracy", "log_loss", "calibration_error")))
    lines = list(ssmjax.read_metrics(tuned))
    actual, padded, tokens = (
        sum(it[key] for it in lines) for key in ("actual_branch_tokens", "padded_branch_tokens", "tokens")
    )
    print(
        f"padding: {(padded - actual) / (tokens + padded - actual):.1%} of all tokens, {1 - actual / padded:.1%} of "
        f"padded_branch_tokens; {sum('compile_seconds' in it for it in lines)} compiled shapes",
        flush=True,
    )


def race(model: ssmjax.LanguageModel, context: int = 800, branch: int = 24) -> None:
    params, tokens = jax.device_put(draw(model.plan(), 0)), np.random.default_rng(0).integers(256, size=(8, 5, context))
    decisions = [Decision(row[0], list(row[1:, :branch]), None) for row in tokens]

    @jax.jit
    def alone(params: dict, text: jax.Array) -> jax.Array:
        features = model.features(params, text[None, :-1], model.initial_state(1))[0]
        return -ssmjax.cross_entropy(model.logits(params, features[0, -branch:]), text[-branch:]).sum()

    contenders = {
        "packed": lambda: score_decisions(model, params, decisions, ssmjax.Reporter()),
        "alone": lambda: [[alone(params, np.append(it.context, one)) for one in it.branches] for it in decisions],
    }
    np.testing.assert_allclose(contenders["packed"](), contenders["alone"](), rtol=1e-4)
    seconds = measure.median_seconds(contenders, calls=1)
    print(f"{type(model).__name__}: packed scoring is {seconds['alone'] / seconds['packed']:.1f}x as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--recipe", default="ssm-small", help="to pretrain with")
    options = parser.parse_args()
    ssmjax.tune_process()
    race(SSM(vocabulary_size=256, ngrams=4))
    race(GPT(vocabulary_size=256, context=1024))
    with tempfile.TemporaryDirectory() as folder:
        tune(options.text.read_text(), options.recipe, Path(folder))
    print(measure.machine())


if __name__ == "__main__":
    main()
