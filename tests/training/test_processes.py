"""Real processes, signals, limits and devices."""

import os
import pty
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import ssmjax
from benchmarks import kill_and_resume
from tests.support import SMALL_DLM, assert_same_run, finish, flags, losses, start, wait_until

SETTINGS = SMALL_DLM | {"schedule": "constant", "save.keep_best": False}


def command(corpus, run, **settings):
    named = {key.replace("__", "."): value for key, value in settings.items()}
    return ["train", "--stage", "manifold", "--data", corpus, "--out", run, *flags(SETTINGS | named)]


def has_stepped(run):
    return (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size > 2000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_finishes_the_step_and_saves_and_a_second_writer_is_refused(cli, corpus, tmp_path, number):
    run = tmp_path / "run"
    process = start(*command(corpus, run, steps=10**7))
    try:
        wait_until(lambda: has_stepped(run), process)
        assert "Another process" in cli("resume", run, status=2).err
    finally:
        process.send_signal(number)
    out, _ = finish(process, 128 + number)
    assert f"ssmjax resume {run}" in out
    cli(*command(corpus, tmp_path / "whole", steps=len(losses(run))))
    assert_same_run(tmp_path / "whole", run)


@pytest.mark.slow
def test_sigkill_during_a_save(cli, corpus, tmp_path):
    run, partial = tmp_path / "run", tmp_path / "run/snapshots/partial"
    process = start(*command(corpus, run, steps=300, save__every_steps=5))

    def frozen_in_a_later_save():
        if not (any(partial.glob("weights*")) and any(partial.parent.glob("1-*"))):
            return False
        process.send_signal(signal.SIGSTOP)
        return partial.exists() or process.send_signal(signal.SIGCONT)

    wait_until(frozen_in_a_later_save, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert "damaged" not in cli("resume", run, "--set", "save.every_steps=100").err
    assert sorted(path.name for path in partial.parent.iterdir())[-2:] == ["1-manifold-0000200", "1-manifold-0000300"]
    cli(*command(corpus, tmp_path / "whole", steps=300))
    assert_same_run(tmp_path / "whole", run)


@pytest.mark.slow
def test_sigkill_at_random_moments(corpus, tmp_path):
    arguments = ["--stage", "manifold", "--stage", "base", "--data", str(corpus), "--steps", "60", *flags(SMALL_DLM)]
    assert kill_and_resume.trial([*arguments, "--set", "save.every_steps=10"], tmp_path, kills=3, seed=0).identical


@pytest.mark.parametrize("steps", [3, 40], ids=["final save", "background save"])
@pytest.mark.slow
def test_a_failed_save_keeps_the_only_checkpoint(cli, corpus, tmp_path, steps):
    cli(*command(corpus, tmp_path, steps=2, save__keep=1, save__every_steps=4, model__width=64))
    process = start("resume", tmp_path, "--steps", steps)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))  # room for logs, not for weights
    _, error = finish(process, 1)
    assert error.splitlines()[-1].startswith("error: Could not write")
    assert ssmjax.describe(tmp_path)["progress"]["step"] == 2
    assert len(losses(tmp_path)) <= 8


@pytest.fixture
def small_disk(tmp_path):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True)
    if mounted.returncode:
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("every", [3, 10**6], ids=["filled by checkpoints", "filled by the log"])
def test_a_full_disk(cli, corpus, small_disk, every):
    run = small_disk / "run"
    cli(*command(corpus, run, steps=2, save__keep=1000, save__every_steps=every))
    error = cli("resume", run, "--steps", 10**5, status=1).err
    assert "No space left on device" in error.splitlines()[-1]
    assert np.isfinite(ssmjax.load(run).params["manifold"]["embeddings"]).all()


@pytest.mark.numerical
@pytest.mark.slow
def test_saved_on_two_devices_moved_and_resumed_on_one(cli, corpus, tmp_path, monkeypatch):
    two = {"JAX_NUM_CPU_DEVICES": "2"}
    assert "2 x cpu" in finish(start(*command(corpus, tmp_path / "run", steps=5), environment=two))[1]
    shutil.move(tmp_path / "run", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    cli("resume", "moved", "--steps", 10)
    cli(*command(corpus, "whole", steps=10))
    np.testing.assert_allclose([it[2] for it in losses("moved")], [it[2] for it in losses("whole")], rtol=1e-4)


@pytest.mark.slow
def test_a_dropped_terminal_saves_and_stops(corpus, tmp_path):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "ssmjax", *map(str, command(corpus, tmp_path, steps=10**7))]
    # Tests that run under nohup would pass their ignored SIGHUP on, which a login does not.
    log_in = (
        "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL);"
        "os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
    )
    process = subprocess.Popen([sys.executable, "-c", log_in, *line], stdin=theirs)
    try:
        os.close(theirs)
        wait_until(lambda: has_stepped(tmp_path), process)
        os.close(ours)
        assert process.wait(240) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert ssmjax.describe(tmp_path)["progress"]["step"] == len(losses(tmp_path))


@pytest.mark.slow
def test_neither_a_hangup_under_nohup_nor_a_closed_pipe_stops_training(corpus, tmp_path):
    line = ["nohup", sys.executable, "-m", "ssmjax", *map(str, command(corpus, tmp_path, steps=1500))]
    process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        process.stdout.close()
        wait_until(lambda: has_stepped(tmp_path), process)
        process.send_signal(signal.SIGHUP)
        assert process.wait(240) == 0
    finally:
        process.kill()
    assert ssmjax.describe(tmp_path)["progress"]["step"] == 1500


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["moved", "deleted"])
def test_training_follows_its_folder_and_leaves_the_next_run_of_that_name_alone(cli, corpus, tmp_path, fate):
    def files():
        return {path: (path.stat().st_mtime, path.is_file() and path.read_bytes()) for path in run.rglob("*")}

    run, old = tmp_path / "run", tmp_path / "run-old"
    process = start(*command(corpus, run, steps=10**7, save__every_steps=50 if fate == "moved" else "none"))
    try:
        wait_until(lambda: has_stepped(run), process)
        run.rename(old)
        if fate == "deleted":
            shutil.rmtree(old)
        cli(*command(corpus, run, steps=2))
        before = files()
    finally:
        process.terminate()
    out, error = finish(process, 128 + signal.SIGTERM if fate == "moved" else 1)
    assert files() == before
    if fate == "moved":
        assert f"ssmjax resume {old}" in out
        assert ssmjax.describe(old)["progress"]["step"] == len(losses(old))
    else:
        assert "was deleted" in error and "saved" not in out
