import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import ssmjax
from ssmjax import UserError, arrays
from ssmjax.models.dlm.model import DLM
from ssmjax.models.gpt import GPT
from ssmjax.models.parameters import draw
from ssmjax.models.ssm import SSM
from ssmjax.ops import products
from ssmjax.settings import plugins
from tests.promises.stored import copy_run, data_of
from tests.support import DELTA, SMALL_GPT, SMALL_SSM, assert_same_run, flags, random_params

TOKENS = np.random.default_rng(0).integers(11, size=(2, 9))
HYBRID = SSM(vocabulary_size=11, depth=5, width=8, heads=2, context=16, mixers=("linear", "attention"), dropout=0.2)


def with_delta(**options):
    plugins.trust({"model.mixers": [DELTA]})
    return SSM(**{"vocabulary_size": 11, "mixers": (DELTA,), **options})


def gradient(model, tokens):
    def loss(params):
        logits, state = model(params, tokens, key=jax.random.key(0))
        return jnp.sin(logits).mean(), state

    return jax.jit(jax.grad(loss, has_aux=True))


def test_the_expansion_may_be_a_fraction():
    assert dataclasses.replace(HYBRID, expansion=1.5).plan()["block_0"]["up"].shape == (8, 12)
    assert repr(dataclasses.replace(HYBRID, expansion=3.0).expansion) == "3"


def test_mixers_repeat_down_the_stack():
    plan = HYBRID.plan()
    assert ["qkv" in plan[f"block_{n}"] for n in range(5)] == [False, True, False, True, False]
    assert HYBRID.context_limit() == 16
    assert dataclasses.replace(HYBRID, depth=1).context_limit() is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depth": 1, "mixers": ("linear", "atention")}, "Did you mean 'attention'"),
        ({"recurrence": "linear", "mixers": ("exclusive",)}, "takes its place"),
        ({"mixers": ("linear",), "mixer_options": {"size": 3}}, "Leave model.mixer_options.size out"),
    ],
)
def test_mistakes_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        dataclasses.replace(HYBRID, **changes)


@pytest.mark.numerical
@pytest.mark.slow
def test_rematerialising_a_hybrid_changes_neither_gradients_nor_state(monkeypatch):
    params, other = random_params(HYBRID), dataclasses.replace(HYBRID, rematerialize=True)
    expected, in_a_loop = (gradient(model, TOKENS)(params) for model in (HYBRID, other))
    asked = []
    monkeypatch.setattr("ssmjax.models.block.on_cpu", lambda: asked.append(True))  # a card unrolls the blocks
    unrolled = gradient(other, TOKENS)(params)
    assert asked
    for found in (in_a_loop, unrolled):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), expected, found)


@pytest.mark.slow
def test_rematerialising_a_hybrid_saves_memory():
    def scratch(**changes):
        model = dataclasses.replace(HYBRID, depth=8, context=64, dropout=0, **changes)
        compiled = gradient(model, np.zeros((8, 64), np.int32)).lower(draw(model.plan(), 0)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(rematerialize=True) < 0.6 * scratch()


def test_attention_without_positions_is_never_quietly_wrong_past_its_context():
    model = dataclasses.replace(HYBRID, depth=2, context=9)
    params = random_params(model)
    assert np.isnan(jax.jit(lambda: model(params, TOKENS[:, :1], model(params, TOKENS)[1])[0])()).all()


def test_a_plug_in_is_drawn_by_its_own_initializers_and_its_kernels_get_muon():
    plan = with_delta(width=64).plan()
    first, second, again = (draw(plan, 0)[name]["mixer"] for name in ("block_0", "block_1", "block_0"))
    assert (first["taps"] == 0.5).all() and not first["output"]["kernel"].any()
    assert first["q"]["kernel"].std() == pytest.approx(64**-0.5, rel=0.1)
    assert arrays.digest(first) == arrays.digest(again) != arrays.digest(second)
    hidden = {name for name, it in arrays.flatten(plan["block_0"]["mixer"]).items() if it.hidden_matrix}
    assert hidden == {f"{name}.kernel" for name in ("q", "k", "v", "rate", "decay", "output")}


def test_a_plug_in_is_counted_without_being_made():
    width = 2**20  # 4 TB for each matrix
    plan = with_delta(depth=1, width=width, mixers=(DELTA, "attention"), mixer_options={"head_size": 2**18}).plan()
    assert arrays.count(plan["block_0"]["mixer"]["q"]) == width * width + width


def test_a_plug_ins_options_are_checked():
    with pytest.raises(UserError, match=r"Did you mean 'model.mixer_options.head_size'"):
        with_delta(mixer_options={"headsize": 4})
    with pytest.raises(UserError, match=r"mixer_options\.head_size.*whole number"):
        with_delta(mixer_options={"head_size": "big"})
    with pytest.raises(UserError, match=r"delta_mixer.py:Delta fails at line \d+ with ZeroDivisionError"):
        with_delta(mixer_options={"head_size": 0})


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        dataclasses.replace(HYBRID, depth=2, rematerialize=True),
        GPT(vocabulary_size=11, depth=2, width=8, context=9),
        DLM(vocabulary_size=11, width=8, rank=3),
    ],
)
def test_activations_are_those_of_an_ordinary_call(model):
    params = random_params(model)
    found, (logits, state) = jax.jit(lambda: (model.activations(params, TOKENS), model(params, TOKENS)))()
    np.testing.assert_allclose(found.logits, logits, atol=1e-5)
    states = [state] if isinstance(model, DLM) else state["blocks"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found.states, states)
    assert [it.shape for it in found.outputs] == [(2, 9, 8)] * len(states)
    if not isinstance(model, DLM):
        shorter = jax.jit(dataclasses.replace(model, depth=1).activations)(params, TOKENS)
        np.testing.assert_allclose(found.outputs[0], shorter.outputs[-1], atol=1e-5)
        assert not np.allclose(*found.outputs)


@pytest.mark.parametrize(("recipe", "small"), [("ssm-tiny", SMALL_SSM), ("gpt-tiny", SMALL_GPT)])
@pytest.mark.slow
def test_a_hybrid_trains_decodes_past_its_context_and_exports(recipe, small, cli, corpus, tmp_path):
    run, export = tmp_path / "run", tmp_path / "export"
    settings = small | {"model.depth": 2, "model.context": 16, "model.mixers": "exclusive,attention", "steps": 3}
    cli("train", recipe, "--data", corpus, "--out", run, *flags(settings))
    assert json.loads((run / "run.json").read_text())["settings"]["model"]["mixers"] == ["exclusive", "attention"]
    cli("export", run, "--format", "safetensors", "--out", export)
    trained, exported = ssmjax.load(run), ssmjax.load(export)
    assert exported.model == trained.model
    assert arrays.digest(exported.params) == arrays.digest(trained.params)
    text = exported.sample("the", max_tokens=40, temperature=0)
    assert text and "\0" not in text  # which is what NaN would give
    found = exported.activations("the")
    assert found.logits.shape == (3, 256) and chr(found.logits[-1].argmax()) == text[0]
    assert [it.shape for it in found.outputs] == [(3, 16)] * 2
    assert found.states[0]["recurrence"].shape == (16,)
    for wrong, message in (("", "empty"), ("x" * 17, "shorter text")):
        with pytest.raises(UserError, match=message):
            exported.activations(wrong)
    assert "safetensors" in cli("export", run, "--format", "hf", "--out", tmp_path / "hf", status=2).err


@pytest.mark.slow
def test_a_hybrid_with_a_plug_in_scores_branches_as_it_reads_them_alone():
    model = with_delta(depth=3, width=16, context=16, ngrams=2, ngram_rows=8, mixers=(DELTA, "attention", "linear"))
    params, (resets, forks) = random_params(model), np.zeros((2, *TOKENS.shape), bool)
    resets[:, 0] = forks[:, [3, 6]] = True
    alone = TOKENS[:, [0, 1, 2, 6, 7, 8]]
    forked = jax.jit(model.forked_features)(params, TOKENS, resets, forks)
    expected = jax.jit(lambda: model.features(params, alone, model.initial_state(2))[0])()
    np.testing.assert_allclose(forked[:, 6:], expected[:, 3:], atol=1e-4)


@pytest.mark.slow
def test_a_run_keeps_its_plug_in_and_resumes_with_its_carried_state(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = shutil.copy(DELTA.rpartition(":")[0], tmp_path / "mine.py")
    settings = SMALL_SSM | {"model.mixers": "mine.py:Delta,linear", "order": "stream", "carry_state": True}
    settings |= {"schedule": "constant", "steps": 4, "model.depth": 2}
    ssmjax.train("ssm-tiny", data=corpus, out="whole", settings=settings)
    ssmjax.train("ssm-tiny", data=corpus, out="split", settings=settings | {"steps": 2})
    with pytest.raises(UserError, match="mixer_options was"):
        ssmjax.resume("split", settings={"model.mixer_options.head_size": 8})
    mine.write_text(mine.read_text() + "# edited\n")
    with pytest.raises(UserError, match=r"mine\.py, which model\.mixers names, has been edited"):
        ssmjax.train("ssm-tiny", data=corpus, out="split", settings=settings)
    mine.unlink()
    ssmjax.resume("split", settings={"steps": 4})
    assert_same_run("whole", "split")


def test_a_run_that_stored_no_mixers_cannot_resume_with_others(tmp_path):
    run, changed = copy_run("ssm", tmp_path), {"model.mixers": "linear"}
    with pytest.raises(UserError, match=r"model\.mixers was"):
        ssmjax.resume(run, data=data_of("ssm"), settings=changed)
    new = ssmjax.new_model("ssm-tiny", data=data_of("ssm"), init_from=run, settings=changed)
    assert set(new.model.block_mixers()) == {"linear"}


def test_a_flat_file_cannot_hold_a_hybrid(tmp_path):
    (tmp_path / "flat.bin").write_bytes(b"")
    with pytest.raises(UserError, match="other than attention"):
        ssmjax.import_flat(tmp_path / "flat.bin", out=tmp_path / "run", settings={"model.mixers": "linear"})


@pytest.mark.numerical
@pytest.mark.slow
def test_an_accelerators_bf16_activations_give_float32s_gradients(monkeypatch):
    monkeypatch.setattr(products, "ROUNDING_BACKENDS", ("cpu",))
    exact = dataclasses.replace(HYBRID, vocabulary_size=53)  # which no other test has traced
    params, tokens = random_params(exact), np.arange(24).reshape(2, 12)
    rounded = dataclasses.replace(exact, precision="bf16")

    def gradient(model):
        return jax.grad(lambda params: jnp.sin(model(params, tokens)[0]).sum())

    assert f"bf16[2,12,{exact.width}] = add" in str(jax.make_jaxpr(gradient(rounded))(params))
    ours, theirs = (ravel_pytree(jax.jit(gradient(it))(params))[0] for it in (rounded, exact))
    assert 0 < np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)
