import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.inference.decoding import Filter, Penalties, _likeliest, _score, choose
from ssmjax.inference.sampling import Continuation, Decoder, Row, Sampling, complete
from ssmjax.models.gpt import GPT
from tests.convert.support import sentence_pieces
from tests.data_layer.test_tokenizers import llama_like
from tests.support import random_params

PROBABILITIES = np.array([0.1, 0.4, 0.0, 0.2, 0.3], np.float32)


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("temperature", "limits", "expected"),
    [
        (1.0, None, [1, 4, 0, 2, 3]),
        (0.5, None, [1, 16, 0, 4, 9]),
        (0.0, None, [0, 1, 0, 0, 0]),
        (1.0, (3, 1.0), [0, 4, 0, 2, 3]),
        (1.0, (5, 0.65), [0, 4, 0, 0, 3]),
        (1.0, (2, 0.5), [0, 1, 0, 0, 0]),
        (1.0, (5, 1e-6), [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_chosen_in_proportion(temperature, limits, expected):
    uniforms = np.linspace(0, 1 - 2**-24, 1000, dtype=np.float32)
    logits = np.tile(np.log(PROBABILITIES + 1e-45) + 50, (1000, 1))
    limits = limits and Filter(*(np.full(1000, it) for it in limits))
    counts = np.bincount(jax.jit(choose)(logits, uniforms, np.full(1000, temperature), limits), minlength=5)
    np.testing.assert_allclose(counts / 1000, np.array(expected) / sum(expected), atol=0.003)
    assert ((counts == 0) == (np.array(expected) == 0)).all()


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("temperature", "limits", "min_p", "expected"),
    [
        (1.0, None, 0.6, [0, 4, 0, 0, 3]),
        (0.5, None, 0.6, [0, 1, 0, 0, 0]),  # after the temperature
        (1.0, (5, 0.5), 0.6, [0, 4, 0, 0, 3]),  # after top-p
        (1.0, None, 1.0, [0, 1, 0, 0, 0]),
    ],
)
def test_min_p_is_a_share_of_the_likeliest_token(temperature, limits, min_p, expected):
    uniforms = np.linspace(0, 1 - 2**-24, 1000, dtype=np.float32)
    logits = np.tile(np.log(PROBABILITIES + 1e-45), (1000, 1))
    limits = limits and Filter(*(np.full(1000, it) for it in limits))
    penalties = Penalties(np.ones(1000), np.full(1000, min_p), np.zeros((1000, 5), bool))
    chosen = jax.jit(choose)(logits, uniforms, np.full(1000, temperature), limits, penalties)
    np.testing.assert_allclose(np.bincount(chosen, minlength=5) / 1000, np.array(expected) / sum(expected), atol=0.003)


def test_a_repetition_penalty_lowers_logits_of_either_sign():
    logits = np.array([[3, 2], [3, 1], [-2, -3], [-1, -3]], np.float32)
    penalties = Penalties(np.full(4, 2.0), np.zeros(4), np.tile([True, False], (4, 1)))
    assert jax.jit(choose)(logits, np.zeros(4), np.zeros(4), None, penalties).tolist() == [1, 0, 1, 0]


@pytest.fixture(scope="module")
def short_context():
    model = GPT(vocabulary_size=256, depth=1, width=8, heads=2, context=10)
    return model, jax.device_put(random_params(model)), named_tokenizer("byte")


@pytest.mark.parametrize("penalty", [1e6, 1e300])
def test_the_penalty_covers_the_whole_prompt_and_all_that_was_drawn_past_the_context(short_context, penalty):
    model, params, byte = short_context
    row = Row(byte, np.arange(100), Sampling(40, 0, repetition_penalty=penalty), np.random.default_rng(0))
    decoder, drawn = Decoder(model, byte, [1]), []
    while len(drawn) < 40:
        drawn += decoder.advance(params, [row])[0].tolist()
    assert min(drawn) >= 100
    assert len(set(drawn)) == len(drawn)


def test_a_rows_penalties_are_its_own_wherever_it_sits(short_context):
    model, params, byte = short_context
    options = [{}, {"repetition_penalty": 5}, {"min_p": 0.9}, {"repetition_penalty": 0.2}]
    samplings = [Sampling(max_tokens=30, temperature=0.3, seed=0, **it) for it in options]
    alone = [complete(model, params, byte, ["abc"], it)[0] for it in samplings]
    assert len(set(alone)) == 4
    texts = {Row(byte, "abc", it, np.random.default_rng(0).spawn(1)[0]): "" for it in samplings}
    decoder, chance = Decoder(model, byte, (1, 4)), np.random.default_rng(0)
    while going := [row for row in texts if not row.text.finished]:
        chosen = [row for row in going if chance.random() < 0.6] or going
        for row, tokens in zip(chosen, decoder.advance(params, chosen, 3), strict=True):
            texts[row] += row.text.push(tokens)
    assert list(texts.values()) == alone


@given(
    some.text("abé", min_size=1), some.lists(some.text("abé", min_size=1, max_size=3), max_size=2), some.integers(1, 5)
)
def test_text_ends_before_the_first_stop_string_however_it_arrives(text, stops, size):
    tokenizer = named_tokenizer("byte")
    ids = tokenizer.encode(text)
    row, shown = Continuation(tokenizer, ids[:0], Sampling(max_tokens=len(ids), stop=tuple(stops))), ""
    for start in range(0, len(ids), size):
        shown += "" if row.finished else row.push(ids[start : start + size])
    end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
    assert row.finished
    assert shown == (text if end is None else text[: end - max(len(it) for it in stops if text[:end].endswith(it))])


def test_end_of_text_ends_a_sample():
    tokenizer = named_tokenizer("byte")
    tokenizer.end_of_text = 0
    row = Continuation(tokenizer, np.zeros(0, int), Sampling())
    assert row.push(np.array([104, 105, 0, 104])) == "hi"
    assert row.finished


@pytest.mark.parametrize("prompt", ["a\n", "a🙂", "a"])
def test_no_part_of_a_prompt_is_repeated_and_a_leading_space_is_kept(prompt):
    tokenizer = llama_like()
    following = tokenizer.encode("a a")[1:]
    assert (
        Continuation(tokenizer, tokenizer.encode(prompt), Sampling(max_tokens=len(following))).push(following) == " a"
    )


@pytest.mark.parametrize("tokenizer", [sentence_pieces(), named_tokenizer("byte")], ids=["byte tokens", "bytes"])
def test_only_a_cut_character_is_lost_and_whole_ones_are_shown_at_once(tokenizer):
    text = "雨の日 🦆é שלום"
    ids = tokenizer.encode(text)[-len(text.encode()) + (tokenizer.name == "pieces") :]
    ends = {
        len(tokenizer.encode(text[:n])) - len(tokenizer.encode(text)) + len(ids): n for n in range(1, len(text) + 1)
    }
    for length in range(1, len(ids) + 1):
        expected = text[: max((n for end, n in ends.items() if end <= length), default=0)]
        assert Continuation(tokenizer, ids[:0], Sampling(max_tokens=length)).push(ids) == expected
        unfinished = Continuation(tokenizer, ids[:0], Sampling())
        assert "".join(unfinished.push(token) for token in ids[:length, None]) == expected


@pytest.mark.parametrize("ending", [b"\x9b", b"\xff", "\ufffd".encode()])
def test_the_length_limit_keeps_a_last_byte_that_begins_no_character(ending):
    for tokenizer, first_byte in ((named_tokenizer("byte"), 0), (sentence_pieces(), 3)):
        ids = np.array([*b"a", *ending]) + first_byte
        assert Continuation(tokenizer, ids[:0], Sampling(max_tokens=len(ids))).push(ids) == "a\ufffd"


def test_an_invalid_byte_spares_its_neighbours():
    tokenizer = sentence_pieces()
    rain = tokenizer.encode("雨")[1:]
    ids = np.concatenate([rain, rain[:2], rain, rain[1:2], rain])
    row = Continuation(tokenizer, ids[:0], Sampling(max_tokens=len(ids)))
    assert tokenizer.decode(ids) == "".join(row.push(token) for token in ids[:, None]) == "雨\ufffd雨\ufffd雨"


@pytest.mark.numerical
def test_scoring_a_prompt_does_not_sort_the_vocabulary():
    logits, tokens = np.zeros((1, 16, 4096), np.float32), np.zeros((1, 16), np.int32)
    assert " sort(" not in jax.jit(_score, static_argnums=2).lower(logits, tokens, 4000).compile().as_text()


@pytest.mark.numerical
@pytest.mark.parametrize("levels", [3, 20, 10**6])  # with few, most weights are tied
def test_top_k_and_top_p_keep_what_a_sort_in_float64_keeps(levels):
    random = np.random.default_rng(levels)
    weights = np.exp(-20 * random.integers(levels, size=(200, 300)) / levels).astype(np.float32)
    weights[:, ::7] = 0
    top_k = random.choice([1, 2, 40, 290, 300], 200).astype(np.int32)
    top_p = np.r_[1e-45, 1, 1, random.random(197)].astype(np.float32)
    expected = np.zeros(weights.shape, bool)
    for row, (own, k, p) in enumerate(zip(np.float64(weights), top_k, top_p, strict=True)):
        order = np.argsort(-own, kind="stable")[:k]
        count = k if p == 1 else 1 + np.searchsorted(own[order].cumsum(), p * own[order].sum())
        expected[row, order[:count]] = True
    np.testing.assert_array_equal(jax.jit(_likeliest)(weights, Filter(top_k, top_p)), expected)
