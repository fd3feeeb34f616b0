"""Opening someone's run or export must not execute their code."""

import json
import shutil

import pytest

import ssmjax
from ssmjax.runs import code
from tests.support import DATA, SMALL_SSM, finish, start

TRAP = "open({!r}, 'w').close()\ndef cell(state, decay, drive):\n    return decay * state + drive\n"
COMMANDS = [("sample",), ("info",), ("eval",), ("export", "--format", "safetensors", "--out", "out")]


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """The file that their code makes when it runs."""
    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("run", "export"):
        shutil.copytree(DATA / f"{name}_format_1/ssm", tmp_path / name)
    for name in ("run/x.py", "export/x.py", "theirs.py"):
        (tmp_path / name).write_text(TRAP.format(str(tmp_path / "sprung")))
    return tmp_path / "sprung"


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["name", "recurrence"])
@pytest.mark.parametrize("name", ["x.py:-", "x.py:cell", "x.py:", "{}/theirs.py:a b", "theirs:cell", "theirs:-"])
def test_no_spelling_of_a_name_runs_a_strangers_code(cli, trap, setting, name):
    name = name.format(trap.parent)
    edit(trap.parent / "run/run.json", lambda it: it["settings"]["model"].update({setting: name}))
    edit(trap.parent / "export/model.json", lambda it: it["model_config"].update({setting: name}))
    for folder in ("run", "export"):
        for verb, *options in COMMANDS:
            error = cli(verb, folder, *options, status=2).err
            assert ("Unknown" if name == "theirs:-" else "SSMJAX_TRUST_CODE") in error
    cli("resume", "run", status=2)
    assert not trap.exists()


def test_a_stored_recipe_cannot_bring_code_in(cli, trap):
    recipe = {"model": "theirs:cell", "stages": [{"name": "pretrain"}]}
    edit(trap.parent / "run/run.json", lambda it: it.update(built_in_recipe=recipe))
    assert "SSMJAX_TRUST_CODE" in cli("train", "ssm-small", "--out", "run", status=2).err
    assert not trap.exists()


@pytest.mark.slow
def test_a_module_that_was_trained_with_stays_trusted_but_only_for_that_user(corpus, trap):
    (trap.parent / "my_cells.py").write_text("def cell(state, decay, drive):\n    return drive\n")
    settings = SMALL_SSM | {"steps": 1, "model.recurrence": "my_cells:cell"}
    ssmjax.train("ssm-tiny", data=corpus, out="mine", settings=settings)
    finish(start("info", "mine"))
    stranger = start("info", "mine", environment={"SSMJAX_CACHE": str(trap.parent / "another user")})
    assert "the module my_cells" in finish(stranger, 2)[1]


def test_an_option_that_only_looks_like_a_module_is_left_alone(trap):
    assert code.as_runnable(trap.parent, {"objective": {"template": "Q:A"}}) == {"objective": {"template": "Q:A"}}
