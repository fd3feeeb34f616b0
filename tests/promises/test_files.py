"""Whatever release 1 stored opens whole."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import ssmjax
from tests.promises.stored import RELEASE, behaviour, client, copy_run, differences, expected, page

EXPORTS = RELEASE / "exports"
# Between them, these have each kind of tokenizer: char (gpt), bpe (imported) and ids (two_rates).
QUICK = ("runs/gpt", "runs/imported", "runs/two_rates", "exports/hf", "exports/plugin")


def read(path):
    return json.loads(path.read_text())


@pytest.mark.numerical
@pytest.mark.parametrize(
    "name",
    [pytest.param(it, marks=() if it in QUICK else pytest.mark.slow) for it in expected("behaviour") if "/" in it],
)
def test_a_run_or_an_export_has_its_weights_logits_and_tokenizer(name, tmp_path, monkeypatch):
    if name.endswith("plugin"):
        monkeypatch.setenv("SSMJAX_TRUST_CODE", "1")
    source = shutil.copytree(RELEASE / name, tmp_path / "copy")
    assert differences(expected("behaviour")[name], behaviour(source)) == []


@pytest.mark.numerical
def test_an_nx_export_imports(tmp_path):
    files = zip(("manifold", "base", "latent", "adapter"), sorted((EXPORTS / "nx").iterdir()), strict=True)
    run = ssmjax.import_nx(**dict(files), out=tmp_path / "run")
    assert differences(expected("behaviour")["nx"], behaviour(run)) == []


@pytest.mark.numerical
@pytest.mark.parametrize(("name", "command"), [("hf", "hf"), ("plugin", "safetensors")])
def test_an_export_imports(name, command, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SSMJAX_TRUST_CODE", "1")
    cli("import", command, EXPORTS / name, "--out", tmp_path / "run")
    assert differences(expected("behaviour")[f"exports/{name}"], behaviour(tmp_path / "run")) == []


@pytest.mark.parametrize(("run", "name", "format"), [("adam", "hf", "hf"), ("plugin", "plugin", "safetensors")])
def test_a_run_exports_the_same_tensors(run, name, format, tmp_path, monkeypatch):
    monkeypatch.setenv("SSMJAX_TRUST_CODE", "1")
    ssmjax.export(copy_run(run, tmp_path), format=format, out=tmp_path / "out")
    assert set(os.listdir(tmp_path / "out")) >= set(os.listdir(EXPORTS / name))
    np.testing.assert_equal(*(load_file(it / "model.safetensors") for it in (tmp_path / "out", EXPORTS / name)))


@pytest.mark.parametrize(
    ("name", "state", "profiled"),
    [
        ("finished", "completed", True),  # profiled while it trained
        ("ignored_decay", "stopped", True),  # profiled by the command
        ("killed", "crashed", False),
        ("imported", "imported", False),
    ],
)
def test_the_dashboard_and_the_report_show_status_markers_and_profile(name, state, profiled, tmp_path):
    run = copy_run(name, tmp_path)
    for file in run.iterdir():
        os.utime(file, (0, 0))  # a status that was touched just now would be that of a living process
    promised = expected("pages")[name] | {"profiles": read(run / "profile.json")["stages"] if profiled else {}}
    assert promised["progress"]["state"] == state
    assert differences(promised, page(tmp_path, name)) == []

    html = ssmjax.report(run).path.read_text("utf-8")
    report = json.loads(re.search(r'id="report">(.*?)</script>', html)[1])
    assert differences(promised["progress"], report["progress"][0]) == []
    assert differences(promised["details"] | {"profiles": promised["profiles"]}, report["details"]) == []


def test_stored_markers_outlive_a_new_one_and_can_be_removed(tmp_path):
    run = copy_run("finished", tmp_path)
    first, second = read(run / "markers.json")["markers"]
    with ssmjax.dashboard(run, port=0) as server, client(server) as http:
        added = http.post("/api/markers", json={"stage": "fit", "step": 7, "label": "new"}).json()
        assert differences([first, second, {"label": "new"}], added) == []
        http.request("DELETE", "/api/markers", json={"id": first["id"]})
        assert differences([second, {"label": "new"}], http.get("/api/progress").json()["markers"]) == []


def test_stored_values_may_gain_keys_and_differ_only_by_rounding():
    promised = [{"loss": 2.0}]
    assert differences(promised, [{"loss": 2.00001, "new": 1}]) == []
    for actual in ([{"loss": 2.001}], [{"loss": float("nan")}], [{"loss": None}], [{}], [], promised * 2):
        assert differences(promised, actual)


@pytest.mark.slow
def test_sampling_takes_its_options(tmp_path):
    trained = ssmjax.load(copy_run("finished", tmp_path))
    greedy = trained.sample("the", temperature=0)
    assert len(greedy) == 200
    options = {"max_tokens": 5, "temperature": 2.0, "top_k": 1, "top_p": 0.9, "stop": ["!"], "seed": 1}
    assert "".join(trained.stream("the", **options)) == trained.sample_many(["the"], **options)[0] == greedy[:5]
