"""The notebook's own cells, on a CPU. Only Drive and pip are stand-ins."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib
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
        mount=lambda at: Path(at).symlink_to(stored), flush_and_unmount=(tmp_path / "drive").unlink
    )
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=service))
    modules.mkdir()
    (modules / "pip.py").write_text("import sys; print('pip', sys.argv[1:])")
    monkeypatch.setenv("PYTHONPATH", f"{modules}{os.pathsep}{ROOT}")
    matplotlib.use("agg")
    return stored / "MyDrive"


def execute(drive, cells, **form):
    """A fresh runtime, with the form filled in."""
    assert set(form) <= set(re.findall(r"(\w+) = .*# @param", CELLS["form"]))
    names = {}
    for cell in cells:
        exec(compile(CELLS[cell].replace("/content", str(drive.parents[1])), cell, "exec"), names)
        names |= form
    return names


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.slow
def test_running_all_again_resumes_plots_and_samples(drive, capsys):
    (drive / "my book.txt").write_text(story(3000))
    form = {"SOURCE": "my copy", "DEVICE": "cpu", "RECIPE": "ssm-tiny", "DATA": "my book.txt", "STEPS": 12}
    small, run = " ".join(flags(SMALL_SSM)), drive / "ssmjax-runs/first"
    execute(drive, ["form", "setup", "train", "flush"], **form, OPTIONS=f"{small} --stop-after 0s")
    before = list(ssmjax.read_metrics(run))
    assert 0 < len(before) < 12

    capsys.readouterr()
    names = execute(drive, CELLS, **form, OPTIONS=small, PROMPT="a cat sat")
    after = list(ssmjax.read_metrics(run))
    assert after[: len(before)] == before  # timings included, so these steps were not taken again
    assert [line["step"] for line in after] == list(range(1, 13))
    loss, held_out = names["figure"].axes[0].lines
    assert list(loss.get_ydata()) == [line["loss"] for line in after]
    assert held_out.get_ydata()[-1] == after[-1]["val_loss"]
    printed = capsys.readouterr().out
    assert "No problems found" in printed
    assert "\na cat sat" in printed


@pytest.mark.parametrize(
    ("device", "source", "wanted"),
    [
        ("tpu", "my copy", "'ssmjax[tpu] @ {drive}/my%20copy'"),
        ("a100", "git+https://example.org/copy", "'ssmjax[cuda] @ git+https://example.org/copy'"),
    ],
)
def test_it_installs_the_named_source_with_the_devices_extra(drive, capsys, device, source, wanted):
    execute(drive, ["form", "setup", "install"], SOURCE=source, DEVICE=device)
    assert wanted.format(drive=drive.as_uri()) in capsys.readouterr().out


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
        names["python"]("trainer")
    assert shown == ["training\n", "saved\n"]
