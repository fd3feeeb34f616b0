import dataclasses
import math

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError, arrays
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.inference.sampling import Decoder, Row, Sampling, complete
from ssmjax.models.gpt import GPT
from ssmjax.models.parameters import draw
from tests.support import SMALL_GPT, assert_same_run, flags, random_params

SMALL = GPT(vocabulary_size=256, depth=2, width=12, heads=3, context=10)
TOKENS = np.random.default_rng(0).integers(256, size=(2, 10)).astype(np.int32)


def reference(model, params, tokens):
    """One row in float64, a position and a head at a time."""
    params = jax.tree.map(lambda x: np.asarray(x, np.float64), params)
    activation = {
        "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
        "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        "relu": lambda x: np.maximum(x, 0),
    }[model.activation]

    def norm(weights, x):
        scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return scaled * weights["gain"] + weights.get("bias", 0)

    def linear(weights, x):
        return x @ weights["weight"] + weights.get("bias", 0)

    def attention(block, x):
        query, key, value = linear(block["qkv"], x).reshape(len(x), 3, model.heads, -1).swapaxes(0, 1)
        found = np.zeros_like(query)
        for time, head in np.ndindex(len(x), model.heads):
            shares = np.exp(key[: time + 1, head] @ query[time, head] / query.shape[-1] ** 0.5)
            found[time, head] = shares @ value[: time + 1, head] / shares.sum()
        return linear(block["attention_output"], found.reshape(x.shape))

    def mlp(block, x):
        return linear(block["down"], activation(linear(block["up"], x)))

    x = params["embedding"]["tokens"][tokens] + params["embedding"]["positions"][: len(tokens)]
    for block in (params[f"block_{n}"] for n in range(model.depth)):
        for layer, weights in ((attention, block["attention_norm"]), (mlp, block["mlp_norm"])):
            x = x + layer(block, norm(weights, x)) if model.norm == "pre" else norm(weights, x + layer(block, x))
    return linear({"weight": params["embedding"]["tokens"].T, **params["head"]}, norm(params["head"]["norm"], x))


@pytest.mark.thorough
@pytest.mark.numerical
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-5),
        ({"norm": "post", "activation": "relu", "linear_bias": True, "head_bias": True, "rematerialize": True}, 1e-5),
        ({"activation": "gelu_tanh", "norm_bias": True, "tied": False, "mlp_width": 7}, 1e-5),
        ({"precision": "bf16"}, 3e-2),
    ],
)
def test_logits_match_a_float64_reference(options, tolerance):
    model = dataclasses.replace(SMALL, **options)
    params = random_params(model)
    logits = jax.jit(lambda params: model(params, TOKENS)[0])(params)
    np.testing.assert_allclose(logits, [reference(model, params, row) for row in TOKENS], atol=tolerance)


def test_residual_projections_start_smaller():
    weights = arrays.flatten(draw(GPT(vocabulary_size=256, depth=8, tied=False).plan(), 0))
    for name, x in weights.items():
        expected = 0 if "gain" in name else 0.005 if "down" in name or "attention_output" in name else 0.02
        assert x.std() == pytest.approx(expected, rel=0.03), name


@pytest.mark.parametrize(
    ("recipe", "count"), [("gpt-tiny", 359_040), ("gpt-tinystories", 162_417_408), ("gpt2-small-wsd", 136_128_000)]
)
def test_recipes_are_counted_without_weights_or_downloads(recipe, count, monkeypatch):
    monkeypatch.setattr("numpy.random.default_rng", None)
    monkeypatch.setattr("ssmjax.data.tokenizers.download_definition", None)
    assert ssmjax.describe(recipe)["parameters"] == count


@pytest.mark.numerical
def test_text_goes_on_past_the_context_from_its_later_half():
    params, byte = jax.device_put(random_params(SMALL)), named_tokenizer("byte")
    prompts, expected = ["abc", "a prompt that is longer than the context"], []
    for prompt in prompts:
        window, drawn = list(prompt.encode())[-10:], []
        for _ in range(30):
            window = window[-5:] if len(window) > 10 else window
            drawn.append(reference(SMALL, params, window)[-1].argmax())
            window.append(drawn[-1])
        expected.append(byte.decode(drawn))
    assert complete(SMALL, params, byte, prompts, Sampling(max_tokens=30, temperature=0)) == expected


@pytest.mark.slow
def test_a_rows_text_does_not_depend_on_who_joins_leaves_or_filters_beside_it():
    params, byte = jax.device_put(random_params(SMALL)), named_tokenizer("byte")

    def rows():
        samplings = [Sampling(max_tokens=30, top_k=top_k) for top_k in (None, 5, None, None)]
        return [Row(byte, "abcdefg"[: 2 * n], it, np.random.default_rng(n)) for n, it in enumerate(samplings)]

    def texts(rows, choose):
        decoder, found = Decoder(SMALL, byte, (1, 4)), dict.fromkeys(rows, "")
        while going := [row for row in rows if not row.text.finished]:
            chosen = choose(going)
            for row, tokens in zip(chosen, decoder.advance(params, chosen, 3), strict=True):
                found[row] += row.text.push(tokens)
        return list(found.values())

    chance = np.random.default_rng(0)
    mixed = texts(rows(), lambda going: [row for row in going if chance.random() < 0.6] or going)
    assert mixed == texts(rows(), lambda going: going[:1])


def test_a_full_cache_is_never_quietly_wrong():
    params = random_params(SMALL)
    with pytest.raises(UserError, match="at most 10 tokens, not 11"):
        SMALL(params, np.zeros((1, 11), np.int32))
    assert np.isnan(jax.jit(lambda: SMALL(params, TOKENS[:, :1], SMALL(params, TOKENS)[1])[0])()).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"seq_len": 17}, "at most 16 tokens"), ({"order": "stream", "carry_state": True}, "cannot carry")],
)
def test_what_a_limited_context_cannot_do_is_refused(cli, corpus, tmp_path, settings, message):
    arguments = ("--data", corpus, "--out", tmp_path / "run", *flags(SMALL_GPT | settings))
    assert message in cli("train", "gpt-tiny", *arguments, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_it_learns_and_resumes_exactly_with_dropout_and_a_pattern_of_frozen_parts(corpus, tmp_path):
    settings = SMALL_GPT | {"schedule": "constant", "optimizer.learning_rate": 0.1, "freeze": "block_*", "steps": 30}
    whole = ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "whole", settings=settings)
    assert whole.stages["pretrain"]["scores"]["loss"]["value"] < 2.5
    ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "split", settings=settings | {"steps": 11})
    ssmjax.resume(tmp_path / "split", settings={"steps": 30})
    assert_same_run(whole.run, tmp_path / "split")
    trained = ssmjax.load(whole.run)
    assert arrays.digest(trained.params["block_0"]) == arrays.digest(draw(trained.model.plan(), 42)["block_0"])
