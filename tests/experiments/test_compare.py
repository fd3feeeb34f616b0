"""Groups, CSV and figures."""

import csv
import json
import math
import shutil
import statistics
import sys

import numpy as np
import pytest

import ssmjax
from ssmjax.experiments import curves, figures, measuring, probe_figures
from ssmjax.runs import groups, ranking, reader, scores
from ssmjax.runs.trial_record import TrialRecord
from tests.support import SMALL_DLM, SMALL_SSM
from tests.web.runs import write_run


def named(*changes):
    def traits(seed=0, mixers="exclusive", rate=0.1, width=8, save=1, text="a", recipe="tiny", **more):
        stages = [{"name": name, "optimizer": {"learning_rate": rate}} for name in ("one", "two")]
        settings = {
            "seed": seed,
            "model": {"mixers": [mixers], "width": width},
            "stages": stages,
            "save": {"keep": save},
        }
        stored = {"recipe": recipe, "settings": settings | more, "hashes": {"training data": text * 64}}
        return groups.traits(reader.up_to_date(stored))

    return [it["group"] for it in groups.group([(f"run {n}", traits(**it)) for n, it in enumerate(changes)])]


def test_groups_are_named_by_what_differs():
    assert named({}, {"seed": 1, "save": 2}) == ["tiny", "tiny"]
    assert named({}, {"seed": 1}, {"rate": 0.2}) == ["learning_rate=0.1", "learning_rate=0.1", "learning_rate=0.2"]
    assert named({}, {"mixers": "code/0a/mine.py:Mine", "width": 4}) == ["exclusive, width=8", "Mine, width=4"]
    assert named({}, {"recipe": "other", "mixers": "linear", "width": 4, "rate": 1}) == ["tiny", "other"]


def test_other_text_or_edited_code_is_another_group_and_a_copy_is_no_seed():
    assert named({}, {"seed": 1, "text": "b"}) == ["training data=aaaaaaaa", "training data=bbbbbbbb"]
    assert len(set(named({"mixers": "code/0a/m.py:M"}, {"seed": 1, "mixers": "code/0b/m.py:M"}))) == 2
    assert named({}, {}, {"seed": 1}) == ["tiny", "run 1", "tiny"]
    assert named({"recipe": "imported"}, {"recipe": "imported", "seed": 1}) == ["run 0", "run 1"]


def test_the_fit_to_a_device_and_a_release_do_not_split_seeds():
    assert named({}, {"seed": 1, "memory": "4GB"}) == ["tiny", "tiny"]
    assert named({}, {"scan": "lax"}) == ["scan=auto", "scan=lax"]
    old = {"name": "ssm"}
    new = old | {"mixers": [], "without_mlp": ["mamba2"], "context": 1024}
    assert named({"model": old}, {"seed": 1, "model": new, "attention": "auto"}) == ["tiny", "tiny"]


def test_a_probes_seeds_are_averaged_at_the_lengths_that_each_was_tested_at():
    tested = [("a", 8, 1.0), ("a", 64, 0.5), ("b", 8, 0.8), ("b", 256, 0.25)]
    same = {"task": "parity", "group": "linear", "chance": 0.5, "trained_length": 8}
    (panel,) = probe_figures.panels([same | {"run": run, "length": n, "accuracy": it} for run, n, it in tested])
    np.testing.assert_allclose(
        figures.band(panel.groups["linear"]), [[8, 64, 256], [0.9, 0.5, 0.25], [0.02**0.5, 0, 0]]
    )


def test_a_seed_that_diverged_is_not_averaged_away():
    rows = [{"loss": 1.0}, {"loss": math.nan}, {"loss": 2.0}]
    groups.add_statistics(rows, ["loss"], lambda row: True)
    assert (rows[0]["seeds"], rows[0]["mean"], rows[0]["spread"]) == (3, {"loss": None}, {"loss": None})


@pytest.fixture(scope="module")
def swept(corpus, tmp_path_factory):
    """Two finished seeds, one that was stopped, and one without a checkpoint."""
    folder = tmp_path_factory.mktemp("compare") / "=1+1"
    for seed in range(3):
        settings = SMALL_SSM | {"steps": 3, "seed": seed, "evaluation.every_steps": 1}
        ssmjax.train("ssm-tiny", data=corpus, out=folder / str(seed), settings=settings, stop_after=[99, 99, 0][seed])
    write_run(folder / "3")
    return folder


@pytest.fixture
def drawn(monkeypatch):
    panels, draw = [], figures.draw
    monkeypatch.setattr(figures, "draw", lambda given, suffix: panels.extend(given) or draw(given, suffix))
    return panels


def test_a_folder_gives_a_table_csv_and_a_figure_of_its_finished_seeds(cli, swept, drawn, tmp_path, monkeypatch):
    monkeypatch.chdir(swept.parent)
    printed = cli("compare", swept.name, "--csv", tmp_path / "new/rows.csv", "--plot", tmp_path / "loss.svg")
    losses = [ssmjax.evaluate(swept / seed)["loss"] for seed in "01"]
    mean, spread = statistics.mean(losses), statistics.stdev(losses)
    assert "2 of 3" in printed.out and f"{mean:.4f} ± {spread:.4f}" in printed.out and "=1+1/3" in printed.err
    rows = list(csv.DictReader((tmp_path / "new/rows.csv").read_text().splitlines()))
    assert sorted(row["run"] for row in rows) == ["'=1+1/0", "'=1+1/1", "'=1+1/2"]
    assert [float(rows[0][key]) for key in ("loss", "loss_mean", "loss_spread")] == [min(losses), mean, spread]
    x, heights, spreads = figures.band(drawn[0].groups["ssm-tiny"])
    assert x.tolist() == [64, 128, 192] and (heights[-1], spreads[-1]) == pytest.approx((mean, spread), abs=1e-5)
    assert all(it in (tmp_path / "loss.svg").read_text() for it in ("Held-out loss", "Kneser-Ney 6-gram", "ssm-tiny"))


def test_decoding_is_timed_once_and_a_folder_that_cannot_keep_it_still_compares(swept, tmp_path, monkeypatch):
    run = shutil.copytree(swept / "0", tmp_path / "run", ignore=shutil.ignore_patterns(scores.MEASURED))

    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(scores, "replace_file", refuse)
        assert ssmjax.compare([run])[0]["decoding_tokens_per_second"] > 0
    assert scores.stored(run)["decoding_tokens_per_second"] is None
    (row,) = ssmjax.compare([run])
    assert row["training_tokens_per_second"] == 192 / row["seconds"]
    stored = scores.stored(run)
    assert stored["bits_per_byte"] == pytest.approx(row["bits_per_byte"], rel=1e-4)
    for key in ("decoding_tokens_per_second", "state_bytes", "held_out", "tokenizer", "main_score", "parameters"):
        assert ssmjax.compare([run])[0][key] == stored[key] == row[key]


def test_a_tuned_sweep_is_shown_on_its_test_text_without_its_search(cli, swept, tmp_path):
    test = {"loss": 7.0, "bits_per_byte": 3.5, "seq_len": 16, "terms": {"next_token": {"value": 7.0}}}
    for seed, role in [("0", "final"), ("1", "search")]:
        run = shutil.copytree(swept / seed, tmp_path / seed)
        tested = {"test": test, "test_digest": "a", "test_snapshot": reader.newest_snapshot(run)}
        TrialRecord("mine", role, tuned={"optimizer.learning_rate": 0.04}, **tested).write(run)
    lines = [" ".join(it.split()) for it in cli("compare", tmp_path, "--latex", tmp_path / "a.tex").out.splitlines()]
    assert "on the test text" in lines[0] and lines[3] == "mine 1 3.5000 7.0000"
    assert lines[6].endswith("learning_rate=0.04")
    assert r"mine & 1 & 3.5000 & 7.0000 \\" in (tmp_path / "a.tex").read_text()
    assert scores.stored(tmp_path / "0")["loss"] == 7 != scores.stored(tmp_path / "0", test=False)["loss"]


@pytest.mark.parametrize(("window", "tokens"), [(0, 32), (8, 8), (100, 32)])
def test_a_cache_counts_the_tokens_that_it_holds_at_the_window(window, tokens):
    def size(length):
        changes = {"model.depth": 2, "model.width": 16, "model.context": 512, "model.mixer_options.window": window}
        return measuring.state_bytes(
            ssmjax.new_model("transformer-small", settings=changes | {"precision": "fp32"}).model, length
        )

    keys_and_values = 2 * 2 * 16 * 4  # of one token, in two blocks, as float32
    assert size(32) - size(1) == (tokens - 1) * keys_and_values


@pytest.mark.slow
def test_the_dlms_last_stage_is_ranked_by_what_it_trains_and_not_by_its_frozen_base(corpus, tmp_path):
    for rate in (0.0001, 0.03):
        settings = SMALL_DLM | {"steps": 3, "stages.adapter.optimizer.learning_rate": rate}
        ssmjax.train("dlm", data=corpus, out=tmp_path / str(rate), settings=settings)
    first, second = ssmjax.compare([tmp_path])
    assert first["terms"]["next_token"] == second["terms"]["next_token"]
    assert first["ranked_by"] != "next_token" and first["loss"] < second["loss"]
    stored = [scores.stored(tmp_path / row["run"]) | {"group": row["group"]} for row in (first, second)]
    ranking.rank(stored)
    assert [it["score"] for it in stored] == pytest.approx([first["score"], second["score"]], rel=1e-4)
    assert [row["verdict"] for row in ssmjax.compare([tmp_path], by="next_token")] == ["tie", "tie"]


def test_seconds_are_those_of_the_steps(swept):
    spent = curves.over_training(swept / "0", "seconds")[0]["Held-out"].x
    assert spent == pytest.approx(np.cumsum([line["seconds"] for line in ssmjax.read_metrics(swept / "0")]))


@pytest.mark.slow
def test_loss_by_position_agrees_with_eval_within_the_window_and_beyond(swept, drawn, tmp_path):
    (text := tmp_path / "text.txt").write_text(("the cat sat on a mat " * 9)[:129])
    (row,) = ssmjax.compare([swept / "0"], data=text, seq_len=32, plot=tmp_path / "a.png", figure="position")
    ((x, y),) = drawn[0].groups["ssm-tiny"]
    assert x.tolist() == [1, 2, 4, 8, 16, 32] and drawn[0].trained == (16,)
    assert y[:-1] @ [1, 1, 2, 4, 8] / 16 == pytest.approx(ssmjax.evaluate(swept / "0", data=text)["loss"], rel=1e-5)
    trained, tokens = ssmjax.load(swept / "0"), np.frombuffer(text.read_bytes(), np.uint8).astype(np.int32)
    logits = np.array([trained.activations(text.read_text()[at : at + 32]).logits for at in range(0, 128, 32)])
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, tokens[1:].reshape(4, 32, 1), -1)[..., 0]
    assert (losses.mean(), losses[:, 16:].mean()) == pytest.approx((row["loss"], y[-1]), rel=1e-5)


def test_probes_are_shown_at_each_seeds_best_rate(cli, drawn, tmp_path):
    trials = [("linear", 0, 0.1, 0.6, 0.6), ("linear", 0, 0.2, 0.9, 0.5), ("linear", 1, 0.2, 0.8, 0.8)]
    for number, (mixers, seed, rate, accuracy, validation) in enumerate([*trials, ("_$a^$", 0, 0.1, 1, 1)]):
        facts = {"task": "parity", "mixers": mixers, "seed": seed, "learning_rate": rate, "trained_length": 8}
        facts |= {"chance": 0.5, "validation_accuracy": validation}
        results = [facts | {"length": 8, "accuracy": 1}, facts | {"length": 32, "accuracy": accuracy}]
        (write_run(tmp_path / str(number), seed=seed) / "probe.json").write_text(json.dumps(results))
    lines = cli("compare", tmp_path, "--plot", tmp_path / "parity.svg").out.splitlines()
    assert " ".join(lines[3].split()) == "linear 2 8 1.000 ± 0.000 0.700 ± 0.141 0.500"
    assert [it.y.tolist() for it in drawn[0].groups["linear"]] == [[1, 0.6], [1, 0.8]]
    assert ">_$a^$<" in (tmp_path / "parity.svg").read_text()
    (tmp_path / "0/probe.json").write_text('[{"task": 1}]')
    assert "probe.json is damaged" in cli("compare", tmp_path, status=2).err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--plot a.doc", ".png"),
        ("--figure seconds", "Add --plot"),
        ("--plot a.png --figure length", "Choose from: tokens"),
        ("--csv .", "is a folder"),
        ("--latex .", "is a folder"),
        ("--by next_tokn --csv a.csv", "Did you mean 'next_token'"),
        ("--plot a.pdf", "[plot] extra"),
    ],
)
def test_a_mistake_is_refused(cli, swept, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    if "extra" in cause:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert cause in cli("compare", swept, *options.split(), status=2).err
    assert not list(tmp_path.iterdir())
