import json
import math
import subprocess
import sys

import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from tests.models import literal_dlm as cells
from tests.support import SMALL_DLM, flags, story

SETTINGS = SMALL_DLM | {"steps": 80, "evaluation.every_steps": 40, "samples.tokens": 20}


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    return ssmjax.train(data=corpus, out=tmp_path_factory.mktemp("dlm") / "run", settings=SETTINGS).run


def test_every_stage_learns_and_logs(run):
    lines = list(ssmjax.read_metrics(run))
    keys = {"loss", "gradient_norm", "learning_rate", "lr_factor", "seconds", "tokens", "peak_memory_bytes"}
    keys |= {"tokens_per_second", "clipped", "skipped", "data_seconds"}
    for stage in ("manifold", "base", "latent", "adapter"):
        own = [line for line in lines if line["stage"] == stage]
        assert [line["step"] for line in own] == list(range(1, 81))
        assert all(keys <= line.keys() for line in own)
        assert [line["step"] for line in own if "val_loss" in line] == [40, 80]
        assert {"evaluation_seconds", "save_seconds"} <= own[-1].keys()
        assert own[79]["val_loss"] < own[39]["val_loss"]
    last = lines[-1]
    assert last["loss"] == pytest.approx(last["second_token"] + 5 * last["anchor_mse"])


def test_a_finished_run_repeats_its_summary_and_trains_no_more(cli, run, corpus):
    before = (run / "metrics.jsonl").read_bytes()
    printed = cli("train", "--data", corpus, "--out", run, *flags(SETTINGS)).out
    assert all(word in printed for word in ("Sample:", "bigram", "copy last state", "draft_agreement"))
    assert (run / "metrics.jsonl").read_bytes() == before


@pytest.mark.slow
def test_eval_scores_every_held_out_token_from_fresh_states(cli, run, corpus):
    result = json.loads(cli("eval", run, "--seq-len", 7, "--json").out)
    params, tokens = ssmjax.load(run).params, list(corpus.read_bytes()[2700:])
    table, losses = cells.unit(params["manifold"]["embeddings"]), []
    for index in range(len(tokens) - 1):
        state = np.zeros(16, np.float32) if index % 7 == 0 else state
        state = cells.base_cell(params["base"], state, table[tokens[index]])
        logits = np.asarray(cells.base_probes(params["base"], state)[0], float)
        losses.append(np.log(np.exp(logits).sum()) - logits[tokens[index + 1]])
    assert result["tokens"] == 299
    assert result["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(result["loss"] / math.log(2))
    assert result["loss"] < result["terms"]["next_token"]["baselines"]["unigram"]
    assert 0 < result["terms"]["draft_agreement"]["value"] < 1


def test_drafts_leave_a_sample_as_it_was_and_report_their_acceptance_and_speed(cli, run):
    arguments = "sample", run, "--prompt", "the c", "--temperature", 0
    printed, drafted = cli(*arguments, "--draft"), ssmjax.load(run).draft("the c", temperature=0)
    assert printed.out == cli(*arguments).out
    assert f"Accepted {drafted.accepted} of {drafted.drafts} drafts" in printed.err and "without drafts" in printed.err
    assert 0 < drafted.accepted <= drafted.drafts < 200
    assert cli(*arguments, "--draft", "--max-tokens", 0).out == "the c\n"


@pytest.mark.slow
def test_eval_takes_all_of_the_given_data(cli, run, tmp_path):
    (tmp_path / "other.txt").write_text(story(500, seed=1))
    assert ssmjax.evaluate(run, data=tmp_path / "other.txt")["tokens"] == 499
    assert "bits per byte" in cli("eval", run, "--checkpoint", "best").out


def test_sample_prints_the_prompt_and_follows_its_seed(cli, run):
    first, again, other = (cli("sample", run, "--prompt", "[b]the", "--seed", seed).out for seed in (1, 1, 2))
    assert first.startswith("[b]the")
    assert first == again != other


def test_a_seeded_sample_is_the_same_alone_streamed_or_first_in_a_batch(run):
    trained = ssmjax.load(run)
    first, second, _ = trained.sample_many(["the", "the", "a longer one"], seed=3)
    assert first == trained.sample("the", seed=3) == "".join(trained.stream("the", seed=3)) != second
    assert trained.sample_many("the", seed=3) == [first]


@pytest.mark.slow
def test_scoring_the_training_file_is_pointed_out(cli, run, corpus):
    assert "was trained on" in cli("eval", run, "--data", corpus).err


def test_info_counts_a_recipe_as_it_does_a_run(cli, run):
    planned = json.loads(cli("info", "dlm", *flags(SETTINGS), "--json").out)
    trained = json.loads(cli("info", run, "--json").out)
    assert planned["parts"] == trained["parts"]
    assert trained["parameters"] == arrays.count(ssmjax.load(run).params)
    assert "stages.base.optimizer.learning_rate" in cli("info", run).out


def test_every_listed_recipe_can_be_described(cli):
    names = [line.split()[0] for line in cli("recipes").out.splitlines()]
    assert {"dlm", "dlm-notebook"} <= set(names)
    assert [name for name in names if not ssmjax.describe(name)["parameters"]] == ["chat", "decisions", "distill"]


@pytest.mark.slow
def test_a_prepared_store_is_data(cli, corpus, tmp_path):
    printed = cli("prepare", "--data", corpus, "--tokenizer", "char", "--out", tmp_path / "store").out
    assert printed.startswith("2,700 training and 300 held-out tokens")
    settings = SMALL_DLM | {"steps": 1}
    ssmjax.train(data=tmp_path / "store", out=tmp_path / "run", stages=["manifold"], settings=settings)
    assert ssmjax.load(tmp_path / "run").tokenizer.name == "char"
    assert "without its base" in cli("sample", tmp_path / "run", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dml"], "Did you mean 'dlm'"),
        (["absent.py"], "no file absent.py"),
        (["--bogus"], "No such option"),
        (["--steps", "many"], "--steps"),
        (["--steps", "0"], "at least 1"),
        (["--stage", "bass"], "Did you mean 'base'"),
        (["--stage", "adapter"], "--init-from"),
        (["--set", "model.widht=3"], "Did you mean 'model.width'"),
        (["--set", "optimizer.learning_rate=fast"], "must be a number"),
        (["--set", "steps"], "has no value"),
        (["--set", "stages.base.train=bsae"], "Unknown part 'bsae'"),
        (["--set", "stages.base.train=adapter"], "cannot train adapter"),
        (["--set", "freeze=base"], "every part frozen"),
        (["--precision", "fp8"], "auto, fp32, bf16"),
        (["--seq-len", "1"], "--seq-len 2 or more"),
        (["--stop-after", "soon"], "35m"),
        (["--data", "absent.txt"], "absent.txt"),
        (["--init-from", "absent"], "is not a run"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, corpus, tmp_path, arguments, message):
    error = cli("train", "--data", corpus, "--out", tmp_path / "run", *arguments, status=2).err
    assert message in error
    assert error.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_importing_the_package_and_reading_metrics_leave_the_process_alone(run):
    program = (
        "import os, sys; before = dict(os.environ); import ssmjax, ssmjax.cli.main;"
        "assert next(ssmjax.read_metrics(sys.argv[1]))['step'] == 1;"
        "assert 'jax' not in sys.modules and before == dict(os.environ)"
    )
    subprocess.run([sys.executable, "-c", program, run], check=True)


def test_every_public_name_loads():
    assert all(callable(getattr(ssmjax, name)) for name in ssmjax.__all__ if name != "mixers")
    assert ssmjax.mixers.__all__
