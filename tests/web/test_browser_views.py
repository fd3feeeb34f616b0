"""Pages with long names, on a small screen, after scrolling, and at a shared address."""

import json

import pytest

import ssmjax
from ssmjax.pages import markers
from tests.web.pages import PHONE, chart, figure, in_view, until
from tests.web.runs import append, lines, write_run, write_running_run, write_trial

pytestmark = pytest.mark.browser
LONG = "novels_with_the_large_tokenizer_and_a_long_warm_up_width_{}_with_a_cosine_schedule_and_weight_decay_on_{}"
CUT_OFF = """() => [...document.querySelectorAll("th, td, #tip, .legend button")].filter((it) => {
    const { left, right, width } = it.getBoundingClientRect();
    return width && (left < 0 || right > document.documentElement.clientWidth || it.scrollWidth > it.clientWidth + 1);
}).map((it) => it.textContent)"""


@pytest.mark.parametrize("device", [PHONE])
def test_long_similar_names_differ_and_nothing_is_cut_off_on_a_phone(visit, tmp_path):
    for width in (128, 256):
        for seed in range(2):
            write_trial(
                tmp_path / LONG.format(width, seed), width / 100 + seed, width=width, seed=seed, **{LONG: width}
            )
    page = visit(ssmjax.dashboard(tmp_path, port=0), "#all=")
    page.get_by_label("Average seeds").uncheck()
    keys = page.locator("[data-chart=Loss] .legend button")
    until(page, lambda: keys.count() == 4 and page.locator(".differences th").count() == 5)
    chart(page, "Loss").hover()
    page.locator("#tip .value").first.wait_for()
    for labels in (keys, page.locator(".runs a"), page.locator("#tip .value > span")):
        texts = labels.all_inner_texts()
        assert len(set(texts)) == 4
        assert all(("width_128" in it or "width_256" in it) and len(it) < 70 for it in texts)
    assert page.evaluate(CUT_OFF) == []

    page.locator(".runs a").first.click()
    page.locator("[data-table=Settings] td").first.wait_for()
    page.locator("[data-figure='Peak memory']").hover()
    page.locator("#tip", has_text="memory use").wait_for()
    assert page.evaluate(CUT_OFF) == []


def test_a_double_click_removes_one_marker_and_adds_one(visit, tmp_path):
    for step in (1, 2, 3):
        markers.add_marker(write_run(tmp_path, lines(range(1, 9))), "main", step, "same")
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.get_by_label("Remove same").first.hover()
    for count in (1, 2):  # the next marker has time to move under the pointer
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        until(page, lambda: page.locator(".marker").count() <= 2)
    page.get_by_role("button", name="New marker").click()
    page.keyboard.type("new")
    page.locator(".popover").evaluate("form => { form.requestSubmit(); form.requestSubmit(); }")
    page.locator(".marker", has_text="new").first.wait_for()
    assert [it["step"] for it in markers.read_markers(tmp_path)] == [2, 3, 8]


@pytest.mark.parametrize("device", [PHONE])
def test_a_chart_off_the_screen_keeps_up(visit, tmp_path):
    page = visit(ssmjax.dashboard(write_running_run(tmp_path, lines([1, 2])), port=0))
    page.locator("[data-drawn]").wait_for()
    plot = page.locator("[data-chart='Gradient norm'] .js-plotly-plot")
    assert plot.bounding_box()["y"] > 1200
    append(tmp_path, lines([3], loss=7))
    until(page, lambda: float(figure(page, "Loss")) == 7)
    until(page, lambda: plot.evaluate("plot => plot.data[0].x.at(-1)") == 3)


def test_a_shared_address_shows_the_same_stage_and_zoom(visit, tmp_path):
    log = lines(range(1, 101), "first", loss=lambda step: step) + lines(range(1, 21), "second")
    stages = [{"name": "first", "steps": 100}, {"name": "second", "steps": 20}]
    (write_run(tmp_path / "run", log) / "status.json").write_text(json.dumps({"stages": stages}))
    page = visit(ssmjax.dashboard(tmp_path, port=0), "#run=run&stage=absent&steps=9_x")
    page.locator(".stage[aria-pressed=true]", has_text="second").wait_for()
    page.locator(".stage", has_text="first").click()
    page.get_by_label("Log scale").check()
    until(page, lambda: in_view(page)[1] >= 100)
    box = chart(page, "Loss").bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 150, steps=3)
    page.mouse.up()
    until(page, lambda: in_view(page, "Gradient norm")[0] > 0)

    def view():
        axes = chart(page, "Loss").evaluate(
            "({layout}) => [layout.yaxis.type, ...layout.xaxis.range, ...layout.yaxis.range]"
        )
        return [page.locator(".stage[aria-pressed=true] b").inner_text(), *axes]

    before = view()
    assert before[:2] == ["first", "log"]
    page.reload()
    assert view() == pytest.approx(before)

    page.evaluate("location.hash = 'compare=run'")
    page.get_by_label("Stage").select_option("first")
    until(page, lambda: in_view(page)[1] >= 100)
    page.get_by_role("button", name="Zoom in").click()
    page.evaluate("dispatchEvent(new Event('hashchange'))")  # which builds the page from its address alone
    assert (in_view(page), page.get_by_label("Stage").input_value()) == ([25, 75], "first")
