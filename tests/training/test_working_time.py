"""A budget counts the time spent working, whatever interrupts the run."""

import json
import shutil

import pytest

import ssmjax
from tests.support import SMALL_DLM, SMALL_SSM, assert_same_run, flags
from tests.training.slow_machine import slow_machine

WHOLE = 57  # the steps of a minute. The evaluation takes the rest


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    return slow_machine(monkeypatch)


@pytest.fixture
def train(corpus, tmp_path):
    def call(budget=60, **options):
        return ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "run", settings=SMALL_SSM, budget=budget, **options)

    return call


def steps(summary):
    assert summary.stopped_by is None
    return sum(stage["steps"] for stage in summary.stages.values())


def stop_at(step):
    return [lambda training: training.step == step and training.stop()]


def test_a_run_that_stops_before_its_first_measurement_still_gets_its_budget(train, machine):
    stopped = train(stop_after=0)
    machine.now += 10_000
    assert stopped.stopped_by == "time limit"
    assert (
        steps(ssmjax.resume(stopped.run)) == WHOLE + 2
    )  # the two that first measure its speed are part of the restart


def test_a_resumed_run_spends_what_is_left_at_its_new_speed_and_restarts_for_free(train, machine):
    run = train(callbacks=stop_at(20)).run
    machine.pace = 0.5
    machine.compiling = 30
    assert steps(ssmjax.resume(run)) == pytest.approx(20 + 2 * 38, abs=2)


@pytest.mark.parametrize("step", [1, pytest.param(5, marks=pytest.mark.slow), 15])
def test_a_suspension_is_not_counted(train, machine, step, caplog):
    machine.suspended[step] = 3600
    assert steps(train()) == pytest.approx(WHOLE, abs=1)
    assert "after its budget" not in caplog.text


def test_a_long_compilation_leaves_half_of_the_budget_to_train_in(train, machine, caplog):
    machine.compiling = 600
    assert steps(train()) == pytest.approx(WHOLE - 28, abs=1)
    assert "after its budget" in caplog.text


@pytest.mark.slow
def test_so_does_that_of_a_later_stage(machine, corpus, tmp_path):
    def slow_down(training):
        machine.compiling = 600

    options = {"stages": ["manifold", "base"], "settings": SMALL_DLM, "callbacks": [slow_down]}
    summary = ssmjax.train("dlm", data=corpus, out=tmp_path, budget=100, **options)
    assert summary.stages["base"]["steps"] == pytest.approx(87 / 2, abs=4)


def test_a_budget_can_be_raised_and_the_run_is_unfinished_until_it_is_spent(train, cli, corpus):
    run = train(30).run
    before = list(ssmjax.read_metrics(run))
    cli("resume", run, "--budget", "1m", "--stop-after", "0s")
    (row,) = ssmjax.compare([run])
    assert row["unfinished"] and row["seeds"] == 0
    assert steps(train("60s")) == pytest.approx(WHOLE, abs=1)
    after = list(ssmjax.read_metrics(run))
    rates = [line["lr_factor"] for line in after[len(before) :]]
    assert after[: len(before)] == before and max(rates) > 0.5 and rates[-1] < 0.1
    assert steps(train("1m")) == len(after)

    command = ("train", "ssm-tiny", "--data", corpus, *flags(SMALL_SSM), "--out", run)
    assert "give --budget 1m or more" in cli(*command, "--budget", "59s", status=2).err
    assert "give --budget 1m or more" in cli(*command, status=2).err
    assert "either it or --steps" in cli("resume", run, "--budget", "2m", "--steps", 500, status=2).err
    assert steps(ssmjax.resume(run, settings={"steps": 90})) == 90


@pytest.mark.slow
def test_a_run_of_steps_takes_no_budget(cli, corpus, tmp_path):
    ssmjax.train("ssm-tiny", data=corpus, out=tmp_path, settings=SMALL_SSM | {"steps": 2})
    assert "raise --steps instead" in cli("resume", tmp_path, "--budget", "1m", status=2).err


@pytest.mark.slow
def test_settled_steps_stay_whatever_the_speed_after_a_resume(train, machine, tmp_path):
    whole = train().run.rename(tmp_path / "whole")
    run = train(callbacks=stop_at(WHOLE - 8)).run
    machine.pace = 0.1
    assert_same_run(whole, ssmjax.resume(run).run)


@pytest.mark.slow
def test_steps_that_a_kill_lost_are_not_counted(corpus, tmp_path):
    def keep_as_if_killed(training):
        if training.step == 35:
            training.wait_for_saves()
            shutil.copytree(tmp_path / "run", tmp_path / "killed")

    options = {"settings": SMALL_SSM | {"save.every_steps": 18}, "callbacks": [keep_as_if_killed]}
    ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "run", budget=60, **options)
    assert steps(ssmjax.resume(tmp_path / "killed")) == pytest.approx(WHOLE, abs=1)


def test_a_stored_run_that_ended_on_its_recipes_steps_is_unfinished_and_goes_on(corpus, tmp_path):
    """Release 2 left such a run when it was stopped at its first step and then resumed."""
    ssmjax.train("ssm-tiny", data=corpus, out=tmp_path, settings=SMALL_SSM | {"steps": 5})
    stored = json.loads((tmp_path / "run.json").read_text())
    stored["settings"]["budget"] = "1m"
    (tmp_path / "run.json").write_text(json.dumps(stored))
    (row,) = ssmjax.compare([tmp_path])
    assert row["unfinished"] == "its budget has not set its steps" and row["seeds"] == 0
    assert steps(ssmjax.resume(tmp_path)) == pytest.approx(WHOLE, abs=2)
