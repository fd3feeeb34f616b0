"""What the server and a report say about several runs. The scores are made up."""

import json
import re
import shutil

import pytest
from scipy import stats

import ssmjax
from ssmjax.pages import markers
from ssmjax.pages.comparison import comparison
from ssmjax.pages.folder_view import named_runs
from ssmjax.runs.trial_record import TrialRecord
from tests.web.runs import write_probe, write_trial


def column(found, key):
    return [row[key] for row in found["standings"]]


def test_groups_are_ranked_by_their_objective_s_main_score_or_a_chosen_term(tmp_path):
    replies = {1: [3.0, 3.1, 3.2], 2: [2.0, 2.1, 2.2]}
    for width, values in replies.items():
        for seed, reply in enumerate(values):
            settings = {"width": width, "seed": seed, "objective": "chat", "terms": {"reply": reply}}
            write_trial(tmp_path / f"{width}-{seed}", seed + width / 10, **settings)
    write_trial(tmp_path / "begun", 0.0, steps=5, width=1, seed=9, objective="chat", terms={"reply": 0.0})
    found = comparison(named_runs(tmp_path))
    assert (column(found, "group"), column(found, "verdict")) == (["width=2", "width=1"], ["best", "worse"])
    assert (column(found, "seeds"), column(found, "runs")) == ([3, 3], [3, 4])
    interval = stats.ttest_ind(replies[1], replies[2], equal_var=False).confidence_interval()
    assert (column(found, "difference_low")[1], column(found, "difference_high")[1]) == pytest.approx(interval)

    found = comparison(named_runs(tmp_path), "next_token")
    assert (column(found, "group"), column(found, "verdict")) == (["width=1", "width=2"], ["tie", "tie"])
    assert comparison(named_runs(tmp_path), "absent")["by"] is None


def test_a_tuned_sweep_s_report_has_its_final_trials_and_their_test_scores(tmp_path):
    for name, role, rate, on_test in [("a", "final", 1, 3.0), ("b", "final", 2, 2.0), ("c", "search", 3, 1.0)]:
        run = write_trial(tmp_path / name, rate, rate=rate, data={"paths": [str(tmp_path / "text.txt")]})
        test = {"terms": {"next_token": {"value": on_test}}}
        group = f"{tmp_path}/{name}/mine.py:Mine"
        TrialRecord(group, role, tuned={"rate": rate}, test=test, test_snapshot="snapshots/1-main-20").write(run)
    text = re.search(r'id="report">(.*?)</script>', ssmjax.report(tmp_path).path.read_text("utf-8"))[1]
    assert str(tmp_path) not in text
    assert [run["name"] for run in json.loads(text)["runs"]] == ["a", "b"]
    found = json.loads(text)["comparisons"][0]
    assert column(found, "group") == ["mine.py:Mine (2)", "mine.py:Mine (1)"]
    assert (column(found, "score"), column(found, "scored_on")) == ([2.0, 3.0], ["test", "test"])
    assert column(found, "tuned") == ["rate=2", "rate=1"]


def test_a_damaged_or_linked_result_leaves_a_probe_s_others(tmp_path):
    folder = write_probe(tmp_path / "probe")
    (folder / "good-0-0.1/probe.json").write_text("[{")
    linked = folder / "poor-0-0.1/probe.json"
    linked.symlink_to(shutil.move(linked, tmp_path / "elsewhere.json"))
    found = comparison(named_runs(folder))
    longest = {row["group"]: row["accuracy"] for row in found["probes"] if row["length"] == 128}
    assert longest == pytest.approx({"good": 0.96, "poor": 0.53})
    assert "good-0-0.1 is damaged" in found["notes"][0]
    assert "not finished trials of a probe: 1" in found["notes"][-1]


def test_the_same_marker_is_kept_once(tmp_path):
    for step, label in [(1, "here"), (1, "here "), (2, "here"), (1, "there")]:
        markers.add_marker(tmp_path, "main", step, label)
    assert [(it["step"], it["label"]) for it in markers.read_markers(tmp_path)] == [
        (1, "here"),
        (1, "there"),
        (2, "here"),
    ]
