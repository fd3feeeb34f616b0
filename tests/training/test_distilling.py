"""The recipe `distill`: its student, its objectives and its table."""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError, arrays
from ssmjax.api.teacher_table import _Scores
from ssmjax.data.needles import Needle
from ssmjax.inference.blockwise import Blockwise, with_windows
from ssmjax.inference.recall_need import recall_needs
from ssmjax.models.caches import state_bytes
from ssmjax.objectives import distillation
from ssmjax.objectives.contract import Context, FrozenModel
from ssmjax.training.resolving import resolve
from tests.support import DELTA, assert_same_run, flags, random_params

SIZES = {"model.depth": 3, "model.width": 16, "model.heads": 2, "model.mixer_options.key_value_heads": 1}
QUICK = {"steps": 12, "seq_len": 32, "batch_size": 4, "precision": "fp32"}
WINDOW = {"model.mixer_options.window": 3, "model.mixer_options.sinks": 1}
TOKENS = np.random.default_rng(0).integers(256, size=(2, 25), dtype=np.int32)


def saved_teacher(folder, recipe="transformer-small", settings=SIZES):
    new = ssmjax.new_model(recipe, settings={"data.tokenizer": "byte", "model.context": 128, **settings})
    return new.with_params(jax.tree.map(lambda it: 2 * it, random_params(new.model))).save(folder)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return saved_teacher(tmp_path_factory.mktemp("distill") / "teacher")


@pytest.fixture(scope="module")
def finished(teacher, corpus):
    return ssmjax.train(
        "distill", teacher=teacher, data=corpus, out=teacher.parent / "student", settings=QUICK | WINDOW
    )


def start(teacher, corpus, swap, **settings):
    """All that comes before the first step."""
    changes = QUICK | {"objective.teacher": str(teacher), "data.paths": [str(corpus)], "swap": swap} | settings
    return resolve("distill", changes, (), ssmjax.Reporter()).prepare(None, ssmjax.Reporter())


def terms(objective, student, params, teacher):
    batch = {"tokens": TOKENS, "mask": np.arange(25) < np.array([[25], [9]])}
    context = Context(None, None, training=False, frozen={"teacher": FrozenModel(teacher.model, teacher.params)})
    found = jax.jit(lambda params: objective(student, params, batch, context)[0])(params)
    return {name: float(term.value) for name, term in found.items()}, batch["mask"][:, 1:]


@pytest.mark.numerical
def test_the_kl_in_chunks_is_that_of_whole_float64_logits(teacher, monkeypatch):
    monkeypatch.setattr(distillation, "_LOGITS_AT_ONCE", 2500)  # five uneven chunks
    theirs = ssmjax.load(teacher, precision="fp32")
    model, params = theirs.model, random_params(theirs.model, seed=1)
    found, mask = terms(distillation.MatchLogits(), model, params, theirs)
    logits = [np.float64(jax.jit(model)(it, TOKENS[:, :-1])[0]) for it in (theirs.params, params)]
    wanted, ours = (it - np.log(np.exp(it).sum(-1, keepdims=True)) for it in logits)
    assert found["kl"] == pytest.approx((np.exp(wanted) * (wanted - ours)).sum(-1)[mask].mean(), rel=1e-4)
    for name, logs in {"next_token": ours, "teacher_next_token": wanted}.items():
        assert found[name] == pytest.approx(-np.take_along_axis(logs, TOKENS[:, 1:, None], -1)[mask].mean(), rel=1e-4)


@pytest.mark.thorough
def test_a_blocks_error_is_relative_and_does_not_reach_the_next_block(teacher):
    theirs = ssmjax.load(teacher, precision="fp32")
    halved = {"block_0": {"attention_output": theirs.params["block_0"]["attention_output"] / 2}}
    found, _ = terms(distillation.MatchBlocks(blocks=(0, 2)), theirs.model, arrays.merge(theirs.params, halved), theirs)
    assert found["block_error"] == pytest.approx((0.25 + 0) / 2, abs=1e-5)


@pytest.mark.slow
def test_the_only_block_whose_attention_counts_is_the_one_that_keeps_it(teacher, corpus, tmp_path):
    theirs = ssmjax.load(teacher, precision="fp32")
    muted = {f"block_{n}": {"attention_output": theirs.params[f"block_{n}"]["attention_output"] / 5000} for n in (0, 2)}
    theirs = theirs.with_params(arrays.merge(theirs.params, muted))
    running = Blockwise(theirs.model, theirs.params)
    needs = recall_needs(running, with_windows(running, range(3), 2), range(3), TOKENS, ssmjax.Reporter())
    assert needs[1] > 50 * max(needs[0], needs[2])
    path = theirs.save(tmp_path / "teacher")
    assert start(path, corpus, "window_state").experiment.model.mixers == ("window_state", "attention", "window_state")
    assert start(path, corpus, "window_state", swap_choice="even").experiment.model.mixers[2] == "attention"
    assert start(path, corpus, "window_state:all").experiment.model.context_limit() is None


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["deltanet", "deltaproduct", "kda", "mamba2", "mamba3", "linear", DELTA])
def test_a_mixer_starts_nearer_to_the_teacher_than_a_random_one(teacher, corpus, mixer):
    theirs = ssmjax.load(teacher, precision="fp32")
    errors = {}
    for origin in ("teacher", "random"):
        begun = start(teacher, corpus, f"{mixer}:all", swap_start=origin, seq_len=100)
        stage, model = begun.experiment.stages[0], begun.experiment.model
        batch = jax.tree.map(lambda it: it[0], stage.feed.batch(1, stage.layout))
        context = Context(None, None, training=False, frozen={"teacher": FrozenModel(theirs.model, theirs.params)})
        call = functools.partial(stage.objective, model, batch=batch, context=context)
        errors[origin] = float(jax.jit(call)(begun.weights)[0]["loss"].value)
        assert all(map(model.has_mlp, model.mixer_names()))
    assert errors["teacher"] < 0.9 * min(1, errors["random"])


@pytest.mark.slow
def test_a_student_learns_and_its_table_agrees_with_eval(finished, teacher):
    table = finished.teacher_table
    theirs, ours, stateless, windowed = table["models"]
    assert theirs["kl"] == pytest.approx(0, abs=1e-6)
    assert ours["kl"] < 0.9 * stateless["kl"]
    assert table["tokens"] == 256  # every whole context of the 300 held-out tokens
    student = ssmjax.load(finished.run)
    text = student.read_held_out().tokens[:257].astype(np.int32)
    for row, trained in [(theirs, ssmjax.load(teacher, precision="fp32")), (ours, student)]:
        logits, _ = jax.jit(trained.model)(trained.params, text[:-1].reshape(-1, 128))
        loss = float(ssmjax.cross_entropy(logits, text[1:].reshape(-1, 128)).mean())
        assert row["loss"] == pytest.approx(loss, abs=1e-4)
        assert row["state_bytes"] == state_bytes(trained.model, 128)
    a_token = 2 * 2 * 8 * 4  # in the two swapped blocks
    assert 0 <= windowed["state_bytes"] - ours["state_bytes"] < a_token
    assert stateless["state_bytes"] < ours["state_bytes"] < theirs["state_bytes"]
    assert all(row["decoding_tokens_per_second"] > 0 for row in table["models"])
    assert ours["needles"] == {"128": {"found": 0, "of": 20}}
    assert json.loads((finished.run / "teacher_table.json").read_text()) == table


@pytest.mark.slow
def test_a_stopped_run_resumes_exactly_after_its_teacher_has_moved(finished, teacher, corpus, tmp_path, cli):
    class StopIn(ssmjax.Callback):
        def __init__(self, stage):
            self.stage = stage

        def on_step(self, training):
            if training.stage == self.stage and training.step == 4:
                training.stop()

    copy, out = shutil.copytree(teacher, tmp_path / "teacher"), tmp_path / "student"
    for stage in ("blocks", "logits"):
        arguments = {"teacher": copy, "data": corpus, "out": out, "settings": QUICK | WINDOW}
        summary = ssmjax.train("distill", **arguments, callbacks=[StopIn(stage)])
        assert (summary.stopped_by, summary.teacher_table, list(summary.stages)[-1]) == ("a callback", None, stage)
    moved = copy.rename(tmp_path / "moved")
    assert "--teacher" in cli("resume", out, status=2).err
    printed = cli("resume", out, "--teacher", moved).out
    assert all(name in printed for name in ("student, state off", "untrained window of", "needles at 128"))
    assert_same_run(out, finished.run)

    shutil.rmtree(moved)
    assert cli("sample", out, "--max-tokens", 40, "--prompt", "the").out.startswith("the")
    assert "teacher" not in cli("eval", out).err


@pytest.mark.slow
def test_the_step_holds_what_the_two_models_share_once(teacher, corpus):
    begun = start(teacher, corpus, "window_state", **WINDOW)
    size = arrays.count(ssmjax.load(teacher).params)
    for stage in begun.experiment.stages:
        _, frozen = stage.start(stage.enter(begun.weights), {})
        assert sum(it.size for it in jax.tree.leaves(frozen)) == size


@pytest.mark.slow
def test_a_sweep_compares_mixers_in_a_gpt_and_one_is_a_users(corpus, tmp_path, cli):
    teacher = saved_teacher(tmp_path / "teacher", "gpt-nano", {"model.depth": 2, "model.width": 16})
    arguments = ["--teacher", teacher, "--data", corpus, "--out", tmp_path / "sweep", *flags(QUICK | {"steps": 2})]
    result = json.loads(
        cli("sweep", "distill", "--vary", f"swap=sliding_window:all,{DELTA}:1", *arguments, "--json").out
    )
    assert [row["state"] for row in result["trials"]] == ["finished"] * 2
    tables = [json.loads(it.read_text()) for it in (tmp_path / "sweep").glob("*/teacher_table.json")]
    assert len(tables) == 2
    assert tables[0]["models"][0]["loss"] == tables[1]["models"][0]["loss"]
    kls = sorted(table["models"][1]["kl"] for table in tables)
    assert sorted(row["beside_teacher"]["student"]["kl"] for row in result["trials"]) == kls
    printed = cli("compare", tmp_path / "sweep").out.partition("Beside the teacher")[2]
    assert sorted(re.findall(r"student +([\d.]+) +\d+ of 20", printed)) == [f"{kl:.4f}" for kl in kls]


@pytest.mark.parametrize(
    ("swap", "settings", "words"),
    [
        ("deltanet:4", {}, "from 1 to 3"),
        ("deltanet:0", {}, "from 1 to 3"),
        ("deltanet:-1", {}, "from 1 to 3"),
        ("deltanett:1", {}, "deltanet"),
        ("attention:1", {}, "would change nothing"),
        ("deltanet:1", {"objective.teacher": ""}, "--teacher RUN"),
        ("deltanet:1", {"objective.teacher": "nowhere"}, "teacher cannot be opened"),
        ("deltanet:1", {"data.tokenizer": "char"}, "teacher's tokenizer"),
        ("deltanet:1", {"model.width": 32}, "Leave model.width out"),
        ("deltanet:1", {"model.mixer_options.attention.window": 8}, "Leave model.mixer_options.attention.window out"),
        ("deltanet:1", {"model.mixer_options.head_sise": 8}, "head_size"),
        ("window_state", {"model.mixer_options.window": 28}, "would teach nothing"),
        ("deltanet:1", {"seq_len": 129}, "at most 128"),
    ],
)
def test_a_mistake_is_named_before_any_measuring(teacher, corpus, swap, settings, words, monkeypatch):
    monkeypatch.delattr(Blockwise, "block")
    with pytest.raises(UserError, match=words):
        start(teacher, corpus, swap, **settings)


@pytest.mark.slow
def test_a_bare_option_never_reaches_the_attention_that_stays(teacher, corpus):
    settings = {"model.mixer_options.window": 5, "swap_choice": "even"}
    for swap, windows in {"window_state:2": [5, 5, 0], "deltanet:2": [None, None, 0]}.items():
        mixers = start(teacher, corpus, swap, **settings).experiment.model.built_mixers()
        assert [getattr(it, "window", None) for it in mixers] == windows
    assert start(teacher, corpus, "window_state:all").experiment.model.built_mixers()[0].window == 32 // 4


@pytest.mark.slow
def test_the_table_finds_a_needle_exactly_where_greedy_decoding_gives_its_secret(finished):
    student = ssmjax.load(finished.run)
    text = student.read_held_out().tokens
    scores = _Scores([Blockwise(student.model, student.params)], student, text, 128, ssmjax.Reporter())
    tokens = np.array(text[:100], np.int32)  # shorter than a row, and so padded
    for place in range(97, 100):
        tokens[place] = jax.jit(student.model)(student.params, tokens[None])[0][0, place - 1].argmax()
    wrong = np.r_[tokens[:-1], tokens[-1] + 1]
    scores._needles[100], scores._found[100] = [Needle(it, it[-3:], 0.5, 0) for it in (tokens, wrong)], []
    for _ in range(2):
        scores._score_needle(100)
    assert scores._found[100] == [[True], [False]]


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [50, 10**6])
def test_the_tables_progress_ends_with_its_time_or_its_turns(finished, monkeypatch, seconds):
    student, clock, shares = ssmjax.load(finished.run), [0.0], [0.0]
    text = np.resize(student.read_held_out().tokens, 20 * 128 + 1)
    scores = _Scores([Blockwise(student.model, student.params)], student, text, 128, ssmjax.Reporter())
    scores._score_row = scores._score_needle = lambda *_: clock.append(clock[-1] + 10)
    monkeypatch.setattr("ssmjax.api.teacher_table.time", SimpleNamespace(monotonic=lambda: clock[-1]))

    class Recording(ssmjax.Reporter):
        @contextlib.contextmanager
        def task(self, description, total, done=0):
            yield lambda amount, status="": shares.append(shares[-1] + amount / total)

    scores.fill(seconds, Recording())
    assert clock[-1] <= seconds and len(shares) > 3
    # An even pace towards the real end is what makes the estimate of the time left right.
    np.testing.assert_allclose(shares, np.array(clock) / min(seconds, 10 * (20 + 20 * len(scores._found))), atol=0.01)


@pytest.mark.slow
def test_a_student_can_be_taught_further(finished, teacher, corpus):
    changes = {"objective.teacher": str(teacher), "data.paths": [str(corpus)]}
    student = ssmjax.load(finished.run)
    begun = resolve("distill", changes, (), ssmjax.Reporter(), is_new_model=False).prepare(student, ssmjax.Reporter())
    assert arrays.digest(begun.weights) == arrays.digest(student.params)
    assert [it.settings.seq_len for it in begun.experiment.stages] == [128, 128]


def test_a_teacher_without_attention_is_refused(corpus, tmp_path):
    with pytest.raises(UserError, match="no attention to swap"):
        start(saved_teacher(tmp_path / "teacher", "mamba2-small", {"model.depth": 1, "model.width": 16}), corpus, "kda")


def test_a_stored_recipe_cannot_name_code(teacher, corpus, tmp_path):
    (tmp_path / "theirs.py").write_text("raise SystemExit('it ran')")
    changes = QUICK | {"objective.teacher": str(teacher), "data.paths": [str(corpus)]}
    request = resolve("distill", changes, (), ssmjax.Reporter())
    settings = dataclasses.replace(request.settings, swap=f"{tmp_path / 'theirs.py'}:Theirs:1")
    with pytest.raises(UserError, match="SSMJAX_TRUST_CODE"):
        dataclasses.replace(request, settings=settings).prepare(None, ssmjax.Reporter())
