"""The notebook's own cells, on a CPU. Only Drive, pip and the display are stand-ins."""

import ast
import json
import os
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import ssmjax
from tests.support import SMALL_SSM, flags, story

ROOT = Path(__file__).parents[2]
NOTEBOOK = json.loads((ROOT / "launch/colab.ipynb").read_text())
CELLS = {cell["id"]: "".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"}


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """My Drive, which is there only while it is mounted."""
    stored, modules = tmp_path / "stored", tmp_path / "modules"
    (stored / "MyDrive/my copy").mkdir(parents=True)
    service = SimpleNamespace(
        mount=lambda at: Path(at).exists() or Path(at).symlink_to(stored), flush_and_unmount=(tmp_path / "drive").unlink
    )
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=service))
    showing = SimpleNamespace(Image=lambda filename: Path(filename).read_bytes()[:4], display=print)
    monkeypatch.setitem(sys.modules, "IPython.display", showing)
    modules.mkdir()
    (modules / "pip.py").write_text("import sys; print('pip', sys.argv[1:])")
    monkeypatch.setenv("PYTHONPATH", f"{modules}{os.pathsep}{ROOT}")
    return stored / "MyDrive"


def execute(drive, cells, **form):
    """A fresh runtime, with the form filled in."""
    assert set(form) <= set(re.findall(r"(\w+) = .*# @param", CELLS["form"]))
    names = {}
    for cell in cells:
        exec(compile(CELLS[cell].replace("/content", str(drive.parents[1])), cell, "exec"), names)
        names |= form
    return names


@pytest.mark.slow
def test_running_all_again_resumes_plots_and_samples(drive, capsys):
    (drive / "my book.txt").write_text(story(3000))
    form = {"SOURCE": "my copy", "DEVICE": "cpu", "RECIPE": "ssm-tiny", "DATA": "my book.txt", "STEPS": 12}
    small, run = " ".join(flags(SMALL_SSM)), drive / "ssmjax-runs/first"
    execute(drive, ["form", "setup", "train"], **form, OPTIONS=f"{small} --stop-after 0s")
    before = list(ssmjax.read_metrics(run))
    assert 0 < len(before) < 12

    capsys.readouterr()
    execute(drive, CELLS, **form, OPTIONS=small, PROMPT="a cat sat")
    after = list(ssmjax.read_metrics(run))
    assert after[: len(before)] == before  # timings included, so these steps were not taken again
    assert [line["step"] for line in after] == list(range(1, 13))
    assert ssmjax.describe(run)["progress"]["step"] == 12
    assert len(list(run.glob("tensorboard/*"))) == 1
    printed = capsys.readouterr().out
    assert "x89PNG" in printed
    assert "No problems found" in printed
    assert "\na cat sat" in printed


@pytest.mark.parametrize(
    ("device", "source", "wanted"),
    [
        ("tpu", "my copy", "'ssmjax[tpu] @ {drive}/my%20copy'"),
        ("a100", "git+https://example.org/copy", "'ssmjax[cuda] @ git+https://example.org/copy'"),
    ],
)
def test_it_installs_the_named_source_with_the_devices_extra(drive, capsys, monkeypatch, device, source, wanted):
    monkeypatch.setattr("importlib.metadata.distributions", list)
    execute(drive, ["form", "setup", "install"], SOURCE=source, DEVICE=device)
    assert wanted.format(drive=drive.as_uri()) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("major", "plugin", "jax", "wanted"),
    [
        (13, "0.11.1", "0.11.1", "'ssmjax[triton] @ git+https://copy', 'jax==0.11.1', 'jaxlib==0.11.1'"),
        (12, "0.10.2", "0.10.2", "'ssmjax[triton] @ git+https://copy', 'jax==0.10.2', 'jaxlib==0.10.2'"),
        (13, "0.9.0", "0.9.0", "'ssmjax[cuda13] @ git+https://copy'"),
        (13, "0.9.0", "0.11.1", "'ssmjax[cuda13] @ git+https://copy'"),
        (12, "0.7.2", "0.7.2", "'ssmjax[cuda] @ git+https://copy'"),
    ],
)
def test_it_never_puts_a_second_cuda_plugin_beside_colabs(drive, capsys, monkeypatch, major, plugin, jax, wanted):
    versions = {"jax": jax, "jaxlib": jax, f"jax_cuda{major}_plugin": plugin}
    packages = [SimpleNamespace(name=name, version=version) for name, version in versions.items()]
    monkeypatch.setattr("importlib.metadata.distributions", lambda: packages)
    execute(drive, ["form", "setup", "install"], SOURCE="git+https://copy", DEVICE="cuda")
    assert f"'--quiet', {wanted}, 'matplotlib']" in capsys.readouterr().out


def test_the_plot_shows_each_logged_loss(drive, tmp_path, monkeypatch):
    lines = [{"stage": "a", "step": 1, "loss": 3.0}, {"stage": "a", "step": 2, "loss": 2.0, "val_loss": 2.5}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    monkeypatch.setattr(sys, "argv", ["-c", tmp_path, tmp_path / "loss.png"])
    exec(ast.parse(CELLS["plot"]).body[0].value.value, names := {})
    assert [list(line.get_ydata()) for line in names["figure"].axes[0].lines] == [[3, 2], [2.5]]


def test_the_notebooks_own_process_imports_nothing_that_pip_may_replace():
    nodes = [node for cell in CELLS.values() for node in ast.walk(ast.parse(cell))]
    names = [it.module for it in nodes if isinstance(it, ast.ImportFrom)]
    names += [name.name for it in nodes if isinstance(it, ast.Import) for name in it.names]
    assert set(names) - sys.stdlib_module_names == {"google.colab", "IPython.display"}


def test_checkpoints_reach_drive_during_training_and_a_stopped_cell_still_flushes(drive):
    names, kept = execute(drive, ["form", "setup"]), drive / "ssmjax-runs/first"
    (kept / "snapshots/1-a-2").mkdir(parents=True)  # one that had not all been uploaded
    (kept / "run.json").write_text("{}")

    def train(*arguments, folder):
        def save(step):
            (names["run"] / "metrics.jsonl").write_text(f"up to {step}")
            (partial := names["run"] / "snapshots/partial").mkdir(parents=True)
            (partial / "progress.json").write_text("{}")
            partial.rename(partial.with_name(f"1-a-{step}"))

        save(2)
        deadline = time.monotonic() + 60
        while not (kept / "snapshots/1-a-2/progress.json").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert (kept / "metrics.jsonl").read_text() == "up to 2"
        save(3)
        (names["run"] / "snapshots/1-a-2").rename(names["run"] / "snapshots/partial")
        raise KeyboardInterrupt

    names |= {"python": train, "SECONDS_BETWEEN_COPIES": 0.01}
    with pytest.raises(KeyboardInterrupt):
        exec(CELLS["train"].replace("/content", str(drive.parents[1])), names)
    assert [it.name for it in kept.glob("snapshots/*")] == ["1-a-3"]
    assert (kept / "metrics.jsonl").read_text() == "up to 3"
    assert not names["my_drive"].exists()


def test_a_folder_on_drive_that_is_no_run_is_left_alone(drive):
    with pytest.raises(ValueError, match="is not a run"):
        execute(drive, ["form", "setup", "train"], RUN="")


def test_it_never_installs_by_name_alone(drive):
    with pytest.raises(ValueError, match="Set SOURCE"):
        execute(drive, CELLS)


def test_a_failed_command_stops_the_notebook(drive):
    with pytest.raises(RuntimeError, match="status 2"):
        execute(drive, ["form", "setup", "doctor"], DEVICE="abacus")


def test_the_stop_button_waits_for_the_save(drive, tmp_path):
    (tmp_path / "modules/trainer.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.4), print('saved'), sys.exit(143)))\n"
        "print('training'); time.sleep(30)"
    )
    names, shown = execute(drive, ["form", "setup"]), []

    def show(text, end):
        shown.append(text)
        if len(shown) == 1:
            raise KeyboardInterrupt

    names["print"] = show
    with pytest.raises(KeyboardInterrupt):
        names["python"]("-m", "trainer")
    assert shown == ["training\n", "saved\n"]
