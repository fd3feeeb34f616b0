"""Changing the DLM from outside the package, with public names only."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import ssmjax
from tests.support import DATA, SMALL_DLM, random_params

NOTEBOOK = DATA / "nx" / "scalar_valve"
PAGE = Path(__file__).parents[2] / "docs" / "from-elixir.md"
CHANGED = """
import jax
import jax.numpy as jnp

import ssmjax


class Changed(ssmjax.DLM):
    def base_gate(self, base, x):
        return jax.nn.sigmoid(self.sow("point", x) @ base["du"] @ base["dv"])

    def base_cell(self, state, decay, drive):
        return decay * state + drive

    def latent_gate(self, latent, mixed):
        return jax.nn.sigmoid(mixed.value)

    def latent_cell(self, state, decay, drive):
        return jnp.tanh(ssmjax.exclusive_cell(state, decay, drive))

    def adapt(self, adapter, prediction):
        return self.sow("adapted", super().adapt(adapter, self.sow("prediction", prediction)))
"""
TEXT = "the cat sat on a mat and the dog ran to it"


@pytest.fixture(scope="module")
def changed(tmp_path_factory, corpus):
    (file := tmp_path_factory.mktemp("code") / "changed.py").write_text(CHANGED)
    settings = SMALL_DLM | {"model": f"{file}:Changed", "data.tokenizer": "char", "rematerialize": True}
    model = ssmjax.new_model("dlm", data=corpus, settings=settings)
    return model.with_params(random_params(model.model))


def test_a_changed_gate_and_cell_are_what_both_whole_texts_and_single_steps_run(changed):
    found, tokens, base = changed.activations(TEXT), changed.tokenizer.encode(TEXT), changed.params["base"]
    rows = changed.params["manifold"]["embeddings"][tokens]
    points = rows / np.linalg.norm(rows, axis=-1, keepdims=True)
    gates = 1 / (1 + np.exp(-points @ base["du"] @ base["dv"]))
    np.testing.assert_allclose(found.sown[0]["point"], points, atol=1e-5)
    np.testing.assert_allclose(found.sown[0]["base_gate"], gates, atol=1e-5)

    step, state, expected = jax.jit(changed.model.__call__), changed.model.initial_state(1), np.zeros(16)
    for time, token in enumerate(tokens):
        expected = np.exp(-gates[time] * abs(base["a"])) * expected + np.tanh(points[time] @ base["bu"]) @ base["bv"]
        logits, state = step(changed.params, np.array([[token]]), state)
        np.testing.assert_allclose([state[0], found.outputs[0][time]], [expected, expected], atol=1e-4)
        np.testing.assert_allclose(logits[0, 0], found.logits[time], atol=1e-4)


@pytest.mark.slow
def test_rollouts_and_drafts_run_the_changed_latent_part(changed):
    sown = changed.activations(TEXT).sown[0]
    assert sown["latent_gate"].shape == sown["adapted"].shape == (len(TEXT), 16)
    np.testing.assert_allclose(changed.roll_out(TEXT, steps=1).states[0], sown["prediction"][-1], atol=1e-4)

    # A second step of the rollout takes the latent part's one-position path. Reading whole texts does not.
    states = np.concatenate([changed.activations(TEXT).outputs[0], sown["prediction"][-1:]])[:, None]
    latent = changed.params["latent"]
    expected = changed.model.predict(latent, changed.model.latent_states(latent, states))[-1, 0]
    np.testing.assert_allclose(changed.roll_out(TEXT, steps=2).states[1], expected, atol=1e-4)

    options = {"max_tokens": 20, "seed": 0}
    assert changed.draft("the", **options).text == changed.sample("the", **options)


def run_section(cli, title):
    """Run the page's own commands and files. Returns what each command printed."""
    section, printed = PAGE.read_text().split(f"## {title}\n")[1].split("\n## ")[0], []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if language == "python":
            Path(name := code.splitlines()[0].removeprefix("# ")).write_text(code)
            runpy.run_path(name)
        else:
            printed += [cli(*shlex.split(line)[1:]) for line in code.replace("\\\n", "").splitlines()]
    return printed


@pytest.mark.slow
def test_the_manual_imports_the_first_phase_and_changes_a_gate(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(NOTEBOOK, tmp_path / "work"))
    shutil.copy("phase4_final.bin", "phase4.bin")
    run_section(cli, "1. Import the checkpoints")
    imported, rest = ssmjax.load("runs/imported"), ssmjax.load("runs/rest")
    assert list(ssmjax.load("runs/manifold").params) == ["manifold"]
    assert "without its base" in cli("sample", "runs/manifold", status=2).err
    np.testing.assert_array_equal(rest.params["manifold"]["embeddings"], imported.params["manifold"]["embeddings"])
    assert rest.params["latent"]["vw"].shape == (16, 1)  # the recipe's valve, since the import has none
    assert {line["stage"] for line in ssmjax.read_metrics("runs/rest")} == {"base", "latent", "adapter"}

    sigmoid, softplus, compared = run_section(cli, "4. Change a gate")
    assert re.search(r"runs/sigmoid \[.*\]\nruns/softplus \[.*\]", capsys.readouterr().out)
    assert "drew anew 16 weights: base.gate_bias." in sigmoid.err
    assert "dropped" not in sigmoid.err
    assert "drew anew" not in softplus.err
    assert "runs/sigmoid" in compared.out and "runs/softplus" in compared.out
    gated = ssmjax.load("runs/sigmoid").params
    assert 0 < abs(gated["base"]["gate_bias"] + 3).max() < 0.1
    np.testing.assert_allclose(gated["base"]["bu"], imported.params["base"]["bu"], atol=0.05)
    np.testing.assert_array_equal(gated["latent"]["out_w"], imported.params["latent"]["out_w"])
    assert "SigmoidGate" in cli("export", "runs/sigmoid", "--format", "nx", "--out", "files", status=2).err

    again = ("train", "dlm-notebook", "--data", "dataset.bin", "--steps", 2, "--batch-size", 2, "--seq-len", 16)
    frozen = ("--stage", "adapter", "--init-from", "runs/imported", "--set", "model=gate.py:SigmoidGate")
    assert "would freeze base.gate_bias" in cli(*again, *frozen, "--out", "runs/frozen", status=2).err
    cli(*again, "--stage", "adapter", "--init-from", "runs/sigmoid", "--out", "runs/later")
    assert type(ssmjax.load("runs/later").model).__name__ == "SigmoidGate"


def test_a_phase_needs_those_before_it(tmp_path):
    with pytest.raises(ssmjax.UserError, match="--base"):
        ssmjax.import_nx(manifold=NOTEBOOK / "phase1.bin", latent=NOTEBOOK / "phase3.bin", out=tmp_path / "run")
    with pytest.raises(ssmjax.UserError, match="looks like the base"):
        ssmjax.import_nx(manifold=NOTEBOOK / "phase2.bin", out=tmp_path / "run")
