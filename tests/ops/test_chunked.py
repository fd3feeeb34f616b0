"""The chunked form in float32 against the equations, a token at a time, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssmjax.ops.forks import Forest
from ssmjax.ops.matrix.chunked import chunked
from ssmjax.ops.matrix.definition import Inputs, step

pytestmark = pytest.mark.numerical
RULES = pytest.mark.parametrize("rule", ["mamba2", "delta rule", "gla", "kda"])
ERASING = ("delta rule", "kda")
BY_CHANNEL = ("gla", "kda")
QUICK_COMPILE = {"xla_backend_optimization_level": 0}  # compiling is nearly all of these tests' time


def example(rule, batch, time, groups=2, members=3, key_size=5, value_size=7):
    chance = np.random.default_rng(0)
    rows = (batch, time, groups * members)
    query, key = chance.normal(size=(2, batch, time, groups, key_size))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    erase = chance.uniform(0, 2, (*rows, 1)) * key.repeat(members, axis=2) * chance.uniform(0.8, 1, (*rows, key_size))
    inputs = Inputs(
        query,
        key,
        chance.normal(size=(*rows, value_size)),
        -np.exp(chance.normal(-2, 2, (*rows, key_size if rule in BY_CHANNEL else 1))),
        erase if rule in ERASING else None,
    )
    state = chance.normal(size=(batch, groups * members, key_size, value_size))
    return jax.tree.map(np.float32, (state, inputs))


def copies_of_one_token(rule, log_decay):
    state, inputs = example(rule, 1, 1, groups=1)
    inputs = inputs._replace(log_decay=np.full_like(inputs.log_decay, log_decay))
    if rule in ERASING:
        beta = np.float32([[0.1], [1], [1.99]])
        inputs = inputs._replace(value=beta * inputs.value, erase=beta * inputs.key)
    return state, jax.tree.map(lambda x: x.repeat(4096, axis=1), inputs)


def padded(inputs, lengths):
    """Zeros after each row's length, which neither forget nor write."""
    real = np.arange(inputs.key.shape[1]) < np.array(lengths)[:, None]
    return jax.tree.map(lambda x: x * real[..., None, None], inputs)


def stepwise(state, inputs, resets=None, forks=None):
    resets, forks = (np.zeros(inputs.key.shape[:2], bool) if it is None else it for it in (resets, forks))

    def advance(carry, now):
        (before, trunk), (given, *marks) = carry, now
        reset, fork, in_trunk = (mark.reshape(-1, 1, 1, 1) for mark in marks)
        state, output = step(jnp.where(reset, 0, jnp.where(fork, trunk, before)), given)
        return (state, jnp.where(in_trunk, state, trunk)), output

    marked = jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, resets, forks, Forest(resets, forks).in_trunk))
    (state, _), outputs = jax.lax.scan(advance, (state, state), marked)
    return state, outputs.swapaxes(0, 1)


@functools.partial(jax.jit, static_argnames=("function", "chunk", "precision"), compiler_options=QUICK_COMPILE)
def results(function, state, inputs, marks, **options):
    """The final state, the outputs, and the gradient of a random mixture of them by every argument."""
    found, pull = jax.vjp(lambda *given: function(*given, *marks, **options), state, inputs)
    chance = np.random.default_rng(1)
    return found, pull(jax.tree.map(lambda x: chance.normal(size=x.shape).astype(x.dtype), found))


def assert_matches(state, inputs, tolerance, marks=(), **options):
    ours = results(chunked, state, inputs, marks, **options)
    with jax.enable_x64():
        theirs = jax.device_get(results(stepwise, *jax.tree.map(np.float64, (state, inputs)), marks))
    for (path, actual), expected in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        assert (actual.dtype, expected.dtype) == (np.float32, np.float64)
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), err_msg=str(path))


@RULES
def test_one_step_is_the_equations(rule):
    state, inputs = example(rule, 1, 1)
    now = jax.tree.map(lambda x: x[:, 0], inputs)
    onward, outputs = jax.device_get(jax.jit(step)(state, now))
    for head in range(6):
        key = now.key[0, head // 3]
        matrix = np.exp(now.log_decay[0, head])[:, None] * state[0, head]
        if rule in ERASING:
            matrix = matrix - np.outer(key, now.erase[0, head]) @ matrix
        matrix = matrix + np.outer(key, now.value[0, head])
        np.testing.assert_allclose(onward[0, head], matrix, atol=1e-5)
        np.testing.assert_allclose(outputs[0, head], now.query[0, head // 3] @ matrix, atol=1e-5)


@pytest.mark.thorough
@RULES
@pytest.mark.parametrize(("time", "chunk"), [(1, 64), (65, 64), (37, 5)])
def test_awkward_sizes(rule, time, chunk):
    assert_matches(*example(rule, 2, time), 3e-5, chunk=chunk)


@RULES
def test_resets_and_padding(rule):
    state, inputs = example(rule, 4, 37)
    resets = np.random.default_rng(2).random((4, 37)) < 0.1
    resets[0, [0, 7, 8, 9, 36]] = resets[2, 20] = True  # at the edges of chunks, and in padding
    assert_matches(state, padded(inputs, [37, 0, 16, 29]), 3e-5, (resets,), chunk=8)


@pytest.mark.thorough
@RULES
def test_forks(rule):
    marks = np.random.default_rng(3).choice(3, (6, 45), p=[0.78, 0.04, 0.18])
    marks[:, 0], marks[0, 1:], marks[0, [20, 24, 25, 40]] = 1, 0, 2  # the first trunk and a branch span chunks
    assert_matches(*example(rule, 6, 45), 3e-5, (marks == 1, marks == 2), chunk=8)


@pytest.mark.thorough
@RULES
@pytest.mark.parametrize("log_decay", [-1e-3, -30])
def test_4096_copies_of_one_token(rule, log_decay):
    assert_matches(*copies_of_one_token(rule, log_decay), 2e-4)


@RULES
@pytest.mark.parametrize("case", ["resets", "forks", "one token"])
@pytest.mark.slow
def test_the_form_for_accelerators(monkeypatch, rule, case):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    state, inputs = example(rule, 3, 43, members=2)  # shapes that no other test has compiled
    marks = np.random.default_rng(3).choice(3, (3, 43), p=[0.78, 0.04, 0.18])
    marks[:, 0] = 1
    if case == "one token":
        inputs = inputs._replace(log_decay=np.full_like(inputs.log_decay, -1e-3))
        assert_matches(state, jax.tree.map(lambda x: x[:, :1].repeat(4096, axis=1), inputs), 2e-4)
    elif case == "resets":
        assert_matches(state, padded(inputs, [43, 0, 29]), 3e-5, (marks == 2,), chunk=8)
    else:
        assert_matches(state, inputs, 3e-5, (marks == 1, marks == 2), chunk=8)


@pytest.mark.thorough
@RULES
def test_bf16_products_keep_a_float32_state(rule):
    state, inputs = example(rule, 2, 100)
    assert_matches(state, inputs, 3e-2, chunk=16, precision="bf16")
    with pytest.raises(AssertionError):
        assert_matches(state, inputs, 1e-4, chunk=16, precision="bf16")


@pytest.mark.thorough
@RULES
@pytest.mark.parametrize("chunks", [1, 3])
def test_spans_of_a_few_chunks(monkeypatch, rule, chunks):
    """A CPU cuts larger inputs than these into spans. Here the last span is part padding, and no keys are shared."""
    monkeypatch.setattr("ssmjax.ops.matrix.chunked._SPAN", chunks * 2 * 2 * 7)
    marks = np.random.default_rng(4).choice(3, (2, 26 + chunks), p=[0.78, 0.07, 0.15])
    marks[:, 0] = 1
    given = (marks == 1, marks == 2) if chunks > 1 else (marks == 2,)
    assert_matches(*example(rule, *marks.shape, members=1), 3e-5, given, chunk=4)
