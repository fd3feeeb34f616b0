"""Moving from Elixir, through the command line, against the notebook's own results."""

import json

import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.convert.nx import read_parts
from tests.support import DATA

FILES = {"manifold": "phase1.bin", "base": "phase2.bin", "latent": "phase3.bin", "adapter": "phase4_init.bin"}
SCALAR = DATA / "nx" / "scalar_valve"


def import_flags(folder, **files):
    return [it for part, name in (FILES | files).items() if name for it in (f"--{part}", folder / name)]


@pytest.mark.numerical
@pytest.mark.parametrize("valve", ["scalar_valve", "channel_valve"])
def test_stage_four_reproduces_the_notebook(cli, tmp_path, valve):
    folder = DATA / "nx" / valve
    expected = json.loads((folder / "expected.json").read_text())
    cli("import", "nx", *import_flags(folder), "--out", tmp_path / "m")
    sizes = ("--batch-size", expected["batch"], "--seq-len", expected["row"], "--steps", 20)
    places = ("--init-from", tmp_path / "m", "--data", folder / "dataset.bin", "--out", tmp_path / "r")
    cli("train", "dlm-notebook", "--stage", "adapter", *sizes, *places)
    losses = [line["loss"] for line in ssmjax.read_metrics(tmp_path / "r")]
    np.testing.assert_allclose(losses, expected["losses"], rtol=1e-5)

    cli("export", tmp_path / "r", "--format", "nx", "--out", tmp_path / "files")
    ours = read_parts({part: tmp_path / "files" / f"phase{n}.bin" for n, part in enumerate(FILES, 1)})
    theirs = read_parts({part: folder / name for part, name in (FILES | {"adapter": "phase4_final.bin"}).items()})
    assert ours.steps["adapter"] == 20
    for name, values in theirs.params.pop("adapter").items():
        np.testing.assert_allclose(ours.params["adapter"][name], values, rtol=0, atol=1e-5)
    assert all(arrays.digest(ours.params[part]) == arrays.digest(it) for part, it in theirs.params.items())


@pytest.mark.slow
def test_two_files_are_enough_to_sample_score_and_train_on(cli, tmp_path, corpus):
    run = tmp_path / "m"
    cli("import", "nx", *import_flags(SCALAR, latent=None, adapter=None), "--out", run)
    assert len(cli("sample", run, "--prompt", "the", "--max-tokens", 5).out) == 3 + 5 + 1
    assert "--data" in cli("eval", run, status=2).err
    assert set(json.loads(cli("eval", run, "--data", corpus, "--json").out)["terms"]) == {
        "next_token",
        "previous_token",
    }
    assert "--init-from" in cli("resume", run, status=2).err

    train = ("train", "--init-from", run, "--data", corpus, "--steps", 2, "--seq-len", 8, "--out", tmp_path / "r")
    assert "builds on latent" in cli(*train, "--stage", "adapter", status=2).err
    assert "model.width, which it has at 16" in cli(*train, "--set", "model.width=32", status=2).err
    assert "own tokenizer" in cli(*train, "--tokenizer", "char", status=2).err
    cli(*train, "--stage", "latent", "--set", "samples.tokens=0")
    assert ssmjax.load(tmp_path / "r").params["latent"]["out_w"].shape == (16, 16)


def test_nothing_is_made_or_overwritten_by_a_mistake(cli, tmp_path):
    swapped = import_flags(SCALAR, base="phase3.bin", latent="phase2.bin")
    assert "phase3.bin" in cli("import", "nx", *swapped, "--out", tmp_path / "m", status=2).err
    assert not (tmp_path / "m").exists()
    cli("import", "nx", *import_flags(SCALAR), "--out", tmp_path / "m")
    assert "already a run" in cli("import", "nx", *import_flags(SCALAR), "--out", tmp_path / "m", status=2).err
    assert "not empty" in cli("export", tmp_path / "m", "--format", "nx", "--out", tmp_path, status=2).err
