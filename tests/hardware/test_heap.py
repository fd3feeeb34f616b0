import importlib.util
import os
import signal

import pytest

from ssmjax import RunError, UserError
from ssmjax.hardware import heap


def process_id(texts):
    if texts == ["refuse this text"]:
        raise UserError("Not that text.")
    return os.getpid()


@pytest.fixture(autouse=True)
def tuned(monkeypatch):
    monkeypatch.setattr(heap, "_is_tuned", True)
    monkeypatch.setattr(heap, "_LEAST_CHARACTERS", 74)


def test_long_texts_go_to_one_other_process_which_ends_with_the_block():
    with heap.untuned(process_id) as call:
        assert call(["short"]) == os.getpid()
        other = call(["a longer text"])
        with pytest.raises(UserError, match="Not that text"):
            call(["refuse this text"])
        assert call(["a longer text"]) == other != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(other, 0)


def has_a_stranger(texts):
    return importlib.util.find_spec("stranger") is not None


def test_the_other_process_finds_nothing_new_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "stranger.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")  # as in a notebook
    with heap.untuned(has_a_stranger) as call:
        assert call(["short"])
        assert not call(["a longer text"])


def test_a_process_that_is_killed_gives_a_message():
    with heap.untuned(process_id) as call:
        os.kill(call(["a longer text"]), signal.SIGKILL)
        with pytest.raises(RunError, match="ended early"):
            call(["a longer text"])
