"""Training only some weights of a block, by their role or their name."""

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError
from tests.support import SMALL_GPT, SMALL_SSM, assert_same_run, random_params

DECAYED = {"steps": 4, "optimizer.weight_decay": 0.5, "optimizer.adam_weight_decay": 0.5, "schedule.warmup_steps": 0}
DECAYED |= {"batch_size": 4, "seq_len": 16, "samples.tokens": 0, "precision": "fp32"}


def named(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def roles(model):
    plan = jax.tree.map(lambda it: it.role, model.plan(), is_leaf=lambda it: isinstance(it, ssmjax.Parameter))
    return named(plan)


def changed(source, run):
    before, after = named(source.params), named(ssmjax.load(run).params)
    return {name for name in before if before[name].tobytes() != after[name].tobytes()}


def new_model(recipe, corpus, settings):
    model = ssmjax.new_model(recipe, data=corpus, settings=settings)
    return model.with_params(random_params(model.model))


@pytest.fixture(scope="module")
def gpt(corpus):
    return new_model("gpt-tiny", corpus, SMALL_GPT | {"model.depth": 2})


@pytest.mark.slow
def test_only_mixers_learn_and_have_moments_and_the_run_resumes_exactly(gpt, corpus, tmp_path):
    options = {"data": corpus, "init_from": gpt, "settings": DECAYED | {"train": "block_*.mixer", "optimizer": "muon"}}
    moments = []

    def stop(training):
        moments[:] = named(training.program.args_info[0][0].optimizer)
        if training.step == 2:
            training.stop()

    whole = ssmjax.train("gpt-tiny", out=tmp_path / "whole", **options).run
    mixers = {name for name, role in roles(gpt.model).items() if role == "mixer"}
    assert changed(gpt, whole) == mixers and {name.partition(".")[0] for name in mixers} == {"block_0", "block_1"}
    assert ssmjax.train("gpt-tiny", out=tmp_path / "cut", callbacks=[stop], **options).stopped_by
    assert {name for name in named(gpt.params) if any(it.endswith(name) for it in moments)} == mixers
    assert_same_run(whole, ssmjax.resume(tmp_path / "cut").run)


@pytest.mark.slow
def test_adapters_go_only_on_the_matched_matrices(gpt, corpus, tmp_path):
    settings = DECAYED | {"train": ["block_1.mlp", "block_0.up"], "freeze": "block_1.up.weight", "adapter_rank": 2}
    run = ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "run", init_from=gpt, settings=settings).run
    assert changed(gpt, run) == {"block_1.down.weight", "block_0.up.weight"}


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["embedding.ngrams", "embedding.tokens"])
def test_a_frozen_weight_beside_sparse_tables_keeps_its_bytes(frozen, corpus, tmp_path):
    source = new_model("ssm-tiny", corpus, SMALL_SSM | {"model.ngrams": 2})
    settings = DECAYED | {"freeze": [frozen, ".mlp"], "optimizer.sparse_tables": True}
    run = ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "run", init_from=source, settings=settings).run
    assert changed(source, run) == {name for name, role in roles(source.model).items() if role != "mlp"} - {frozen}


@pytest.mark.slow
def test_weights_frozen_in_bf16_beside_trained_ones_are_saved_whole(gpt, corpus, tmp_path):
    settings = DECAYED | {"train": ".norms", "frozen_precision": "bf16"}
    run = ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "run", init_from=gpt, settings=settings).run
    assert changed(gpt, run) == {name for name, role in roles(gpt.model).items() if role == "norms"}
    assert all(it.dtype == np.float32 for it in jax.tree.leaves(ssmjax.load(run).params))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "block_*.mixers"}, r"Did you mean 'block_\*\.mixer'"),
        ({"freeze": "block_7.mlp"}, r"'block_7\.mlp'.*block_\*\.mlp"),
        ({"train": "mixer"}, r"Unknown part 'mixer'.*block_\*\.mixer"),
        ({"train": ".mlp", "freeze": "block_*"}, "every part frozen"),
        ({"train": ".norms", "adapter_rank": 2}, "Adapters need matrices"),
    ],
)
def test_patterns_that_leave_nothing_are_refused(settings, message, gpt, corpus, tmp_path):
    with pytest.raises(UserError, match=message):
        ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "run", init_from=gpt, settings=DECAYED | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("second", "stages", "refusal"),
    [({}, ["mlps"], r"builds on block_0\.mixer, which"), ({"adapter_rank": 2}, [], r"puts adapters on block_0\.mlp,")],
)
def test_a_stage_cannot_build_on_the_untrained_half_of_a_block(second, stages, refusal, corpus, tmp_path):
    both = [{"name": "mixers", "train": ["block_*.mixer"]}, {"name": "mlps", "train": ["block_*.mlp"]} | second]
    recipe = {"model": {"name": "gpt", "width": 16, "heads": 2, "depth": 1}, "stages": both}
    with pytest.raises(UserError, match=refusal):
        ssmjax.train(recipe, data=corpus, out=tmp_path / "run", stages=stages, settings=DECAYED)
