"""Low-rank adapters over frozen weights."""

import json
import shutil

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError, arrays
from ssmjax.models import adapters, storage
from ssmjax.models.adapters import ADAPTERS
from ssmjax.models.parameters import draw
from tests.support import DELTA, SMALL, SMALL_DLM, SMALL_GPT, SMALL_SSM, assert_same_run, random_params

STACK = SMALL | {"model.width": 16, "model.heads": 2, "model.context": 32}
MODELS = {
    "ssm": ("ssm-tiny", SMALL_SSM),
    "gpt": ("gpt-tiny", SMALL_GPT),
    "dlm": ("dlm", SMALL_DLM),
    "hybrid": ("transformer-small", STACK | {"model.mixers": "mamba2,attention", "model.mixer_options.head_size": 8}),
    "plug-in": ("ssm-tiny", SMALL_SSM | {"model.mixers": DELTA}),
}
TUNE = {"name": "tune", "adapter_rank": 2, "steps": 6, "batch_size": 4, "seq_len": 16}
RECIPE = {"model": {}, "stages": [TUNE | {"optimizer": {"learning_rate": 0.02}}], "samples": {"tokens": 0}}


def source_model(name, corpus):
    model = ssmjax.new_model(MODELS[name][0], data=corpus, settings=MODELS[name][1])
    return model.with_params(random_params(model.model))


@pytest.fixture(scope="module")
def source(corpus):
    return source_model("gpt", corpus)


def tune(source, corpus, out, callbacks=(), recipe=RECIPE, **settings):
    settings = {"precision": "fp32"} | settings
    return ssmjax.train(recipe, data=corpus, out=out, init_from=source, settings=settings, callbacks=callbacks)


@pytest.mark.thorough
@pytest.mark.numerical
@pytest.mark.parametrize("name", MODELS)
def test_the_factors_act_as_the_sum_does_and_start_as_nothing(name, corpus):
    source, random = source_model(name, corpus), np.random.default_rng(0)
    model, params, tokens = source.model, source.params, random.integers(0, 100, (2, 12))
    fresh = draw({ADAPTERS: adapters.adapter_plan(storage.large_matrices(model), 3)}, 0)
    assert arrays.digest(adapters.merged(params | fresh)) == arrays.digest(params)
    moved = jax.tree.map(lambda x: x + 0.1 * random.standard_normal(x.shape, np.float32), fresh)
    logits = jax.jit(lambda params: model(storage.for_model(model, params), tokens)[0])
    summed = logits(adapters.merged(params | moved))
    assert np.abs(summed - logits(params)).max() > 0.01
    np.testing.assert_allclose(logits(params | moved), summed, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.slow
def test_only_adapters_learn_and_the_loaded_model_has_them(precision, source, corpus, tmp_path):
    seen = []
    summary = tune(
        source, corpus, tmp_path / "run", [lambda it: seen.append(jax.device_get(it.params))], precision=precision
    )
    assert seen[-1]["block_0"]["up"]["weight"].dtype.name == {"fp32": "float32", "bf16": "bfloat16"}[precision]
    assert jax.tree.all(jax.tree.map(np.array_equal, seen[0]["block_0"], seen[-1]["block_0"]))
    loaded, loss = ssmjax.load(summary.run), summary.stages["tune"]["scores"]["loss"]["value"]
    change = loaded.params["block_0"]["up"]["weight"] - source.params["block_0"]["up"]["weight"]
    assert np.linalg.matrix_rank(change, tol=1e-5) == 2 and ADAPTERS not in loaded.params
    assert ssmjax.evaluate(loaded)["loss"] == pytest.approx(loss, abs={"fp32": 1e-5, "bf16": 0.02}[precision])
    assert loss < ssmjax.evaluate(source)["loss"] - 0.1


@pytest.mark.slow
def test_frozen_weights_are_stored_once_and_checked(source, corpus, tmp_path):
    run = tune(source, corpus, tmp_path / "run", **{"save.every_steps": 2, "save.keep": 9}).run
    (frozen,) = (run / "frozen").iterdir()
    assert len(snapshots := list((run / "snapshots").iterdir())) == 4
    for path in (run / "snapshots").glob("*/weights/_METADATA"):
        assert all(ADAPTERS in name for name in json.loads(path.read_text())["tree_metadata"])
    assert arrays.digest(ssmjax.load(min(snapshots)).params) == arrays.digest(source.params)
    max((it for it in frozen.rglob("*") if it.is_file()), key=lambda it: it.stat().st_size).write_bytes(b"")
    with pytest.raises(UserError, match=r"frozen weights.*missing or altered"):
        ssmjax.load(run)


@pytest.mark.slow
def test_stages_with_and_without_adapters_resume_exactly(source, corpus, tmp_path):
    stages = [TUNE | {"name": "first"}, TUNE | {"name": "whole", "adapter_rank": 0}, TUNE | {"train": ["block_0"]}]
    recipe = RECIPE | {"stages": [it | {"steps": 3} for it in stages], "frozen_precision": "bf16"}
    whole = tune(source, corpus, tmp_path / "whole", recipe=recipe).run
    stop = [lambda training: training.step != 1 and training.stop()]
    tune(source, corpus, tmp_path / "cut", stop, recipe)
    moved = shutil.move(tmp_path / "cut", tmp_path / "moved")
    while ssmjax.resume(moved, callbacks=stop).stopped_by:
        pass
    assert_same_run(whole, moved)


@pytest.mark.slow
def test_decisions_with_adapters(source, tmp_path):
    rows = [{"context": "ab"[n % 2], "choices": ["x", "y"], "answer": n % 2} for n in range(40)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"adapter_rank": 2, "steps": 60, "optimizer.learning_rate": 0.02, "schedule.warmup_steps": 0}
    run = ssmjax.train("decisions", data=data, out=tmp_path / "run", init_from=source, settings=settings).run
    assert ssmjax.decide(run, data=data)["summary"]["log_loss"] < 0.1


def test_adapters_need_trained_weights(corpus, tmp_path):
    with pytest.raises(UserError, match="which nothing has trained"):
        ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "run", settings=SMALL_GPT | {"adapter_rank": 2})
