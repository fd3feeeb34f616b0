"""The `stack` model, and attention's settings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError
from ssmjax.models.gpt import GPT, is_plain_gpt
from ssmjax.models.modern import Modern
from ssmjax.models.parameters import draw
from tests.support import SMALL_GPT, assert_same_run, random_params

LLAMA_3 = {"rope_base": 500.0, "rope_factor": 8.0, "rope_original_context": 64}


def small(options=None, **changes):
    sizes = {"vocabulary_size": 50, "depth": 1, "width": 16, "heads": 4, "context": 400}
    return Modern(**sizes | changes, mixer_options={"key_value_heads": 2, **(options or {})})


def random_tokens(*shape):
    return np.random.default_rng(0).integers(50, size=shape, dtype=np.int32)


def reference(model, params, tokens):
    """One text in float64, a position and a head at a time."""
    params, options = jax.tree.map(lambda x: np.asarray(x, np.float64), params), model.mixer_options
    size, shared = options.get("attention_head_size", model.width // model.heads), options["key_value_heads"]

    def frequency(pair):
        plain, factor = options.get("rope_base", 10000) ** (-2 * pair / size), options.get("rope_factor", 1)
        turns = options.get("rope_original_context", 8192) * plain / (2 * np.pi)
        if 1 <= turns <= 4:
            return plain * (turns - 1) / 3 + plain / factor * (4 - turns) / 3
        return plain if turns > 4 else plain / factor

    def rotated(x):
        angles = np.arange(len(x))[:, None, None] * [frequency(pair) for pair in range(size // 2)]
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def norm(weights, x):
        return weights["gain"] * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    x = params["embedding"]["tokens"][tokens]
    for block in (params[f"block_{n}"] for n in range(model.depth)):
        heads = (norm(block["attention_norm"], x) @ block["qkv"]).reshape(len(x), -1, size)
        query, key, value = np.split(heads, [model.heads, model.heads + shared], axis=1)
        query, key, found = rotated(query), rotated(key), np.zeros_like(query)
        for time, head in np.ndindex(len(x), model.heads):
            past = np.arange(time + 1)
            is_seen = (past > time - options.get("window", len(x))) | (past < options.get("sinks", 0))
            seen = past[is_seen], head * shared // model.heads
            shares = np.exp(key[seen] @ query[time, head] / size**0.5)
            found[time, head] = shares @ value[seen] / shares.sum()
        x = x + found.reshape(len(x), -1) @ block["attention_output"]
        if "attention" not in model.without_mlp:
            gate, up = (norm(block["mlp_norm"], x) @ block[name] for name in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ block["down"]
    return norm(params["head"]["norm"], x) @ params["head"].get("weight", params["embedding"]["tokens"].T)


@pytest.mark.thorough
@pytest.mark.numerical
@pytest.mark.parametrize(
    ("model", "length", "tolerance"),
    [
        (small(depth=2), 20, 1e-5),
        (small(LLAMA_3 | {"attention_head_size": 12}, tied=False, without_mlp=("attention",)), 301, 1e-5),
        (small({"window": 7}, precision="bf16"), 20, 3e-2),
        (small({"window": 5, "sinks": 3}), 20, 1e-5),
    ],
)
def test_logits_match_a_float64_reference(model, length, tolerance):
    params, tokens = random_params(model), random_tokens(2, length)
    logits = jax.jit(lambda params: model(params, tokens)[0])(params)
    np.testing.assert_allclose(logits, [reference(model, params, row) for row in tokens], atol=tolerance)


@pytest.mark.numerical
@pytest.mark.parametrize("options", [{}, {"window": 5}, {"window": 270}, {"window": 5, "sinks": 4}])
@pytest.mark.slow
def test_a_long_text_read_in_padded_pieces_with_resets_and_then_by_tokens_matches_the_reference(options):
    model = small(options, context=1000)
    params, call, tokens = random_params(model), jax.jit(model.__call__), random_tokens(3, 905)
    resets = np.zeros(tokens.shape, bool)
    resets[0, [100, 420, 421]] = resets[1, 433] = True  # the second row's is its first token after the pieces
    state, done, found = None, np.zeros(3, int), [[], [], []]
    for lengths in [(300, 3, 0), (300, 300, 7), (299, 130, 300), *[(1, 1, 1)] * 6]:
        places = np.arange(3)[:, None], done[:, None] + np.arange(max(lengths))
        logits, state = call(params, tokens[places], state, lengths=np.array(lengths), resets=resets[places])
        for row, length in enumerate(lengths):
            found[row].extend(np.asarray(logits)[row, :length])
        done += lengths
    for row, length in enumerate(done):
        texts = np.split(tokens[row, :length], np.flatnonzero(resets[row]))
        expected = np.concatenate([reference(model, params, text) for text in texts])
        np.testing.assert_allclose(found[row], expected, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.numerical
@pytest.mark.parametrize(
    "options", [{}, {"window": 30}, pytest.param({"window": 30, "sinks": 4}, marks=pytest.mark.slow)]
)
def test_the_branches_of_a_long_row_match_their_texts_read_alone(options):
    model = small(options)
    params, tokens = random_params(model), random_tokens(1, 330)
    resets, forks = np.zeros((2, 1, 330), bool)
    resets[0, [0, 290]] = forks[0, [140, 150, 270, 291]] = True
    found = model.logits(params, jax.jit(model.forked_features)(params, tokens, resets, forks))
    for text in (np.r_[:150], np.r_[:140, 150:270], np.r_[:140, 270:290], np.r_[290:330]):
        np.testing.assert_allclose(found[0, text], reference(model, params, tokens[0, text]), atol=1e-5)


@pytest.mark.numerical
@pytest.mark.slow
def test_the_kernel_keeps_the_sinks_of_a_text_that_is_read_in_pieces():
    model = small({"window": 5, "sinks": 3}, fused_attention=("kernel",))
    params, call, tokens = random_params(model), jax.jit(model.__call__), random_tokens(1, 24)
    first, state = call(params, tokens[:, :12], model.initial_state(1), lengths=np.array([2]))
    second, state = call(params, tokens[:, 2:14], state, lengths=np.array([10]))
    third, _ = call(params, tokens[:, 12:], state, lengths=np.array([12]))
    found = np.concatenate([first[0, :2], second[0, :10], third[0]])
    np.testing.assert_allclose(found, reference(model, params, tokens[0]), atol=1e-5)


@pytest.mark.numerical
def test_a_window_is_as_exact_a_billion_tokens_into_a_text():
    model = small({"window": 5})
    params, call, tokens = random_params(model), jax.jit(model.__call__), random_tokens(1, 20)
    late = model.initial_state(1) | {"length": np.array([10**9], np.int32)}
    np.testing.assert_allclose(call(params, tokens, late)[0][0, 4:], reference(model, params, tokens[0])[4:], atol=1e-5)


@pytest.mark.parametrize(
    ("model", "marks"),
    [
        (small(context=8192), "resets"),
        (GPT(vocabulary_size=50, depth=1, width=16, context=8192), "forks"),
    ],
)
@pytest.mark.slow
def test_the_gradients_memory_is_linear_in_the_length(model, marks):
    def loss(params, tokens, resets, forks):
        if marks == "forks":
            return jnp.sin(model.forked_features(params, tokens, resets, forks)).sum()
        return jnp.sin(model(params, tokens, resets=resets)[0]).sum()

    def scratch(length):
        arguments = draw(model.plan(), 0), random_tokens(1, length), *np.zeros((2, 1, length), bool)
        return jax.jit(jax.grad(loss)).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    long = scratch(8192)
    assert long < 8.5 * scratch(1024)
    assert long < 8192**2 / 2  # half of one mask, at a byte for each pair


@pytest.mark.slow
def test_a_model_with_a_window_carries_its_state_and_reads_past_its_context(corpus, tmp_path):
    model = {"name": "stack", "depth": 1, "width": 16, "heads": 2, "context": 8, "mixer_options": {"window": 6}}
    settings = {key: value for key, value in SMALL_GPT.items() if not key.startswith("model.")}
    settings |= {"model": model, "order": "stream", "carry_state": True, "schedule": "constant", "steps": 4}
    ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "whole", settings=settings)
    ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "split", settings=settings | {"steps": 2})
    ssmjax.resume(tmp_path / "split", settings={"steps": 4})
    assert_same_run(tmp_path / "whole", tmp_path / "split")
    trained = ssmjax.load(tmp_path / "whole")
    assert trained.model.context_limit() is None
    assert trained.activations("x" * 40).states[0]["cache"][0].shape == (2, 6, 8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small({"key_value_heads": 3}), "must divide model.heads, 4"),
        (lambda: small(width=12), "a head has 3"),
        (lambda: small({"window": -1}), "0 or more"),
        (lambda: small({"window": 2**31}), "Give at most"),
        (lambda: small({"rope_low_frequency_factor": 4}), "must be below"),
        (lambda: small(without_mlp=("atention",)), "Did you mean 'attention'"),
        (lambda: GPT(vocabulary_size=50, mixer_options={"rope_base": 100}), "learns its positions"),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_a_gpt_that_gpt_2_cannot_express_is_not_plain():
    gpt = GPT(vocabulary_size=50)
    assert is_plain_gpt(gpt)
    assert not is_plain_gpt(dataclasses.replace(gpt, mixer_options={"window": 4}))
    assert not is_plain_gpt(dataclasses.replace(gpt, without_mlp=("attention",)))
