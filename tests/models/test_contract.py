"""What every language model must do."""

import codecs
import functools

import jax
import numpy as np
import pytest

from ssmjax import UserError
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.simple import CharacterTokenizer
from ssmjax.inference import decoding
from ssmjax.inference.sampling import Sampling, complete, generate
from ssmjax.models.dlm.model import DLM
from ssmjax.models.gpt import GPT
from ssmjax.models.modern import Modern
from ssmjax.models.registry import MODELS
from ssmjax.models.ssm import SSM
from ssmjax.ops.defaults import on_cpu
from ssmjax.settings import plugins
from tests.support import DELTA, random_params

HYBRID = {"vocabulary_size": 260, "width": 12, "heads": 2, "context": 1101}
plugins.trust({"model.mixers": [DELTA]})
EXAMPLES = {
    "dlm": DLM(vocabulary_size=260, width=12, rank=5),
    "ssm": SSM(vocabulary_size=260, depth=2, width=12, heads=2, ngrams=3, ngram_rows=50, dropout=0.1),
    "ssm-linear": SSM(vocabulary_size=260, depth=2, width=12, recurrence="linear", rematerialize=True),
    "gpt": GPT(vocabulary_size=260, depth=2, width=12, heads=2, context=1101, linear_bias=True, dropout=0.1),
    "ssm-hybrid": SSM(**HYBRID, depth=3, mixers=("exclusive", "attention"), rematerialize=True),
    "gpt-hybrid": GPT(**HYBRID, depth=2, mixers=("attention", "linear"), norm="post"),
    "mamba2": Modern(
        **HYBRID, depth=1, mixers=("mamba2",), mixer_options={"head_size": 4, "groups": 2, "state_size": 5}
    ),
    "deltanet": SSM(**HYBRID, depth=1, mixers=("deltanet",), mixer_options={"negative_eigenvalues": True}),
    "plug-in": SSM(**HYBRID, depth=1, mixers=(DELTA,), mixer_options={"head_size": 4}),
}
BYTES = named_tokenizer("byte")
TOKENS = np.random.default_rng(0).integers(256, size=(2, 65)).astype(np.int32)


QUICK = ("dlm", "ssm", "gpt")


@pytest.fixture(
    scope="module", params=[pytest.param(it, marks=() if it in QUICK else pytest.mark.slow) for it in EXAMPLES]
)
def subject(request):
    model = EXAMPLES[request.param]
    params = jax.device_put(random_params(model))
    return model, params, functools.partial(jax.jit(model.__call__), params)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_every_model_has_an_example():
    assert {type(model) for model in EXAMPLES.values()} == set(MODELS.values())


def test_whole_split_and_stepwise_passes_agree(subject):
    model, _, call = subject
    state, steps = model.initial_state(2), []
    for position in range(65):
        logits, state = call(TOKENS[:, position : position + 1], state)
        steps.append(logits)
    stepwise = np.concatenate(steps, axis=1)
    assert stepwise.std() > 0.05
    for length in (1, 2, 63, 64, 65):
        logits, state = call(TOKENS[:, :length], model.initial_state(2))
        assert_close(logits, stepwise[:, :length])
        if length < 65:
            assert_close(call(TOKENS[:, length:], state)[0], stepwise[:, length:])


@pytest.mark.slow
def test_padding_leaves_a_short_prompts_state_alone(subject):
    model, params, call = subject
    long = np.resize(TOKENS, 1100)  # more than one piece
    prompts = [long[:0], long[:1], long[:63], long]
    batched = call(np.ones((4, 1), np.int32), decoding.prefill(model, params, prompts))[0]
    for row, prompt in enumerate(prompts):
        # The model is causal, so one long pass gives the answer for every length.
        alone = np.resize(np.append(prompt, 1), 1101).astype(np.int32)
        assert_close(batched[row, 0], call(alone[None])[0][0, len(prompt)])


@pytest.mark.slow
def test_a_reset_forgets_everything(subject):
    model, _, call = subject
    resets = np.zeros((2, 65), bool)
    resets[0, 2] = resets[1, 63] = True
    logits, state = call(TOKENS, resets=resets)
    assert_close(logits[0, 2:], call(TOKENS[:, 2:], model.initial_state(2))[0][0])
    assert_close(logits[1, :63], call(TOKENS[:, :63], model.initial_state(2))[0][1])
    after_two = call(TOKENS[:, 63:], model.initial_state(2))[1]
    assert_close(call(TOKENS[:, :1], state)[0][1], call(TOKENS[:, :1], after_two)[0][1])


@pytest.mark.slow
def test_greedy_text_follows_the_logits_alone_or_in_a_batch(subject):
    model, params, call = subject
    ids, state, drawn = np.array([[ord("a")], [ord("a")]], np.int32), model.initial_state(2), []
    for _ in range(40):  # more than one call of the compiled loop
        logits, state = call(ids, state)
        ids = np.asarray(logits[..., :256].argmax(-1))
        drawn.append(ids[0, 0])
    greedy = Sampling(max_tokens=40, temperature=0)
    # Like ssmjax, an unfinished decoder leaves out a last character that more bytes could complete.
    expected = codecs.getincrementaldecoder("utf-8")("replace").decode(bytes(map(int, drawn)))
    assert complete(model, params, BYTES, ["a"], greedy) == [expected]
    assert complete(model, params, BYTES, ["a", "a much longer prompt"], greedy)[0] == expected


@pytest.mark.slow
def test_twenty_prompt_lengths_compile_a_bounded_number_of_programs(subject):
    model, params, _ = subject
    before = decoding._prefill._cache_size(), decoding.drawing_program(on_cpu(), True)._cache_size()
    for length in range(0, 120, 6):
        complete(model, params, BYTES, ["x" * length], Sampling(max_tokens=1 + length, temperature=length / 100))
    assert decoding._prefill._cache_size() - before[0] <= 2
    # From a fresh state, and from one on the device.
    assert decoding.drawing_program(on_cpu(), True)._cache_size() - before[1] <= 2


@pytest.mark.slow
def test_streamed_text_never_splits_a_character(subject, monkeypatch):
    model, params, _ = subject
    text, real = "a" * 30 + "🙂" * 10, decoding.draw_tokens
    remaining = list(text.encode())

    def spell(*arguments):
        tokens, *rest = real(*arguments)
        return np.array([[remaining.pop(0) if remaining else 0] for _ in tokens], np.int32), *rest

    monkeypatch.setattr("ssmjax.inference.sampling.draw_tokens", spell)
    pieces = [piece for _, piece in generate(model, params, BYTES, [""], Sampling(max_tokens=70))]
    assert len(pieces) > 1
    assert "".join(pieces) == text


@pytest.mark.slow
def test_unknown_characters_are_named_and_an_empty_prompt_works(subject):
    model, params, _ = subject
    letters = CharacterTokenizer("\nab")
    with pytest.raises(UserError, match="é"):
        complete(model, params, letters, ["abé"], Sampling())
    [text] = complete(model, params, letters, [""], Sampling(max_tokens=50, seed=0))
    assert len(text) == 50  # and so never one of the model's padding rows
    assert [text] == complete(model, params, letters, ["\n"], Sampling(max_tokens=50, seed=0))
