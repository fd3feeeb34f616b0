import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import ssmjax
from ssmjax.cli.printing import print_summary
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.inference.sampling import Decoder, Row, Sampling
from ssmjax.models.ssm import SSM
from ssmjax.serving import engine as engines
from tests.support import SMALL_DLM, SMALL_SSM, assert_same_run

ASK = {"prompt": "the ", "max_tokens": 40, "temperature": 1, "seed": 0}


class Visitor(ssmjax.Reporter):
    """Calls `visit(url, stage)` from the training thread, each time that steps have been counted."""

    def __init__(self, visit):
        self.visit = visit

    def note(self, message):
        self.url = found[0] if (found := re.search(r"http://\S+/v1", message)) else getattr(self, "url", None)

    @contextmanager
    def task(self, description, total, done=0):
        yield lambda amount, status="": "tokens/s" in status and self.visit(f"{self.url}/completions", description)


def train(recipe, corpus, out, settings, visit=None):
    serving = {"serve": True, "reporter": Visitor(visit)} if visit else {}
    return ssmjax.train(recipe, data=corpus, out=out, settings=settings | {"serve.port": 0}, **serving)


@pytest.mark.slow
def test_the_newest_weights_answer_and_training_is_undisturbed(corpus, tmp_path, capsys, monkeypatch):
    settings, texts, background, done = SMALL_SSM | {"steps": 30}, [], [], threading.Event()

    def keep_asking(url):
        while not done.is_set():
            assert client.post(url, json=ASK | {"n": 2, "stream": True}).status_code == 200

    def visit(url, stage):
        if not texts:
            with monkeypatch.context() as patch:
                patch.setattr(Decoder, "advance", lambda *_: 1 / 0)
                assert client.post(url, json=ASK).status_code == 503
            background.append(others.submit(keep_asking, url))
            assert json.loads((tmp_path / "served/status.json").read_text())["state"] == "running"
        texts.append(client.post(url, json=ASK).json()["choices"][0]["text"])
        if len(texts) == 12:
            done.set()
            background[0].result()

    with ThreadPoolExecutor(1) as others, httpx.Client(timeout=60) as client:
        try:
            summary = train("ssm-tiny", corpus, tmp_path / "served", settings, visit)
        finally:
            done.set()
    assert len(list((summary.run / "snapshots").iterdir())) == 1  # so no answer came from a checkpoint
    assert texts[0] != texts[-1] == ssmjax.load(summary.run).sample(**ASK)
    assert_same_run(summary.run, train("ssm-tiny", corpus, tmp_path / "alone", settings).run)
    assert summary.served["tokens"] > len(texts) * 40
    print_summary(summary)
    assert re.search(r"Trained 1,920 tokens, .* a second.\nServed .* tokens, .* a second", capsys.readouterr().out)


def test_a_stage_that_cannot_speak_says_so(corpus, tmp_path):
    seen = {}

    def visit(url, stage):
        seen[stage] = httpx.post(url, json=ASK, timeout=60).status_code

    settings = SMALL_DLM | {"steps": 2, "serve.port": 0, "data.validation_fraction": 0}
    stages = ["manifold", "base"]
    ssmjax.train(data=corpus, out=tmp_path, stages=stages, settings=settings, serve=True, reporter=Visitor(visit))
    assert seen == {"manifold": 503, "base": 200}
    status = json.loads((tmp_path / "status.json").read_text())
    assert (status["state"], status["stages"][1]["frozen"]) == ("completed", ["manifold"])


def simulate(monkeypatch, calls, pace=None):
    """Seconds of each rest, for a row whose tokens take `calls` seconds, on a clock that only those two advance."""
    clock, rests, waiting, byte = [1.0], [], list(calls), named_tokenizer("byte")

    def advance(self, params, rows, most):
        clock.append(waiting.pop(0))
        engine._closed = not waiting
        return [byte.encode("a")]

    def rest(seconds):
        rests.append(seconds)
        clock.append(seconds + 1e-6)

    monkeypatch.setattr(engines, "time", type("Clock", (), {"monotonic": lambda: sum(clock)}))
    monkeypatch.setattr(Decoder, "advance", advance)
    monkeypatch.setattr(Decoder, "prefill", lambda *_: True)
    engine = engines.Engine(
        SSM(vocabulary_size=256),
        byte,
        engines.SharedWeights(dict.fromkeys(SSM(vocabulary_size=256).plan())),
        ssmjax.Reporter(),
        share=0.25,
    )
    monkeypatch.setattr(engine._changed, "wait", rest)
    engine.submit([engines.Job(Row(byte, "", Sampling(max_tokens=1000), None), lambda pieces: None, pace)])
    engine._run()
    return rests


def test_decoding_keeps_to_its_share_and_a_pace_and_is_never_long_silent(monkeypatch):
    assert 10 / (10 + sum(simulate(monkeypatch, [0.01] * 1000))) == pytest.approx(0.25, abs=0.005)
    assert sum(simulate(monkeypatch, [0.0] * 350, pace=35)) == pytest.approx(10 - 0.5, abs=0.1)  # it stays ahead
    assert max(simulate(monkeypatch, [5, 5, 5, 0.01])) <= 2
