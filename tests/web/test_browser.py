"""The page in headless Chromium."""

import json
import shutil
import signal

import pytest

import ssmjax
from ssmjax.pages import markers
from tests import support
from tests.web.pages import chart, figure, traces, until
from tests.web.runs import HOSTILE, lines, write_run

pytestmark = pytest.mark.browser


def test_it_follows_a_real_run_from_before_its_start_to_its_stop(visit, tmp_path, corpus):
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.get_by_text("There are no runs here yet").wait_for()
    settings = support.flags(support.SMALL_SSM | {"samples.tokens": 8, "samples.every_steps": 200})
    run = tmp_path / "live"
    process = support.start(
        "train", "ssm-tiny", "--data", corpus, "--out", run, "--steps", 10**7, "--profile", *settings
    )
    try:
        page.get_by_role("link", name="live").click()
        first = traces(page, "Loss")[0]["x"][-1]
        until(page, lambda: traces(page, "Loss")[0]["x"][-1] > max(first, 200))
        assert page.locator("header .state").inner_text() == "running"
        assert "ETA" in page.locator("header").inner_text()
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=120)
    finally:
        process.kill()
    page.locator("header [data-state=stopped]").wait_for()
    *_, last = ssmjax.read_metrics(run)
    until(page, lambda: traces(page, "Loss")[0]["x"][-1] == last["step"])
    assert float(figure(page, "Loss")) == pytest.approx(last["loss"], rel=6e-3)
    shares = json.loads((run / "profile.json").read_text())["stages"]["pretrain"]["shares"]
    assert float(figure(page, "Backward").rstrip("%")) == pytest.approx(100 * shares["backward"], abs=0.051)
    assert {"forward", "backward"} <= {it["name"] for it in traces(page, "One step's timeline")}
    sample = json.loads((run / "samples.jsonl").read_text().splitlines()[-1])
    until(page, lambda: page.get_by_label("Checkpoint").input_value() == f"pretrain, step {sample['step']:,}")
    assert page.locator("#samples pre").first.text_content() == sample["prompt"] + sample["text"]


def test_a_clicked_marker_outlives_the_server_and_reaches_the_report(visit, tmp_path):
    page = visit(ssmjax.dashboard(write_run(tmp_path, lines(range(1, 101))), port=0))
    page.locator("[data-drawn]").wait_for()
    chart(page, "Loss").click()
    page.get_by_label("Label").fill("rate halved")
    page.get_by_role("button", name="Add marker").click()
    page.locator(".marker").wait_for()
    (marker,) = markers.read_markers(tmp_path)
    assert 40 < marker["step"] < 60
    for place in (ssmjax.report(tmp_path).path, ssmjax.dashboard(tmp_path, port=0)):
        visit(place).locator("[data-chart=Loss] .annotation-text", has_text="rate halved").wait_for()
        assert chart(page, "Gradient norm").evaluate("plot => plot.layout.shapes.map(it => it.x0)") == [marker["step"]]
    page.get_by_label("Remove rate halved").click()
    page.locator(".marker").wait_for(state="detached")
    assert markers.read_markers(tmp_path) == []


def test_zooming_one_chart_zooms_all_and_fetches_every_step(visit, tmp_path):
    page = visit(ssmjax.dashboard(write_run(tmp_path, lines(range(1, 5001))), port=0))
    page.locator("[data-drawn]").wait_for()
    box = chart(page, "Loss").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 360, box["y"] + 100, steps=4)
    page.mouse.up()

    def has_every_step():
        steps = traces(page, "Gradient norm")[0]["x"]
        return steps[0] > 1000 and len(steps) == steps[-1] - steps[0] + 1

    until(page, has_every_step)
    page.wait_for_timeout(500)  # or the drag would count as a first click
    chart(page, "Loss").dblclick(delay=30)
    until(page, lambda: traces(page, "Loss")[0]["x"][0] == 1)
    assert page.locator(".popover").count() == 0


def test_two_runs_are_overlaid_with_the_settings_that_differ(visit, tmp_path):
    for name, loss in [("narrow", 3.0), ("wide", 2.0), ("other", 1.0)]:
        write_run(tmp_path / name, lines(range(1, 21), loss=loss), seed=0, width=name)
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.get_by_label("Compare narrow").check()
    page.get_by_label("Compare wide").check()
    for _ in range(2):
        until(page, lambda: {it["name"]: it["y"][-1] for it in traces(page, "Loss")} == {"narrow": 3, "wide": 2})
        until(page, lambda: page.locator(".differences td").all_inner_texts() == ["width", "narrow", "wide"])
        page.reload()


@pytest.mark.parametrize("folder", ["run_format_1/ssm", "export_format_1/ssm"])
def test_the_prompt_box_streams_the_model_s_completion(visit, folder):
    import httpx

    server = ssmjax.serve(support.DATA / folder, port=0)
    asked = {"model": "ssm", "prompt": "a", "max_tokens": 30, "temperature": 0}
    expected = (
        "a" + httpx.post(f"{server.url}/v1/completions", json=asked, trust_env=False).json()["choices"][0]["text"]
    )
    page = visit(server)
    page.locator("[data-table=Architecture] td").first.wait_for()
    for label, value in {"Prompt": "a", "Tokens": "30", "Temperature": "0", "Tokens/s": "15"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.locator("#completion").evaluate("""output => {
        window.seen = new Set();
        new MutationObserver(() => seen.add(output.textContent)).observe(output, {subtree: true, characterData: true});
    }""")
    page.get_by_role("button", name="Complete", exact=True).click()
    page.locator("#outcome", has_text="30 tokens").wait_for()
    assert page.locator("#completion").text_content() == expected
    assert page.evaluate("seen.size") > 2


def test_what_was_not_measured_says_so_and_figures_explain_themselves(visit, tmp_path):
    page = visit(
        ssmjax.dashboard(write_run(tmp_path, lines([1, 2]) + lines([3], loss=None, gradient_norm=None)), port=0)
    )
    page.get_by_text("ssmjax profile RUN").wait_for()
    assert {figure(page, name) for name in ("MFU", "Validation loss", "Peak memory", "Forward")} == {"not measured"}
    assert figure(page, "Loss") == figure(page, "Gradient norm") == "not finite"
    assert [(it["name"], it["x"]) for it in traces(page, "Loss")] == [("training", [1, 2]), ("not finite", [3])]
    for title in ("Validation gap", "Peak memory (MB)", "Clipping"):
        assert "Not measured" in page.locator(f'[data-chart="{title}"]').inner_text()
    page.locator("[data-figure=MFU]").hover()
    assert "peak_tflops" in page.locator("#tip").inner_text()


def test_counts_have_their_own_chart_and_scores_that_are_only_evaluated_are_drawn(visit, tmp_path):
    counts = {"decisions": 1, "branches": 4, "actual_branch_tokens": 300, "padded_branch_tokens": 800}
    scores = {"accuracy": 1.0, "log_loss": 0.7, "tokens": lambda step: 100 + 100 * (step % 2)}
    held_out = {"val_accuracy": 0.5, "val_log_loss": 0.9, "val_agreement": 0.25}
    log = lines(range(1, 200), **counts, **scores) + lines([200], **counts, **scores, **held_out)
    write_run(tmp_path, lines([1], "first") + log, stages=[{"name": it, "steps": 200} for it in ("first", "main")])
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    assert {it["name"] for it in traces(page, "Terms and baselines")} == {"accuracy", "log_loss", "agreement"}
    assert {it["name"]: it["y"][-1] for it in traces(page, "Counts a step")} == counts
    assert traces(page, "Throughput (tokens/s)")[0]["y"][100:150] == pytest.approx([600] * 50, rel=0.02)
    for index, state in enumerate(["hidden", "visible"]):
        page.locator(".stage").nth(index).click()
        page.locator('[data-chart="Counts a step"] .js-plotly-plot').wait_for(state=state)


def test_a_hidden_curve_returns_when_it_is_the_only_one(visit, tmp_path):
    log = lines([1, 2], "first") + lines([1, 2, 3], val_loss=2.0)
    write_run(tmp_path, log, stages=[{"name": it, "steps": 3} for it in ("first", "main")])
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.get_by_role("button", name="training", exact=True).click()
    page.locator(".stage").first.click()
    until(page, lambda: traces(page, "Loss")[0]["x"] == [1, 2])
    assert chart(page, "Loss").evaluate("plot => plot.data[0].visible")


def test_an_empty_folder_that_becomes_a_run_shows_it(visit, tmp_path):
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.get_by_text("There are no runs here yet").wait_for()
    write_run(tmp_path, lines([1, 2], mfu=0.0003, seconds=0.9999))
    assert (figure(page, "MFU"), figure(page, "ms a step")) == ("0.03%", "1,000")


def test_odd_folders_open_on_a_narrow_screen(visit, tmp_path):
    odd = "lr 50% #2 a+b&c=d %41 é日本"
    write_run(tmp_path / odd, lines([1]) + lines([2], loss=None))
    write_run(tmp_path / "empty")
    write_run(tmp_path / "imported", stages=[])
    (write_run(tmp_path / "torn", lines([1, 2])) / "run.json").write_text("{")
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.set_viewport_size({"width": 400, "height": 800})
    page.get_by_role("row", name=odd).get_by_text("not finite").wait_for()
    for name in (odd, "empty", "imported", "torn"):
        page.get_by_role("link", name=name).click()
        page.locator("[data-table=Architecture] .muted").wait_for()
        assert page.locator("h1").inner_text() == name
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        for hint in page.locator(".row > h2 + .muted:visible").all():
            assert hint.bounding_box()["width"] > 200
        page.go_back()


def test_html_stays_text(visit, tmp_path):
    name = "<img src=x onerror=window.broken=1><b>"
    log = lines(range(1, 9), HOSTILE, **{HOSTILE: 1.0, "baselines": {HOSTILE: {"<b>base</b>": 2.0}}})
    run = write_run(tmp_path / name, log, data={"field": HOSTILE})
    (run / "status.json").write_text(json.dumps({"stages": [{"name": HOSTILE, "steps": 100}]}))
    (run / "samples.jsonl").write_text(lines([1], HOSTILE, prompt=HOSTILE, text=HOSTILE))
    markers.add_marker(run, HOSTILE, 4, "<a href='/'>x</a><b>&lt;</b>")
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.get_by_label(f"Compare {name}").check()
    chart(page, "Loss").hover()
    assert name in page.locator("#tip .value").text_content()
    page.get_by_role("link", name=name).click()
    for place in (None, ssmjax.report(run).path):
        if place:
            visit(place)
        assert page.locator("#samples pre").text_content() == HOSTILE * 2
        assert page.locator("h1").text_content() == name
        assert HOSTILE in page.locator("[data-table=Settings] td").all_text_contents()
        assert page.locator("[data-chart=Loss] .annotation-text").text_content() == "<a href='/'>x</a><b>&lt;</b>"
        assert page.locator("main img, main a").count() == 0
        assert page.evaluate("window.broken") is None


def test_a_report_works_inside_a_notebook_s_frame(visit, tmp_path):
    report = ssmjax.report(support.DATA / "run_format_1" / "dlm", out=tmp_path / "report.html")
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{report._repr_html_()}', "utf-8")
    frame = visit(tmp_path / "notebook.html").frame_locator("iframe")
    frame.locator(".stage").first.click()
    frame.get_by_role("button", name="denoised_token").wait_for()
    frame.locator('[data-chart="Two principal components"] .textpoint').first.wait_for(state="attached")


def test_each_term_has_its_own_baselines(visit):
    run = support.DATA / "run_format_1" / "dlm"
    *_, last = ssmjax.read_metrics(run)
    page = visit(ssmjax.dashboard(run, port=0))
    drawn = chart(page, "Terms and baselines").evaluate("plot => plot.data.map(it => [it.name, it.line.color])")
    rows = page.locator('[data-chart="Terms and baselines"]').get_by_role("group")
    shown = {row.get_attribute("aria-label"): row.get_by_role("button").all_inner_texts() for row in rows.all()}
    assert shown.keys() == {"second_token", "anchor_mse", "draft_agreement"}
    for term, labels in shown.items():
        expected = {term: last[f"val_{term}"]} | last["baselines"].get(term, {})
        found = {name: float(value) for name, value in (it.rsplit(" ", 1) for it in labels)}
        assert found == pytest.approx(expected, rel=1e-3)
        assert len({colour for name, colour in drawn if name.startswith(term)}) == 1
    assert len({colour for _, colour in drawn}) == 3


def test_a_profile_names_the_settings_that_were_not_the_run_s(visit, tmp_path):
    run = shutil.copytree(support.DATA / "run_format_1" / "ssm", tmp_path / "run")
    (stage,) = json.loads((run / "run.json").read_text())["settings"]["stages"]
    ssmjax.profile(run, steps=1, settings={"batch_size": 3, "seq_len": stage["seq_len"]})
    page = visit(ssmjax.dashboard(run, port=0))
    page.get_by_text("steps traced").wait_for()
    section = page.locator("section", has_text="Inside a step")
    assert f"than the run's: batch_size = 3 (the run has {stage['batch_size']})." in section.inner_text()

    stored = json.loads((run / "profile.json").read_text())
    del stored["stages"][stage["name"]]["changed_settings"]  # as release 1 wrote it
    (run / "profile.json").write_text(json.dumps(stored))
    section.get_by_text("does not record whether its settings were the run's").wait_for()


def test_an_unknown_run_says_so_until_it_appears(visit, failing_requests, tmp_path):
    failing_requests.append("status of 404")
    page = visit(ssmjax.dashboard(tmp_path, port=0), "#run=late")
    page.locator("#trouble").wait_for()
    assert page.locator("header").inner_text().split("\n") == ["late", "There is no such run.", "All runs"]
    write_run(tmp_path / "late", lines([1]))
    page.locator("[data-drawn]").wait_for()
    page.locator("#trouble").wait_for(state="hidden")


def test_a_long_name_leaves_the_figures_in_view(visit, tmp_path):
    write_run(tmp_path / f"{'learning_rate=0.003,' * 12}seed=7", lines([1, 2]))
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    link = page.locator(".runs a")
    assert link.inner_text().endswith("seed=7")
    assert page.locator(".runs").evaluate("it => it.scrollWidth <= it.clientWidth")
    page.set_viewport_size({"width": 390, "height": 600})
    link.click()
    page.locator("[data-drawn]").wait_for()
    box = page.locator("[data-figure=Loss]").bounding_box()
    assert box["y"] + box["height"] < 450
