import json
import random

import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.data.decisions import Decision
from ssmjax.data.examples import Examples
from ssmjax.data.feeds import Layout
from ssmjax.objectives.decisions import Decisions
from ssmjax.objectives.examples import ExampleFeed
from ssmjax.settings.schema import StageSettings
from tests.support import SMALL_GPT, assert_same_run, flags, manual_example

HELLASWAG = {"objective.context_field": "ctx", "objective.choices_field": "endings", "objective.answer_field": "label"}
SETTINGS = HELLASWAG | {"schedule": "constant", "schedule.warmup_steps": 0, "optimizer.learning_rate": 0.02}
SETTINGS |= {"steps": 40, "freeze": "embedding", "precision": "fp32", "objective.separator": " ", "data.split": "end"}


@pytest.fixture(scope="module")
def source(corpus, tmp_path_factory):
    settings = SMALL_GPT | {"steps": 11, "schedule": "constant", "optimizer.learning_rate": 0.1, "freeze": "block_*"}
    return ssmjax.train("gpt-tiny", data=corpus, out=tmp_path_factory.mktemp("source"), settings=settings).run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The right ending is the one word that the story never had."""
    chance, rows = random.Random(0), []
    for number in range(100):
        endings = chance.sample(["cat", "dog", "mat"], 1 + number % 2)
        endings.insert(label := chance.randint(0, len(endings)), "zzz")
        rows.append(
            {"ind": number, "ctx": "the dog ran"[: 9 - 4 * (number % 2)], "endings": endings, "label": str(label)}
        )
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def tuned(source, data, tmp_path_factory):
    return ssmjax.train(
        "decisions", data=data, init_from=source, out=tmp_path_factory.mktemp("tuned"), settings=SETTINGS
    )


@pytest.mark.slow
def test_fine_tuning_learns_logs_its_counts_and_leaves_frozen_parts(source, data, tuned):
    before, after = (ssmjax.decide(run, data=data, settings=HELLASWAG)["summary"] for run in (source, tuned.run))
    assert before["accuracy"] < 0.2 < 0.9 < after["accuracy"]
    assert after["log_loss"] < before["log_loss"]
    lines = list(ssmjax.read_metrics(tuned.run))
    assert lines[-1]["baselines"]["accuracy"]["chance"] == pytest.approx((1 / 2 + 1 / 3) / 2)
    for line in lines:
        assert (line["decisions"], line["tokens"]) == (4, 64)
        assert line["actual_branch_tokens"] == line["padded_branch_tokens"] == 4 * line["branches"]
    assert len({line["branches"] for line in lines}) > 1
    old, new = (ssmjax.load(run).params for run in (source, tuned.run))
    assert [part for part in old if arrays.digest(old[part]) == arrays.digest(new[part])] == ["embedding"]
    scores = ssmjax.evaluate(tuned.run)
    assert (scores["tokens"], scores["terms"].keys()) == (0, {"log_loss", "accuracy"})  # it has no text of its source's


@pytest.mark.parametrize(("batch_size", "accumulation", "most_shapes"), [(4, 1, 8), (2, 2, 12), (1, 4, 20)])
def test_uneven_decisions_need_little_padding_and_few_shapes(batch_size, accumulation, most_shapes):
    chance = np.random.default_rng(0)
    decisions = [
        Decision(
            np.ones(2 + int(size), int), [np.ones(n, int) for n in chance.integers(5, 60, chance.integers(2, 6))], None
        )
        for size in chance.lognormal(4, 0.7, 2048)
    ]
    settings = StageSettings("any", batch_size=batch_size, accumulation=accumulation)
    feed = ExampleFeed(settings, Decisions(), Examples(decisions, [], None, ""), [0])
    layout, steps = Layout(accumulation, batch_size), range(1, 513)
    counts, sizes = (
        [feed.counts(step, layout) for step in steps],
        [feed.batch(step, layout)["tokens"].size for step in steps],
    )
    assert sorted(np.concatenate([feed._chosen(step) for step in steps])) == list(range(2048))
    padding = [it["padded_branch_tokens"] - it["actual_branch_tokens"] for it in counts]
    assert padding == [size - it["tokens"] for size, it in zip(sizes, counts, strict=True)]
    assert 0 < sum(padding) / sum(sizes) < 0.1
    assert len(set(sizes)) <= most_shapes


def test_it_resumes_exactly(source, data, tuned, tmp_path):
    ssmjax.train("decisions", data=data, init_from=source, out=tmp_path, settings=SETTINGS | {"steps": 17})
    ssmjax.resume(tmp_path, settings={"steps": 40})
    assert_same_run(tmp_path, tuned.run)


@pytest.mark.slow
def test_its_step_can_be_profiled(tuned):
    assert "block_0/attention" in {
        it["name"] for it in ssmjax.profile(tuned.run, steps=1)["stages"]["decisions"]["phases"]
    }


def test_decide_prints_rows_and_then_their_summary(cli, source, data, tmp_path):
    path, rows = tmp_path / "some.jsonl", data.read_text().splitlines()
    path.write_text("\n".join([*rows[:30], "", json.dumps({"ctx": "a", "endings": ["b", "c"]})]))
    printed = cli("decide", source, "--data", path, *flags(HELLASWAG | {"objective.score": "mean"})).out
    *judged, open_row, summary = map(json.loads, printed.splitlines())
    assert (open_row["line"], "answer" in open_row, summary["decisions"]) == (32, False, 30)
    assert [row["answer"] for row in judged] == [int(json.loads(row)["label"]) for row in rows[:30]]
    for row in judged:
        np.testing.assert_allclose(row["probabilities"], np.exp(row["scores"]) / np.exp(row["scores"]).sum())
        assert row["choice"] == np.argmax(row["scores"])
    assert summary["log_loss"] == pytest.approx(np.mean([-np.log(it["probabilities"][it["answer"]]) for it in judged]))
    gaps = np.zeros(10)
    for row in judged:
        gaps[int(10 * max(row["probabilities"]))] += max(row["probabilities"]) - row["correct"]
    assert summary["calibration_error"] == pytest.approx(np.abs(gaps).sum() / 30)


@pytest.mark.slow
def test_mistakes_are_named_before_anything_is_written(cli, source, data, corpus, tmp_path):
    def refusal(*arguments):
        return cli("train", "decisions", "--out", tmp_path / "run", *arguments, status=2).err

    assert "--init-from" in refusal("--data", data)
    assert "--data" in refusal("--init-from", source)
    misnamed = refusal("--init-from", source, "--data", data, "--set", "objective.context_field=story")
    assert "line 1: 'story' is missing or null (the fields are ind, ctx" in misnamed
    assert "not valid JSON" in refusal("--init-from", source, "--data", corpus)
    assert "steps_per_call" in refusal("--init-from", source, "--data", data, *flags(SETTINGS | {"steps_per_call": 2}))
    assert not (tmp_path / "run").exists()
    assert "objective.score" in cli("info", "decisions").out


@pytest.mark.slow
def test_the_manuals_example_objective_trains_from_a_file_outside(source, tmp_path):
    manual_example("replies.py", tmp_path)
    rows = [{"prompt": "the "[: 1 + n % 4], "reply": "cat" * (1 + n % 3)} for n in range(20)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"objective": f"{tmp_path}/replies.py:Replies", "steps": 2, "accumulation": 2, "batch_size": 2}
    summary = ssmjax.train(
        "decisions", data=tmp_path / "rows.jsonl", init_from=source, out=tmp_path / "run", settings=settings
    )
    assert [line["replies"] for line in ssmjax.read_metrics(summary.run)] == [4, 4]
    assert 0 < summary.stages["decisions"]["scores"]["loss"]["value"] < 10
    for record, message in (
        ({"reply": "a"}, "line 1: .* field 'prompt'"),
        ({"prompt": "a" * 17, "reply": "a"}, "longer"),
    ):
        (tmp_path / "rows.jsonl").write_text(json.dumps(record))
        with pytest.raises(ssmjax.UserError, match=message):
            ssmjax.train(
                "decisions", data=tmp_path / "rows.jsonl", init_from=source, out=tmp_path / "no", settings=settings
            )
