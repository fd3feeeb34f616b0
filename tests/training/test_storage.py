"""What a plug-in gets of weights that are frozen in bf16 under adapters."""

from pathlib import Path

import pytest

import ssmjax
from tests.support import SMALL_GPT, losses, random_params

pytestmark = pytest.mark.slow

TUNE = {"name": "tune", "adapter_rank": 2, "steps": 3, "batch_size": 4, "seq_len": 16}
RECIPE = {"model": {}, "stages": [TUNE], "samples": {"tokens": 0}, "precision": "bf16", "frozen_precision": "bf16"}
OWN_ARITHMETIC = """
from dataclasses import dataclass

import numpy as np

import ssmjax


@dataclass(frozen=True, kw_only=True)
class Linear(ssmjax.LanguageModel):
    def plan(self):
        def matrix(*shape, **declared):
            return ssmjax.Parameter(shape, lambda generator, shape: generator.normal(0, 0.3, shape), **declared)

        tokens = matrix(self.vocabulary_size, 8, token_axis=0)
        return {"all": {"tokens": tokens, "turn": matrix(8, 8, hidden_matrix=True, role="inner")}}

    def initial_state(self, batch_size):
        return {}

    def features(self, params, tokens, state, *, lengths=None, resets=None, key=None):
        assert all(it.dtype == np.float32 for it in params["all"].values())
        return params["all"]["tokens"][tokens] @ params["all"]["turn"], state

    def logits(self, params, features):
        return features @ params["all"]["tokens"].T
"""


def test_a_copy_of_a_built_in_mixer_takes_the_same_steps(corpus, tmp_path):
    copy = tmp_path / "copied.py"
    copy.write_text((Path(ssmjax.__file__).parent / "models/mixers/attention.py").read_text())
    runs = []
    for number, mixer in enumerate(["attention", f"{copy}:Attention"]):
        source = ssmjax.new_model("gpt-tiny", data=corpus, settings=SMALL_GPT | {"model.mixers": mixer})
        source = source.with_params(random_params(source.model))
        runs.append(ssmjax.train(RECIPE, data=corpus, out=tmp_path / str(number), init_from=source).run)
    assert losses(runs[0]) == losses(runs[1])


def test_a_model_that_does_its_own_arithmetic_gets_plain_arrays(corpus, tmp_path):
    (tmp_path / "linear.py").write_text(OWN_ARITHMETIC)
    source = ssmjax.new_model({"model": f"{tmp_path}/linear.py:Linear", "stages": [{"name": "any"}]}, data=corpus)
    run = ssmjax.train(RECIPE, data=corpus, out=tmp_path / "run", init_from=source, settings={"train": "all.inner"}).run
    before, after = source.params["all"], ssmjax.load(run).params["all"]
    assert (before["tokens"] == after["tokens"]).all() and (before["turn"] != after["turn"]).any()
