"""Runs whose number of steps changes: by a budget, or when the user raises it."""

import dataclasses
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import ssmjax
from ssmjax.runs.snapshots import Progress
from ssmjax.settings import recipes
from ssmjax.training import budget
from ssmjax.training.experiment import Experiment
from ssmjax.training.schedules import decay_factor, learning_rate_factor, replanned
from tests.support import SMALL_DLM, SMALL_SSM, assert_same_run, flags
from tests.training.slow_machine import slow_machine


@pytest.fixture
def slow_clock(monkeypatch):
    return slow_machine(monkeypatch)


def stored(run):
    return json.loads((run / "run.json").read_text())["settings"]


def factors(run):
    return np.array([line["lr_factor"] for line in ssmjax.read_metrics(run)])


@pytest.mark.parametrize("guess", [20, 20_000])
@pytest.mark.parametrize("drift", [0.6, 1, 1.5])
def test_a_run_ends_on_time_though_the_machines_speed_drifts(corpus, guess, drift):
    settings = recipes.load_recipe("ssm-tiny", SMALL_SSM | {"steps": guess, "data.paths": [corpus]})
    experiment = Experiment(dataclasses.replace(settings, budget="100s"), None, ssmjax.Reporter())
    (stage,) = experiment.stages
    progress = Progress()
    clock = SimpleNamespace(seconds=lambda: totals["seconds"], head_start=10)
    pace = budget.Budget(experiment, progress, budget.Ledger(), clock, lambda stages, ledger: None)
    progress.enter(1, stage.settings.name)
    totals = progress.stages[stage.settings.name]
    for step in (step for _, steps in pace.segments(stage) for step in steps):
        progress.step = totals["steps"] = step
        totals["seconds"] += 0.05 * (drift if totals["seconds"] > 50 else 1)
    assert stage.settings.steps == guess and pace.is_finished()
    (stage,) = pace.stages
    assert 10 + totals["seconds"] == pytest.approx(99, abs=1.5)
    rates = np.array([stage.lr_factor(step) for step in range(1, totals["steps"] + 1)])
    assert rates.max() == pytest.approx(1, abs=0.05) and rates[-1] < 0.01 and abs(np.diff(rates[5:])).max() < 0.01


@pytest.mark.parametrize("steps_per_call", [1, 4])
@pytest.mark.slow
def test_the_stored_plan_gives_the_same_weights_again(slow_clock, corpus, tmp_path, steps_per_call):
    settings = SMALL_SSM | {"steps_per_call": steps_per_call, "optimizer.decay_steps": 5, "optimizer.weight_decay": 0.3}
    summary = ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "timed", settings=settings, budget=40)
    (totals,) = summary.stages.values()
    assert summary.stopped_by is None and totals["steps"] == 37 and totals["scores"]  # the evaluation takes the rest
    assert factors(summary.run)[-1] < 0.05
    ssmjax.train(stored(summary.run) | {"budget": None}, out=tmp_path / "again")
    assert_same_run(summary.run, tmp_path / "again")


@pytest.mark.slow
def test_a_stopped_run_keeps_its_steps(slow_clock, cli, corpus, tmp_path):
    def stop(training):
        if training.step == 9:
            training.stop()

    ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "whole", settings=SMALL_SSM, budget="40s")
    for name in ("command", "resumed"):
        ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / name, settings=SMALL_SSM, budget=40, callbacks=[stop])
    command = ("train", "ssm-tiny", "--data", corpus, "--out", tmp_path / "command", *flags(SMALL_SSM), "--budget")
    cli(*command, "40s")
    cli("resume", tmp_path / "resumed")
    assert_same_run(tmp_path / "whole", tmp_path / "command")
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    assert "can only be raised" in cli(*command, "30s", status=2).err


@pytest.mark.slow
def test_stages_share_the_time_as_they_share_the_recipes_steps(slow_clock, corpus, tmp_path):
    summary = ssmjax.train(
        "dlm", data=corpus, out=tmp_path, stages=["manifold", "base"], settings=SMALL_DLM, budget=100
    )
    first, second = (it["steps"] for it in summary.stages.values())
    assert 95 <= first + second <= 100 and first / second == pytest.approx(300 / 2000, rel=0.15)


def test_a_budget_that_is_spent_at_the_start_still_gives_a_model_and_says_so(cli, corpus, tmp_path):
    printed = cli("train", "ssm-tiny", "--data", corpus, "--out", tmp_path, *flags(SMALL_SSM), "--budget", "0.001s")
    assert "after its budget" in printed.err and "held out" in printed.out


@pytest.mark.parametrize(
    ("options", "message"),
    [(["soon"], "not a duration"), (["0s"], "no time"), (["1m", "--steps", "5"], "either it or --steps")],
)
def test_a_wrong_budget_is_refused(cli, tmp_path, options, message):
    assert message in cli("train", "ssm-tiny", "--out", tmp_path / "run", "--budget", *options, status=2).err
    assert not (tmp_path / "run").exists()


def test_a_finished_run_warms_up_again_and_says_so(cli, corpus, tmp_path):
    for name in ("whole", "stopped"):
        ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / name, settings=SMALL_SSM | {"steps": 20})
    assert "warms up again" in cli("resume", tmp_path / "whole", "--steps", 60).err
    rates = factors(tmp_path / "whole")
    assert rates[19] < 0.1 < 0.7 < rates[20:].max() and np.diff(rates[19:]).max() < 0.2 and rates[-1] < 0.05
    ssmjax.resume(tmp_path / "stopped", settings={"steps": 60}, callbacks=[lambda it: it.step == 22 and it.stop()])
    assert "warms up again" not in cli("resume", tmp_path / "stopped").err
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")


def test_earlier_steps_keep_their_rates_and_decay_however_often_the_plan_changes():
    (stage,) = recipes.load_recipe("ssm-tiny", {"steps": 100, "optimizer.decay_steps": 100}).stages

    def history(stage, until):
        steps = range(1, until + 1)
        return [(learning_rate_factor(stage.schedule, it, stage.steps), decay_factor(stage, it)) for it in steps]

    for plans in itertools.permutations([(2, 900), (50, 120), (100, 400)]):
        current = stage
        for done, steps in plans:
            before, current = history(current, done), replanned(current, done, steps)
            assert history(current, done) == before
            assert decay_factor(current, done + 1) == 100 / steps


@pytest.mark.slow
def test_a_longer_run_gets_less_decay(cli, corpus, tmp_path):
    def train(name, **optimizer):
        settings = SMALL_SSM | {"steps": 8} | {f"optimizer.{key}": value for key, value in optimizer.items()}
        return cli("train", "ssm-tiny", "--data", corpus, "--out", tmp_path / name, *flags(settings)).err

    assert "so 8 get 0.25 of it" in train("scaled", weight_decay=1, adam_weight_decay=2, decay_steps=2)
    assert "weight decay" not in train("plain", weight_decay=0.25, adam_weight_decay=0.5, decay_steps=8)
    assert_same_run(tmp_path / "scaled", tmp_path / "plain")
