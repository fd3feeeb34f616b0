import errno
import html
import json
import os
import re
import shutil
import subprocess
import sys

import httpx
import numpy as np
import pytest
from safetensors.numpy import load_file

import ssmjax
from ssmjax import arrays
from ssmjax.pages import markers
from ssmjax.pages.run_view import RunView
from ssmjax.runs import safe_files
from tests.support import DATA
from tests.web.runs import HOSTILE, lines, write_run

MARKER = {"stage": "main", "step": 3, "label": "here"}


@pytest.fixture
def client(tmp_path):
    write_run(tmp_path / "runs" / "first", lines(range(1, 11)))
    with (
        ssmjax.dashboard(tmp_path / "runs", port=0) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        yield client


def test_the_list_finds_nested_runs_and_survives_a_damaged_one(client, tmp_path):
    write_run(tmp_path / "runs" / "sweep" / "second", lines(range(1, 101)))
    (write_run(tmp_path / "runs" / "torn") / "run.json").write_text("{")
    runs = {it["name"]: it for it in client.get("/api/runs").json()["runs"]}
    assert list(runs) == ["first", "sweep/second", "torn"]
    assert (runs["sweep/second"]["state"], runs["sweep/second"]["last"]["loss"]) == ("completed", 2.01)
    assert "damaged" in runs["torn"]["reason"]
    assert runs["torn"]["state"] == "damaged"
    assert client.get("/api/details?run=torn").json()["settings"] == {}
    assert client.get("/api/progress?run=first&first=x").status_code == 400
    assert "script-src 'self';" in client.get("/").headers["content-security-policy"]


def test_figures_and_times(tmp_path):
    evaluations = {2: 1.0, 4: 1.5}
    log = lines(range(1, 5), loss=lambda step: [4, 2, 1, 3][step - 1], val_loss=evaluations.get, save_seconds=0.25)
    (write_run(tmp_path, log, steps=10) / "status.json").write_text('{"state": "running"}')
    shown = RunView(tmp_path).progress()
    assert (shown["state"], shown["elapsed_seconds"], shown["remaining_seconds"]) == ("running", 2, 3)
    expected = {"loss": 3, "change": -1, "tokens_per_second": 400, "step_seconds": 0.25, "mfu": None}
    assert {name: shown["figures"][name] for name in expected} == expected
    found = [tuple(shown["figures"][name].values()) for name in ("best_loss", "val_loss", "best_val_loss")]
    assert found == [(1, 3), (1.5, 4), (1, 2)]
    os.utime(tmp_path / "status.json", (0, 0))
    shown = RunView(tmp_path).progress()
    assert (shown["state"], shown["remaining_seconds"]) == ("crashed", None)


def test_a_resumed_run_keeps_its_peak_memory_and_says_why_it_stopped(tmp_path):
    log = lines([1, 2], peak_memory_bytes=900, val_loss=1.5) + lines([3], peak_memory_bytes=700, val_loss=2.5)
    (write_run(tmp_path, log) / "status.json").write_text('{"state": "stopped", "reason": "time limit"}')
    shown = RunView(tmp_path).progress()
    assert (shown["figures"]["peak_memory_bytes"], shown["reason"]) == (900, "Stopped early: time limit.")
    assert shown["best_val_loss"] == 1.5  # though no checkpoint holds it


def test_no_name_reaches_a_run_outside_the_folder(client, tmp_path):
    outside = write_run(tmp_path / "outside", lines([1]))
    (tmp_path / "runs" / "link").symlink_to(outside)
    for name in ["../outside", "first/../../outside", str(outside), "link", "..", "a\0b", "x" * 5000]:
        for method, route in [("GET", "progress"), ("GET", "details"), ("POST", "markers"), ("DELETE", "markers")]:
            assert client.request(method, f"/api/{route}", params={"run": name}, json=MARKER).status_code == 404
    assert [it["name"] for it in client.get("/api/runs").json()["runs"]] == ["first"]
    assert client.get("/static/..%2Fwatching.py").status_code == 404
    assert not (outside / markers.NAME).exists()


def test_links_in_a_run_are_neither_read_nor_written_through(client, tmp_path):
    run, secret = tmp_path / "runs" / "first", tmp_path / "secret"
    content = lines([1], "secret", state="secret", stages={"secret": 1}, markers=[MARKER | {"id": "secret"}])
    secret.write_text(content)
    (run / "metrics.jsonl").unlink()
    read = ["metrics.jsonl", "samples.jsonl", "status.json", "profile.json", "markers.json"]
    for name in [*read, "markers.json.partial", "report.html", "report.html.partial"]:
        (run / name).symlink_to(secret)
    (run / "snapshots").mkdir()
    (run / "snapshots" / "1-main-1").symlink_to(next((DATA / "run_format_1/dlm/snapshots").iterdir()))
    replies = [client.get(f"/api/{route}?run=first") for route in ("runs", "progress", "details")]
    for reply in [*replies, client.post("/api/markers?run=first", json=MARKER)]:
        assert reply.status_code == 200
        assert "secret" not in reply.text
    assert replies[2].json()["parts"] == {}
    ssmjax.report(run)
    assert secret.read_text() == content


def test_markers_are_kept_bounded_and_removed(client, tmp_path, monkeypatch):
    monkeypatch.setattr(markers, "MOST_MARKERS", 2)
    for wrong in [{"label": "x" * 121}, {"label": " "}, {"label": 1}, {"step": -1}, {"step": 1.5}, {"stage": None}]:
        assert client.post("/api/markers?run=first", json=MARKER | wrong).status_code == 400
    replies = [client.post("/api/markers?run=first", json=MARKER | {"step": step}) for step in (5, 4, 3)]
    assert [it.status_code for it in replies] == [200, 200, 400]
    client.request("DELETE", "/api/markers?run=first", json={"id": replies[0].json()[0]["id"]})
    assert [it["step"] for it in RunView(tmp_path / "runs" / "first").progress()["markers"]] == [4]


@pytest.mark.parametrize(
    "stored",
    [
        '{"format_version": 1, "markers": [{"id": "a", "stage": "main", "step": 3, "label": "torn',
        json.dumps({"format_version": 1, "markers": [MARKER | {"id": "a"}, MARKER | {"id": "b", "step": "4"}]}),
        json.dumps({"format_version": 2, "markers": []}),
        json.dumps([MARKER]),
    ],
)
def test_a_damaged_file_of_markers_is_left_as_it_is(client, tmp_path, stored):
    path = tmp_path / "runs" / "first" / markers.NAME
    path.write_text(stored)
    for method in ("POST", "DELETE"):
        reply = client.request(method, "/api/markers?run=first", json=MARKER | {"id": "a"})
        assert (reply.status_code, path.read_text()) == (400, stored)
        assert "markers.json is damaged" in reply.json()["error"]["message"]


@pytest.mark.parametrize("steps", [400, 40_000])
def test_speed_is_that_of_the_whole_stage(client, tmp_path, steps):
    def seconds(step):
        return 0.25 if step <= 0.75 * steps else 1.0

    log = lines(range(1, 50), "first", seconds=9.0) + lines(
        range(1, steps + 1), seconds=seconds, tokens_per_second=lambda step: 100 / seconds(step)
    )
    write_run(tmp_path / "runs" / "first", log)
    expected = 100 * steps / sum(map(seconds, range(1, steps + 1)))
    assert client.get("/api/runs").json()["runs"][0]["tokens_per_second"] == pytest.approx(expected, rel=0.04)
    assert client.get("/api/progress?run=first").json()["figures"]["tokens_per_second"] == pytest.approx(expected)


def test_a_read_only_folder_explains_itself(client, monkeypatch):
    def refuse(path, content):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(safe_files, "write_atomically", refuse)
    message = client.post("/api/markers?run=first", json=MARKER).json()["error"]["message"]
    assert re.search("Read-only file system.*Make it writable", message)


def test_an_older_run_has_its_stages_shapes_and_token_map():
    run = DATA / "run_format_1" / "dlm"
    view, trained = RunView(run), ssmjax.load(run)
    assert view.progress()["stages"][2]["frozen"] == ["manifold", "base"]
    details = view.details()
    shapes = {name: list(x.shape) for name, x in arrays.flatten(trained.params).items()}
    assert arrays.flatten(details["parts"]) == shapes
    found = details["token_map"]
    points = np.asarray(trained.params["manifold"]["embeddings"], float)[found["ids"]]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    _, axes = np.linalg.eigh(np.cov(points.T))
    expected = (points - points.mean(axis=0)) @ axes[:, [-1, -2]]
    np.testing.assert_allclose(np.abs([found["x"], found["y"]]).T, np.abs(expected), atol=1e-3)
    assert found["labels"] == [trained.tokenizer.decode([it]) for it in found["ids"]]


def test_an_export_has_a_page():
    export = DATA / "export_format_1" / "ssm"
    view = RunView(export)
    assert (view.progress()["state"], view.progress()["stages"]) == ("exported", [])
    assert view.details()["parts"]["head"]["weight"] == list(
        load_file(export / "model.safetensors")["head.weight"].shape
    )


def test_a_report_holds_hostile_text_only_as_json(tmp_path):
    markers.add_marker(write_run(tmp_path, lines([1]), data={"field": HOSTILE}), "main", 1, HOSTILE)
    report = ssmjax.report(tmp_path)
    page = report.path.read_text("utf-8")
    assert report.path == tmp_path / "report.html"
    assert "<img src=x" not in page
    data = json.loads(re.search('id="report">(.*?)</script>', page)[1])
    assert data["details"]["settings"]["data"]["field"] == data["progress"][0]["markers"][0]["label"] == HOSTILE
    assert html.unescape(re.search('srcdoc="([^"]*)"', report._repr_html_())[1]) == page


def test_mistakes_are_explained(tmp_path, cli):
    assert "not a folder" in cli("dashboard", tmp_path / "absent", status=2).err
    assert "not a run" in cli("report", tmp_path, status=2).err
    assert "ends in .html" in cli("report", write_run(tmp_path), "--out", tmp_path / "run.json", status=2).err


def test_neither_the_dashboard_nor_a_report_imports_jax(tmp_path):
    run = shutil.copytree(DATA / "run_format_1" / "dlm", tmp_path / "dlm")
    program = """
import json, sys, urllib.request, ssmjax
from ssmjax.cli.main import run
assert run(["report", sys.argv[1]]) == 0
with ssmjax.dashboard(sys.argv[1], port=0) as server:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    replies = [json.load(opener.open(f"{server.url}/api/{it}")) for it in ("runs", "progress", "details")]
assert replies[1]["series"] and replies[2]["token_map"]
assert not {"jax", "jaxlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, run], check=True)
