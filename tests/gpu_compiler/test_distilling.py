"""Distillation on an 8 GB card, by XLA's GPU compiler."""

import types

import pytest

import ssmjax
from ssmjax.settings import recipes
from ssmjax.training import student
from ssmjax.training.experiment import Experiment
from tests.gpu_compiler.test_cards import tool  # noqa: F401

pytestmark = pytest.mark.gpu_compiler


def test_distilling_a_llama_of_1b_fits_three_quarters_of_8_gb(tool, monkeypatch):  # noqa: F811
    """With the sizes of Llama 3.2 1B, in both stages of the recipe as it comes."""
    sizes = {"depth": 16, "width": 2048, "heads": 32, "mlp_width": 8192, "vocabulary_size": 128_256, "context": 131_072}
    sizes |= {"mixer_options.key_value_heads": 8}
    with tool.pretending(tool.CARDS["a100"]):
        theirs, zeros = tool.plan("transformer-base", {f"model.{name}": size for name, size in sizes.items()})
        teacher = ssmjax.TrainedModel(theirs.model, zeros, theirs.data.tokenizer, theirs.settings)
        monkeypatch.setattr(ssmjax, "load", lambda *_, **__: teacher)
        settings = recipes.load_recipe("distill", {"objective.teacher": "llama"})
        begun = types.SimpleNamespace(settings={"model": {}})  # for a run that has begun, nothing is measured
        settings, _ = student.new_student(settings, teacher, {}, begun, ssmjax.Reporter())
        experiment = Experiment(student.with_taught_stages(settings, teacher), teacher.tokenizer, ssmjax.Reporter())
        assert experiment.model.block_mixers().count("window_state") == 14
        for stage in experiment.stages:
            report = tool.measure(stage, stage.enter(zeros), "8GB")
            print(report)
            assert report["tokens"] == 1024
            assert 2 * 1.23e9 < report["memory_bytes"] <= 6e9
