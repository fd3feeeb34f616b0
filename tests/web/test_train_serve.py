import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import ssmjax
from ssmjax.cli.printing import print_summary
from ssmjax.inference.sampling import Decoder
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
        if len(texts) == 29:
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
    assert summary.served["tokens"] > 30 * 40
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


def test_decoding_keeps_to_its_share(monkeypatch):
    """On a clock that only decoding and resting advance."""
    from ssmjax.data.tokenizers import named_tokenizer
    from ssmjax.inference import engine as engines
    from ssmjax.inference.sampling import Row, Sampling
    from ssmjax.models.ssm import SSM

    clock, finished = {"decoding": 0.0, "resting": 1.0}, threading.Event()

    def advance(self, params, rows, most):
        clock["decoding"] += 0.01
        return [named_tokenizer("byte").encode("a")]

    def rest(seconds):
        clock["resting"] += 0 if finished.is_set() else seconds + 1e-6

    monkeypatch.setattr(engines, "time", type("Clock", (), {"monotonic": lambda: sum(clock.values())}))
    monkeypatch.setattr(Decoder, "advance", advance)
    monkeypatch.setattr(Decoder, "seat", lambda *_: None)
    byte = named_tokenizer("byte")
    engine = engines.Engine(SSM(vocabulary_size=256), byte, engines.Weights({}), ssmjax.Reporter(), share=0.25)
    monkeypatch.setattr(engine._changed, "wait", rest)
    row = Row(byte, "", Sampling(max_tokens=1000), None)
    engine.submit(
        [engines.Job(row, lambda pieces: pieces[-1].finish and (finished.set(), setattr(engine, "_closed", True)))]
    )
    engine._run()
    assert clock["decoding"] / (sum(clock.values()) - 1) == pytest.approx(0.25, abs=0.005)
