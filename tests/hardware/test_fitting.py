import re
import time

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax.hardware import machine, peaks
from ssmjax.hardware.memory import memory_budget, memory_needed
from ssmjax.ops import losses
from ssmjax.settings import recipes
from ssmjax.training import fitting
from ssmjax.training.experiment import Experiment
from ssmjax.training.stage import Stage
from tests.jaxprs import equations
from tests.support import SMALL_SSM, flags
from tests.support import losses as logged


def fit(stage, weights, budget):
    fitted, compiled = fitting.fit(stage, weights, budget)
    return fitted, sum(memory_needed(compiled))


def planned(recipe, changes, stage=()):
    """A stage, and weights that take no memory."""
    settings = recipes.load_recipe(recipe, {"data.tokenizer": "ascii", "precision": "fp32"} | changes, stage)
    experiment = Experiment(settings, None, ssmjax.Reporter())
    model = experiment.model
    weights = jax.tree.map(
        lambda it: np.broadcast_to(np.float32(0), it.shape), model.plan(), is_leaf=lambda it: hasattr(it, "shape")
    )
    return experiment.stages[0], weights


@pytest.mark.parametrize("name", ["pretrain", "manifold", "base", "latent", "adapter"])
@pytest.mark.slow
def test_ssm_base_and_dlm_notebook_fit_three_quarters_of_8_gb_whole(name):
    recipe = "ssm-base" if name == "pretrain" else "dlm-notebook"
    changes = {"model": ssmjax.describe(recipe)["settings"]["model"], "rematerialize": recipe == "ssm-base"}
    stage, weights = planned(recipe, changes, [name])
    stage, needed = fit(stage, weights, memory_budget("8GB"))
    assert 1e7 < needed <= 6e9
    assert stage.micro_batch == stage.settings.batch_size


@pytest.mark.slow
def test_rematerialisation_saves_memory():
    settings = {"model.depth": 4, "model.width": 32, "model.ngrams": 0, "optimizer": "adamw"}
    kept, recomputed = (fit(*planned("ssm-small", settings | {"rematerialize": it}), 10**12)[1] for it in (False, True))
    assert recomputed < 0.6 * kept


@pytest.mark.slow
def test_a_step_is_rematerialized_only_if_one_row_would_not_fit_otherwise():
    settings = {"model.depth": 4, "model.width": 32, "model.ngrams": 0, "optimizer": "adamw", "batch_size": 1}
    stage, weights = planned("ssm-small", settings | {"seq_len": 2048})
    stage, kept = fit(stage, weights, 10**12)
    assert not stage.model.rematerialize
    stage, needed = fit(stage, weights, kept - 1)
    assert needed < kept and stage.model.rematerialize
    with pytest.raises(ssmjax.UserError, match="even with rematerialize"):
        fit(stage, weights, 1)


@pytest.mark.parametrize(("rematerialize", "products"), [(False, 1), (True, 2)])
def test_the_logits_are_computed_again_only_to_save_memory(monkeypatch, rematerialize, products):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 4000)
    stage, weights = planned(
        "ssm-tiny", SMALL_SSM | {"rematerialize": rematerialize, "model.vocabulary_size": 131, "seq_len": 14}
    )
    results = [it.outvars[0].aval.shape for it in equations(stage.trace(weights).jaxpr, "dot_general")]
    assert sum(131 in shape and 16 not in shape for shape in results) == products


@pytest.mark.slow
def test_a_vocabulary_of_100_352_at_32_x_512_is_split_to_fit_8_gb():
    model = {"model.vocabulary_size": 100_352, "model.depth": 3, "model.width": 768, "rematerialize": False}
    stage, weights = planned("ssm-base", model | {"batch_size": 32, "seq_len": 512, "accumulation": 1})
    stage, needed = fit(stage, weights, memory_budget("8GB"))
    assert needed <= 6e9
    assert stage.micro_batch < 32
    assert stage.inputs(1).batch["tokens"].shape == (32 // stage.micro_batch, stage.micro_batch, 513)


@pytest.mark.slow
def test_a_split_batch_trains_as_the_whole_one_does_and_a_run_can_change_between_them(cli, corpus, tmp_path):
    settings = SMALL_SSM | {
        "batch_size": 8,
        "seq_len": 64,
        "order": "stream",
        "carry_state": True,
        "schedule": "constant",
    }
    train = ("train", "ssm-tiny", "--data", corpus, *flags(settings), "--out")
    cli(*train, tmp_path / "whole", "--set", "steps=6")
    cli(*train, tmp_path / "split", "--set", "steps=3")
    assert " rows a step" in (note := cli("resume", tmp_path / "split", "--steps", 6, "--memory", "1.5MB").err)
    assert "1 x 8 rows" not in note
    np.testing.assert_allclose(*([it[2] for it in logged(tmp_path / name)] for name in ("whole", "split")), rtol=1e-5)
    assert "rematerialize" in cli("resume", tmp_path / "split", "--steps", 7, "--memory", "0.01MB", status=2).err
    assert "like 8GB" in cli("resume", tmp_path / "split", "--memory", "8", status=2).err


@pytest.mark.thorough
@pytest.mark.numerical
def test_the_chunked_loss_equals_the_whole_one(monkeypatch):
    chance = np.random.default_rng(0)
    features, head = chance.standard_normal((2, 11, 4), np.float32), chance.standard_normal((4, 9), np.float32)
    targets, weights = chance.integers(9, size=(2, 11)), chance.random((2, 11))

    def total(features, head):
        return (losses.cross_entropy_in_chunks(lambda x: x @ head, features, targets) * weights).sum()

    whole = jax.value_and_grad(total, (0, 1))(features, head)
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 60)
    assert "scan" in str(jax.make_jaxpr(total)(features, head))
    chunked = jax.value_and_grad(total, (0, 1))(features, head)
    jax.tree.map(lambda left, right: np.testing.assert_allclose(left, right, atol=1e-5), whole, chunked)


@pytest.mark.numerical
@pytest.mark.parametrize("changes", [{}, {"rematerialize": True, "accumulation": 3}])
def test_a_step_counts_six_operations_a_weight_and_token(changes):
    stage, weights = planned("ssm-tiny", SMALL_SSM | changes)
    assert (
        peaks.model_operations(stage.trace(weights))
        == 6 * (6 * 16 * 16 + 16 * 128) * stage.feed.counts(1, stage.layout)["tokens"]
    )


def test_mfu_is_of_a_measured_ceiling_unless_a_peak_is_given(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "cache"))
    run = tmp_path / "run"
    assert "%\n" in cli("train", "ssm-tiny", "--data", corpus, "--out", run, *flags(SMALL_SSM | {"steps": 1})).out
    cli("resume", run, "--steps", 2, "--set", "peak_tflops=1e-4")
    clock, trace, skipped = time.perf_counter, Stage.trace, []  # make compiling seem to take 1,000 s
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    monkeypatch.setattr(time, "process_time", lambda used=time.process_time: used() + sum(skipped))
    monkeypatch.setattr(Stage, "trace", lambda *arguments: skipped.append(1000) or trace(*arguments))
    assert "%\n" in cli("resume", run, "--steps", 3, "--set", "peak_tflops=none").out
    first, given, measured = ssmjax.read_metrics(run)
    assert first["mfu"] is not None
    assert given["mfu"] == pytest.approx(6 * (6 * 16 * 16 + 16 * 256) * 64 / given["seconds"] / 1e8, rel=0.05)
    assert measured["mfu"] is not None
    assert measured["seconds"] < 100 < measured["compile_seconds"]


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [("NVIDIA A100-SXM4-40GB", 312), ("AMD Radeon RX 7600", 43.5), ("TPU v5 lite", 197), ("NVIDIA RTX A1000", None)],
)
def test_the_table_of_peaks(monkeypatch, kind, tflops):
    monkeypatch.setattr(jax, "local_devices", lambda: [type("Device", (), {"device_kind": kind, "platform": "other"})])
    assert peaks.peak_operations("bf16") == (tflops and tflops * 1e12)


@pytest.mark.parametrize(
    ("group", "file"), [("0::/job/step", "job/memory.max"), ("7:memory:/elsewhere", "memory/memory.limit_in_bytes")]
)
def test_a_containers_limit_is_read(tmp_path, monkeypatch, group, file):
    for name, text in (("proc/self/cgroup", group), (f"sys/fs/cgroup/{file}", "700000000\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    assert machine.host_memory() == 700 * 10**6


@pytest.mark.slow
def test_a_cpu_step_is_fitted_to_that_limit(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "host_memory", lambda: 700 * 10**6)
    train = (
        "train",
        "ssm-tiny",
        "--data",
        corpus,
        *flags(SMALL_SSM | {"steps": 1, "batch_size": 4096, "optimizer": "adam"}),
        "--out",
    )
    pieces, rows = re.search(r"(\d+) x (\d+) rows a step", cli(*train, tmp_path / "run").err).groups()
    assert int(pieces) > 1 and int(pieces) * int(rows) == 4096
    wide = ("--set", "batch_size=1", "--set", "seq_len=2600", "--set", "model.expansion=1000")
    assert "for one row" in cli(*train, tmp_path / "wide", *wide, status=2).err


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("model.width=400000", "parameters"), ("batch_size=1e12", "--batch-size"), ("model.depth=1e9", "depth")],
)
def test_what_no_machine_has_room_for_is_refused_before_it_is_made(cli, corpus, tmp_path, setting, cause):
    assert (
        cause in cli("train", "ssm-tiny", "--data", corpus, "--out", tmp_path / "run", "--set", setting, status=2).err
    )
    assert not (tmp_path / "run").exists()
