"""A whole sweep or probe, in the dashboard and in a report."""

import pytest

import ssmjax
from ssmjax.runs.trial_record import TrialRecord
from tests.web.pages import chart, traces, until
from tests.web.runs import HOSTILE, append, lines, write_probe, write_run, write_trial

pytestmark = pytest.mark.browser


def write_width(folder, width, seed, steps=20):
    run = folder / f"sweep/width={width},seed={seed}"
    return write_trial(run, width + seed / 10, steps, {"accuracy": width / 10}, seed=seed, width=width)


def first_row(page):
    return page.locator(".standings tbody tr:first-child td").all_inner_texts()


def ends(page):
    """Where each name's lines end: for a group, its band's edges and then its mean."""
    found = {}
    for trace in traces(page, "Loss"):
        found.setdefault(trace["name"], []).append(round(trace["y"][-1], 3))
    return found


def test_a_sweep_is_drawn_as_means_with_their_spread_and_follows_new_trials(visit, tmp_path):
    for width in range(1, 11):
        for seed in range(3):
            write_width(tmp_path, width, seed)
    TrialRecord("width=0", "search").write(write_width(tmp_path, 0, 0))
    write_run(tmp_path / "other", lines([1]))
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.get_by_label("Filter").fill("sweep/")
    page.get_by_role("button", name="Compare all").click()
    expected = {f"width={n}": [n, n + 0.2, n + 0.1] for n in range(1, 11)}
    until(page, lambda: ends(page) == expected)
    assert first_row(page)[:6] == ["width=1", "3", "1.1000 ± 0.1000", "–", "–", "best"]
    chart(page, "Validation loss").locator(".yerror").first.wait_for(state="attached")  # each was evaluated once
    assert chart(page, "Validation loss").locator(".yerror").count() == 10
    until(page, lambda: page.locator(".differences td:first-child").all_inner_texts() == ["width"])

    page.reload()
    late = write_width(tmp_path, 1, 3, steps=5)
    until(page, lambda: first_row(page)[:3] == ["width=1", "3 of 4", "1.1000 ± 0.1000"])
    assert ends(page) == expected
    append(late, lines(range(6, 21), loss=1.3, val_loss=1.3))
    until(page, lambda: ends(page)["width=1"][-1] == 1.15)

    page.get_by_label("Rank by").select_option("accuracy")
    until(page, lambda: first_row(page)[0] == "width=10")
    page.get_by_label("Average seeds").uncheck()
    until(page, lambda: len(ends(page)) == 31)
    page.get_by_label("Compare sweep/width=1,seed=0").uncheck()
    until(page, lambda: len(ends(page)) == 30)
    page.get_by_role("button", name="Clear").click()
    page.get_by_role("heading", name="Comparison").wait_for(state="hidden")


def test_a_probe_s_report_draws_accuracy_by_length_and_opens_its_runs_in_a_notebook(visit, tmp_path):
    title = "Accuracy on parity by length"
    report = ssmjax.report(write_probe(tmp_path / "probe"))
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{report._repr_html_()}', "utf-8")
    frame = visit(tmp_path / "notebook.html").frame_locator("iframe")
    drawn = {it["name"]: it for it in traces(frame, title)}
    assert (list(drawn), drawn["poor"]["x"]) == (["good", "poor", "chance"], [16, 32, 128])
    assert drawn["poor"]["y"] == pytest.approx([0.97, 0.68, 0.53])
    cells = frame.locator(".probes tbody tr:last-child td").all_inner_texts()
    assert cells == ["poor", "3", "16", "0.970 ± 0.010 tie", "0.680 ± 0.010 worse", "0.530 ± 0.010 worse", "0.500"]
    frame.get_by_role("button", name="Zoom in").click()
    frame.get_by_role("link", name="poor-0-0.1").click()
    frame.get_by_role("heading", name="poor-0-0.1").wait_for()
    assert traces(frame, title)[0]["y"] == pytest.approx([0.89, 0.6, 0.45])


def test_a_sweep_s_report_ranks_by_each_term_and_keeps_names_as_text(visit, tmp_path):
    write_trial(tmp_path / "a", 1.0, terms={HOSTILE: 2.0}, kind="plain")
    write_trial(tmp_path / "b", 2.0, terms={HOSTILE: 1.0}, kind=HOSTILE)
    page = visit(ssmjax.report(tmp_path).path)
    until(page, lambda: first_row(page)[:1] == ["kind=plain"])
    page.get_by_label("Rank by").select_option(HOSTILE)
    until(page, lambda: first_row(page)[0] == f"kind={HOSTILE}")
    assert (page.locator("main img").count(), page.evaluate("window.broken")) == (0, None)
