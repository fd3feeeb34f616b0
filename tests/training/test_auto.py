"""The recipe `auto`: its rule, and what it reads of the data."""

import gzip
import json

import pytest

import ssmjax
from ssmjax.settings import auto, recipes
from ssmjax.training import auto as fitting
from tests.support import assert_same_run, story

SIZES, OPERATIONS = (50, 1e3, 1e5, 1e6, 3e7, 1e9, 1e11), (1e9, 1e12, 1e14, 1e17, 1e20)


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
def test_every_choice_is_a_valid_recipe_within_its_time_and_its_text(size):
    weights = []
    for operations in OPERATIONS:
        plan = auto.choose(size, operations)
        assert 6 * plan.weights * plan.tokens <= operations * 1.001 and plan.epochs <= auto.MOST_EPOCHS
        (stage,) = recipes.load_recipe(auto.recipe(plan, devices=4), {}).stages
        assert stage.batch_size % 4 == 0 and stage.seq_len < plan.text_tokens
        described = ssmjax.describe(auto.recipe(plan))
        assert described["parameters"] - described["parts"]["embedding"] == pytest.approx(plan.weights, rel=0.02)
        weights.append(plan.weights)
    assert weights == sorted(weights)


def test_text_that_comes_again_gets_more_decay_and_dropout():
    once, often = (auto.recipe(auto.plan_for(2, 96, size, 5e12, 1024)) for size in (3e7, 1e6))
    assert once["model"]["dropout"] == 0 < often["model"]["dropout"]
    assert 5 * once["stages"][0]["optimizer"]["weight_decay"] < often["stages"][0]["optimizer"]["weight_decay"]


def choice(**changes):
    return fitting.fitted_recipe({"peak_tflops": 1, "budget": "1m"} | changes, ssmjax.Reporter())


def test_the_text_is_measured_and_not_its_file(tmp_path):
    text = story(900_000)
    (tmp_path / "plain.txt").write_text(text)
    rows = (json.dumps({"text": text[at : at + 900], "notes": "x" * 5000}) for at in range(0, len(text), 900))
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    plain, packed = (choice(**{"data.paths": [tmp_path / name]}) for name in ("plain.txt", "rows.jsonl.gz"))
    assert plain == packed and plain["data"]["tokenizer"] == "bpe:512"


def test_a_token_store_or_the_users_tokenizer_settles_the_vocabulary(tmp_path):
    (tmp_path / "plain.txt").write_text(story(900_000))
    ssmjax.prepare(tmp_path / "plain.txt", out=tmp_path / "store")
    stored = choice(**{"data.paths": [tmp_path / "store"]})
    named = choice(**{"data.paths": [tmp_path / "plain.txt"], "data.tokenizer": "char"})
    assert stored == named and stored["model"]["ngrams"] == 4


@pytest.mark.slow
def test_it_explains_itself_stops_at_its_passes_and_resumes_with_its_choices(cli, corpus, tmp_path):
    options = {"data": corpus, "budget": "10h", "settings": {"samples.tokens": 0}}
    command = ("train", "auto", "--data", corpus, "--budget", "10h", "--set", "samples.tokens=0", "--out")
    printed = cli(*command, tmp_path / "whole")
    assert "The text is the limit" in printed.err and "needed less than its budget" in printed.err
    *_, last = ssmjax.read_metrics(tmp_path / "whole")
    assert 3.9 * 2700 < last["tokens_seen"] <= 4 * 2700 and last["lr_factor"] < 0.05 and "val_loss" in last
    ssmjax.train("auto", out=tmp_path / "stopped", **options, callbacks=[lambda it: it.step == 5 and it.stop()])
    assert "auto: 0.00" not in cli(*command, tmp_path / "stopped", "--set", "peak_tflops=1e-9").err
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    assert "takes no --init-from" in cli(*command, tmp_path / "new", "--init-from", tmp_path / "whole", status=2).err
