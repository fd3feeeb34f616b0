"""SIGTERM ends any command, and leaves no temporary folder."""

import signal

import pytest

from tests.support import finish, start, wait_until

# Each way in which the package makes a temporary folder, in a recipe, since any command may be running one.
RECIPE = """
import atexit, pathlib, shutil, signal, tempfile, time

atexit.register(shutil.rmtree, tempfile.mkdtemp())
with tempfile.TemporaryDirectory():
    {prepare}
    pathlib.Path(__file__).with_name("ready").touch()
    time.sleep(600)
"""
DEAF = """signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    __import__("sys").modules["ssmjax.hardware.termination"]._SECONDS_TO_UNWIND = 0"""


@pytest.mark.parametrize(
    ("prepare", "status"),
    [("pass", -signal.SIGTERM), (DEAF, 128 + signal.SIGTERM)],
    ids=["unwinding", "in a call that never returns to Python"],
)
def test_a_command_cleans_up(tmp_path, prepare, status):
    (temporary := tmp_path / "temporary").mkdir()
    (tmp_path / "waits.py").write_text(RECIPE.format(prepare=prepare))
    process = start("sweep", tmp_path / "waits.py", "--out", tmp_path / "out", environment={"TMPDIR": str(temporary)})
    wait_until((tmp_path / "ready").exists, process)
    assert len(list(temporary.iterdir())) == 2
    process.terminate()
    finish(process, status)
    assert not any(temporary.iterdir())
