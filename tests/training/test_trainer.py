import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.settings.recipes import load_recipe
from ssmjax.training.stage import Stage
from ssmjax.training.warm_start import warm_start
from tests.support import SMALL_DLM, SMALL_SSM, flags, losses, story

POISON = '''
from dataclasses import dataclass
import jax
import jax.numpy as jnp
import ssmjax

@dataclass(frozen=True)
class Poisoned(ssmjax.Objective):
    """Next-token loss, but NaN on a batch with a "!". With a "?" the loss is finite, and only its gradient NaN."""

    def __call__(self, model, params, batch, context):
        tokens = batch["tokens"]
        logits, state = model(params, tokens[:, :-1])
        logits *= jnp.where((tokens == ord("!")).any(), jnp.nan, 1)
        logits += jnp.sqrt(logits - jax.lax.stop_gradient(logits) + ~(tokens == ord("?")).any())
        return {"loss": ssmjax.mean(ssmjax.cross_entropy(logits, tokens[:, 1:]), batch["mask"][:, 1:])}, state
'''


def poisoned(folder, text):
    (folder / "poison.py").write_text(POISON)
    (folder / "text.txt").write_text(text)
    settings = SMALL_DLM | {"objective": f"{folder / 'poison.py'}:Poisoned", "order": "blocks", "steps": 30}
    settings |= {"allow_untrained": True, "optimizer.skip_limit": 5}
    return ["train", "--stage", "base", "--data", folder / "text.txt", "--out", folder / "run", *flags(settings)]


@pytest.mark.slow
def test_a_stage_alone_equals_it_in_the_whole_run_and_changes_nothing_frozen(corpus, tmp_path):
    settings = SMALL_DLM | {"steps": 5, "optimizer.weight_decay": 0.1}
    whole, first, second = (tmp_path / name for name in "abc")
    ssmjax.train(data=corpus, out=whole, stages=["manifold", "base", "latent"], settings=settings)
    ssmjax.train(data=corpus, out=first, stages=["manifold", "base"], settings=settings)
    ssmjax.train(data=corpus, out=second, stages=["latent"], init_from=first, settings=settings)
    assert losses(first) + losses(second) == losses(whole)
    before, after = ssmjax.load(first).params, ssmjax.load(second).params
    assert arrays.digest(after) == arrays.digest(ssmjax.load(whole).params)
    parents = json.loads((second / "run.json").read_text())["parents"]
    assert parents == {part: arrays.digest(after[part]) for part in before}
    assert parents == {part: arrays.digest(before[part]) for part in before}


@pytest.mark.parametrize("poison", "!?")
def test_one_nan_gradient_is_withheld_and_counted(cli, tmp_path, poison):
    cli(*poisoned(tmp_path, story(200) + poison + story(3000)))
    lines = list(ssmjax.read_metrics(tmp_path / "run"))
    assert [(line["step"], line["gradient_norm"]) for line in lines if line["skipped"]] == [(4, None)]
    assert (lines[3]["loss"] is None) == (poison == "!")
    assert ssmjax.describe(tmp_path / "run")["progress"]["stages"]["base"]["skipped"] == 1
    assert lines[-1]["loss"] < lines[0]["loss"]


@pytest.mark.parametrize("poisoned_batches", [5, 40])
def test_many_nan_gradients_stop_the_run_with_good_weights_and_a_valid_log(cli, tmp_path, poisoned_batches):
    command = poisoned(tmp_path, story(192) + "!" * 64 * poisoned_batches + story(3000))
    assert "updates in a row" in cli(*command, "--set", "save.every_steps=3", "--set", "save.keep=1", status=1).err
    assert ssmjax.load(tmp_path / "run/snapshots/1-base-0000003").params["base"]["vw"].any()
    assert "NaN" not in (tmp_path / "run" / "metrics.jsonl").read_text()
    assert 8 <= len(losses(tmp_path / "run")) <= 9
    weights = arrays.flatten(ssmjax.load(tmp_path / "run").params)
    assert all(np.isfinite(values).all() for values in weights.values())
    assert weights["base.vw"].any()


@pytest.mark.slow
def test_a_run_carries_its_code_and_runs_only_what_is_trusted(cli, tmp_path, monkeypatch):
    command = poisoned(tmp_path, story(3000))
    cli(*command)
    (tmp_path / "poison.py").write_text(POISON + "# edited\n")
    assert "poison.py, which stages.base.objective.name names, has been edited" in cli(*command, status=2).err
    (tmp_path / "poison.py").unlink()
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    cli("resume", moved, "--steps", 31)

    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "another user"))
    assert "SSMJAX_TRUST_CODE" in cli("sample", moved, status=2).err
    monkeypatch.setenv("SSMJAX_TRUST_CODE", "1")
    cli("resume", moved, "--steps", 32)


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 128, 129, 145])
def test_little_data_trains_or_states_the_minimum(cli, tmp_path, size):
    (tmp_path / "text.txt").write_text(story(size))
    settings = SMALL_DLM | {"seq_len": 128, "steps": 2, "data.validation_fraction": 0.1 if size == 145 else 0}
    command = ("train", "--stage", "manifold", "--data", tmp_path / "text.txt", "--out", tmp_path / "run")
    printed = cli(*command, *flags(settings), status=0 if size > 128 else 2)
    assert ("at least 129" in printed.err) == (size == 128)
    assert ("held out" in printed.out) == (size == 145)
    assert ("training, last step" in printed.out) == (size == 129)


def test_a_validation_split_too_small_to_score_is_reported(cli, corpus, tmp_path):
    settings = SMALL_DLM | {"steps": 1, "data.validation_limit": 1}
    command = ("train", "--stage", "manifold", "--data", corpus, "--out", tmp_path / "run", *flags(settings))
    assert "at least 3 held-out tokens" in cli(*command).err


def test_a_stage_can_have_its_own_data(corpus, tmp_path):
    (tmp_path / "other.txt").write_text("z" * 999)
    settings = SMALL_DLM | {"steps": 40, "stages.base.paths": [tmp_path / "other.txt"]}
    ssmjax.train(data=corpus, out=tmp_path / "run", stages=["manifold", "base"], settings=settings)
    assert ssmjax.load(tmp_path / "run").sample("z", temperature=0, max_tokens=5) == "zzzzz"


def test_settings_for_all_stages_reach_only_those_that_run_and_stale_parts_are_named(cli, corpus, tmp_path):
    ssmjax.train(data=corpus, out=tmp_path / "a", stages=["manifold", "base"], settings=SMALL_DLM | {"steps": 1})
    settings = SMALL_DLM | {"steps": 1, "objective.balance": 0.2}
    command = ("train", "--stage", "manifold", "--data", corpus, "--init-from", tmp_path / "a", *flags(settings))
    assert "base was trained on the old manifold" in cli(*command, "--out", tmp_path / "b").err


def test_a_first_step_that_does_not_fit_says_what_to_change_and_leaves_the_folder_free(
    cli, corpus, tmp_path, monkeypatch
):
    command = ("train", "--stage", "manifold", "--data", corpus, "--out", tmp_path, *flags(SMALL_DLM | {"steps": 1}))
    with monkeypatch.context() as patch:
        patch.setattr(Stage, "start", lambda *_: jnp.zeros((2**20,) * 2 + (2**10,)).block_until_ready())
        assert "--memory" in cli(*command, "--set", "batch_size=8", status=1).err
    cli(*command)


def test_a_run_inside_the_data_folder_is_not_data(cli, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text(story(3000))
    monkeypatch.chdir(tmp_path)
    cli("train", "--stage", "manifold", "--data", ".", *flags(SMALL_DLM | {"steps": 1}))
    cli("resume", "runs/dlm", "--steps", 2)


@pytest.mark.slow
def test_documents_do_not_see_each_other_when_the_state_is_reset(cli, tmp_path):
    def write(name, *documents):
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        return tmp_path / name

    data = write("train.jsonl", *(story(30, seed) for seed in range(200)))
    settings = SMALL_SSM | {"steps": 20, "data.tokenizer": "bpe:260", "reset_at_documents": True}
    run = ssmjax.train("ssm-tiny", data=data, out=tmp_path / "run", settings=settings).run
    first, second, third = (story(12, seed) for seed in range(3))
    one, other = (write(f"{n}.jsonl", first, *rest) for n, rest in enumerate([(second, third), (third, second)]))
    scores = [ssmjax.evaluate(run, data=data, seq_len=64)["loss"] for data in (one, other)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-6)

    assert (
        "end-of-text"
        in cli("train", "ssm-tiny", "--out", tmp_path / "x", "--set", "reset_at_documents=true", status=2).err
    )


@pytest.mark.slow
def test_a_recurrence_from_a_file_trains_and_is_compared(cli, corpus, tmp_path):
    (tmp_path / "mine.py").write_text("def forgetful(state, decay, drive):\n    return drive")
    for name, recurrence, steps in [("worse", f"{tmp_path / 'mine.py'}:forgetful", 2), ("better", "exclusive", 30)]:
        settings = SMALL_SSM | {"steps": steps, "model.recurrence": recurrence}
        ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / name, settings=settings)
    rows = json.loads(cli("compare", tmp_path / "worse", tmp_path / "better", "--json").out)
    assert [(row["run"], row["tokens"]) for row in rows] == [
        (str(tmp_path / "better"), 1920),
        (str(tmp_path / "worse"), 128),
    ]
    assert rows[0]["bits_per_byte"] == ssmjax.evaluate(tmp_path / "better")["bits_per_byte"]
    assert f"{rows[0]['parameters']:,}" in cli("compare", tmp_path / "better").out


@pytest.mark.parametrize(("changes", "context"), [({}, 4096), ({"model.context": 64}, 64)])
def test_init_from_keeps_its_sources_context_unless_told_otherwise(changes, context):
    source = ssmjax.new_model("transformer-small", settings={"model.context": 4096})
    assert (
        warm_start(load_recipe("transformer-small", changes), source, changes, ssmjax.Reporter())[0].model["context"]
        == context
    )
