"""How .ci/run schedules and reports stand-in stages, and which tests a -m selects."""

import os
import re
import shutil
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STAGES = """
stages=(left right last)
installs=(tool)
soon() { for _ in {1..600}; do [[ -e $1 ]] && return; sleep 0.1; done; return 1; }
install_tool() { echo tool >>done; }
stage_lint() { echo lint >>done; }
stage_left() { needs tool; echo left begins; touch left; soon right; echo left ends; }
stage_right() { needs tool; soon left; echo right speaks; touch right; }
stage_last() { echo last >>done; }
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / ".ci").mkdir()
    shutil.copy(ROOT / ".ci/run", tmp_path / ".ci")

    def begin(*arguments, changes=""):
        (tmp_path / ".ci/stages.sh").write_text(STAGES + changes)
        command = ["bash", tmp_path / ".ci/run", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return begin


def output_of(process, status):
    printed = process.communicate(timeout=120)[0]
    assert process.returncode == status, printed
    return printed


def test_stages_run_side_by_side_once_each_with_whole_logs(start, tmp_path):
    printed = output_of(start(), 0)
    assert "left begins\nleft ends\n=== left passed" in printed
    assert printed.index("=== lint passed") < printed.index("--- left began")
    assert sorted((tmp_path / "done").read_text().split()) == ["last", "lint", "tool"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("stage_last() { false; true; }", "passed passed passed FAILED"),
        ("stage_lint() { false; true; }", "FAILED did did did"),
        ("install_tool() { false; true; }", "passed FAILED FAILED passed"),
    ],
    ids=["a stage", "the linters", "an install"],
)
def test_any_failed_command_fails_the_run(start, changes, expected):
    summary = output_of(start(changes=changes), 1).partition("\nAfter ")[2]
    assert re.findall(r"=== \w+ (\w+)", summary) == expected.split()


def test_one_stage_runs_alone_and_a_wrong_name_is_refused(start, tmp_path):
    assert "Choose from: lint left right last" in output_of(start("lst"), 2)
    output_of(start("last"), 0)
    assert (tmp_path / "done").read_text() == "last\n"


def test_a_stage_can_be_interrupted_as_its_tests_expect(start):
    # A shell's background job ignores SIGINT, and so would every process that a test starts.
    program = "import signal, sys; sys.exit(signal.getsignal(signal.SIGINT) == signal.SIG_IGN)"
    ignored_here = subprocess.run([sys.executable, "-c", program]).returncode
    output_of(start("last", changes=f"stage_last() {{ '{sys.executable}' -c '{program}'; }}"), ignored_here)


def test_a_run_that_is_ended_shows_how_far_it_got_and_ends_its_stages(start, tmp_path):
    process = start("last", changes="stage_last() { echo so far; exec 3>held; flock 3; touch begun; sleep 100; }")
    deadline = time.monotonic() + 60
    while not (tmp_path / "begun").exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    process.terminate()
    assert re.search(r"so far\n.*=== last did not finish", output_of(process, 1), re.DOTALL)
    subprocess.run(["flock", "--timeout", "20", tmp_path / "held", "true"], check=True)


def test_every_stage_and_install_is_listed():
    text = (ROOT / ".ci/stages.sh").read_text()
    listed = dict(re.findall(r"^(stages|installs)=\((.*)\)", text, re.MULTILINE))
    assert set(re.findall(r"^stage_(\w+)", text, re.MULTILINE)) == {"lint", *listed["stages"].split()}
    assert set(re.findall(r"^install_(\w+)", text, re.MULTILINE)) == {"uv", *listed["installs"].split()}


MARKED = """
import os, pytest

@pytest.mark.numerical
def test_quick(): print("cache:", os.environ["JAX_COMPILATION_CACHE_DIR"])

@pytest.mark.numerical
@pytest.mark.slow
def test_slow(): pass

@pytest.mark.numerical
@pytest.mark.slow
@pytest.mark.peers
def test_peer(): pass
"""


def run_marked(folder, *options):
    (folder / "test_marked.py").write_text(MARKED)
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "-p", "tests.conftest", "-rA", *options]
    variables = os.environ | {"SSMJAX_TEST_CACHE": str(folder)}
    return subprocess.run([*command, folder], cwd=ROOT, env=variables, capture_output=True, text=True).stdout


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("expression", "expected"),
    [("numerical", "quick"), ("slow or not slow", "quick slow"), ("peers", "peer"), ("", "quick slow peer")],
)
def test_a_marker_expression_selects_only_the_costly_kinds_that_it_names(tmp_path, expression, expected):
    assert re.findall(r"PASSED .*::test_(\w+)", run_marked(tmp_path, "-m", expression)) == expected.split()


@pytest.mark.slow
def test_calls_of_pytest_share_a_cache_for_each_jax(tmp_path):
    assert f"cache: {tmp_path}/jaxlib-{metadata.version('jaxlib')}\n" in run_marked(tmp_path)
