"""`logprobs` and `echo`, through the real OpenAI client, against the model's own logits."""

import itertools

import httpx
import jax
import numpy as np
import openai
import pytest

import ssmjax
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.models.gpt import GPT
from ssmjax.serving import engine as engines
from ssmjax.settings.schema import Settings
from tests.data_layer.test_tokenizers import MAKERS
from tests.support import random_params, story

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
CONTEXT = 528  # more than one piece of a prompt


@pytest.fixture(scope="module")
def trained():
    tokenizer = SubwordTokenizer.learn(280, [story(2000)])
    model = GPT(vocabulary_size=tokenizer.vocabulary_size, depth=1, width=16, heads=1, context=CONTEXT)
    return ssmjax.TrainedModel(model, random_params(model), tokenizer, Settings({}))


@pytest.fixture(scope="module")
def server(trained):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines.Engine, "warm_up", lambda _: None)  # only the programs that these tests use
        patch.setattr(engines, "BATCHES", (4,))
        with ssmjax.serve(trained, port=0) as server:
            yield server


@pytest.fixture(scope="module")
def complete(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=120) as client:
        yield lambda **fields: client.completions.create(model="any", **fields)


@pytest.fixture(scope="module")
def true_logs(trained):
    call = jax.jit(lambda tokens: jax.nn.log_softmax(trained.model(trained.params, tokens[None])[0][0]))
    return lambda tokens: np.asarray(call(np.pad(tokens, (0, CONTEXT - len(tokens)))))[: len(tokens)]


@pytest.mark.slow
def test_a_batch_of_token_ids_as_the_harness_sends_it(complete, true_logs):
    prompts = [np.random.default_rng(size).integers(280, size=size).tolist() for size in (1, 9, 520, CONTEXT)]
    reply = complete(prompt=prompts, max_tokens=1, temperature=0, logprobs=1, echo=True, seed=1234)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        logs, found = true_logs(prompt), choice.logprobs
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        expected = [*logs[np.arange(len(prompt) - 1), prompt[1:]], logs[-1].max()]
        np.testing.assert_allclose(found.token_logprobs[1:], expected, rtol=1e-5)
        highest = [max(it.values()) for it in found.top_logprobs[1:]]
        np.testing.assert_allclose(highest, logs.max(axis=1), rtol=1e-5)
        assert np.equal(highest, found.token_logprobs[1:]).tolist() == [*(logs.argmax(axis=1)[:-1] == prompt[1:]), True]


@pytest.mark.slow
def test_drawn_tokens_have_the_model_s_own_scores_whole_or_streamed(complete, trained, true_logs):
    fields = {"prompt": "the é cat", "max_tokens": 40, "temperature": 0.05, "seed": 2}
    [choice], ids = complete(**fields, logprobs=3, echo=True).choices, trained.tokenizer.encode("the é cat")
    found = choice.logprobs
    assert choice.text == "the é cat" + complete(**fields).choices[0].text
    assert found.tokens[found.tokens.index(r"bytes:\xc3") + 1] == r"bytes:\xa9"
    for token, offset in zip(found.tokens[: len(ids) + 1], found.text_offset, strict=False):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)
    first = list(found.top_logprobs[len(ids)].values())
    np.testing.assert_allclose(first[:3], np.sort(true_logs(ids)[-1])[:-4:-1], rtol=1e-5)
    assert all(top[token] == own for token, own, top, _ in list(zip(*columns(found), strict=True))[1:])
    chunks = [columns(chunk.choices[0].logprobs) for chunk in complete(**fields, logprobs=3, stream=True)]
    assert [[*itertools.chain(*it)] for it in zip(*chunks, strict=True)] == [it[len(ids) :] for it in columns(found)]
    [alone] = complete(prompt="the é cat", max_tokens=0, logprobs=0, echo=True).choices
    assert alone.logprobs.token_logprobs == found.token_logprobs[: len(ids)]
    assert {len(it) for it in alone.logprobs.top_logprobs[1:]} == {1}


def columns(logprobs):
    return logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, logprobs.text_offset


def test_the_token_that_ends_a_text_is_listed_and_an_added_start_is_not(complete, trained, true_logs, monkeypatch):
    ids = [0, *trained.tokenizer.encode("the cat")]
    logs = true_logs(ids)
    monkeypatch.setattr(trained.tokenizer, "prompt_start", (0,))
    monkeypatch.setattr(trained.tokenizer, "other_endings", (logs[-1].argmax(),))
    [choice] = complete(prompt="the cat", max_tokens=5, temperature=0, logprobs=1, echo=True).choices
    assert (choice.text, choice.finish_reason) == ("the cat", "stop")
    assert "".join(choice.logprobs.tokens[:-1]) == "the cat"
    expected = [*logs[np.arange(len(ids) - 1), ids[1:]], logs[-1].max()]
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected, rtol=1e-5)


def test_a_prompt_must_fit_the_context_with_its_start_token(complete, trained, monkeypatch):
    def code(prompt, **fields):
        with pytest.raises(openai.BadRequestError) as refusal:
            complete(prompt=prompt, **fields)
        return refusal.value.code

    assert complete(prompt="~" * CONTEXT, max_tokens=1).usage.prompt_tokens == CONTEXT
    for prompt in ("~" * (CONTEXT + 1), [1] * (CONTEXT + 1), ["a", "~" * 9000], "~" * 300_000):
        assert code(prompt) == code(prompt, stream=True) == "context_length_exceeded"
    assert code("a", n=33) == "invalid_request"
    monkeypatch.setattr(trained.tokenizer, "prompt_start", (0,))
    assert code("~" * CONTEXT) == "context_length_exceeded"


def test_a_prompt_may_spell_special_tokens_and_gets_one_start_token(complete, trained, monkeypatch):
    def score(prompt):
        reply = complete(prompt=prompt, max_tokens=0, echo=True, logprobs=0)
        return reply.usage.prompt_tokens, reply.choices[0].logprobs.tokens

    end = "<|endoftext|>"
    assert score(f"a{end}b") == (3, ["a", end, "b"])
    monkeypatch.setattr(trained.tokenizer, "prompt_start", (trained.tokenizer.end_of_text,))
    assert score(f"a{end}") == (3, ["a", end])
    assert score(f"{end}a") == (2, [end, "a"])


@pytest.mark.parametrize("name", ["byte", "char", "bpe", "llama-like"])
def test_the_bytes_of_a_text_s_tokens_are_those_of_the_text(name):
    tokenizer, text = MAKERS[name](), "a é\xad\x7f🙂 a" if name != "char" else "a a"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).lstrip() == text.encode()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"logprobs": 21}, "at most 20 in logprobs"),
        ({"logprobs": -1}, "0 or more"),
        ({"logprobs": True}, "whole number"),
        ({"logprobs": 20, "n": 3, "max_tokens": 8000}, "500,000 log-probabilities"),
        ({"logprobs": 1, "echo": True, "prompt": [1] * (CONTEXT + 1)}, f"max_length={CONTEXT}"),
        ({"prompt_logprobs": 0}, "does not support prompt_logprobs"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, body, message):
    reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
