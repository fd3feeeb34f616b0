"""How launch/accept.sh runs its parts, with stand-ins for them. CI runs the real ones."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from ssmjax.errors import UserError
from ssmjax.hardware import machine
from ssmjax.ops import kernel_trials
from ssmjax.ops.scans import find_scan

LAUNCH = Path(__file__).parents[2] / "launch"
STAND_IN = """
import json, os, pathlib, sys, time
folder, kind, *words = sys.argv[1:]
if kind == "crash":
    os.abort()
if kind == "raise":
    raise RuntimeError("no supported devices found for platform ROCM")
if kind == "hang":
    pathlib.Path(words[0]).write_text(str(os.getpid()))
    time.sleep(600)
if kind == "meet":
    pathlib.Path(words[0]).touch()
    while not pathlib.Path(words[1]).exists():
        time.sleep(0.01)
if kind != "silent":
    summary = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "as the preset has it")
    found = {"status": kind if kind in ("failed", "skipped") else "passed", "summary": summary}
    found |= json.loads(words[0]) if kind == "timed" else {}
    pathlib.Path(folder, "outcome.json").write_text(json.dumps(found))
"""


@pytest.fixture
def accept(monkeypatch, tmp_path):
    specification = importlib.util.spec_from_file_location("accept", LAUNCH / "accept.py")
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    module.CHILD = [sys.executable, "-S", "-c", STAND_IN]
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SSMJAX_DEVICE", raising=False)
    return module


def run(accept, calls, *arguments):
    accept.all_parts = lambda short: [accept.Part(call[0], call, 1) for call in calls]
    status = accept.main(["--device", "cpu", "--short", *arguments])
    return status, json.loads(Path("accept-report.json").read_text())


@pytest.mark.slow
def test_no_failure_hides_the_rest(accept, tmp_path, capsys):
    calls = [("crash",), ("raise",), ("failed",), ("silent",), ("hang", str(tmp_path / "id")), ("passed",)]
    status, report = run(accept, calls, "--minutes", "0.15")
    parts = report["parts"]
    assert (status, report["passed"]) == (1, False)
    assert [it["status"] for it in parts.values()] == ["failed"] * 5 + ["passed"]
    assert "SIGABRT" in parts["crash"]["summary"]
    assert "Traceback" in parts["raise"]["log"] and "gfx1100" in parts["raise"]["remedy"]
    assert "out of time" in parts["hang"]["summary"]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "id").read_text()), 0)
    assert "FAILED" in capsys.readouterr().out


def test_only_the_parts_that_are_named_run_and_a_skipped_one_is_no_failure(accept):
    status, report = run(accept, [("crash",), ("passed",), ("skipped",)], "--only", "skipped", "--only", "passed")
    assert (status, report["passed"], list(report["parts"])) == (0, True, ["passed", "skipped"])


def test_a_kernels_time_stands_beside_the_others_and_a_broken_peer_is_no_failure(accept, capsys):
    ours = json.dumps({"kernel_seconds": 0.001, "lax_seconds": 0.004})
    accept.all_parts = lambda short: [
        *(accept.Part(name, ("timed", ours), 1) for name in ("scan:linear", "matrix:kda")),
        accept.Part("jla:kda", ("timed", json.dumps({"peer_seconds": 0.002})), 1, optional=True),
        accept.Part("fla:kda", ("crash",), 1, optional=True),
    ]
    assert accept.main(["--device", "cpu", "--short"]) == 0
    report, both = json.loads(Path("accept-report.json").read_text()), {"kernel": 0.001, "plain": 0.004}
    assert report["kernel_times"] == {"scan:linear": both, "matrix:kda": both | {"jla": 0.002}}
    assert "SIGABRT" in report["parts"]["fla:kda"]["summary"]
    assert "scan:linear 1.000 4.000 - matrix:kda 1.000 4.000 2.000" in " ".join(capsys.readouterr().out.split())


def test_a_kernel_that_should_run_and_does_not_is_a_failure(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCEPT_SHORT", "1")
    parts = runpy.run_path(LAUNCH / "accept_parts.py")
    with monkeypatch.context() as patch:
        patch.setattr(kernel_trials, "find_scan", lambda name, cell: find_scan("lax"))  # another cell's
        assert "results differ" in (wrong := parts["scan"](tmp_path, "linear"))["summary"]
    monkeypatch.setitem(sys.modules, "triton", None)
    on_cpu = parts["scan"](tmp_path, "linear")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    on_gpu = parts["scan"](tmp_path, "linear")
    assert [it["status"] for it in (wrong, on_cpu, on_gpu)] == ["failed", "skipped", "failed"]
    assert "[triton]" in on_gpu["summary"]
    speed = {"tokens_per_second": 1, "mfu": None, "precision": "bf16", "kernels": [], "kernel_faults": ["It crashed."]}
    monkeypatch.setattr("ssmjax.diagnosis.checks.training_speed", lambda *_: speed)
    assert parts["speed"](tmp_path, "ssm-base")["status"] == "failed"


def test_even_if_every_part_hangs_each_gets_time_and_the_whole_keeps_its_limit(accept, monkeypatch):
    limits = []
    monkeypatch.setattr(accept, "time", type("Clock", (), {"monotonic": lambda: sum(limits)}))
    accept.run_group = lambda group, limit, *_: limits.append(limit)
    accept.run_all(accept.all_parts(False), True, 600, {}, None)
    assert sum(limits) == pytest.approx(600)
    assert min(limits) > 5


def test_parts_that_share_the_card_run_at_once_and_take_memory_on_demand(accept, tmp_path):
    first, second, found = str(tmp_path / "1"), str(tmp_path / "2"), {}
    parts = [accept.Part(own, ("meet", own, other), 1, False) for own, other in [(first, second), (second, first)]]
    accept.run_all([*parts, accept.Part("timed", ("passed",), 1)], True, 60, {}, found.__setitem__)
    assert [it["summary"] for it in found.values()] == ["false", "false", "as the preset has it"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--device", "cpu"], "Add --short"),
        (["--only", "sped"], "Did you mean 'speed'"),
        (["--minutes", "nan"], "positive"),
        (["--device", "cpu", "--short", "--out", "absent/report.json"], "Choose another --out"),
        (["--short"], "JAX has no plugin"),
    ],
)
def test_a_mistake_is_refused_before_any_part(accept, monkeypatch, arguments, words):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(machine, "accelerators", lambda: ["a100"])
    monkeypatch.setattr(machine, "installed", dict)
    with pytest.raises(UserError, match=words):
        accept.main(arguments)
    assert not list(Path().iterdir())


def test_a_python_without_jax_is_named_and_nothing_is_installed():
    done = subprocess.run([LAUNCH / "accept.sh"], env=os.environ | {"PYTHON": "false"}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.partition(" lacks JAX")[0]) == (2, "error: false")
