"""Sweeps, with real child processes and real signals."""

import json
import os
import signal
import statistics
import subprocess

import filelock
import pytest

import ssmjax
from ssmjax.cli.sweep import read_vary
from ssmjax.experiments import grid, pool
from ssmjax.settings import recipes
from tests.support import SMALL_SSM, assert_same_run, finish, flags, start, wait_until

QUICK = SMALL_SSM | {"steps": 3}


@pytest.mark.parametrize(
    ("assignment", "setting", "expected"),
    [
        ("model.mixers=linear,attention", "mixers", [["linear"], ["attention"]]),
        ("model.mixers=linear, [linear, attention]", "mixers", [["linear"], ["linear", "attention"]]),
        ('model.mixers=["linear","attention"],[linear]', "mixers", [["linear", "attention"], ["linear"]]),
        ('samples.prompts=["a, ]b"],[c,d]', "prompts", [("a, ]b",), ("c", "d")]),
    ],
)
def test_brackets_keep_a_value_with_commas_whole(assignment, setting, expected):
    chosen = [recipes.load_recipe("ssm-tiny", it.settings) for it in grid.trials(read_vary([assignment]), range(1))]
    assert [(it.model | vars(it.samples))[setting] for it in chosen] == expected


def test_names_are_distinct_safe_and_kept_when_the_grid_grows():
    awkward = ["a,b", "a+b", "../a", "___a", "a" * 300, "a" * 301, "[a]"]
    names = [it.name for it in grid.trials({"data.field": awkward}, range(2))]
    assert len(set(names)) == 14 and all(len(it) < 200 and not set(it) & set("/[]") for it in names)
    (small,) = grid.trials({"steps": [1], "model.mixers": ["linear,attention"]}, range(3, 4))
    large = grid.trials(
        {"model.mixers": ["mamba2", ["linear", "attention"]], "steps": (2, 1), "seed": [5, 3]}, range(1)
    )
    assert small.name == "model.mixers=linear+attention,steps=1,seed=3" and small in large and len(large) == 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--vary steps", "an empty value"),
        ("--vary steps=1,,2", "an empty value"),
        ("--vary model.mixers=[a,b", "bracket"),
        ("--vary steps=1 --vary steps=2", "twice"),
        ("--vary steps=1,1", "twice"),
        ("--vary optimizer.learning_rate=0.01,1e-2", "twice"),
        ("--vary model.dropout=0.1,.10", "twice"),
        ("--vary budget=60s,1m", "twice"),
        ("--vary step=1,2", "Did you mean 'steps'"),
        ("--vary steps=1,many", "whole number"),
        ("--vary steps=1,2 --steps 3", "both varied and set"),
        ("--vary seed=1,2 --seeds 2", "Leave one of them out"),
        ("--seeds 0", "between 1 and 10,000"),
        ("--seeds 9000 --vary steps=1,2", "18,000 trials"),
        ("--parallel 0", "at least 1"),
        ("--share 0/2", "names no share"),
        ("--stop-after soon", "not a duration"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(cli, tmp_path, monkeypatch, options, cause):
    monkeypatch.delattr(subprocess, "Popen")
    assert cause in cli("sweep", "ssm-tiny", "--out", tmp_path / "out", *options.split(), status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("platform", "environment", "name", "expected"),
    [
        ("cuda", {}, "CUDA_VISIBLE_DEVICES", ["0", "1"]),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "5,GPU-8f2,1"}, "CUDA_VISIBLE_DEVICES", ["5", "GPU-8f2"]),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "4,5,6"}, "HIP_VISIBLE_DEVICES", ["0", "1"]),
        ("rocm", {"CUDA_VISIBLE_DEVICES": "2,3,4"}, "HIP_VISIBLE_DEVICES", ["2", "3"]),
        ("tpu", {}, "TPU_VISIBLE_CHIPS", ["0", "1"]),
    ],
)
def test_each_child_gets_one_of_the_allowed_devices(platform, environment, name, expected):
    assert [it.variables[name] for it in pool.places(platform, 3, 2, environment)] == expected
    with pytest.raises(ssmjax.UserError, match="there are 3"):
        pool.places(platform, 3, 4, environment)


def whereabouts():
    print("This must stay out of the pipe.")
    return os.environ["CUDA_VISIBLE_DEVICES"], os.sched_getaffinity(0)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux can pin a process")
def test_a_child_stays_in_its_place():
    core = max(os.sched_getaffinity(0))
    worker = pool.start_worker(pool.Place({"CUDA_VISIBLE_DEVICES": "3"}, (core,)))
    try:
        assert worker.call(whereabouts) == ("3", {core})
    finally:
        worker.close()


@pytest.mark.slow
def test_a_trial_is_the_run_that_train_gives_and_a_bad_one_ends_nothing(cli, corpus, tmp_path):
    options = ["--data", corpus, *flags(QUICK), "--seed", 4]
    printed = cli("sweep", "ssm-tiny", *options, "--vary", "model.heads=3,4", "--out", tmp_path, status=1)
    cli("train", "ssm-tiny", *options, "--set", "model.heads=4", "--out", tmp_path / "alone")
    assert_same_run(tmp_path / "model.heads=4,seed=4", tmp_path / "alone")
    scores = ssmjax.evaluate(tmp_path / "alone")
    good, bad, *_, failure = (line for line in printed.out.splitlines() if "heads=" in line)
    assert good.split()[:4] == ["heads=4", "1", f"{scores['bits_per_byte']:.4f}", f"{scores['loss']:.4f}"]
    assert bad.split()[:5] == ["heads=3", "0", "of", "1", "-"] and "heads=3,seed=4: " in failure


def steps_done(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


@pytest.mark.slow
def test_signals_stop_the_whole_sweep_and_it_goes_on_exactly_even_after_a_kill(corpus, tmp_path):
    # Slow enough to be caught in the middle, and only for as long as this file exists.
    (brake := tmp_path / "brake").touch()
    (recipe := tmp_path / "braked.py").write_text(
        "import os, time\nfrom ssmjax.runs.logs import Logs\nfrom ssmjax.settings.recipes import read_recipe\n"
        "get_config = lambda: read_recipe('ssm-tiny')\n"
        "write = Logs.unbraked = getattr(Logs, 'unbraked', Logs.write_step)\n"
        f"Logs.write_step = lambda *given: (time.sleep(0.1 * os.path.exists({str(brake)!r})), write(*given))\n"
    )
    settings, out = QUICK | {"steps": 300}, tmp_path / "out"
    command = ["sweep", recipe, "--data", corpus, *flags(settings), "--seeds", 2, "--out", out]
    first, second = out / "seed=0", out / "seed=1"
    for send, number in [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL)]:
        before, process = steps_done(first), start(*command, process_group=0)
        wait_until(lambda before=before: steps_done(first) > before, process)
        send(process.pid, number)
        printed, _ = finish(process, -number if number == signal.SIGKILL else 128 + number)  # and the child's pipes
        assert number == signal.SIGKILL or f"Stopped by {number.name}" in printed
        assert ssmjax.load(first).progress.step == steps_done(first) < 300 and not second.exists()

    process = start(*command, process_group=0)
    before = steps_done(first)
    wait_until(lambda: steps_done(first) > before, process)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    kept = list(ssmjax.read_metrics(first))[:before]
    brake.unlink()
    with filelock.FileLock(first / "ssmjax.lock"):  # as if the killed sweep's child were still saving
        process = start(*command, "--json")
        assert any("Waiting for another process" in line for line in process.stderr)
    trials = json.loads(finish(process)[0])["trials"]
    assert list(ssmjax.read_metrics(first))[:before] == kept
    assert_same_run(first, ssmjax.train("ssm-tiny", data=corpus, settings=settings, out=tmp_path / "alone").run)
    losses = [ssmjax.evaluate(run)["loss"] for run in (first, second)]
    assert trials[0]["mean"]["loss"] == pytest.approx(statistics.mean(losses), rel=1e-5)
    assert trials[0]["spread"]["loss"] == pytest.approx(statistics.stdev(losses), abs=1e-5)


@pytest.mark.slow
def test_a_crash_and_an_exception_fail_only_their_trials(corpus, tmp_path):
    (tmp_path / "faults.py").write_text(
        "import os\nfrom dataclasses import dataclass\nimport ssmjax\n\n@dataclass(frozen=True)\n"
        "class Faulty(ssmjax.Objective):\n    fault: str = ''\n"
        "    def __call__(self, model, params, batch, context):\n"
        "        if self.fault == 'crash': os.kill(os.getpid(), 9)\n"
        "        if self.fault == 'raise': raise KeyError('mine')\n"
        "        logits, _ = model(params, batch['tokens'])\n"
        "        return {'loss': ssmjax.mean(logits[..., 0] ** 2, batch['mask'])}, None\n"
    )
    settings, vary = (
        QUICK | {"objective": f"{tmp_path}/faults.py:Faulty"},
        {"objective.fault": ["crash", "raise", "no"]},
    )
    crashed, raised, last = ssmjax.sweep("ssm-tiny", data=corpus, settings=settings, vary=vary, out=tmp_path / "out")[
        "trials"
    ]
    assert "SIGKILL" in crashed["error"] and raised["error"] == "KeyError: 'mine'" and last["state"] == "finished"


@pytest.mark.slow
@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="it needs two cores")
def test_shares_and_parallel_trials_make_one_sweep_with_one_preparation(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "cache"))
    given = {"data": corpus, "settings": QUICK, "seeds": 3, "out": tmp_path / "out"}
    assert [it["seed"] for it in ssmjax.sweep("ssm-tiny", share="1/2", parallel=2, **given)["trials"]] == [0, 2]
    runs = sorted(given["out"].iterdir())
    assert [it.name for it in runs] == ["seed=0", "seed=2"]
    times = [json.loads((run / "status.json").read_text()) for run in runs]
    assert max(it["started_at"] for it in times) < min(it["ended_at"] for it in times)

    made = [*tmp_path.glob("cache/tokens/*/tokens.bin"), *tmp_path.glob("cache/baselines/*.json")]
    stamps, logs = [it.stat().st_mtime_ns for it in made], [(run / "metrics.jsonl").read_bytes() for run in runs]
    assert [it["state"] for it in ssmjax.sweep("ssm-tiny", **given)["trials"]] == ["finished"] * 3
    assert len(made) == 2 and [it.stat().st_mtime_ns for it in made] == stamps
    assert [(run / "metrics.jsonl").read_bytes() for run in runs] == logs

    with pytest.raises(ssmjax.UserError, match="batch_size was 4 and is now 2"):
        ssmjax.sweep("ssm-tiny", **given | {"settings": QUICK | {"batch_size": 2}, "seeds": 4})
    assert not (given["out"] / "seed=3").exists()


@pytest.mark.slow
def test_missing_data_is_one_error_and_the_time_limit_is_the_whole_sweeps(corpus, tmp_path):
    command = ["sweep", "ssm-tiny", "--seeds", 50, "--out", tmp_path / "out"]
    _, error = finish(start(*command, "--data", tmp_path / "absent.txt"), 2)
    assert error.count("\n") == 1 and "absent.txt" in error and not (tmp_path / "out").exists()
    printed, _ = finish(start(*command, "--data", corpus, "--stop-after", "1s"))
    assert "Stopped by time limit" in printed and "0 of 50" in printed
