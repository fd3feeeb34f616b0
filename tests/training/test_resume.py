"""Stopping and going on, within one process. `test_processes.py` has the real signals."""

import json
import shutil
from contextlib import contextmanager

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ssmjax
from ssmjax.training.stopping import Stop
from tests.support import DATA, SMALL_DLM, SMALL_SSM, assert_same_run, flags, losses, story

ONE_STAGE = SMALL_DLM | {"schedule": "constant", "save.keep_best": False}


@contextmanager
def stopping_after(steps, monkeypatch):
    class Counter(ssmjax.Reporter):
        done = 0

        @contextmanager
        def task(self, description, total, done=0):
            def advance(amount, status=""):
                self.done += amount * description.isidentifier() * (description != "evaluating")

            yield advance

    counter = Counter()
    with monkeypatch.context() as patch:
        patch.setattr(Stop, "reason", property(lambda _: "time limit" if counter.done >= steps - 1 else None))
        yield counter


def manifold(cli, corpus, run, *more, status=0, **settings):
    named = {key.replace("__", "."): value for key, value in settings.items()}
    command = ("train", "--stage", "manifold", "--data", corpus, "--out", run)
    return cli(*command, *flags(ONE_STAGE | named), *more, status=status)


def snapshots(run):
    return sorted(path.name for path in (run / "snapshots").iterdir())


@pytest.mark.numerical
@pytest.mark.parametrize("first", [17, 21, 31])
def test_a_stop_changes_no_bit_across_epochs_and_stages(tmp_path, monkeypatch, first):
    (tmp_path / "text.txt").write_text(story(700))  # an epoch is under ten steps
    job = {"data": tmp_path / "text.txt", "stages": ["manifold", "base"], "settings": SMALL_DLM | {"steps": 20}}
    ssmjax.train(out=tmp_path / "whole", **job)
    with stopping_after(first, monkeypatch) as reporter:
        assert ssmjax.train(out=tmp_path / "split", reporter=reporter, **job).stopped_by == "time limit"
    assert first - 1 <= len(losses(tmp_path / "split")) <= first
    assert ssmjax.resume(tmp_path / "split").stopped_by is None
    assert_same_run(tmp_path / "whole", tmp_path / "split")


@pytest.mark.thorough
@pytest.mark.numerical
def test_a_stop_changes_no_bit_with_dropout_accumulation_and_carried_state(corpus, tmp_path, monkeypatch):
    settings = SMALL_SSM | {"steps": 40, "model.dropout": 0.1, "accumulation": 2, "order": "stream"}
    carried = settings | {"carry_state": True}
    ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "whole", settings=carried)
    with stopping_after(17, monkeypatch) as reporter:
        ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "split", settings=carried, reporter=reporter)
    assert len(losses(tmp_path / "split")) in (16, 17)
    ssmjax.resume(tmp_path / "split")
    assert_same_run(tmp_path / "whole", tmp_path / "split")

    ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "fresh", settings=settings)
    assert losses(tmp_path / "fresh")[-1][2] > losses(tmp_path / "whole")[-1][2]


def test_a_run_that_lost_its_manifest_is_not_overwritten(cli, corpus, tmp_path):
    manifold(cli, corpus, tmp_path, steps=3)
    (tmp_path / "run.json").unlink()
    assert "no run.json" in manifold(cli, corpus, tmp_path, steps=3, status=2).err
    assert snapshots(tmp_path) == ["1-manifold-0000003"]


def test_steps_can_be_raised(cli, corpus, tmp_path):
    manifold(cli, corpus, tmp_path / "whole", steps=40)
    manifold(cli, corpus, tmp_path / "split", steps=17)
    manifold(cli, corpus, tmp_path / "split", steps=40)
    assert_same_run(tmp_path / "whole", tmp_path / "split")


def test_raising_steps_leaves_a_stage_that_was_built_on(cli, corpus, tmp_path):
    ssmjax.train(data=corpus, out=tmp_path, stages=["manifold", "base"], settings=SMALL_DLM | {"steps": 2})
    assert "manifold stays at 2" in cli("resume", tmp_path, "--steps", 3).err
    assert [f"{stage[0]}{step}" for stage, step, _ in losses(tmp_path)] == ["m1", "m2", "b1", "b2", "b3"]


def test_stop_after_saves_and_says_how_to_go_on(cli, corpus, tmp_path):
    printed = manifold(cli, corpus, tmp_path / "my run", "--stop-after", "0.1s", steps=10**6).out
    assert f"ssmjax resume '{tmp_path / 'my run'}'" in printed
    assert ssmjax.describe(tmp_path / "my run")["progress"]["step"] == len(losses(tmp_path / "my run"))


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over_and_the_logs_hold_each_step_once(cli, corpus, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    watching = {"save__every_steps": 100, "samples__every_steps": 50}
    manifold(cli, corpus, whole, steps=160, **watching)
    manifold(cli, corpus, run, steps=150, **watching)
    arrays = [path for path in (run / "snapshots/1-manifold-0000150/weights").rglob("*") if path.is_file()]
    max(arrays, key=lambda path: path.stat().st_size).unlink()
    for log in (run / "metrics.jsonl", *(run / "tensorboard").iterdir()):
        with log.open("ab") as file:
            file.write(b'{"stage": "mani')

    assert "1-manifold-0000150 is damaged" in cli("resume", run, "--steps", 160).err
    assert_same_run(whole, run)
    scalars = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload().Scalars("manifold/loss")
    assert [("manifold", event.step, event.value) for event in scalars] == losses(whole)


def test_a_log_that_did_not_survive_with_its_checkpoint_costs_only_its_own_lines(cli, corpus, tmp_path):
    manifold(cli, corpus, tmp_path, steps=4)
    log = tmp_path / "metrics.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    for steps in (5, 6):
        assert "damaged" not in cli("resume", tmp_path, "--steps", steps).err
    assert ssmjax.describe(tmp_path)["progress"]["step"] == 6
    assert [step for _, step, _ in losses(tmp_path)] == [1, 5, 6]


def test_with_every_checkpoint_damaged_nothing_is_overwritten(cli, corpus, tmp_path):
    manifold(cli, corpus, tmp_path, steps=3)
    (tmp_path / "snapshots/1-manifold-0000003/progress.json").write_text("{")
    assert "no whole checkpoint" in cli("resume", tmp_path, status=2).err
    assert len(losses(tmp_path)) == 3


@pytest.mark.slow
def test_the_last_checkpoints_and_the_best_are_kept(corpus, tmp_path):
    (tmp_path / "unlike.txt").write_text("0123456789" * 20)  # learning the corpus makes this worse
    settings = SMALL_DLM | {"steps": 40, "evaluation.every_steps": 5, "save.every_steps": 10, "allow_untrained": True}
    settings |= {"samples.every_steps": 20, "samples.tokens": 4, "samples.prompts": ["a", "the"]}
    run = tmp_path / "run"
    ssmjax.train(data=corpus, val_data=tmp_path / "unlike.txt", out=run, stages=["base"], settings=settings)
    best = min((line for line in ssmjax.read_metrics(run) if "val_loss" in line), key=lambda line: line["val_loss"])
    assert best["step"] < 30
    assert snapshots(run) == [f"1-base-{step:07d}" for step in (best["step"], 30, 40)]
    assert ssmjax.evaluate(run, checkpoint="best")["loss"] == pytest.approx(best["val_next_token"])
    samples = [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]
    assert [(it["step"], it["prompt"]) for it in samples] == [(20, "a"), (20, "the"), (40, "a"), (40, "the")]


def test_saving_by_the_clock(cli, corpus, tmp_path):
    manifold(cli, corpus, tmp_path, steps=3, save__every_minutes=1e-9, save__keep=9)
    assert len(snapshots(tmp_path)) == 3


def test_changes_are_refused_by_name(cli, tmp_path):
    text, run = tmp_path / "text.txt", tmp_path / "run"
    text.write_text(story(3000))
    manifold(cli, text, run, "--tokenizer", "char", steps=4)
    before = (run / "run.json").read_bytes(), losses(run)

    def refusal(*more, steps=4):
        return manifold(cli, text, run, "--tokenizer", "char", *more, steps=steps, status=2).err

    assert "seed was 0 and is now 1" in refusal("--seed", 1)
    assert "model.rank was 8 and is now 4" in refusal("--set", "model.rank=4")
    assert "optimizer.learning_rate was" in refusal("--set", "optimizer.learning_rate=0.5")
    assert "steps was 4 and is now 3" in refusal(steps=3)
    assert "data.validation_limit was 1000000 and is now 50" in refusal("--set", "data.validation_limit=50")
    (other := text.with_name("other.txt")).write_text("the cat " * 300)
    assert "the data of stage manifold changed" in refusal("--set", f"paths={other}")
    assert "stages was" in refusal("--stage", "base")
    text.write_text(story(3000).replace("t", "v"))  # the same ids, for other characters
    assert "the tokenizer changed" in refusal()
    text.write_text("a" + story(3000)[1:])
    assert "the training data changed" in refusal()
    assert "the training data changed" in cli("resume", run, status=2).err
    assert ((run / "run.json").read_bytes(), losses(run)) == before


def test_a_folder_that_is_not_a_run_is_left_alone(cli, corpus, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    for out in (tmp_path, tmp_path / "thesis.txt"):
        assert "is not a run" in manifold(cli, corpus, out, steps=1, status=2).err
    (tmp_path / "run.json").write_text('{"from": "another program"}')
    assert "not ssmjax's" in manifold(cli, corpus, tmp_path, steps=1, status=2).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.json", "thesis.txt"]


@pytest.mark.numerical
@pytest.mark.parametrize("model", ["dlm", "ssm"])
@pytest.mark.slow
def test_a_run_of_format_1_opens_and_resumes(cli, tmp_path, model):
    """Never regenerate this folder: it stands for every run that users made in that format."""
    stored = DATA / "run_format_1"
    run = shutil.copytree(stored / model, tmp_path / "run")
    expected = json.loads((stored / "expected.json").read_text())[model]
    assert ssmjax.evaluate(run)["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert ssmjax.load(run).sample("the", temperature=0, max_tokens=8) == expected["sample"]
    cli("resume", run, "--data", stored / "story.txt")
    assert [loss for _, _, loss in losses(run)] == pytest.approx(expected["losses"], rel=1e-3)

    (run / "run.json").write_text(json.dumps({"format_version": 2}))
    assert "Upgrade ssmjax" in cli("info", run, status=2).err
