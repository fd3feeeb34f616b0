"""What release 2 (commit a5aec3b) left in tests/data/release_2 opens, and trains on as it did there.

Never regenerate or edit that folder. Each file in its `expected` has the arguments that began a run, what the run
computed where it was stopped, and the losses with which release 2 then finished it.
"""

import dataclasses
import json
import shutil

import pytest

import ssmjax
from ssmjax import UserError
from ssmjax.models.registry import MODELS
from ssmjax.objectives.registry import OBJECTIVES
from ssmjax.runs import upgrading
from ssmjax.settings import schema
from tests.promises.stored import copy_run, data_of, differences, history
from tests.support import DATA

RELEASE = DATA / "release_2"
RUNS = ("adapters", "budget", "hybrid", "mixture", "sweep")

pytestmark = pytest.mark.numerical


def expected(name):
    return json.loads((RELEASE / "expected" / f"{name}.json").read_text())


def cases(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in RUNS]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    """The stored paths are relative to that folder."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def logits(source):
    return ssmjax.load(source).activations("the cat").logits[-1, :12].tolist()


def assert_goes_on(case, go_on):
    before = list(ssmjax.read_metrics(case["run"]))
    assert len(before) == case["done"] < len(case["history"])
    go_on()
    assert differences(case["history"], history(case["run"])) == []
    # Starting again would give the same losses, but not the same times.
    assert list(ssmjax.read_metrics(case["run"]))[: len(before)] == before


@pytest.mark.parametrize("name", cases("adapters"))
def test_a_run_has_its_logits_and_held_out_loss(name):
    case = expected(name)
    assert differences(case, case | {"logits": logits(case["run"]), "loss": ssmjax.evaluate(case["run"])["loss"]}) == []


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases("hybrid", "budget"))
def test_a_run_resumes(name):
    case = expected(name)
    assert_goes_on(case, lambda: ssmjax.resume(case["run"]))


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases("adapters", "mixture"))
def test_the_same_command_goes_on(name):
    case = expected(name)
    assert_goes_on(case, lambda: ssmjax.train(**case["train"], out=case["run"]))


@pytest.mark.parametrize("by_train", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_records_are_known_again_once_their_encoding_is_named(by_train):
    case, named = expected("adapters"), {"data.encoding": "cp1252"}
    arguments = case["train"] | {"out": case["run"], "settings": case["train"]["settings"] | named}
    assert_goes_on(case, lambda: ssmjax.train(**arguments) if by_train else ssmjax.resume(case["run"], settings=named))


@pytest.mark.slow
def test_the_same_sweep_goes_on():
    case, found = expected("sweep"), {}
    assert_goes_on(case, lambda: found.update(ssmjax.sweep(**case["sweep"], out="runs/sweep")))
    assert differences(case["trials"], found["trials"]) == []


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("mixture", "data.split", "spread"),
        ("sweep", "data.separator", "<|endoftext|>"),
        ("adapters", "data.split", "spread"),
    ],
)
def test_a_change_that_the_user_names_is_refused_by_name(name, setting, value):
    case = expected(name)
    arguments = case["train"] | {"settings": case["train"]["settings"] | {setting: value}}
    with pytest.raises(UserError, match=f"{setting} was"):
        ssmjax.train(**arguments, out=case["run"])
    with pytest.raises(UserError, match=f"{setting} was"):
        ssmjax.resume(case["run"], settings={setting: value})


def test_so_is_one_to_a_run_of_release_1(tmp_path):
    run, data = copy_run("ignored_decay", tmp_path), data_of("ignored_decay")
    with pytest.raises(UserError, match=r"optimizer\.adam_weight_decay was"):
        ssmjax.resume(run, data=data, settings={"optimizer.adam_weight_decay": 4})


def test_an_export_has_its_logits_and_the_settings_that_it_predates():
    assert differences(expected("export")["logits"], logits("exports/transformer")) == []
    data = ssmjax.load("exports/transformer").settings.data
    assert (data.split, data.separator) == ("end", "")


def test_opening_a_run_changes_no_file(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    assert ssmjax.load("runs/mixture").settings.data.split == "end"
    assert contents() == before


def test_every_default_that_has_changed_since_is_recorded():
    """Otherwise the command that began a stored run would now ask for another one."""
    kinds = {
        "run": schema.Settings,
        "data": schema.DataSettings,
        "stage": schema.StageSettings,
        "optimizer": schema.OptimizerSettings,
        "schedule": schema.ScheduleSettings,
        **{f"model {name}": kind for name, kind in MODELS.items()},
        **{f"objective {name}": kind for name, kind in OBJECTIVES.items()},
    }
    for group, released in expected("defaults").items():
        today = {it.name: it.default for it in dataclasses.fields(kinds[group]) if it.name in released}
        released.pop("reading", None)  # no longer a setting
        kept = today | upgrading._FORMER_DEFAULTS[2].get(group, {})
        assert differences(released, json.loads(json.dumps(kept)), group) == []
