"""A sweep that is run again finds its trials, and its children start and end cleanly."""

import atexit
import importlib
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import ssmjax
from ssmjax.cli.sweep import read_vary
from ssmjax.errors import RunError
from ssmjax.experiments import pool, sweep
from tests.support import SMALL_SSM, flags

QUICK = SMALL_SSM | {"steps": 3}
BEGUN = "model.dropout=0.10,optimizer.learning_rate=1e-2,seed=0"


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    settings = QUICK | {"model.dropout": 0.1, "optimizer.learning_rate": 0.01}
    ssmjax.train("ssm-tiny", data=corpus, settings=settings, out=out / BEGUN)
    return out


@pytest.fixture
def out(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "Pool", pool.ThisProcess)  # a child would take seconds to start
    return shutil.copytree(finished, tmp_path / "out")


@pytest.mark.parametrize(("dropout", "rate"), [("0.10", "1e-2"), ("0.1", "0.01"), ("1e-1", ".010")])
def test_a_value_that_is_respelt_is_not_trained_again(out, corpus, dropout, rate):
    log = (out / BEGUN / "metrics.jsonl").read_bytes()
    vary = read_vary([f"model.dropout={dropout}", f"optimizer.learning_rate={rate}"])
    (row,) = ssmjax.sweep("ssm-tiny", data=corpus, settings=QUICK, vary=vary, out=out)["trials"]
    assert (row["run"], row["state"]) == (str(out / BEGUN), "finished")
    assert [it.name for it in out.iterdir()] == [BEGUN] and (out / BEGUN / "metrics.jsonl").read_bytes() == log


def test_another_value_or_seed_gets_a_folder_of_its_own(out, corpus):
    vary = {"model.dropout": [0.1], "optimizer.learning_rate": [0.02, 0.01]}
    rows = ssmjax.sweep("ssm-tiny", data=corpus, settings=QUICK, vary=vary, seeds=2, out=out, stop_after=0)["trials"]
    assert [Path(row["run"]).name == BEGUN for row in rows] == [False, True, False, False]


def test_fewer_steps_are_refused_before_any_trial(out, corpus, cli):
    vary = ["--vary", "model.dropout=0.10", "--vary", "optimizer.learning_rate=0.02,1e-2"]
    printed = cli("sweep", "ssm-tiny", "--data", corpus, *flags(QUICK | {"steps": 2}), *vary, "--out", out, status=2)
    assert "add --set stages.pretrain.steps=3" in printed.err and [it.name for it in out.iterdir()] == [BEGUN]


class Unreadable:
    def __reduce__(self):
        return importlib.import_module, ("a_module_that_is_not_there",)


def test_a_call_that_the_child_cannot_read_fails():
    worker = pool.start_worker(pool.Place())
    with closing(worker), pytest.raises(RunError, match="exit status 1"):
        worker.call(print, Unreadable())


def origin(name):
    return Path(importlib.import_module(name).__file__).parent


def litter():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    return Path(folder)


def test_a_child_takes_only_plugins_from_the_current_folder_and_cleans_up(tmp_path, monkeypatch):
    for name in ("numpy", "my_mixers"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    worker = pool.start_worker(pool.Place())
    try:
        numpy, plugin = (worker.call(origin, name) for name in ("numpy", "my_mixers"))
        folder = worker.call(litter)
    finally:
        worker.close()
    assert numpy != tmp_path == plugin and not folder.exists()


RANKED = """
import dataclasses, ssmjax

@dataclasses.dataclass(frozen=True)
class Ranked(ssmjax.Objective):
    main_score = "size"

    def __call__(self, model, params, batch, context):
        first = model(params, batch["tokens"])[0][..., 0] - 2
        return {"loss": ssmjax.mean(first**2, batch["mask"]), "size": ssmjax.mean(abs(first), batch["mask"])}, None
"""


@pytest.mark.slow
def test_sweep_and_compare_show_the_score_that_the_objective_names(out, corpus, tmp_path):
    (tmp_path / "ranked.py").write_text(RANKED)
    settings = QUICK | {"objective": f"{tmp_path}/ranked.py:Ranked"}
    (row,) = ssmjax.sweep("ssm-tiny", data=corpus, settings=settings, out=tmp_path / "ranked")["trials"]
    scores = ssmjax.load(row["run"]).progress.stages["pretrain"]["scores"]
    assert row["loss"] == ssmjax.evaluate(row["run"])["terms"]["size"]["value"]
    assert row["loss"] == pytest.approx(scores["size"]["value"]) != scores["loss"]["value"]
    assert ssmjax.compare([row["run"]])[0]["loss"] == pytest.approx(row["loss"], rel=1e-3)
