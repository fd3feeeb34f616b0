"""A cache grows with its text, and gives what a whole one gives."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ssmjax
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.inference import decoding, sampling
from ssmjax.inference.prefix_cache import PrefixCache
from ssmjax.inference.sampling import Decoder, Row, Sampling
from ssmjax.inference.trained import TrainedModel
from ssmjax.mixers import empty_cache
from ssmjax.models import caches
from ssmjax.models.modern import Modern
from ssmjax.serving.engine import Engine, Job, SharedWeights
from ssmjax.settings import plugins
from ssmjax.settings.schema import Settings
from tests.chat_families import ASK, TURNS, chat_tokenizer
from tests.support import random_params

BYTES = named_tokenizer("byte")
TEXT = np.random.default_rng(0).integers(32, 127, 200).astype(np.int32)
PLUG_IN = f"{__name__}:Averaging"


class Averaging(nn.Module):
    """Keeps every token, and gives their mean."""

    width: int
    context: int

    def initial_state(self, batch_size):
        return empty_cache((batch_size, self.context, self.width), axis=1)

    @nn.compact
    def __call__(self, x, state, segments):
        slots = jnp.arange(state.shape[1])
        places = jnp.where(segments.real, segments.positions, len(slots))
        state = state.at[jnp.arange(len(x))[:, None], places].set(x.astype(state.dtype), mode="drop")
        seen = slots <= segments.positions[..., None]
        return nn.Dense(self.width)(seen @ state / seen.sum(axis=-1, keepdims=True)), state


def tiny(**changes):
    return Modern(**{"vocabulary_size": 256, "depth": 1, "width": 16, "heads": 2, "context": 131_072} | changes)


def slots(state):
    return state["blocks"][0]["cache"][0].shape[2]


@pytest.fixture
def small_rooms(monkeypatch):
    """Of 40 and 160 tokens."""
    monkeypatch.setattr(caches, "SMALLEST_ROOM", 40)
    monkeypatch.setattr(decoding, "PROMPT_LENGTHS", (32,))
    monkeypatch.setattr(sampling, "PROMPT_LENGTHS", (32,))


def test_a_cache_starts_small_and_in_the_models_precision():
    model = tiny(precision="bf16")
    state = decoding.prefill(model, {}, [TEXT[:0]])
    assert (slots(state), state["blocks"][0]["cache"][0].dtype) == (1024, jnp.float16)
    assert caches.state_bytes(model, 1001) - caches.state_bytes(model, 1000) == 2 * 16 * 2
    assert len({caches.room_for(tokens) for tokens in range(0, 131_073, 64)}) == 5
    assert slots(caches.resized(model, state, caches.room_for(131_072))) == 131_072
    carried = model.initial_state(1)
    assert (slots(carried), carried["blocks"][0]["cache"][0].dtype) == (131_072, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"mixers": ("attention", PLUG_IN), "depth": 2}, {"mixer_options": {"window": 60, "sinks": 3}}],
    ids=["attention and a plug-in", "a window"],
)
def test_rows_that_join_grow_and_leave_draw_what_one_whole_pass_predicts(small_rooms, changes):
    plugins.trust({"model.mixers": [PLUG_IN]})
    model = tiny(context=200, **changes)
    params = jax.device_put(random_params(model))
    decoder, rooms = Decoder(model, BYTES, [2], PrefixCache(1, 10**9)), []

    def row(length):
        made = Row(BYTES, TEXT[:length], Sampling(temperature=0), np.random.default_rng(0), is_reply=True)
        made.keep_scores(echo=False)
        return made

    short, long, longer = row(2), row(30), row(100)  # each begins with the one before, whose state it takes over
    for rows in ([short], [short, long], [long], [short], [short, longer], *[[short]] * 20):
        decoder.advance(params, rows, 3)
        rooms.append(slots(decoder._state))
    assert rooms[0] == rooms[3] < rooms[1] == rooms[-1]
    whole = jax.jit(lambda tokens: model(params, tokens, model.initial_state(1))[0])
    for it in (short, long, longer):
        logs = jax.nn.log_softmax(whole(np.resize(it.window, (1, 120))))[0, it.prompt_tokens - 1 : len(it.window) - 1]
        np.testing.assert_allclose([score.log_probability for score in it.scores], logs.max(axis=-1), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["attention", "sliding_window", "window_state"])
def test_calling_a_model_makes_room_with_and_without_jit(small_rooms, mixer):
    window = {} if mixer == "attention" else {"window": 200, "sinks": 0}
    model, tokens = tiny(context=200, mixers=(mixer,), mixer_options=window), TEXT[None, :60]
    params, compiled = random_params(model), jax.jit(model)
    expected = compiled(params, tokens)[0][:, 30:]
    state = compiled(params, tokens[:, :30])[1]
    assert slots(state) == 40
    for call, room in ((model, 160), (compiled, 200)):
        logits, after = call(params, tokens[:, 30:], state)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
        assert slots(after) == room
    for held in (state, jax.device_get(state)):
        features, _ = model.features(params, tokens[:, 30:], held)
        np.testing.assert_allclose(model.logits(params, features), expected, atol=1e-4)
    assert np.isnan(jax.jit(model.features)(params, tokens[:, 30:], state)[0]).any()  # it never forgets unnoticed


@pytest.mark.slow
@pytest.mark.parametrize("rematerialize", [False, True])
def test_scoring_texts_and_branches_makes_no_cache(rematerialize):
    model, marks = tiny(depth=2, rematerialize=rematerialize), np.arange(8)[None] == 0

    def scores(params, tokens):
        whole = model.features(params, tokens, model.initial_state(1))[0]
        return whole + model.forked_features(params, tokens, marks, np.roll(marks, 4))

    memory = jax.jit(scores).lower(random_params(model), TEXT[None, :8]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < caches.state_bytes(model, 1024)


def test_the_server_admits_fewer_requests_beside_a_long_one(monkeypatch):
    model = tiny()
    monkeypatch.setattr("ssmjax.serving.engine.spare_bytes", lambda _: 100 * caches.state_bytes(model, 1024))
    engine = Engine(model, BYTES, SharedWeights({}), ssmjax.Reporter())
    lengths = [10] * 20 + [2000] + [10] * 20
    jobs = [Job(Row(BYTES, "a" * length, Sampling(), np.random.default_rng(0)), print) for length in lengths]
    engine.submit(jobs)
    assert engine._admitted() == jobs[:20]
    engine.cancel(jobs[:20])
    assert engine._admitted() == jobs[20:29]  # 25 such states fit, and two batches of 8 take 16


@pytest.mark.slow
def test_a_turn_goes_on_from_the_last_one_though_its_prompt_lacks_that_ones_empty_thought(monkeypatch):
    tokenizer = chat_tokenizer(TURNS + ASK.replace(r"t\n", r"t\n<think>\n\n</think>\n\n"))
    model = tiny(vocabulary_size=tokenizer.vocabulary_size)
    parts = model, random_params(model), tokenizer, Settings({"name": "stack"}, ())
    chatting, starts = TrainedModel(*parts), []
    first = [{"role": "user", "content": "the cat sat on a mat"}]
    second = [*first, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "so"}]
    expected = TrainedModel(*parts).chat(second, temperature=0, max_tokens=8)
    chatting.chat(first, max_tokens=1)
    monkeypatch.setattr(sampling, "prefill", lambda *it: starts.append(it[4]) or decoding.prefill(*it))
    assert chatting.chat(second, temperature=0, max_tokens=8) == expected
    assert starts[0] > len(tokenizer.encode(first[0]["content"]))


def test_kept_conversations_make_way_by_their_size():
    prefixes = PrefixCache(8, 100)
    for token, size in enumerate([40, 40, 40, 200]):
        prefixes.keep([token], np.zeros((1, size), np.uint8))
    assert [prefixes.recall([token])[1] for token in range(4)] == [0, 1, 1, 0]


@pytest.mark.slow
def test_an_imported_model_is_scored_in_windows_shorter_than_a_long_context(tmp_path, monkeypatch):
    notes, model = [], tiny()
    monkeypatch.setattr(ssmjax.Reporter, "note", lambda _, message: notes.append(message))
    (text := tmp_path / "text.txt").write_bytes(bytes(TEXT.tolist()) * 15)
    imported = TrainedModel(model, random_params(model), BYTES, Settings({"name": "stack"}, ()))
    assert ssmjax.evaluate(imported, data=text)["seq_len"] == 2048
    assert any("windows of 2,048" in note and "131,072" in note for note in notes)
