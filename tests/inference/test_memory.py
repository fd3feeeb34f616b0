"""Decoding keeps within the memory, and does not copy a cache."""

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.inference import decoding, sampling
from ssmjax.inference.sampling import Sampling, complete
from ssmjax.models import storage
from ssmjax.models.caches import fresh_state, state_bytes
from ssmjax.models.modern import Modern
from ssmjax.models.ssm import SSM
from ssmjax.ops.defaults import on_cpu
from ssmjax.ops.products import plain
from ssmjax.serving.engine import Busy
from ssmjax.settings import plugins
from tests.inference.test_engine import Simulation
from tests.support import DELTA, random_params


def leave_room(monkeypatch, model, states):
    weights = sum(it.nbytes for it in jax.tree.leaves(random_params(model)))
    state = sum(it.nbytes for it in jax.tree.leaves(model.initial_state(1)))
    monkeypatch.setattr(decoding, "host_memory", lambda: 2 * (weights + states * state))


def compiled(model, arguments):
    program = decoding.drawing_program(on_cpu(), len(arguments[1]) == 1)
    return program.lower(model, model.vocabulary_size, *arguments).compile()


@pytest.fixture
def always_rounding(monkeypatch):
    monkeypatch.setattr(storage, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(storage, "has_native_bf16", lambda: True)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_drawing_tokens_copies_neither_the_cache_nor_the_weights(precision):
    model = Modern(vocabulary_size=4096, depth=1, width=128, heads=2, context=4096, precision=precision)
    params, one = random_params(model), np.ones(1, np.float32)
    arguments = params, one.astype(np.int32), fresh_state(model, 1, 4096), one[None], 1, one, None, None
    scratch = compiled(model, arguments).memory_analysis().temp_size_in_bytes
    assert scratch < params["embedding"]["tokens"].nbytes / 4  # the keys are as large as this table, and so are values


@pytest.mark.numerical
@pytest.mark.parametrize(("tied", "rows"), [(False, 1), (True, 1), (True, 2)])
def test_weights_that_are_held_in_bf16_are_used_where_they_lie(always_rounding, tied, rows):
    model = Modern(vocabulary_size=4096, depth=1, width=128, heads=2, context=16, precision="bf16", tied=tied)
    held, one = storage.cast_for_decoding(model, random_params(model)), np.ones(rows, np.float32)
    arguments = held, one.astype(np.int32), model.initial_state(rows), one[None], 1, one, None, None
    scratch = compiled(model, arguments).memory_analysis().temp_size_in_bytes
    assert scratch < held["head"]["weight"].turned.nbytes / 2


def test_a_card_holds_a_tied_table_once(always_rounding, monkeypatch):
    monkeypatch.setattr(storage, "on_cpu", lambda: False)
    model = Modern(vocabulary_size=4096, depth=1, width=128, heads=2, context=16, precision="bf16", tied=True)
    held = storage.cast_for_decoding(model, random_params(model))
    buffers = {it.unsafe_buffer_pointer(): it.nbytes for it in jax.tree.leaves(held)}
    assert sum(buffers.values()) < 2.01 * arrays.count(model.plan())


def test_an_8_gb_card_has_room_to_keep_a_conversation_with_a_model_of_1b_in_bf16(monkeypatch):
    sizes = {"vocabulary_size": 128_256, "depth": 16, "width": 2048, "heads": 32, "mlp_width": 8192, "context": 131_072}
    model = Modern(**sizes, mixer_options={"key_value_heads": 8}, precision="bf16")
    monkeypatch.setattr(decoding, "host_memory", lambda: 6 * 10**9)  # JAX takes three quarters of a card
    monkeypatch.setattr(decoding, "on_cpu", lambda: False)
    assert decoding.spare_bytes(model) // 3 >= state_bytes(model, 4096)


def test_this_xla_takes_the_options_that_make_a_cpu_quick_and_another_would_do_without():
    assert decoding._compiler_takes(decoding.ONE_ROW_OPTIONS)
    assert not decoding._compiler_takes({"xla_cpu_option_of_another_version": True})


@pytest.mark.numerical
@pytest.mark.slow
def test_weights_that_are_held_in_bf16_give_the_logits_of_their_values(always_rounding):
    plugins.trust({"model.mixers": [DELTA]})
    mixers = ("mamba2", "attention", DELTA)
    model = Modern(vocabulary_size=99, depth=3, width=64, heads=2, context=16, mixers=mixers, precision="bf16")
    held = storage.cast_for_decoding(model, random_params(model))
    rounded = {name for name, it in arrays.flatten(held).items() if jax.tree.leaves(it)[0].dtype.itemsize == 2}
    assert {"head.weight", "block_0.output", "block_1.qkv", "block_2.up"} <= rounded
    assert not any("mixer." in name or "embedding" in name or "norm" in name for name in rounded)
    call, tokens = jax.jit(lambda *it: decoding.for_decoding(model)(*it)[0]), np.array([[3], [7]])
    expected = call(plain(held), tokens)
    np.testing.assert_allclose(expected, call(random_params(model), tokens), atol=0.1)
    np.testing.assert_allclose(call(held, tokens[:1]), expected[:1], atol=1e-4)
    np.testing.assert_allclose(call(held, tokens), expected, atol=0.05)  # a batch rounds its activations too


@pytest.mark.numerical
def test_float32_weights_that_are_turned_for_a_cpu_give_the_same_logits(always_rounding):
    model = Modern(vocabulary_size=99, depth=1, width=16, heads=2, context=16, tied=True)
    params, call = random_params(model), jax.jit(lambda *it: model(*it)[0])
    held, tokens = storage.cast_for_decoding(model, params), np.array([[3, 7]])
    assert held["block_0"]["up"].turned.shape == params["block_0"]["up"].shape[::-1]
    np.testing.assert_allclose(call(held, tokens), call(params, tokens), atol=1e-5)


@pytest.mark.slow
def test_more_prompts_than_fit_take_turns_and_get_the_same_texts(monkeypatch):
    model, byte, sizes = SSM(vocabulary_size=256, depth=1, width=8), named_tokenizer("byte"), []
    arguments = model, jax.device_put(random_params(model)), byte, list("abcde"), Sampling(max_tokens=40, seed=0)
    together = complete(*arguments)
    leave_room(monkeypatch, model, 4)
    monkeypatch.setattr(sampling, "draw_tokens", lambda *it: sizes.append(len(it[3])) or decoding.draw_tokens(*it))
    assert complete(*arguments) == together
    assert set(sizes) == {2}


@pytest.mark.parametrize(("room", "batch"), [(1, 1), (30, 8)])
def test_the_server_says_that_its_batches_are_smaller_and_answers_everyone(monkeypatch, room, batch):
    notes, sizes, held = [], [], []
    leave_room(monkeypatch, SSM(vocabulary_size=256), room)
    monkeypatch.setattr(ssmjax.Reporter, "note", lambda _, message: notes.append(message))
    simulation = Simulation(monkeypatch)
    jobs, decoder = [simulation.submit(3000 - 50 * n, 100) for n in range(40)], simulation.engine._decoder
    for job in jobs:
        job.pace = 100  # so that rows leave the batch, and keep their states
    simulation.after_call = lambda: (sizes.append(decoder._size), held.append(len(decoder._parked)))
    simulation.engine._run()
    assert len(notes) == 1 and f"batches of {batch}, not 32" in notes[0]
    assert len(simulation.finished) == 40
    assert max(sizes) == batch
    with pytest.raises(Busy, match=f"All {batch} slots and {96 - batch} places"):
        simulation.submit(1)
    assert max(held) <= max(1, room - 2 * batch)
