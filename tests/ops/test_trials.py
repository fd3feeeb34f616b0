"""Trials: what they catch, the process that holds them, and how long their verdicts last."""

import importlib
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import jax
import pytest

from ssmjax.hardware.workers import Channel
from ssmjax.ops import attention, kernels, trial_process, verdicts
from ssmjax.ops.kernel_trials import AttentionTrial, MatrixTrial, ScanTrial
from ssmjax.ops.matrix import recurrence
from ssmjax.ops.trial_process import hold_apart
from ssmjax.ops.trials import compare
from ssmjax.settings import plugins
from tests.ops.stand_in_trials import StandIn

CELL = "def cell(state, decay, drive):\n    return decay * state + 0.5 * drive\n"


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def held(monkeypatch):
    """Holds trials in this process, and lists their subjects."""
    subjects = []
    monkeypatch.setattr(verdicts, "hold_apart", lambda some: [subjects.append(it.fault) or compare(it) for it in some])
    return subjects


def verdict(fault="none"):
    return verdicts.verdicts([StandIn(fault)])[0]


@pytest.mark.parametrize(
    ("fault", "matches", "words"),
    [
        ("gradient", False, "results differ"),
        ("odd length", False, "results differ"),
        ("slow", True, "ran at 0."),
        ("error", False, "NotImplementedError: no such instruction"),
    ],
)
def test_a_kernel_that_loses_is_remembered_with_the_reason(held, fault, matches, words):
    found = verdict(fault)
    assert (found.wins, found.matches) == (False, matches)
    assert words in found.reason and "Delete" in found.reason
    assert (verdict(fault), held) == (found, [fault])
    assert verdicts.remembered("scan") == {fault.replace(" ", "-"): found}


def test_a_verdict_holds_for_one_version_of_the_kernels_and_of_jax(held, monkeypatch):
    assert verdict().wins and verdict().wins
    for module, name in ((kernels, "VERSION"), (jax, "__version__")):
        monkeypatch.setattr(module, name, "next")
        assert not verdicts.remembered("scan")
        verdict()
    assert len(held) == 3


@pytest.mark.slow
@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"wins": "no", "matches": true, "reason": ""}'])
def test_a_damaged_verdict_is_replaced(held, cache, damage):
    verdict()
    (path,) = cache.glob("scans/*.json")
    path.write_bytes(damage)
    assert verdict().wins and verdict().wins
    assert len(held) == 2


def test_an_unwritable_cache_is_harmless(held, cache):
    cache.write_text("a file where the folder should be")
    assert verdict().wins


def test_a_full_card_is_tried_again(held):
    assert all("The next run tries it again" in verdict("full card").reason for _ in range(2))
    assert len(held) == 2


def test_a_trial_under_way_is_waited_for(monkeypatch):
    begun, count = threading.Event(), []

    def hold(trials):
        begun.set()
        count.append(time.sleep(0.2))
        return map(compare, trials)

    monkeypatch.setattr(verdicts, "hold_apart", hold)
    with ThreadPoolExecutor(1) as other:
        other.submit(verdict)
        assert begun.wait(60)
        assert verdict().wins
    assert len(count) == 1


def test_a_tpu_holds_its_trial_in_this_process_and_repeats_only_one_that_was_interrupted(monkeypatch):
    seen = []
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(verdicts, "hold_apart", pytest.fail)
    # What the next process finds, should this one die here.
    monkeypatch.setattr(verdicts, "compare", lambda it: seen.append(verdicts.remembered("scan")) or compare(it))
    with pytest.raises(KeyboardInterrupt):
        verdict("interrupted")
    assert "never finished" in seen[0]["interrupted"].reason and not verdicts.remembered("scan")
    assert verdict().wins


@pytest.mark.slow
def test_one_child_holds_the_trials_and_a_crash_costs_only_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    faults, diary = ["slow", "crash", "gradient", "killed", "none"], tmp_path / "diary"
    found = dict(zip(faults, verdicts.verdicts([StandIn(it, str(diary)) for it in faults]), strict=True))
    assert [it.wins for it in found.values()] == [False] * 4 + [True]
    assert "SIGSEGV" in found["crash"].reason and "results differ" in found["gradient"].reason
    assert set(verdicts.remembered("scan")) == set(faults) - {"killed"}
    processes = {tuple(line.split()) for line in diary.read_text().splitlines()}
    assert [preallocates for _, preallocates in processes] == ["false"] * 4
    assert str(os.getpid()) not in dict(processes)


@pytest.mark.slow
def test_a_hang_is_ended_and_remembered(tmp_path, monkeypatch):
    diary = tmp_path / "diary"
    receive = Channel.receive

    def impatiently(channel, seconds):
        while not diary.exists():
            with suppress(queue.Empty):
                return receive(channel, 0.05)
        return receive(channel, 1)

    monkeypatch.setattr(Channel, "receive", impatiently)
    (found,) = verdicts.verdicts([StandIn("hang", str(diary))])
    assert not found.wins and "no answer in 300 s. Delete" in found.reason
    with pytest.raises(ProcessLookupError):
        os.kill(int(diary.read_text().split()[0]), 0)


@pytest.mark.slow
def test_a_child_that_cannot_have_the_parents_card_gives_no_verdict(monkeypatch):
    card = SimpleNamespace(platform="gpu", device_kind="Some card", local_hardware_id=3)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    assert trial_process._jax_options()["jax_cuda_visible_devices"] == "3"
    found = verdict()
    assert not found.wins and "given a cpu, and not the Some card" in found.reason
    assert not verdicts.remembered("scan")


@pytest.mark.slow
def test_users_cells_reach_the_child_and_nothing_else_in_the_current_folder_does(tmp_path, monkeypatch, cache):
    cache.write_text("a cache that cannot record trust")
    for name in ("in_file", "in_module"):
        (tmp_path / f"{name}.py").write_text(CELL)
    for name in ("json", "jax", "triton"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a stranger ran')")
    importlib.import_module("triton")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    names = ["in_file.py:cell", "in_module:cell"]
    plugins.trust({"model": names})
    trials = [ScanTrial(name, width=8, rows=1, length=2) for name in names]
    try:
        assert trials[0].subject() == trials[1].subject() != ScanTrial("linear", width=8).subject()
        (tmp_path / "in_file.py").write_text("raise SystemExit('edited since the run began')")
        reports = list(hold_apart(trials))
    finally:
        del sys.modules["in_module"]
    assert [it["matches"] for it in reports] == [True, True], reports


def spoiled(fault):
    """The chunked form in the kernel's place."""

    def kernel(state, inputs, resets, precision):
        state = jax.lax.stop_gradient(state) if fault == "state's gradient" else state
        inputs = inputs._replace(erase=jax.lax.stop_gradient(inputs.erase)) if fault == "erase's gradient" else inputs
        resets = None if fault == "resets" else resets
        onward, outputs = recurrence.chunked(state, inputs, resets, None, chunk=4, precision=precision)
        return 1.01 * onward if fault == "state" else onward, outputs

    return kernel


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "state", "resets", "state's gradient", "erase's gradient"])
def test_the_matrix_trial_compares_the_state_resets_and_gradients(monkeypatch, fault):
    monkeypatch.setattr(recurrence, "_kernel", lambda: spoiled(fault))
    call = recurrence.MatrixCall(1, 2, 4, 4, writes=2, by_channel=False, erases=True, chunk=8)
    assert compare(MatrixTrial(call, "fp32", rows=1, length=16))["matches"] is (fault is None)


@pytest.mark.slow
def test_the_attention_trial_has_a_window(monkeypatch):
    def without_window(query, key, value, spans):
        return attention.attend(query, key, value, [it._replace(first=0 * it.first) for it in spans], "bf16")

    monkeypatch.setitem(attention.FUSED, "kernel", without_window)
    monkeypatch.setitem(attention.FUSED, "cudnn", without_window)
    assert [compare(AttentionTrial(name, 8, length=20))["matches"] for name in ("kernel", "cudnn")] == [False, True]
