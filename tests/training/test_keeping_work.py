"""Odd paths, moved folders, edited files and retuned recipes: none may lose a run or pass one off as another."""

import json
import re
import shutil

import httpx
import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.runs import orbax_saving, snapshots, stored_arrays
from ssmjax.settings import recipes
from tests.support import DATA, SMALL_SSM, assert_same_run, flags, losses, story

SETTINGS = SMALL_SSM | {"steps": 4, "schedule": "constant"}


def train(corpus, out, **changes):
    return ssmjax.train("ssm-tiny", data=corpus, out=out, settings=SETTINGS | changes).run


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    return train(corpus, tmp_path_factory.mktemp("trained"))


def edit(path, key, value):
    stored = group = json.loads(path.read_text())
    *parents, last = key.split(".")
    for parent in parents:
        group = group[int(parent) if parent.isdigit() else parent]
    group[last] = value
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize("name", ["proj [old]", "what? *", "a/../b"])
def test_a_path_means_what_it_says(trained, tmp_path, monkeypatch, name):
    (tmp_path / "a").mkdir()
    (folder := tmp_path / name).mkdir()
    (folder / "story.txt").write_text(story(3000))
    monkeypatch.chdir(folder)
    train("*.txt", folder / "run", steps=2)
    ssmjax.resume("run", settings={"steps": 4})
    assert_same_run(trained, folder / "run")


@pytest.mark.numerical
@pytest.mark.slow
def test_what_release_1_left_under_brackets_resumes_by_the_same_command_though_its_recipe_is_retuned(
    cli, tmp_path, monkeypatch
):
    stored = DATA / "bracketed_run_format_1"
    run = shutil.copytree(stored / "run", tmp_path / "proj [old]/run")
    assert not list(run.glob("snapshots/*/weights/manifest.ocdbt"))
    expected = json.loads((stored / "expected.json").read_text())
    assert np.isfinite(ssmjax.evaluate(run)["loss"])
    retune(tmp_path, monkeypatch)
    command = ("train", "ssm-tiny", "--data", DATA / "run_format_1/story.txt", *flags(expected["settings"]))
    assert "seed was 0 and is now 1" in cli(*command, "--out", run, "--seed", 1, status=2).err
    assert "has changed since" in cli(*command, "--out", run).err
    assert len(losses(run)) == 140
    assert [loss for _, _, loss in losses(run)[:12]] == pytest.approx(expected["losses"], rel=1e-3)


def retune(folder, monkeypatch):
    (folder / "retuned.py").write_text(
        'def get_config():\n    return {"model": {"name": "ssm", "expansion": 1}, "stages": [{"name": "other"}]}'
    )
    monkeypatch.setattr(recipes, "built_in", lambda: {"ssm-tiny": folder / "retuned.py"})


@pytest.mark.slow
def test_a_run_keeps_the_recipe_that_it_began_with(corpus, tmp_path, monkeypatch):
    retune(tmp_path, monkeypatch)
    train(corpus, tmp_path / "run", steps=2)
    monkeypatch.undo()
    train(corpus, tmp_path / "run")
    assert [line[:2] for line in losses(tmp_path / "run")] == [("other", step) for step in (1, 2, 3, 4)]


def test_a_save_that_cannot_be_read_back_fails_and_displaces_nothing(cli, trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    save = orbax_saving.save

    def losing_the_index(folder, named):
        save(folder, named)
        for index in folder.rglob("manifest.ocdbt"):
            index.unlink()

    monkeypatch.setattr(orbax_saving, "save", losing_the_index)
    assert "cannot be read back" in cli("resume", run, "--steps", 5, "--set", "save.keep=1", status=1).err
    assert ssmjax.describe(run)["progress"]["step"] == 4


def test_a_url_is_refused_at_once(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (["train"], ["prepare"], ["export", trained, "--format", "safetensors"]):
        assert "is a URL" in cli(*command, "--out", "gs://bucket/run", status=2).err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("released", [False, True], ids=["a new run's", "one of release 1"])
def test_another_runs_checkpoint_is_never_taken_for_its_own(cli, corpus, trained, tmp_path, released):
    run = train(corpus, tmp_path / "run", steps=2)
    own = ssmjax.evaluate(run)["loss"]
    shutil.copytree(
        (DATA / "run_format_1/ssm" if released else trained) / "snapshots", run / "snapshots", dirs_exist_ok=True
    )
    printed = cli("eval", run, "--json")
    assert "belongs to another run" in printed.err
    assert json.loads(printed.out)["loss"] == own


@pytest.mark.slow
@pytest.mark.parametrize("which", ["latest", "best"])
@pytest.mark.parametrize("moment", ["_read_record", "_checksum", "read_arrays"])
def test_a_checkpoint_that_is_rotated_away_while_it_is_read(cli, corpus, trained, tmp_path, monkeypatch, which, moment):
    run = train(corpus, tmp_path / "run", steps=2)
    original = getattr(snapshots, moment)

    def rotating(path):
        monkeypatch.setattr(snapshots, moment, original)
        ssmjax.resume(run, settings={"steps": 4, "save.keep": 1})
        assert [it.name for it in (run / "snapshots").iterdir()] == ["1-pretrain-0000004"]
        return original(path)

    monkeypatch.setattr(snapshots, moment, rotating)
    assert arrays.digest(ssmjax.load(run, checkpoint=which).params) == arrays.digest(ssmjax.load(trained).params)


EDITS = [
    ("run.json", "settings", None, "settings"),
    ("run.json", "hashes", [], "hashes"),
    ("run.json", "settings.stages", None, "stages"),
    ("run.json", "settings.stages", [], "stage"),
    ("run.json", "settings.model", {}, "model"),
    ("run.json", "settings.model.width", 32, "32"),
    ("run.json", "settings.model.depth", "deep", "depth"),
    ("run.json", "settings.stages.0.steps", 1, "steps"),
    ("run.json", "settings.stages.0.objective", {}, "objective"),
    ("run.json", "built_in_recipe", {"model": None}, "built_in_recipe.model"),
    ("progress.json", "step", 3, "step"),
    ("progress.json", "position", 7, "stage"),
    ("progress.json", "stages", None, "stages"),
    ("progress.json", "stages.pretrain.tokens", "many", "tokens"),
    ("progress.json", "metrics_lines", 0, "metrics_lines"),
]
ONLY_NEW_RUNS_SHOW = [("run.json", "settings.model.heads", 2, "heads"), ("progress.json", "val_loss", 0.1, "altered")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("released", "name", "key", "value", "cause"),
    [(released, *it) for released in (False, True) for it in EDITS + ([] if released else ONLY_NEW_RUNS_SHOW)],
)
def test_a_file_that_parses_but_is_wrong_is_named(cli, corpus, trained, tmp_path, released, name, key, value, cause):
    run = shutil.copytree(DATA / "run_format_1/ssm" if released else trained, tmp_path / "run")
    edit(run / name if name == "run.json" else run / "snapshots/1-pretrain-0000004" / name, key, value)
    before, data = losses(run), DATA / "run_format_1/story.txt" if released else corpus
    export = ("export", "--format", "safetensors", "--out", tmp_path / "out")
    for verb, *options in [("eval",), ("sample",), ("info",), export, ("resume", "--data", data)]:
        error = cli(verb, run, *options, status=2).err.splitlines()[-1].replace(str(tmp_path), "")
        assert name in error and cause in error, verb
    assert losses(run) == before


def test_compare_marks_a_stopped_run_and_ranks_it_last(cli, corpus, tmp_path):
    worse = train(corpus, tmp_path / "worse", **{"optimizer.learning_rate": 0, "optimizer.adam_learning_rate": 0})
    stopped = ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "stopped", settings=SETTINGS, stop_after=0).run
    first, second = ssmjax.compare([stopped, worse])
    assert (first["unfinished"], second["unfinished"]) == (None, "pretrain is at step 1 of 4")
    assert second["loss"] < first["loss"]
    assert cli("compare", stopped, worse).out.splitlines()[-1].endswith("unfinished: pretrain is at step 1 of 4")


@pytest.mark.parametrize("steps", [1, 40])
def test_a_run_that_ends_worse_than_counting_tokens_says_so(cli, corpus, tmp_path, steps):
    printed = cli("train", "ssm-tiny", "--data", corpus, "--out", tmp_path, *flags(SETTINGS | {"steps": steps}))
    assert ("worse than the unigram baseline" in printed.err) == (steps == 1)


def test_an_array_that_is_deleted_while_it_is_read_is_not_taken_for_zeros(trained, tmp_path):
    folder = shutil.copytree(trained / "snapshots/1-pretrain-0000004/weights", tmp_path / "weights")
    *_, last = dict(stored_arrays.read_arrays(folder))
    with pytest.raises(OSError):
        for name, stored in stored_arrays.open_arrays(folder):
            if name == last:
                shutil.rmtree(folder.rename(tmp_path / "partial"))
            stored.read().result()


@pytest.mark.slow
def test_editing_a_plug_in_or_moving_the_folder_during_training_disturbs_neither_it_nor_its_page(corpus, tmp_path):
    def meddle(training):
        if (training.stage, training.step) == ("first", 1):
            cell.write_text("raise SystemExit")
            shutil.copytree((tmp_path / "run").rename(tmp_path / "moved"), tmp_path / "run")
            marker = {"stage": "first", "step": 1, "label": "here"}
            httpx.post(f"{re.search(r'http://[0-9.:]+', str(notes))[0]}/api/markers", json=marker).raise_for_status()

    notes, cell, reporter = [], tmp_path / "cell.py", ssmjax.Reporter()
    reporter.note = notes.append
    cell.write_text("def cell(state, decay, drive):\n    return drive\n")
    recipe = {"model": {"name": "ssm", "recurrence": f"{cell}:cell"}, "stages": [{"name": "first"}, {"name": "second"}]}
    settings = SETTINGS | {"steps": 2, "serve.port": 0, "stages.second.seq_len": 8}
    options = {"settings": settings, "serve": True, "reporter": reporter, "callbacks": [meddle]}
    assert ssmjax.train(recipe, data=corpus, out=tmp_path / "run", **options).stopped_by is None
    assert [(tmp_path / it / "markers.json").exists() for it in ("moved", "run")] == [True, False]
    assert np.isfinite(ssmjax.evaluate(tmp_path / "moved")["loss"])
