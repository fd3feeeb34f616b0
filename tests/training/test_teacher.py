"""Objectives from outside the package: one that holds a teacher, and one that says which tokens it reads."""

import shutil

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError
from tests.support import SMALL_GPT, SMALL_SSM, assert_same_run, losses, random_params

OBJECTIVES = """
from dataclasses import dataclass

import numpy as np

import ssmjax


@dataclass(frozen=True, kw_only=True)
class Match(ssmjax.Objective):
    teacher: str
    spare: int = 0

    def frozen_weights(self, model):
        channels = {"emphasis": np.linspace(1, 2, model.width), "unread": np.ones(self.spare, np.float32)}
        return {"teacher": ssmjax.load(self.teacher), "channels": channels}

    def __call__(self, model, params, batch, context):
        teacher = context.frozen["teacher"]
        given, wanted = teacher.model.activations(teacher.params, batch["tokens"][:, :-1]).outputs
        errors = context.frozen["channels"]["emphasis"] * (model.block(params, 1, given)[0] - wanted) ** 2
        loss = ssmjax.mean(errors.mean(axis=-1), batch["mask"][:, :-1])
        return {"loss": loss, "distance": loss}, None


@dataclass(frozen=True, kw_only=True)
class Undeclared(ssmjax.Objective):
    def __call__(self, model, params, batch, context):
        logits, state = model(params, batch["tokens"][:, :-1], key=context.key if context.training else None)
        return {"loss": ssmjax.mean(ssmjax.cross_entropy(logits, batch["tokens"][:, 1:]), batch["mask"][:, 1:])}, state


@dataclass(frozen=True, kw_only=True)
class Declared(Undeclared):
    def tokens_read(self, batch):
        return batch["tokens"][:, :-1], None
"""


class Messages(ssmjax.Reporter):
    def __init__(self):
        self.text = ""

    def note(self, message):
        self.text += message

    warn = note


@pytest.fixture(scope="module")
def plug_in(tmp_path_factory):
    (path := tmp_path_factory.mktemp("objectives") / "objectives.py").write_text(OBJECTIVES)
    return path


@pytest.fixture(scope="module")
def teacher(corpus):
    model = ssmjax.new_model("gpt-tiny", data=corpus, settings=SMALL_GPT | {"model.depth": 2})
    return model.with_params(random_params(model.model))


@pytest.fixture
def distil(teacher, plug_in, corpus, tmp_path):
    """Trains a student that is the teacher but for the mixer of block 1. The teacher is in `tmp_path`."""
    plan = teacher.model.plan()
    params = jax.tree.map(
        lambda it, weight: weight / 2 if it.role == "mixer" else weight,
        plan["block_1"],
        teacher.params["block_1"],
        is_leaf=lambda it: isinstance(it, ssmjax.Parameter),
    )
    student = teacher.with_params(teacher.params | {"block_1": params})
    objective = {"name": f"{plug_in}:Match", "teacher": str(teacher.save(tmp_path / "teacher"))}
    stage = {"name": "match", "objective": objective, "train": ["block_1.mixer"], "steps": 12, "seq_len": 16}
    recipe = {"model": {}, "stages": [stage | {"optimizer": {"learning_rate": 0.01}}], "precision": "fp32"}

    def train(name, settings=None, **options):
        settings = {"samples.tokens": 0, "batch_size": 4} | (settings or {})
        return ssmjax.train(recipe, data=corpus, out=tmp_path / name, init_from=student, settings=settings, **options)

    return train


def stop_at_once(training):
    training.stop()


def size(tree):
    return sum(np.prod(it.shape, dtype=int) for it in jax.tree.leaves(tree))


@pytest.mark.slow
def test_a_student_learns_resumes_exactly_and_then_needs_no_teacher(distil, teacher, tmp_path):
    whole = distil("whole")
    distance = whole.stages["match"]["scores"]["distance"]["value"]
    assert 0 < distance < losses(whole.run)[0][2] / 2
    assert ssmjax.evaluate(whole.run)["terms"]["distance"]["value"] == pytest.approx(distance, rel=1e-4)
    cut = distil("cut", callbacks=[stop_at_once]).run

    (tmp_path / "teacher").rename(tmp_path / "aside")
    teacher.with_params(random_params(teacher.model, seed=1)).save(tmp_path / "teacher")
    with pytest.raises(UserError, match="the frozen teacher of stage match changed"):
        ssmjax.resume(cut)
    shutil.rmtree(tmp_path / "teacher")

    student, messages = ssmjax.load(whole.run), Messages()
    assert jax.tree.structure(student.params) == jax.tree.structure(teacher.params)
    scores = ssmjax.evaluate(whole.run, reporter=messages)
    assert np.isfinite(scores["loss"]) and "distance" not in scores["terms"] and "Match" in messages.text
    ssmjax.export(whole.run, format="safetensors", out=tmp_path / "export")
    assert size(ssmjax.load(tmp_path / "export").params) == size(teacher.params)

    (tmp_path / "aside").rename(tmp_path / "teacher")
    assert_same_run(whole.run, ssmjax.resume(cut).run)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "bf16"])
def test_the_step_takes_the_teacher_as_an_argument_and_what_is_shared_only_once(precision, distil, teacher):
    programs = []
    distil(
        "run",
        {"frozen_precision": precision, "steps": 1, "objective.spare": 1000},
        callbacks=[lambda it: programs.append(it.program)],
    )
    state, frozen, _ = programs[0].args_info[0]
    # The student lacks only its trained mixer, and the teacher adds only its own mixer. `channels` are the rest.
    assert size(frozen) == size(teacher.params) + teacher.model.width + 1000
    matrices = [it for it in jax.tree.leaves(frozen["objective_weights"]) if len(it.shape) == 2]
    assert {it.dtype.name for it in matrices} == {{"fp32": "float32", "bf16": "bfloat16"}[precision]}
    # What the memory fit reads.
    needed = sum(size(it) * it.dtype.itemsize for it in jax.tree.leaves((state, frozen)))
    assert needed <= programs[0].memory_analysis().argument_size_in_bytes < needed + 1000


@pytest.mark.slow
def test_a_teacher_is_found_from_any_folder_may_move_and_is_hidden_from_callbacks(distil, tmp_path, monkeypatch):
    def keep_weights(training):
        kept.append(jax.tree.map(np.array, training.params))
        training.kept["weights"] = kept[-1]
        training.stop()

    kept = []
    monkeypatch.chdir(tmp_path)
    run = distil("run", {"objective.teacher": "teacher"}, callbacks=[keep_weights]).run
    assert jax.tree.structure(kept[0]) == jax.tree.structure(ssmjax.load(run).params)
    monkeypatch.chdir(run)
    ssmjax.resume(run, callbacks=[stop_at_once])
    moved = (tmp_path / "teacher").rename(tmp_path / "moved")
    assert "distance" in ssmjax.resume(run, settings={"objective.teacher": str(moved)}).stages["match"]["scores"]


def test_an_objectives_weights_count_against_the_memory(distil):
    with pytest.raises(UserError, match="memory"):
        distil("run", {"memory": "20MB", "objective.spare": 6_000_000})


@pytest.mark.slow
def test_an_objective_that_says_what_it_reads_trains_as_next_token_does(plug_in, corpus, tmp_path):
    settings = SMALL_SSM | {"model.ngrams": 2, "optimizer.sparse_tables": True, "optimizer.beta1": 0.9, "steps": 8}
    settings |= {"model.ngram_rows": 512, "schedule.warmup_steps": 0}

    def table_and_losses(objective):
        messages = Messages()
        out = tmp_path / objective.rpartition(":")[2]
        ssmjax.train("ssm-tiny", data=corpus, out=out, settings=settings | {"objective": objective}, reporter=messages)
        assert ("has no tokens_read" in messages.text) == objective.endswith("Undeclared")
        return np.append(ssmjax.load(out).params["embedding"]["ngrams"], [loss for *_, loss in losses(out)])

    built_in = table_and_losses("next_token")
    np.testing.assert_allclose(table_and_losses(f"{plug_in}:Declared"), built_in, atol=1e-4)
    assert np.abs(table_and_losses(f"{plug_in}:Undeclared") - built_in).max() > 1e-2
