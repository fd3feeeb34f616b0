"""Plug-ins that are each broken in one way, and what `ssmjax check` and training say about them."""

import json

import pytest

import ssmjax
from ssmjax.training import plugin_checks
from tests.support import SMALL_SSM, flags, manual_example

PLUGINS = """
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import ssmjax


class Average(nn.Module):
    width: int
    fault: str = ""

    def initial_state(self, batch_size):
        return jnp.full((batch_size, self.width), 1.0 if self.fault == "fresh" else 0.0)

    @nn.compact
    def __call__(self, x, state, segments):
        fault, marks = self.fault, dict(vars(segments))
        if fault in ("lengths", "resets", "forks"):
            marks[fault] = None
        if fault == "stateless" or (fault == "restarts" and x.shape[1] > 1):
            state = 0 * state
        state, y = ssmjax.Segments(**marks).scan(lambda h, x: (0.9 * h + 0.1 * x,) * 2, state, x)
        y += {"future": x.mean(1, keepdims=True), "batch": x.mean(0)}.get(fault, 0)
        if fault == "nan":
            y = jnp.log(y)
        if fault == "root":
            y += jnp.linalg.norm(self.param("offset", nn.initializers.zeros, (3,)))
        if fault == "shape":
            state = state[:, :1]
        if fault == "crash":
            y = y.no_such_method()
        y = nn.Dropout(0.1, deterministic=not self.has_rng("dropout"))(y)
        return nn.Dense(self.width, kernel_init=nn.initializers.zeros)(y), state  # at first it hides every fault


class Chunked(nn.Module):
    width: int
    chunk: int = 64
    fault: str = ""

    def initial_state(self, batch_size):
        return jnp.zeros((batch_size, self.width))

    @nn.compact
    def __call__(self, x, state, segments):
        def step(h, x):
            return (0.9 * h + 0.1 * x,) * 2

        fault, parts = self.fault, []
        if fault == "input" and x.shape[1] > 1:
            x = jax.lax.stop_gradient(x)
        if segments.lengths is not None or segments.forks is not None:
            state, y = segments.scan(step, state, x)
            return nn.Dense(self.width)(y), state
        for start in range(0, x.shape[1], self.chunk):
            part = x[:, start : start + self.chunk]
            resets = None if segments.resets is None else segments.resets[:, start : start + self.chunk]
            if start and (fault == "cut" or (fault == "packed" and resets is not None)):
                state = jax.lax.stop_gradient(state)
            if start and fault == "lost":
                state = 0 * state
            state, y = ssmjax.Segments(part.shape[:2], resets=resets).scan(step, state, part)
            parts.append(y)
        return nn.Dense(self.width)(jnp.concatenate(parts, 1)), state


def cell(state, decay, drive):
    return decay * state + drive


def peeking(state, decay, drive):
    return decay * state + drive.mean(0)


careless = ssmjax.Recurrence(cell, lambda *inputs: ssmjax.Recurrence(cell)(*inputs[:3], None))


@dataclass(frozen=True, kw_only=True)
class Sums(ssmjax.LanguageModel):
    def plan(self):
        return {"table": {"rows": ssmjax.Parameter((self.vocabulary_size,) * 2, lambda _, shape: np.zeros(shape))}}

    def initial_state(self, batch_size):
        return np.zeros((batch_size, self.vocabulary_size), np.float32)

    def features(self, params, tokens, state, *, lengths=None, resets=None, key=None):
        sums = state[:, None] + params["table"]["rows"][tokens].cumsum(1)
        return sums, sums[:, -1]

    def logits(self, params, features):
        return features
"""
ALL = {"finite", "causality", "rows", "stepwise", "split", "padding", "resets", "forks", "gradients", "backward"}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    return tmp_path / "mine.py"


@pytest.mark.parametrize(
    ("fault", "failed", "words"),
    [
        ("nan", ["finite"], "NaN"),
        ("future", ["causality"], "sees the future"),
        ("batch", ["rows"], "other rows"),
        ("stateless", ["stepwise"], "a token at a time"),
        ("restarts", ["padding", "resets", "split"], "then the rest"),
        ("lengths", ["padding"], "segments.real"),
        ("resets", ["resets", "forks"], "segments.resets"),
        ("fresh", ["resets", "forks"], "fresh="),
        ("forks", ["forks"], "decisions"),
        ("root", ["gradients"], "mixer.offset"),
        ("shape", ["shapes"], "float32[2, 1]"),
        ("crash", ["shapes"], "at line 34 with AttributeError"),
    ],
)
@pytest.mark.slow
def test_each_fault_of_a_mixer_is_named(fault, failed, words, file):
    report = ssmjax.check(f"{file}:Average", settings={"model.mixer_options.fault": fault, "model.width": 8})
    assert (report["ok"], list(report["problems"])) == (False, failed)
    assert words in " ".join(report["problems"].values())


@pytest.mark.parametrize(
    ("fault", "chunk", "words"),
    [
        ("cut", 64, "From position 64 on"),
        ("cut", 128, "From position 128 on"),
        ("input", 64, "From position 0 on"),
        ("packed", 128, "only with resets"),
        ("lost", 128, "Over 285 tokens"),
    ],
)
@pytest.mark.slow
def test_a_fault_between_chunks_is_named_and_placed(fault, chunk, words, file):
    options = {"model.mixer_options.fault": fault, "model.mixer_options.chunk": chunk, "model.width": 8}
    problems = ssmjax.check(f"{file}:Chunked", settings=options)["problems"]
    assert list(problems) == ["backward"]
    assert words in problems["backward"] and "stop_gradient" in problems["backward"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "failed", "words"),
    [
        ("peeking", ["rows"], "other rows"),
        ("careless", ["scan"], "when keep is given"),
        ("Sums", ["padding", "resets"], "`lengths`"),
    ],
)
def test_cells_scans_and_whole_models_are_checked(name, failed, words, file, cli):
    report = json.loads(cli("check", f"{file}:{name}", "--json", status=1).out)
    assert list(report["problems"]) == failed
    assert words in report["problems"][failed[0]]


@pytest.mark.slow
def test_sound_code_passes(file, cli, tmp_path):
    assert "keeps the contract" in cli("check", f"{file}:Average").out
    assert set(ssmjax.check(f"{file}:Chunked")["passed"]) == ALL
    assert set(ssmjax.check(f"{manual_example('bigram.py', tmp_path)}:Bigram")["passed"]) == ALL
    assert set(ssmjax.check("exclusive")["passed"]) == ALL | {"scan"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt", {"model.depth": 2, "model.width": 16, "model.mixers": "linear,attention"}),
        ("mamba2", {}),
        ("stack", {"model.depth": 3, "model.width": 16, "model.mixers": "kda,deltaproduct,mamba3"}),
        ("ssm", {"model.ngrams": 2}),
        ("dlm", {}),
    ],
)
@pytest.mark.slow
def test_built_in_names_pass(name, settings):
    """Each kind of name, and the mixers that the contract suite lacks."""
    assert ssmjax.check(name, settings=settings)["problems"] == {}


def test_a_wrong_name_is_the_users_mistake(file, cli):
    assert "defines no 'Nothing'" in cli("check", f"{file}:Nothing", status=2).err
    assert "flax.linen.Module" in cli("check", f"{file}:np", status=2).err
    assert "Did you mean 'attention'" in cli("check", "atention", status=2).err


@pytest.mark.slow
def test_training_checks_new_code_once_and_refuses_it_every_time(file, cli, corpus, tmp_path, monkeypatch):
    checked, real = [], plugin_checks.check_model
    monkeypatch.setattr(plugin_checks, "check_model", lambda *a, **k: checked.append(a[1]) or real(*a, **k))
    settings = SMALL_SSM | {"steps": 1, "model.mixers": f"{file}:Average", "model.mixer_options.fault": "lengths"}

    def train(out, status=2):
        return cli("train", "ssm-tiny", "--data", corpus, "--out", tmp_path / out, *flags(settings), status=status).err

    assert "breaks the contract. Padding" in train("first")
    assert "breaks the contract. Padding" in train("second")
    assert len(checked) == 1
    file.write_text(PLUGINS.replace("marks[fault] = None", "pass"))
    assert "breaks the contract" not in train("mended", status=0)
    assert len(checked) == 2
