"""Who can read an export, an import or a report, and what a report shows of this machine."""

import json
import os
import re
import stat
import tempfile
from pathlib import Path

import pytest

import ssmjax
from tests.convert.support import SMALL_LLAMA, export, make_run
from tests.convert.test_side_files import write_adapter
from tests.web.runs import lines, write_run


@pytest.fixture
def public():
    """A folder that everyone can reach, as pytest's own are not."""
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(before)


def modes(path):
    return {stat.S_IMODE(it.stat().st_mode) for it in (path, *path.rglob("*"))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [(".", 0o755, {0o755, 0o644}), (".", 0o700, {0o700, 0o600}), ("run.json", 0o640, {0o750, 0o640})],
)
def test_a_copy_has_the_readers_of_its_source(public, name, mode, expected):
    run = make_run(public / "run", SMALL_LLAMA)
    for path in run.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    (run / name).chmod(mode)
    assert modes(export(run)) == modes(export(run, "hf")) == expected
    (inside,) = ssmjax.export(run, format="gguf", out=run / "model.gguf")
    pages = [ssmjax.report(run, out=out).path for out in (None, public / "page.html")]
    assert modes(inside) == modes(pages[0]) == modes(pages[1]) == {min(expected)}
    imports = [
        ssmjax.import_safetensors(public / "run-safetensors", out=public / "first"),
        ssmjax.import_hf(public / "run-hf", out=public / "second"),
    ]
    for imported in imports:
        assert stat.S_IMODE(imported.stat().st_mode) == max(expected)
        assert not any(it & ~max(expected) for it in modes(imported))


def test_an_export_of_an_adapter_has_no_readers_that_its_base_lacks(public):
    base = export(make_run(public / "run", SMALL_LLAMA), "hf")
    write_adapter(public / "adapter", base_model_name_or_path=str(base))
    for file in [*base.iterdir(), *(public / "adapter").iterdir()]:
        file.chmod(0o644)
    base.chmod(0o755)
    assert modes(export(public / "adapter")) == {0o755, 0o644}
    (base / "model.safetensors").chmod(0o600)
    assert modes(export(public / "adapter", "hf")) == {0o700, 0o600}


def test_weights_that_were_changed_in_memory_are_their_owners_alone(public):
    trained = ssmjax.load(make_run(public / "run"))
    ssmjax.export(trained.with_params(trained.params), format="hf", out=public / "out")
    assert modes(public / "out") == {0o700, 0o600}


def test_a_report_names_files_without_their_folders(tmp_path):
    private = tmp_path / "my texts"
    data = {"paths": [f"{private}/a.txt"], "tokenizer": "secret/tokenizer.json", "field": "{a} and/or {b}"}
    run = write_run(tmp_path / "run", lines([1]), data=data)
    stored = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(stored | {"recipe": f"{private}/recipe.py"}))
    (run / "status.json").write_text(json.dumps({"state": "crashed", "reason": f"Cannot read {private}/a.txt: gone."}))
    (run / "samples.jsonl").write_text(json.dumps({"text": "/tmp/a/b"}) + "\n")
    changed = {"data.paths": {"run": data["paths"], "profile": [f"{private}/b.txt"]}}
    (run / "profile.json").write_text(json.dumps({"stages": {"main": {"changed_settings": changed}}}))

    text = re.search('id="report">(.*?)</script>', ssmjax.report(run).path.read_text("utf-8"))[1]
    assert not any(it in text for it in (tmp_path.name, "my texts", "secret"))
    (progress,), details = json.loads(text)["progress"], json.loads(text)["details"]
    assert (progress["recipe"], progress["reason"]) == ("recipe.py", "Cannot read a.txt: gone.")
    shown = {name: details["settings"]["data"][name] for name in data}  # beside the defaults that the run predates
    assert shown == data | {"paths": ["a.txt"], "tokenizer": "tokenizer.json"}
    assert details["samples"] == [{"text": "/tmp/a/b"}]
