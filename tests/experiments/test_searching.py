"""Matching and tuning: the searches on made-up scores, and one tiny sweep that uses them all."""

import json
import math
import os
import signal
import subprocess
from pathlib import Path

import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.errors import Diverged
from ssmjax.experiments import gauges, grid, held_out, matching, pool, sizing, sweep, tuning
from ssmjax.experiments.held_out import HeldOutScores
from ssmjax.experiments.trials import Study
from ssmjax.models.mixers import deltanet
from ssmjax.models.registry import build_model
from ssmjax.runs import trial_record
from ssmjax.settings import recipes
from ssmjax.training import step_log
from ssmjax.training.stopping import Stop
from tests.support import SMALL_SSM, flags

RATE = "optimizer.learning_rate"


def searched(loss, first_values, **options):
    search = tuning.Search(first_values, **options)
    for wanted in tuning.rounds({"only": search}):
        for _, value in wanted:
            assert value not in search.losses
            search.record(value, loss(value))
    return search


@pytest.mark.parametrize("power", range(-6, 7))
def test_a_search_ends_with_worse_neighbours_even_past_trials_that_diverge(power):
    best = 0.01 * 2.0**power
    search = searched(lambda rate: math.nan if rate > 1.5 * best else abs(math.log(rate / best)), [0.01])
    assert search.best == best and not search.is_at_edge and {best / 2, best * 2} <= search.losses.keys()
    assert len(search.losses) <= abs(power) + 3


def test_a_search_has_limits_and_says_when_it_ended_at_one():
    endless = searched(lambda rate: -rate, [1.0, 3.0])
    assert endless.is_at_edge and endless.best == 3 * 2**tuning.MOST_EXTENSIONS
    bounded = searched(lambda share: -share, [0.2], allows=lambda share: share < 1)
    assert bounded.is_at_edge and bounded.best == 0.8
    assert sorted(searched(lambda size: size, [6]).losses) == [1, 3, 6, 12]
    assert not searched(lambda rate: None, [1.0]).has_result
    assert list(searched(lambda rate: -1, [1.0], perfect=-1).losses) == [1.0]
    assert searched(lambda rate: 0, [1.0]).best == 1.0


def test_the_nearest_size_is_round_and_makes_a_model():
    dial = sizing.Dial(96, lambda size: None if size % 3 else 1000 + size)
    assert sizing.nearest(dial, 1500, 0).size == 501
    assert sizing.nearest(dial, 1380, 0.005).size == 384
    assert sizing.nearest(dial, 10, 0.005).size == 3


def decide(tmp_path, corpus, recipe, wish, vary, **changes):
    study = Study(recipe, tmp_path, HeldOutScores(), recipes.changes(changes, corpus))
    trials = {trial.name: trial for trial in grid.trials(vary, range(1))}
    found = matching.match(study, trials, wish, pool.ThisProcess(Stop(None), ssmjax.Reporter()))
    settings = [recipes.load_recipe(recipe, study.changes_of(it) | found.changes[it.name]) for it in trials.values()]
    return found, [arrays.count(build_model(it, 256).plan()) for it in settings]


@pytest.mark.slow
def test_a_block_without_an_mlp_sets_the_target_and_a_poor_size_gets_a_better_one(tmp_path, corpus):
    vary = {"model.mixers": ["attention", "mamba2", "deltanet"]}
    found, counts = decide(tmp_path, corpus, "transformer-small", "parameters", vary)
    assert max(counts) / min(counts) <= 1.03 and not found.complaint
    assert [list(it) for it in found.changes.values()] == [["model.mlp_width"], [], ["model.mlp_width"]]
    found, counts = decide(tmp_path, corpus, "transformer-small", "parameters:model.depth", vary)
    assert f"{max(counts) / min(counts) - 1:.1%}" in found.complaint and "model.mlp_width" in found.complaint


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--match size", "Unknown thing to match"),
        ("--match seconds --share 1/2", "no --share"),
        (f"--tune {RATE} --share 1/2", "no --share"),
        ("--tune optimizer.name", "a number above 0"),
        ("--tune model.width --set model.width=32 --match parameters", "would undo"),
        ("--match state:model.width --vary model.width=8,16", "both varied and matched"),
        ("--vary model.mixers=linear,mamba2 --set-for mamba:steps=2", "Did you mean 'mamba2'"),
        ("--vary steps=1,2 --set-for 1:steps=3", "both varied and set"),
        ("--set-for steps=3", "incomplete"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(cli, tmp_path, monkeypatch, options, cause):
    monkeypatch.delattr(subprocess, "Popen")
    assert cause in cli("sweep", "ssm-tiny", "--out", tmp_path / "out", *options.split(), status=2).err


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(sweep, "Pool", pool.ThisProcess)  # a child would take seconds to start


@pytest.mark.slow
def test_a_sweep_matches_tunes_tests_once_and_goes_on(cli, corpus, tmp_path, in_this_process, monkeypatch):
    monkeypatch.setattr(sweep, "_FIGURES", ("tokens",))
    out = tmp_path / "out"
    settings = {key: it for key, it in SMALL_SSM.items() if key != "model.depth"} | {"steps": 3, RATE: 0.48}
    command = ["sweep", "ssm-tiny", "--data", corpus, *flags(settings), "--out", out, "--seeds", 2]
    command += ["--vary", "model.depth=1,2", "--match", "parameters", "--tune", RATE, "--set-for", "2:batch_size=2"]
    (copied := tmp_path / "copied.txt").write_text(Path(corpus).read_text()[:2000])
    assert "also in the training text" in cli(*command, "--test-data", copied, status=2).err

    (test := tmp_path / "test.txt").write_text(" ".join(str(n * n) for n in range(200)))
    result = json.loads(cli(*command, "--test-data", test, "--json").out)
    rows = result["trials"]
    assert [(row["group"], row["seed"]) for row in rows] == [(f"depth={n}", seed) for n in (1, 2) for seed in (0, 1)]
    assert rows[0]["matched"] and rows[2]["parameters"] == pytest.approx(rows[0]["parameters"], rel=0.03)
    assert rows[0]["tokens"] == 2 * rows[2]["tokens"]
    for row in rows:
        losses = {it["tuned"][RATE]: it["loss"] or math.inf for it in result["search"] if it["group"] == row["group"]}
        assert min(losses) < row["tuned"][RATE] == min(losses, key=losses.get) < max(losses)
    assert {row.get("scored_on") for row in result["search"] if row["loss"]} == {"validation"}
    assert rows[0]["loss"] == pytest.approx(ssmjax.evaluate(rows[0]["run"], data=test)["loss"])
    assert {row["run"]: row["loss"] for row in ssmjax.compare([out])} == {row["run"]: row["loss"] for row in rows}
    assert len(result["files"]) == 3 and all(map(os.path.getsize, result["files"]))

    monkeypatch.setattr(ssmjax, "evaluate", None)
    monkeypatch.setattr(step_log.StepLog, "add", None)
    assert json.loads(cli(*command, "--test-data", test, "--json").out)["trials"] == rows
    assert sum(trial_record.read(run).role == "final" for run in out.glob("*seed=*")) == 4


@pytest.mark.slow
def test_a_copy_of_a_built_in_mixer_ties_with_it(corpus, tmp_path, in_this_process):
    source = Path(deltanet.__file__).read_text()
    (copy := tmp_path / "mine.py").write_text(source.replace("DeltaNet", "Mine").replace('"deltanet"', '"mine"'))
    settings = {"model.width": 16, "model.depth": 1, "steps": 3, "seq_len": 16, "batch_size": 2, "samples.tokens": 0}
    vary = {"model.mixers": [f"{copy}:Mine", "deltanet"]}
    found = ssmjax.sweep("transformer-small", data=corpus, settings=settings, vary=vary, out=tmp_path / "out")
    first, second = found["trials"]
    assert first["verdict"] == second["verdict"] == "tie"
    assert first["loss"] == pytest.approx(second["loss"], abs=1e-3)  # their gradients are summed in another order


@pytest.mark.slow
def test_a_seed_that_diverges_leaves_its_group_unranked_in_sweep_and_compare(corpus, tmp_path, in_this_process):
    arguments = {"data": corpus, "settings": SMALL_SSM | {"steps": 2}, "seeds": 2, "out": tmp_path / "out"}

    def each(_, function, calls, *others):
        for name, argument in calls.items():
            try:
                yield name, function(argument, reporter=ssmjax.Reporter())
            except Diverged as error:
                yield name, error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool.ThisProcess, "each", each)
        patch.setattr(held_out, "has_diverged", lambda run: run.name == "seed=1")
        rows = ssmjax.sweep("ssm-tiny", **arguments)["trials"]
    assert [(row["state"], row["rank"]) for row in rows] == [("finished", None), ("failed", None)]
    assert [row["rank"] for row in ssmjax.compare([arguments["out"]])] == [None, None]


@pytest.mark.slow
def test_a_signal_during_the_last_step_leaves_that_trial_finished(corpus, tmp_path):
    (recipe := tmp_path / "signalling.py").write_text(
        "import os, signal\nfrom ssmjax.training.step_log import StepLog\n"
        "from ssmjax.settings.recipes import read_recipe\nget_config = lambda: read_recipe('ssm-tiny')\n"
        f"if os.getpid() != {os.getpid()}:\n"
        "    add = StepLog.plain_add = getattr(StepLog, 'plain_add', StepLog.add)\n"
        "    StepLog.add = lambda *given: (signal.raise_signal(signal.SIGTERM), add(*given))\n"
    )
    result = ssmjax.sweep(recipe, data=corpus, settings=SMALL_SSM | {"steps": 1}, seeds=2, out=tmp_path / "out")
    assert [row["state"] for row in result["trials"]] == ["finished", "unfinished"]
    assert result["stopped_by"] == signal.SIGTERM.name and result["trials"][0]["loss"] > 0


@pytest.mark.slow
def test_states_agree_through_each_mixers_own_size(tmp_path, corpus):
    vary = {"model.mixers": ["deltanet", "mamba2", "attention"]}
    found, _ = decide(tmp_path, corpus, "transformer-small", "state", vary)
    adjusted = [key.rpartition(".")[2] for changes in found.changes.values() for key in changes]
    assert adjusted == ["state_size", "window"] and sizing.spread(found.amounts) <= 0.1


def test_timings_are_kept_and_grow_with_the_steps(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(gauges._Stopwatch, "_time", lambda _, settings: 0.01 * settings.model["depth"])
    vary = {"model.depth": [1, 4]}
    found, _ = decide(tmp_path, corpus, "ssm-tiny", "seconds", vary, steps=128)
    assert list(found.changes.values()) == [{}, {"steps": 32}]
    matching.store(found, Study("ssm-tiny", tmp_path, HeldOutScores()))
    monkeypatch.setattr(matching.folders, "stored_runs", lambda _: {"a trial": None})
    monkeypatch.delattr(gauges._Stopwatch, "_time")
    found, _ = decide(tmp_path, corpus, "ssm-tiny", "seconds", vary, steps=256)
    assert list(found.changes.values()) == [{}, {"steps": 64}]
    with pytest.raises(ssmjax.UserError, match="began with --match seconds"):
        decide(tmp_path, corpus, "ssm-tiny", "state", vary)
