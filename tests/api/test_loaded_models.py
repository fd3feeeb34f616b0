"""Weights go back in: a model with new `params` is used wherever a run is."""

import dataclasses
import json
import math
import shutil

import httpx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError, arrays
from tests.promises.stored import TEXT, copy_run
from tests.support import SMALL_SSM, losses

SETTINGS = SMALL_SSM | {"steps": 2}


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    return ssmjax.train("ssm-tiny", data=corpus, out=tmp_path_factory.mktemp("api") / "run", settings=SETTINGS).run


@pytest.fixture(scope="module")
def zeroed(run):
    """All its logits are 0, so its scores are known."""
    trained = ssmjax.load(run)
    trained.sample(max_tokens=1)  # what this caches must not reach the copy
    return trained.with_params(jax.tree.map(jnp.zeros_like, trained.params))


@pytest.fixture
def optimised():
    """Compile as users do. Without optimisations XLA adds floats one by one, which costs a long sum a digit."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # the flag is no part of a compiled function's key
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def test_new_weights_are_evaluated_compared_and_described(run, zeroed, optimised):
    assert all(type(it) is np.ndarray for it in jax.tree.leaves(zeroed.params))
    assert ssmjax.evaluate(zeroed)["loss"] == pytest.approx(math.log(256))
    rows = {row["run"]: row for row in ssmjax.compare([run, zeroed])}
    assert rows["model 2"]["loss"] == ssmjax.evaluate(zeroed)["loss"]
    assert rows[str(run)]["loss"] == ssmjax.evaluate(run)["loss"] != rows["model 2"]["loss"]
    before, after = ssmjax.describe(run), ssmjax.describe(zeroed)
    assert before["parts"] == after["parts"]
    assert before["progress"]["val_loss"] and after["progress"]["val_loss"] is None
    assert ssmjax.load(zeroed, precision="bf16").model.precision == "bf16"


@pytest.mark.slow
def test_new_weights_decide_and_are_served(zeroed, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"context": "the", "choices": ["a", "b"]}))
    assert ssmjax.decide(zeroed, data=tmp_path / "rows.jsonl")["rows"][0]["probabilities"] == pytest.approx([0.5, 0.5])
    with ssmjax.serve(zeroed, port=0) as server, httpx.Client(base_url=server.url, trust_env=False, timeout=60) as web:
        reply = web.post("/v1/completions", json={"prompt": "the", "max_tokens": 3, "temperature": 0}).json()
        assert web.get("/").is_success and web.get("/api/progress").is_success
    assert reply["choices"][0]["text"] == zeroed.sample("the", max_tokens=3, temperature=0) == "\0\0\0"


def test_a_saved_model_is_a_run_that_is_never_overwritten(zeroed, corpus, tmp_path):
    saved = zeroed.save(tmp_path / "saved")
    assert ssmjax.evaluate(saved) == ssmjax.evaluate(zeroed)
    assert ssmjax.load(saved).settings == zeroed.settings
    assert ssmjax.compare([saved])[0]["unfinished"] is None
    with pytest.raises(UserError, match="already a run"):
        zeroed.save(saved)
    with pytest.raises(UserError, match="--init-from"):
        ssmjax.resume(saved)
    with pytest.raises(UserError, match="--init-from"):
        ssmjax.train("ssm-tiny", data=corpus, out=saved, settings=SETTINGS)
    ssmjax.export(zeroed, format="safetensors", out=tmp_path / "shared")
    for folder in (saved, tmp_path / "shared"):
        assert arrays.digest(ssmjax.load(folder).params) == arrays.digest(zeroed.params)


def test_a_saved_model_brings_its_code(tmp_path, monkeypatch):
    monkeypatch.setenv("SSMJAX_TRUST_CODE", "1")
    trained = ssmjax.load(source := copy_run("plugin", tmp_path))
    loss, saved = ssmjax.evaluate(trained, data=TEXT)["loss"], trained.save(tmp_path / "saved")
    shutil.rmtree(source)
    assert ssmjax.evaluate(saved, data=TEXT)["loss"] == loss


def test_a_new_model_is_where_training_begins(run, zeroed, corpus, tmp_path):
    fresh = ssmjax.new_model("ssm-tiny", data=corpus, settings=SETTINGS)
    assert np.array_equal(fresh.read_held_out().tokens, ssmjax.load(run).read_held_out().tokens)
    for name, start in {"fresh": fresh, "zeroed": zeroed}.items():
        ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / name, init_from=start, settings=SETTINGS)
    assert losses(tmp_path / "fresh") == losses(run)
    assert losses(tmp_path / "zeroed")[0][2] == pytest.approx(math.log(256))


@pytest.mark.parametrize("put", [ssmjax.TrainedModel.with_params, lambda it, new: dataclasses.replace(it, params=new)])
def test_names_and_shapes_are_checked(zeroed, put):
    flat = arrays.flatten(zeroed.params)
    tokens, name = flat["embedding.tokens"], "embedding.tokens"
    for weights, message in [
        (flat | {name: tokens.T}, r"embedding.tokens is float32 of shape \(16, 256\)"),
        (flat | {name: tokens.astype(np.int32)}, "embedding.tokens is int32"),
        (flat | {"embedding.more": tokens}, "no weight embedding.more"),
        ({key: it for key, it in flat.items() if key != name}, "lack embedding.tokens"),
        ({key: it for key, it in flat.items() if not key.startswith("block_0.")}, "lack block_0."),
    ]:
        with pytest.raises(UserError, match=message):
            put(zeroed, arrays.unflatten(weights))
    with pytest.raises(UserError, match="are a tuple"):
        put(zeroed, (zeroed.params, None))
    halved = put(zeroed, jax.tree.map(lambda it: jnp.asarray(it, jnp.bfloat16), zeroed.params))
    assert arrays.digest(halved.params) == arrays.digest(zeroed.params)


def test_a_checkpoint_opens_by_its_path(run):
    (snapshot,) = (run / "snapshots").iterdir()
    assert arrays.digest(ssmjax.load(snapshot).params) == arrays.digest(ssmjax.load(run).params)


@pytest.mark.parametrize("method", ["sample", "sample_many", "stream"])
@pytest.mark.parametrize(
    "option", ["max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop", "seed"]
)
def test_every_sampling_option_is_checked(zeroed, method, option):
    with pytest.raises(UserError, match=f"setting {option}"):
        getattr(zeroed, method)("the", **{option: -5})
