"""A run that hangs ends with an error, and one that is only slow does not."""

import json
import signal
import threading
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest

import ssmjax
from ssmjax.errors import RunError
from ssmjax.training import clock, stalls
from tests.support import SMALL_SSM, finish, flags, start, wait_until

MIXER = f"{Path(__file__).with_name('hanging.py')}:Hanging"
HANGING = SMALL_SSM | {"model.mixers": MIXER, "batch_size": 5, "steps": 8, "save.every_steps": 2}


@pytest.fixture
def brake(tmp_path):
    yield tmp_path / "brake"
    (tmp_path / "brake").unlink(missing_ok=True)


@pytest.mark.slow
def test_a_hang_is_an_error_that_leaves_the_checkpoint_and_a_true_status(corpus, tmp_path, brake, monkeypatch):
    def hang(training):
        if training.step == 5:
            brake.touch()
            monkeypatch.setattr(stalls, "wait", lambda futures, _, wait=stalls.wait: wait(futures, 0))  # time flies

    run, settings = tmp_path / "run", HANGING | {"model.mixer_options.hangs_while": brake}
    with pytest.raises(RunError, match=r"Stage pretrain stalled.*stall_minutes"):
        ssmjax.train("ssm-tiny", data=corpus, out=run, settings=settings, callbacks=[hang])
    status = json.loads((run / "status.json").read_text())
    assert status["state"] == "crashed" and "stalled" in status["reason"]
    brake.unlink()
    monkeypatch.undo()
    assert ssmjax.load(run).progress.step == 4 and ssmjax.resume(run).stages["pretrain"]["steps"] == 8


@pytest.fixture
def patience(monkeypatch):
    """Gives a watch a job of so many minutes, on a fake clock."""
    stop, machine = SimpleNamespace(signal=None), SimpleNamespace(used=0.0)
    watch = stalls.Watch("It", 10, stop)
    monkeypatch.setattr(stalls, "time", SimpleNamespace(process_time=lambda: machine.used))

    def survives(minutes, is_busy=False, is_familiar=False, pieces=1, signal=None):
        future, stop.signal = Future(), signal
        looks = (it for _ in watch.advancing(range(pieces)) for it in range(1, 1 + round(600 * minutes)))

        def wait(futures, seconds):
            machine.used += seconds * is_busy
            if not next(looks, None):
                future.set_result(True)
            return SimpleNamespace(done=future.done())

        monkeypatch.setattr(stalls, "wait", wait)
        try:
            return watch.result(future, is_familiar)
        except RunError:
            return False

    return survives


@pytest.mark.parametrize(
    ("job", "is_healthy"),
    [
        ({"minutes": 9}, True),
        ({"minutes": 11}, False),
        ({"minutes": 90, "is_busy": True}, True),  # a first step, or an evaluation that compiles
        ({"minutes": 110, "is_busy": True}, False),
        ({"minutes": 11, "is_busy": True, "is_familiar": True}, False),
        ({"minutes": 0.5, "pieces": 100}, True),  # a long evaluation
        ({"minutes": 0.05, "signal": "SIGTERM"}, True),
        ({"minutes": 0.1, "signal": "SIGTERM"}, False),
    ],
)
def test_how_long_a_job_may_take(patience, job, is_healthy):
    assert patience(**job) == is_healthy


def test_slow_steps_are_waited_for_even_after_a_signal(patience):
    assert patience(30, is_busy=True) and patience(30, is_busy=True, is_familiar=True)
    assert patience(40, is_familiar=True, signal="SIGTERM") and not patience(500, is_familiar=True)


def test_callbacks_run_unwatched_in_the_callers_thread(corpus, tmp_path):
    threads = set()
    callbacks = [lambda training: threads.add(threading.current_thread())]
    ssmjax.train("ssm-tiny", data=corpus, out=tmp_path, settings=SMALL_SSM | {"steps": 2}, callbacks=callbacks)
    assert threads == {threading.current_thread()}


def test_the_work_clock_leaves_out_only_gaps_without_work(monkeypatch):
    now = SimpleNamespace(wall=0.0, used=0.0)
    time = SimpleNamespace(perf_counter=lambda: now.wall, process_time=lambda: now.used, monotonic=lambda: 0)
    monkeypatch.setattr(clock, "time", time)
    monkeypatch.setattr(clock, "_tick", lambda reference: None)
    work, readings = clock.WorkClock(), []
    for wall, used in [(0.5, 0), (3600, 0), (20, 20)]:  # waiting for a device, suspended, and holding the GIL
        now.wall += wall
        now.used += used
        readings.append(work.seconds())
    assert readings == [0.5, 0.5, 20.5]


def test_a_suspension_is_in_no_steps_seconds(corpus, tmp_path, monkeypatch):
    class Suspending(ssmjax.Callback):
        def needs_weights(self, step):
            return False

        def on_step(self, training):
            asleep.append(3600)  # while the next step is running

    asleep, real = [], clock.time
    time = SimpleNamespace(**vars(real) | {"perf_counter": lambda: real.perf_counter() + sum(asleep)})
    monkeypatch.setattr(clock, "time", time)
    ssmjax.train("ssm-tiny", data=corpus, out=tmp_path, settings=SMALL_SSM | {"steps": 6}, callbacks=[Suspending()])
    assert len(asleep) == 6 and all(0 < line["seconds"] < 600 for line in ssmjax.read_metrics(tmp_path))


@pytest.mark.slow
def test_sigterm_ends_a_run_that_hangs(corpus, tmp_path, brake):
    run, settings = tmp_path / "run", HANGING | {"model.mixer_options.hangs_while": brake, "steps": 10**6}
    process = start("train", "ssm-tiny", "--data", corpus, "--out", run, *flags(settings))
    wait_until(lambda: any(run.glob("snapshots/1-*")), process)
    brake.touch()
    wait_until(brake.read_text, process)
    process.send_signal(signal.SIGTERM)
    assert "stalled" in finish(process, 1)[1] and ssmjax.load(run).progress.step >= 2


@pytest.mark.slow
def test_a_sweep_goes_on_to_its_other_trials(corpus, tmp_path, brake):
    brake.touch()
    stalling = HANGING | {"model.mixer_options.hangs_while": brake, "stall_minutes": 0.05}
    del stalling["batch_size"]
    result = ssmjax.sweep("ssm-tiny", data=corpus, out=tmp_path / "out", settings=stalling, vary={"batch_size": [5, 4]})
    hung, healthy = result["trials"]
    assert "stalled" in hung["error"] and hung["seeds"] == 0 and healthy["state"] == "finished"
