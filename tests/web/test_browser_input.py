"""The page under a keyboard, a finger and a mouse."""

import pytest

import ssmjax
from ssmjax.pages import markers
from tests.support import DATA
from tests.web.pages import PHONE, chart, figure, in_view, until
from tests.web.runs import append, lines, write_run, write_running_run

pytestmark = pytest.mark.browser


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")


def tab_to(page, name):
    for _ in range(80):
        page.keyboard.press("Tab")
        if focused(page) == name:
            return
    raise AssertionError(f"Tab does not reach {name}.")


def open_run(visit, run):
    page = visit(ssmjax.dashboard(write_run(run, lines(range(1, 101))), port=0))
    page.locator("[data-drawn]").wait_for()
    return page


def middle(page):
    box = chart(page, "Loss").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_updates_leave_the_focus_where_it_is(visit, tmp_path):
    page = visit(ssmjax.dashboard(write_running_run(tmp_path, lines([1]), steps=10), port=0))
    page.locator("[data-drawn]").wait_for()
    for step, selector in enumerate([".times", ".stage", "[data-figure=Loss]"], 2):
        page.locator(selector).first.focus()
        append(tmp_path, lines([step], loss=step))
        until(page, lambda step=step: float(figure(page, "Loss")) == step)
        assert page.locator(selector).first.evaluate("it => it === document.activeElement")
    page.keyboard.press("Tab")
    assert focused(page).startswith("Best loss")


def test_the_focus_follows_a_run_that_moves_in_the_list(visit, tmp_path):
    for name in ("older", "newer"):
        write_run(tmp_path / name, lines([1]))
    page = visit(ssmjax.dashboard(tmp_path, port=0))
    page.get_by_role("link", name="older").wait_for()
    tab_to(page, "Compare older")
    append(tmp_path / "older", lines([2]))
    until(page, lambda: page.locator(".runs a").all_inner_texts() == ["older", "newer"])
    page.keyboard.press("Space")
    assert (focused(page), page.url.partition("#")[2]) == ("Compare older", "compare=older")
    assert [it.is_checked() for it in page.locator(".runs input").all()] == [True, False]


def test_a_keyboard_zooms_and_adds_and_removes_a_marker(visit, tmp_path):
    page = open_run(visit, tmp_path)
    for button, expected in [("Zoom in", [25, 75]), ("Pan left", [12.5, 62.5])]:
        tab_to(page, button)
        page.keyboard.press("Enter")
        until(page, lambda expected=expected: in_view(page) == in_view(page, "Gradient norm") == expected)
    tab_to(page, "New marker")
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    assert (page.locator(".popover").count(), focused(page)) == (0, "New marker")
    page.keyboard.press("Enter")
    page.keyboard.type("rate halved")
    page.keyboard.press("Tab")
    page.keyboard.type("42\n")
    page.locator(".marker").wait_for()
    assert [(it["step"], it["label"]) for it in markers.read_markers(tmp_path)] == [(42, "rate halved")]
    tab_to(page, "Remove rate halved")
    page.keyboard.press("Enter")
    page.locator(".marker").wait_for(state="detached")
    assert focused(page) == "New marker"
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    until(page, lambda: in_view(page)[0] == 0 and in_view(page)[1] >= 100)


def test_a_keyboard_zooms_the_token_map(visit):
    title = "Two principal components"
    page = visit(ssmjax.dashboard(DATA / "run_format_1" / "dlm", port=0))
    first, last = in_view(page, title)
    zoom = page.get_by_role("group", name=title)
    assert zoom.count() == 1
    for button, share in [("Zoom in", 0.5), ("Zoom in", 0.25), ("Reset zoom", 1)]:
        zoom.get_by_role("button", name=button).press("Enter")
        left, right = in_view(page, title)
        assert right - left == pytest.approx(share * (last - first), rel=0.01)


@pytest.mark.parametrize("device", [PHONE])
def test_a_tap_opens_the_form_on_the_screen(visit, tmp_path):
    page = open_run(visit, tmp_path)
    page.touchscreen.tap(*middle(page))
    box = page.locator(".popover").bounding_box()
    assert 0 <= box["x"] <= 390 - box["width"]
    assert 0 <= box["y"] <= 800 - box["height"]
    page.keyboard.type("here")
    page.get_by_role("button", name="Add marker").tap()
    page.locator(".marker").wait_for()
    assert 35 < markers.read_markers(tmp_path)[0]["step"] < 55


@pytest.mark.parametrize("device", [PHONE])
def test_a_swipe_on_a_chart_scrolls(visit, tmp_path):
    page = open_run(visit, tmp_path)
    (x, y), before, scrolled = middle(page), in_view(page), page.evaluate("scrollY")
    screen = page.context.new_cdp_session(page)
    for move in range(11):
        points = [{"x": x + 4 * move, "y": y - 20 * move}]
        screen.send("Input.dispatchTouchEvent", {"type": "touchMove" if move else "touchStart", "touchPoints": points})
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_timeout(1000)
    assert page.evaluate("scrollY") > scrolled + 100
    assert (in_view(page), page.locator(".popover").count()) == (before, 0)


@pytest.mark.parametrize("pause", [0, 200])
def test_a_double_click_never_opens_the_form(visit, tmp_path, pause):
    page = open_run(visit, tmp_path)
    page.mouse.move(*middle(page))
    page.evaluate("""() => new MutationObserver(() => window.opened ||= !!document.querySelector(".popover"))
        .observe(document.body, {childList: true, subtree: true})""")
    page.mouse.dblclick(*middle(page), delay=pause / 2)
    page.wait_for_timeout(1200)
    assert not page.evaluate("window.opened")


def test_damaged_markers_are_reported(visit, tmp_path):
    (tmp_path / markers.NAME).write_text("{")
    assert "markers.json is damaged" in open_run(visit, tmp_path).locator("header").inner_text()
