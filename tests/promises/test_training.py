"""Runs and plug-ins of release 1 train as they did there."""

import pytest

import ssmjax
from tests.promises import stored
from tests.promises.stored import copy_run, data_of, differences, expected, history, settings_of, write_recipe

pytestmark = pytest.mark.numerical


def cases(*quick, slow):
    return [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]


def assert_as_released(name, run):
    assert differences(expected(f"run_{name}")["history"], history(run)) == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", cases("gpt", "ssm", "plugin", slow=["ignored_decay", "adam", "two_rates", "decisions"])
)
def test_a_half_finished_run_resumes(name, tmp_path, monkeypatch):
    """`ignored_decay` sets adam_weight_decay without adam_learning_rate. Release 1 ignored it, so that run must too."""
    if name == "plugin":
        monkeypatch.setenv("SSMJAX_TRUST_CODE", "1")
    run = copy_run(name, tmp_path)
    before = list(ssmjax.read_metrics(run))
    assert len(before) == expected(f"run_{name}")["done"] < 6
    assert ssmjax.resume(run, data=data_of(name)).stopped_by is None
    assert_as_released(name, run)
    # Starting again would give the same losses, but not the same times.
    assert differences(before, list(ssmjax.read_metrics(run))[: len(before)]) == []


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases("data_set", "digit_keys", slow=[]))
def test_a_run_whose_data_reads_differently_today_serves_for_all_but_resuming(name, tmp_path):
    run, data = copy_run(name, tmp_path), data_of(name)
    before = history(run)
    with pytest.raises(ssmjax.UserError, match=r"release 1 read it by other rules.*--init-from"):
        ssmjax.resume(run, data=data)
    with pytest.raises(ssmjax.UserError, match="memory") as refusal:
        ssmjax.resume(copy_run("ssm", tmp_path / "other"), data=data_of("ssm"), settings={"memory": "1KB"})
    assert "other rules" not in str(refusal.value)
    assert history(run) == before

    assert 0 < ssmjax.evaluate(run, data=stored.TEXT)["loss"] < 10
    ssmjax.export(run, format="safetensors", out=tmp_path / "export")
    text = ssmjax.load(run).sample("the", temperature=0, max_tokens=4)
    assert ssmjax.load(tmp_path / "export").sample("the", temperature=0, max_tokens=4) == text
    recipe = write_recipe(tmp_path / "recipe.py", settings_of(name))
    onward = ssmjax.train(recipe, data=stored.TEXT if name == "data_set" else data, init_from=run, out=tmp_path / "on")
    assert history(onward.run)[-1]["step"] == settings_of(name)["stages"][-1]["steps"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases("ignored_decay", slow=["ssm"]))
def test_the_same_train_command_resumes(name, cli, tmp_path):
    run, recipe = copy_run(name, tmp_path), write_recipe(tmp_path / f"{name}.py", settings_of(name))
    cli("train", recipe, "--data", data_of(name), "--out", run)
    assert_as_released(name, run)


@pytest.mark.parametrize("name", cases("gpt", "ssm", slow=["adam", "two_rates"]))
def test_a_seed_gives_the_same_weights_noise_and_batches(name, tmp_path):
    settings = settings_of(name)
    optimizer = settings["stages"][0]["optimizer"]
    if optimizer["adam_learning_rate"] is None:
        del optimizer["adam_weight_decay"]  # release 1 stored a 0 that it ignored, and a new run would obey it
    recipe = write_recipe(tmp_path / f"{name}.py", settings)
    assert_as_released(name, ssmjax.train(recipe, data=data_of(name), out=tmp_path / "run").run)


@pytest.mark.parametrize("name", cases("recipe_file", "replies", slow=["scan", "cell", "ssm_decisions"]))
@pytest.mark.slow
def test_a_program_written_against_release_1_trains(name, tmp_path):
    assert differences(expected(f"program_{name}"), stored.PROGRAMS[name](tmp_path)) == []
