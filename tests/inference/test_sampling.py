import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.inference.decoding import Filter, choose
from ssmjax.inference.sampling import Continuation, Sampling
from tests.data_layer.test_tokenizers import llama_like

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
