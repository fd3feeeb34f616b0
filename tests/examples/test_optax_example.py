import runpy
import sys
from pathlib import Path

import pytest

import ssmjax

EXAMPLE = Path(__file__).parents[2] / "examples/optax_loop.py"


@pytest.mark.slow
def test_the_loop_learns_and_leaves_a_run(corpus, tmp_path, monkeypatch, capsys):
    run = tmp_path / "run"
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--data", str(corpus), "--out", str(run), "--steps", "40"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    scores = ssmjax.evaluate(run)
    assert f"held-out loss {scores['loss']:.3f}" in capsys.readouterr().out
    assert scores["loss"] < scores["terms"]["next_token"]["baselines"]["unigram"]
