"""Who can read what a run keeps of its text, and what keeps its folder whole and known as a run's."""

import fcntl
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import filelock
import pytest

import ssmjax
from ssmjax import UserError, arrays, files
from ssmjax.runs.folder import RunFolder
from tests.support import DATA, SMALL_SSM, assert_same_run, story

SETTINGS = SMALL_SSM | {"steps": 2}
TUNE = {"name": "tune", "adapter_rank": 2, "steps": 4, "batch_size": 2, "seq_len": 8}
ADAPTING = {"model": {}, "stages": [TUNE], "samples": {"tokens": 0}, "precision": "fp32"}


@pytest.fixture
def public():
    """A folder that everyone can enter, unlike pytest's."""
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        (Path(name) / "texts").mkdir()
        (Path(name) / "texts/story.txt").write_text(story(3000))
        yield Path(name)
    os.umask(before)


@pytest.fixture(scope="module")
def source(corpus):
    return ssmjax.new_model("ssm-tiny", data=corpus, settings=SETTINGS)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("named", ["texts/story.txt", "texts", "t*/*.txt", "link"])
@pytest.mark.parametrize(
    ("file", "folder", "allowed"),
    [(0o644, 0o755, 0o644), (0o600, 0o755, 0o600), (0o640, 0o755, 0o640), (0o644, 0o700, 0o600), (0o644, 0o750, 0o640)],
)
def test_a_copy_is_no_more_readable_than_its_source(public, named, file, folder, allowed):
    (public / "link").symlink_to("texts/story.txt")
    (public / "texts/story.txt").chmod(file)
    (public / "texts").chmod(folder)
    (copy := public / "copy").touch()
    files.limit_readers(copy, [str(public / named)])
    assert mode(copy) == allowed


def test_held_out_tokens_are_as_private_as_their_text(public):
    (public / "texts/story.txt").chmod(0o600)
    run = ssmjax.train("ssm-tiny", data=public / "texts", out=public / "run", settings=SETTINGS).run
    assert mode(run / "held_out.npz") == 0o600
    (run / "held_out.npz").chmod(0o644)  # as release 2 left it
    ssmjax.resume(run)
    assert mode(run / "held_out.npz") == 0o600


def test_a_saved_model_holds_no_text_and_is_scored_while_its_data_is_unchanged(tmp_path):
    (text := tmp_path / "story.txt").write_text(story(3000))
    model = ssmjax.new_model("ssm-tiny", data=text, settings=SETTINGS)
    saved = model.save(tmp_path / "saved")
    assert not (saved / "held_out.npz").exists()
    assert ssmjax.evaluate(saved) == ssmjax.evaluate(model)
    text.write_text(story(3000, seed=1))
    with pytest.raises(UserError, match="Give the text to score with --data"):
        ssmjax.evaluate(saved)
    assert ssmjax.evaluate(saved, data=text)["loss"] == ssmjax.evaluate(model, data=text)["loss"]
    text.unlink()
    with pytest.raises(UserError, match="Give the text to score with --data"):
        ssmjax.evaluate(saved)


@pytest.mark.slow
def test_a_tuned_run_holds_none_of_its_parents_text(source, tmp_path):
    chats = DATA / "release_2/inputs/chats.jsonl"
    settings = {"steps": 1, "batch_size": 2, "data.validation_fraction": 0.25}
    summary = ssmjax.train("chat", data=chats, out=tmp_path, init_from=source, settings=settings)
    assert not (tmp_path / "held_out.npz").exists()
    scores = ssmjax.evaluate(tmp_path)
    assert scores["tokens"] == 0
    assert scores["terms"]["reply"]["value"] == summary.stages["chat"]["scores"]["reply"]["value"]


@pytest.fixture(scope="module")
def adapted(source, corpus, tmp_path_factory):
    return ssmjax.train(ADAPTING, data=corpus, out=tmp_path_factory.mktemp("adapted"), init_from=source).run


def alter(folder):
    largest = max((it for it in folder.rglob("*") if it.is_file()), key=lambda it: it.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("frozen", alter),
        pytest.param("frozen", shutil.rmtree, marks=pytest.mark.slow),
        pytest.param("tokenizer", alter, marks=pytest.mark.slow),
    ],
)
def test_damage_during_training_is_reported_and_mended(adapted, source, corpus, tmp_path, caplog, name, damage):
    options = {"data": corpus, "out": tmp_path, "init_from": source, "settings": {"save.every_steps": 1}}
    # The save of step 2 begins only when that of step 1 has ended.
    ssmjax.train(ADAPTING, **options, callbacks=[lambda it: it.step == 3 and damage(tmp_path / name)])
    assert f"The run's {name}/" in caplog.text
    assert_same_run(adapted, tmp_path)


def test_the_same_command_restores_frozen_weights_from_their_source(adapted, source, corpus, tmp_path):
    run = shutil.copytree(adapted, tmp_path / "run")
    alter(run / "frozen")
    with pytest.raises(UserError, match="repeat the `train` command"):
        ssmjax.resume(run)
    ssmjax.train(ADAPTING, data=corpus, out=run, init_from=source)
    assert_same_run(adapted, run)


def test_a_run_stays_marked_if_filelock_deletes_its_file(source, public, monkeypatch):
    class Deleting(filelock.FileLock):
        def __exit__(self, *failure):
            os.unlink(self.lock_file)
            return super().__exit__(*failure)

    monkeypatch.setattr(filelock, "FileLock", Deleting)
    assert (source.save(public / "texts/run") / files.RUN_LOCK).exists()
    with pytest.raises(KeyboardInterrupt), RunFolder(public / "cut").claim():
        (public / "cut/tokenizer").mkdir()
        raise KeyboardInterrupt
    assert arrays.digest(ssmjax.load(source.save(public / "cut")).params) == arrays.digest(source.params)


def test_a_folder_that_finder_has_shown_is_still_empty(source, tmp_path):
    (tmp_path / ".DS_Store").touch()
    (tmp_path / ".notes").touch()
    with pytest.raises(UserError, match="is not a run"):
        source.save(tmp_path)
    (tmp_path / ".notes").unlink()
    assert (source.save(tmp_path) / "run.json").exists()


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_flushes_the_drives_cache_where_it_can(tmp_path, monkeypatch, is_supported):
    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not is_supported:
            raise OSError

    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        macos.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        macos.setattr(fcntl, "fcntl", control)
        macos.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
        files.write_atomically(tmp_path / "file", b"whole")
        files.sync(tmp_path)
    assert calls == 2 * ([51] if is_supported else [51, "fsync"])
