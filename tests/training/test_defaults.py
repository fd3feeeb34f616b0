"""Defaults that follow the data and the training window, and models that are refused before any work."""

import json

import pytest

import ssmjax
from ssmjax import UserError
from tests.support import SMALL, SMALL_GPT, SMALL_SSM

PEEK = """
import flax.linen as nn
import jax.numpy as jnp


class Peek(nn.Module):
    def initial_state(self, batch_size):
        return jnp.zeros((batch_size, 1))

    def __call__(self, x, state, segments):
        return jnp.roll(x, -1, axis=1), state
"""
STACK = SMALL | {"model.depth": 1, "model.width": 16, "steps": 1}


def talks(path, replies):
    records = [{"instruction": f"say {number}", "output": it} for number, it in enumerate(replies)]
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def tune(source, data, out, **settings):
    settings |= {"data.validation_fraction": 0, "precision": "fp32"}
    return ssmjax.train("chat", data=data, out=out, init_from=source, settings=settings).run


@pytest.mark.slow
def test_a_mixer_that_reads_ahead_is_refused_by_train_and_sweep(corpus, tmp_path, caplog):
    (tmp_path / "peek.py").write_text(PEEK)
    name = f"{tmp_path / 'peek.py'}:Peek"
    with pytest.raises(UserError, match="sees the future"):
        ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "run", settings=SMALL_SSM | {"model.mixers": name})
    vary, settings = {"model.mixers": ["linear", name]}, SMALL_SSM | {"steps": 1}
    ssmjax.sweep("ssm-tiny", data=corpus, out=tmp_path / "sweep", settings=settings, vary=vary)
    assert "sees the future" in caplog.text
    assert [it.parent.name for it in tmp_path.rglob("run.json")] == ["model.mixers=linear,seed=0"]


@pytest.mark.parametrize(
    ("recipe", "settings", "context"),
    [
        ("transformer-small", {key: it for key, it in STACK.items() if key != "seq_len"}, 256),
        ("transformer-small", STACK, 16),
        ("transformer-small", STACK | {"model.context": 40}, 40),
        ("ssm-tiny", SMALL_SSM | {"model.mixers": "attention", "steps": 1}, 16),
        ("gpt-nano", STACK, 16),
    ],
)
@pytest.mark.slow
def test_the_context_is_the_trained_window_unless_it_is_given(recipe, settings, context, corpus, tmp_path):
    for _ in range(2):  # the same command finds the run again
        run = ssmjax.train(recipe, data=corpus, out=tmp_path / "run", settings=settings).run
    assert ssmjax.load(run).model.context_limit() == context


@pytest.mark.slow
@pytest.mark.parametrize(("count", "settings", "steps"), [(16, {}, 4), (44, {}, 11), (16, {"steps": 7}, 7)])
def test_chat_makes_two_passes_unless_steps_are_given(count, settings, steps, corpus, tmp_path):
    source = ssmjax.new_model("ssm-tiny", data=corpus, settings=SMALL_SSM)
    data = talks(tmp_path / "talks.jsonl", ["yes"] * count)
    for _ in range(2):
        run = tune(source, data, tmp_path / "run", **settings)
    assert [line["step"] for line in ssmjax.read_metrics(run)] == list(range(1, steps + 1))


@pytest.mark.slow
def test_a_long_reply_is_learned_whole_or_refused(corpus, tmp_path):
    data = talks(tmp_path / "talks.jsonl", ["a" * 1500] + ["yes"] * 7)
    unlimited = ssmjax.new_model("ssm-tiny", data=corpus, settings=SMALL_SSM)
    (line,) = ssmjax.read_metrics(tune(unlimited, data, tmp_path / "whole", steps=1))
    assert (line["reply_tokens"], line["shortened"]) == (1501 + 7 * 4, 0)
    limited = ssmjax.new_model("gpt-tiny", data=corpus, settings=SMALL_GPT)
    with pytest.raises(UserError, match=r"1 of the conversations .* context of 16 .*model.context=1507"):
        tune(limited, data, tmp_path / "refused", steps=1)
    (line,) = ssmjax.read_metrics(tune(limited, data, tmp_path / "grown", steps=1, **{"model.context": 1507}))
    assert line["reply_tokens"] == 1501 + 7 * 4


@pytest.mark.slow
@pytest.mark.parametrize(("longer", "steps"), [({"steps": 14}, 14), ({"epochs": 3}, 17)])
def test_a_run_of_epochs_can_be_made_longer_by_its_own_command(longer, steps, corpus, tmp_path):
    source = ssmjax.new_model("ssm-tiny", data=corpus, settings=SMALL_SSM)
    data = talks(tmp_path / "talks.jsonl", ["yes"] * 44)
    for settings in ({}, longer, longer):
        run = tune(source, data, tmp_path / "run", **settings)
    assert len(list(ssmjax.read_metrics(run))) == steps
    with pytest.raises(UserError, match="warmup_steps was 2"):
        tune(source, data, run, **longer, **{"schedule.warmup_steps": 1})


@pytest.mark.slow
def test_a_budget_takes_the_place_of_epochs(corpus, tmp_path):
    source = ssmjax.new_model("ssm-tiny", data=corpus, settings=SMALL_SSM)
    data = talks(tmp_path / "talks.jsonl", ["yes"] * 48)
    for _ in range(2):
        run = tune(source, data, tmp_path / "run", budget="10h")
    assert len(list(ssmjax.read_metrics(run))) == 3 * 48 // 8


@pytest.mark.slow
def test_long_decisions_are_cut_only_when_asked_and_are_scored_on_their_own_records(corpus, tmp_path):
    source = ssmjax.new_model("gpt-tiny", data=corpus, settings=SMALL_GPT)
    records = [{"context": f"{number} " * 20, "choices": ["a", "bc"], "answer": 0} for number in range(20)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = {"data": data, "out": tmp_path / "run", "init_from": source}
    with pytest.raises(UserError, match=r"20 of the decisions .*objective.context_tokens=15"):
        ssmjax.train("decisions", **options)
    summary = ssmjax.train("decisions", **options, settings={"objective.context_tokens": 15})
    loss = summary.stages["decisions"]["scores"]["log_loss"]["value"]
    assert ssmjax.evaluate(summary.run)["terms"]["log_loss"]["value"] == loss
    assert ssmjax.compare([summary.run])[0]["loss"] == pytest.approx(loss)


def test_a_model_that_is_made_in_python_gets_its_window_too(corpus):
    assert ssmjax.new_model("transformer-small", data=corpus, settings=STACK | {"seq_len": 512}).model.context == 512
