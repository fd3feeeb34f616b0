"""Every form of `ssmjax.matrix_recurrence` in float32, against its equations as a float64 loop."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from triton.runtime import interpreter

import ssmjax
from ssmjax.ops import products

pytestmark = pytest.mark.numerical
FORMS = pytest.mark.parametrize("form", ["step", "chunked", "kernel"])
FAMILY = {
    "mamba2": {"groups": 2, "heads": 4, "erases": False},
    "gated linear attention": {"by_channel": True, "erases": False},
    "deltanet": {},
    "kda": {"by_channel": True},
    "deltaproduct": {"writes": 2},
    "everything at once": {"groups": 1, "by_channel": True, "writes": 3},
}
QUICK_COMPILE = {"xla_backend_optimization_level": 0}


def example(batch=2, time=75, groups=2, heads=2, key_size=5, value_size=7, writes=0, by_channel=False, erases=True):
    """Hard inputs. The first row's keys are at a cosine of 0.99, and its first head hardly forgets."""
    chance, several = np.random.default_rng(0), [writes] if writes else []
    key = chance.normal(size=(batch, time, groups, *several, key_size))
    key[0] = 1 + 0.1 * key[0]
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    log_decay = -np.exp(chance.uniform(np.log(1e-3), np.log(30), (batch, time, heads, *[key_size] * by_channel)))
    log_decay[0, :, 0], log_decay[-1, :, -1] = -1e-3, -30
    erase = chance.uniform(0, 2, (batch, time, heads, *several, 1)) * key.repeat(heads // groups, axis=2)
    arguments = {
        "query": chance.normal(size=(batch, time, groups, key_size)),
        "key": key,
        "value": chance.normal(size=(batch, time, heads, *several, value_size)),
        "log_decay": log_decay,
        "erase": erase * chance.uniform(0.9, 1, erase.shape) if erases else None,
        "state": chance.normal(size=(batch, heads, key_size, value_size)),
    }
    return jax.tree.map(np.float32, arguments)


def loop(query, key, value, log_decay, erase, state, segments):
    batch, time, heads = value.shape[:3]
    erase = jnp.zeros_like(key) if erase is None else erase
    query, key, erase = (it.repeat(heads // it.shape[2], axis=2) for it in (query, key, erase))
    key, erase, value = (it.reshape(batch, time, heads, -1, it.shape[-1]) for it in (key, erase, value))
    nowhere = jnp.zeros((batch, time), bool)
    marks = [segments.real, *(nowhere if it is None else it for it in (segments.resets, segments.forks))]

    def token(carry, now):
        (before, trunk, in_trunk), (query, key, value, log_decay, erase, *marks) = carry, now
        real, reset, fork = (it.reshape(-1, 1, 1, 1) for it in marks)
        state = jnp.exp(log_decay).reshape(batch, heads, -1, 1) * jnp.where(reset, 0, jnp.where(fork, trunk, before))
        for write in range(key.shape[2]):
            found = jnp.einsum("bhkv,bhk->bhv", state, erase[:, :, write])
            state += jnp.einsum("bhk,bhv->bhkv", key[:, :, write], value[:, :, write] - found)
        in_trunk = reset | (in_trunk & ~fork)
        onward = jnp.where(real, state, before), jnp.where(in_trunk, state, trunk), in_trunk
        return onward, jnp.einsum("bhkv,bhk->bhv", state, query)

    by_time = [it.swapaxes(0, 1) for it in (query, key, value, log_decay, erase, *marks)]
    (state, *_), outputs = jax.lax.scan(token, (state, state, jnp.ones((batch, 1, 1, 1), bool)), by_time)
    return outputs.swapaxes(0, 1), state


@functools.partial(jax.jit, static_argnums=0, static_argnames=("form", "precision"), compiler_options=QUICK_COMPILE)
def results(function, arguments, segments, **options):
    def run(arguments):
        outputs, state = function(**arguments, segments=segments, **options)
        return {"outputs": jnp.where(segments.real[..., None, None], outputs, 0), "final state": state}

    found, pull = jax.vjp(run, arguments)
    chance = np.random.default_rng(1)
    return found | pull(jax.tree.map(lambda it: chance.normal(size=it.shape).astype(it.dtype), found))[0]


def assert_matches(form, arguments, tolerance=5e-5, precision="fp32", **marks):
    segments = ssmjax.Segments(arguments["value"].shape[:2], **marks)
    ours = jax.device_get(results(ssmjax.matrix_recurrence, arguments, segments, form=form, precision=precision))
    with jax.enable_x64():
        truth = jax.device_get(results(loop, jax.tree.map(np.float64, arguments), segments))
    for name, expected in truth.items():
        if expected is not None:
            assert (ours[name].dtype, expected.dtype) == (np.float32, np.float64)
            np.testing.assert_allclose(ours[name], expected, 0, tolerance * np.abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("member", ["mamba2", "gated linear attention", "kda"])
def test_one_token_as_a_cpu_decodes_it(member):
    assert_matches("chunked", example(batch=1, time=1, **FAMILY[member]))


@pytest.mark.thorough
@FORMS
@pytest.mark.parametrize("member", FAMILY)
def test_hard_inputs_with_resets_and_padding(form, member):
    resets = np.zeros((4, 75), bool)
    resets[1, [0, 15, 16, 40, 63, 64, 65, 74]] = resets[2, [9, 70]] = True  # at the edges of chunks, and in padding
    assert_matches(form, example(4, **FAMILY[member]), lengths=np.array([75, 75, 66, 0]), resets=resets)


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["chunked", "kernel"])
@pytest.mark.parametrize("member", ["mamba2", "deltanet", "kda"])
def test_heads_of_several_blocks_and_no_marks(form, member):
    assert_matches(form, example(2, 131, key_size=70, value_size=67, **FAMILY[member]))


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["chunked", "kernel"])
@pytest.mark.parametrize("member", ["deltanet", "kda"])
def test_a_gradient_keeps_its_digits_where_every_decay_is_strong(form, member):
    arguments = example(1, 128, **FAMILY[member])
    assert_matches(form, arguments | {"log_decay": np.full_like(arguments["log_decay"], -30)})


@pytest.mark.slow
@pytest.mark.parametrize("member", ["mamba2", "deltanet", "kda"])
def test_the_kernel_is_within_its_trials_tolerance_with_bf16_operands(monkeypatch, member):
    """The interpreter has no bf16, so this rounds what a card would: every array, and the operands of products."""
    multiply = interpreter.InterpreterBuilder.create_dot

    def rounded(builder, left, right, *rest):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "_invert":
            frame = frame.f_back
        if not frame:
            halves = (it.data.astype(jnp.bfloat16).astype(np.float32) for it in (left, right))
            left, right = (interpreter.TensorHandle(it, left.dtype) for it in halves)
        return multiply(builder, left, right, *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", rounded)
    monkeypatch.setattr(products, "ROUNDING_BACKENDS", ("cpu",))
    arguments = example(3, 140, key_size=32, value_size=32, **FAMILY[member])
    arguments = jax.tree.map(lambda it: it[1:], arguments)  # bf16 cannot tell the first row's keys apart
    assert_matches("kernel", arguments, 0.04, precision="bf16")
    with pytest.raises(AssertionError):
        assert_matches("kernel", arguments, 1e-3, precision="bf16")


@pytest.mark.parametrize("form", ["chunked", "kernel"])
@pytest.mark.parametrize("member", ["deltanet", "kda"])
def test_a_gate_that_is_shut_forgets_everything_and_nothing_else(form, member):
    arguments = example(1, 128, **FAMILY[member])
    arguments["log_decay"][:] = -0.05
    arguments["log_decay"][:, 9], arguments["log_decay"][:, 70] = -np.inf, -1e9
    assert_matches(form, arguments)


@pytest.mark.thorough
@FORMS
def test_forks(form):
    marks = np.random.default_rng(3).choice(3, (3, 45), p=[0.78, 0.04, 0.18])
    marks[:, 0] = 1
    assert_matches(form, example(3, 45, **FAMILY["everything at once"]), resets=marks == 1, forks=marks == 2)


def test_one_token_at_a_time_continues_a_sequence_that_began_with_no_state():
    arguments = example(2, 6, **FAMILY["everything at once"]) | {"state": None}
    run = jax.jit(ssmjax.matrix_recurrence)
    whole, final = run(**arguments)
    state = run(**jax.tree.map(lambda it: it[:, :5], arguments))[1]
    last, state = run(**jax.tree.map(lambda it: it[:, 5:], arguments) | {"state": state})
    np.testing.assert_allclose(last, whole[:, 5:], atol=1e-5)
    np.testing.assert_allclose(state, final, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": np.ones((2, 9, 7))}, r"\[2, 9, 7\] as the shape of value"),
        ({"query": np.ones((2, 9, 3, 5))}, "shape of query.*heads that divide 2"),
        ({"key": np.ones((2, 9, 2, 2, 5))}, r"shape of key. Give \[2, 9, 2, 5\]"),
        ({"erase": np.ones((2, 9, 2))}, "shape of erase"),
        ({"log_decay": np.ones((2, 9, 2, 7))}, r"log_decay. Give \[2, 9, 2\], or \[2, 9, 2, 5\]"),
        ({"state": np.ones((2, 2, 7, 5))}, r"state.*which is \[2, 2, 5, 7\]"),
        ({"segments": ssmjax.Segments((2, 18))}, "segments of"),
        ({"form": "triton"}, "form"),
        ({"precision": "float32"}, "precision"),
        ({"chunk": 0}, "chunk of 0"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ssmjax.UserError, match=message):
        ssmjax.matrix_recurrence(**example(2, 9) | change)
