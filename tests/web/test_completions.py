"""The endpoint as the real OpenAI client sees it."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import ssmjax
from ssmjax.serving import engine as engines
from ssmjax.serving.completion_request import CompletionRequest
from tests.data_layer.test_tokenizers import llama_like
from tests.support import SMALL_SSM, story

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of every completion


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("served") / "story"
    return ssmjax.train("ssm-tiny", data=corpus, out=out, settings=SMALL_SSM | {"steps": 40}).run


@pytest.fixture(scope="module")
def trained(run):
    return ssmjax.load(run)


@pytest.fixture(scope="module")
def server(run):
    with ssmjax.serve(run, port=0) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=60) as client:
        yield client


def post(server, body):
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)


def open_request(server, **body):
    """A request whose client can hang up at any moment."""
    host, port = server.url.removeprefix("http://").split(":")
    connection, content = socket.create_connection((host, int(port)), timeout=60), json.dumps(body)
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    )
    return connection


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["story"]
    assert client.models.retrieve("story").owned_by == "ssmjax"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")
    with pytest.raises(openai.NotFoundError, match="Use /v1/completions"):
        client.chat.completions.create(model="story", messages=[])


def test_whole_and_streamed_completions_are_those_of_sample(client, trained):
    options = {"max_tokens": 70, "temperature": 1.5, "seed": 3}
    expected = trained.sample("the é", **options)
    whole = client.completions.create(model="story", prompt="the é", **options)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (6, 70, 76)
    extra = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(model="story", prompt="the é", **options, **extra)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert len(chunks) > 1
    assert last.usage == whole.usage


def test_several_prompts_choices_ids_echoes_and_stops(client, trained):
    reply = client.completions.create(model="story", prompt=["the c", "a d"], n=2, echo=True, stop=" ", temperature=0)
    expected = [prompt + trained.sample(prompt, temperature=0, stop=" ") for prompt in ("the c", "a d") for _ in "ab"]
    assert [(it.index, it.text, it.finish_reason) for it in reply.choices] == [
        (*it, "stop") for it in enumerate(expected)
    ]
    assert reply.usage.completion_tokens == sum(map(len, expected)) - 16 + 4  # less the prompts, plus the stops
    by_ids = client.completions.create(model="story", prompt=list(b"the c"), stop=" ", temperature=0, echo=True)
    assert by_ids.choices[0].text == expected[0]
    assert client.completions.create(model="story", prompt="", max_tokens=0).choices[0].text == ""


def test_concurrent_clients_each_get_their_own_text(client, trained):
    def options(n):
        return {"prompt": f"{n} the", "max_tokens": 100 + 7 * n, "seed": n, "temperature": 1.0}

    def ask(n):
        reply = client.completions.create(model="story", stream=n % 2 == 0, **options(n))
        return "".join(chunk.choices[0].text for chunk in (reply if n % 2 == 0 else [reply]))

    with ThreadPoolExecutor(40) as clients:  # more than there are slots
        texts = list(clients.map(ask, range(40)))
    assert texts == [trained.sample(**options(n)) for n in range(40)]
    assert len(set(texts)) == 40


def test_a_paced_stream_comes_a_token_at_a_time_and_never_early(client, trained):
    options, started = {"max_tokens": 20, "temperature": 0}, time.monotonic()
    stream = client.completions.create(
        model="", prompt="a", stream=True, extra_body={"tokens_per_second": 50}, **options
    )
    assert [chunk.choices[0].text for chunk in stream] == list(trained.sample("a", **options))
    assert time.monotonic() - started >= 19 / 50


def test_a_pace_that_is_finer_than_the_timers_keeps_the_order(client, trained):
    options = {"max_tokens": 600, "temperature": 1.5, "seed": 0}
    stream = client.completions.create(
        model="", prompt="a", stream=True, extra_body={"tokens_per_second": 5000}, **options
    )
    assert "".join(chunk.choices[0].text for chunk in stream) == trained.sample("a", **options)


@pytest.mark.parametrize("extreme", [{"top_p": 0}, {"top_p": 1e-60}, {"top_k": 1, "temperature": 1e3}])
def test_the_narrowest_filters_keep_the_likeliest_token(server, trained, extreme):
    assert post(server, {"prompt": "a", **extreme}).json()["choices"][0]["text"] == trained.sample(
        "a", max_tokens=16, temperature=0
    )


def text_for(client, **fields):
    fields = {"max_tokens": 60, "temperature": 1.5, "seed": 3} | fields
    return client.completions.create(model="story", prompt="the c", extra_body=fields).choices[0].text


@pytest.mark.parametrize("option", [{"repetition_penalty": 3}, {"min_p": 0.5}])
def test_a_request_the_command_and_python_apply_a_penalty_alike(client, cli, run, trained, option):
    text = text_for(client, **option)
    assert text != text_for(client)
    options = {"max_tokens": 60, "temperature": 1.5, "seed": 3} | option
    assert text == trained.sample("the c", **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert cli("sample", run, "--prompt", "the c", *flags).out == f"the c{text}\n"


def test_other_servers_names_are_honoured(client):
    assert text_for(client, repeat_penalty=3) == text_for(client, repetition_penalty=3) != text_for(client)
    for name in ("n_predict", "max_new_tokens", "max_completion_tokens"):
        assert text_for(client, max_tokens=None, **{name: 60}) == text_for(client)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 0},
        {"top_k": -1},
        {"logprobs": False},
        {"min_p": 0, "repetition_penalty": 1, "n": 2, "best_of": 2, "user": "me", "logit_bias": {}},
        {"use_beam_search": False, "stop_token_ids": [], "min_tokens": 0, "skip_special_tokens": True},
        {"n_predict": -1, "repeat_penalty": 1, "repeat_last_n": 64, "mirostat": 0, "mirostat_tau": 5, "logit_bias": []},
    ],
)
def test_a_field_that_is_off_changes_nothing(client, fields):
    assert text_for(client, **fields) == text_for(client)


def test_special_tokens_cannot_be_added_or_skipped_where_that_would_matter():
    for name in ("add_special_tokens", "skip_special_tokens"):
        tokenizer = llama_like()
        assert CompletionRequest.parse({name: False}, tokenizer).rows
        with pytest.raises(ssmjax.UserError, match=name):
            CompletionRequest.parse({name: True}, tokenizer)


def test_a_short_request_is_answered_before_long_prompts_that_came_first(client, trained, monkeypatch):
    submitted, both, finished_before = [], threading.Event(), []
    submit, read, advance = engines.Engine.submit, engines.Decoder.prefill, engines.Decoder.advance

    def note(self, jobs):
        submit(self, jobs)
        submitted.append(jobs)
        if len(submitted) == 2:
            both.set()

    def read_slowly(self, params, row):
        assert both.wait(60)
        time.sleep(0.02)  # so that no machine reads a long prompt in one turn
        return read(self, params, row)

    def watch(self, params, rows, most):
        if submitted[1][0].row in rows:
            finished_before.append(sum(job.row.text.finished for job in submitted[0]))
        return advance(self, params, rows, most)

    prompts, options = [story(8192, seed) for seed in range(2)], {"max_tokens": 8, "temperature": 0}
    expected = [trained.sample(prompt, **options) for prompt in [*prompts, "a"]]
    monkeypatch.setattr(engines.Engine, "submit", note)
    monkeypatch.setattr(engines.Decoder, "prefill", read_slowly)
    monkeypatch.setattr(engines.Decoder, "advance", watch)
    with ThreadPoolExecutor(1) as other:
        long = other.submit(client.completions.create, model="story", prompt=prompts, **options)
        eventually(lambda: submitted)
        short = client.completions.create(model="story", prompt="a", **options)
    assert [choice.text for choice in [*long.result().choices, *short.choices]] == expected
    assert set(finished_before) == {0}


def test_no_tokens_may_be_asked_for(server):
    assert post(server, {"max_tokens": 0, "stop": "x"}).json()["usage"]["completion_tokens"] == 0
    assert '"finish_reason": "length"' in post(server, {"max_tokens": 0, "stream": True, "tokens_per_second": 35}).text


def test_slow_streams_neither_block_others_nor_run_ahead_and_hear_of_a_shutdown(run, monkeypatch):
    submitted, submit = [], engines.Engine.submit
    monkeypatch.setattr(engines.Engine, "submit", lambda self, jobs: (submit(self, jobs), submitted.append(jobs)))
    slow = {"n": 32, "max_tokens": 500, "tokens_per_second": 1, "stream": True}
    with ssmjax.serve(run, port=0) as server, httpx.stream("POST", f"{server.url}/v1/completions", json=slow) as stream:
        assert post(server, {"prompt": "a" * 1100, "max_tokens": 600}).json()["usage"]["completion_tokens"] == 600
        assert all(0 < job.row.text.tokens < 100 for job in submitted[0])
        server.close()
        assert "shutting down" in stream.read().decode().split("\n\n")[-3]


def test_a_full_queue_is_refused_and_hanging_up_frees_it(server, monkeypatch):
    submitted, submit = [], engines.Engine.submit
    monkeypatch.setattr(engines.Engine, "submit", lambda self, jobs: (submit(self, jobs), submitted.append(jobs)))
    slow, connections = {"n": 32, "max_tokens": 8000, "tokens_per_second": 1}, []
    for stream in (True, True, False):  # seated, waiting, and waiting without a stream
        connections.append(open_request(server, stream=stream, **slow))
        eventually(lambda: len(submitted) == len(connections))
    refused = post(server, {})
    assert refused.status_code == 429
    assert "64 places" in refused.json()["error"]["message"]
    for connection, jobs in zip(connections[::-1], submitted[::-1], strict=True):
        connection.close()
        eventually(lambda jobs=jobs: all(job.cancelled and not job.row.text.finished for job in jobs))
    assert post(server, {}).status_code == 200


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"max_tokens": 8193}, "8,192 tokens"),
        ({"prompt": "a" * 8193}, "8,192 tokens in a prompt"),
        ({"n": 33}, "32 choices"),
        ({"stop": ["a"] * 9}, "8 stop"),
        ({"stop": "a" * 129}, "128 characters"),
        ({"prompt": [256]}, "ids below 256"),
        ({"prompt": {"a": 1}}, "must be text"),
        ({"prompt": ["a", None]}, "must be text"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stream": True, "tokens_per_second": 0}, "at least 1"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 1.5}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"best_of": 3, "n": 2}, "does not support best_of"),
        ({"ignore_eos": True, "min_tokens": 3}, "does not support ignore_eos, min_tokens"),
        ({"stop_token_ids": [10]}, "does not support stop_token_ids"),
        ({"response_format": {"type": "json_object"}}, "does not support response_format"),
        ({"json_schema": {}}, "does not support json_schema"),
        ({"typical_p": 0.9}, "does not support typical_p"),
        ({"mirostat": 2}, "does not support mirostat"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "does not support repeat_last_n"),
        ({"n_predict": 5, "max_tokens": 6}, "n_predict and max_tokens"),
        ([], "JSON object"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, body, message):
    reply = post(server, body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_a_failure_in_decoding_ends_its_requests_and_no_others(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engines.Decoder, "advance", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="division"):
            client.completions.create(model="story", prompt="a")
        with pytest.raises(openai.APIError, match="division"):
            list(client.completions.create(model="story", prompt="a", stream=True))
    assert client.completions.create(model="story", prompt="a").usage.completion_tokens == 16
