"""What a page says once training, or its server, has ended."""

import re
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest

import ssmjax
from tests import support
from tests.web.pages import traces, until
from tests.web.runs import lines, write_running_run

pytestmark = pytest.mark.browser
# Headless Chromium shows every tab.
HIDE = "Object.defineProperty(document, 'hidden', {value: true})"
# The command line, held before its first step until a line arrives, so that a short run cannot end unseen.
HELD_COMMAND = """
import sys
from ssmjax.cli.main import run
from ssmjax.training import running

train_stage = running.train_stage
running.train_stage = lambda *arguments: input() and train_stage(*arguments)
sys.exit(run(sys.argv[1:]))
"""


def state(page):
    return page.locator("header .state").inner_text()


@pytest.mark.parametrize("ending", ["completed", "stopped"])
def test_open_pages_learn_how_training_ended(visit, failing_requests, tmp_path, corpus, ending):
    failing_requests.append("net::ERR_CONNECTION")
    run, steps = tmp_path / "run", 30 if ending == "completed" else 10**7
    settings = support.flags(support.SMALL_SSM | {"serve.port": 0})
    arguments = map(str, ["train", "ssm-tiny", "--data", corpus, "--out", run, "--steps", steps, "--serve", *settings])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", HELD_COMMAND, *arguments], text=True, **pipes)
    try:
        url = next(found[1] for line in process.stderr if (found := re.search(r"page is at (\S+)", line)))
        page = visit(url)
        background = page.context.new_page()
        background.goto(url)
        for tab in (page, background):
            tab.locator("[data-drawn]").wait_for()
            assert state(tab) == "running"
        background.evaluate(HIDE)
        print("go", file=process.stdin, flush=True)
        if ending == "stopped":
            page.get_by_text(re.compile(r"^ETA \d")).wait_for()
            process.send_signal(signal.SIGINT)
        process.communicate(timeout=240)
    finally:
        process.kill()
    *_, last = ssmjax.read_metrics(run)
    page.wait_for_timeout(4000)  # past the next poll, which has no server to answer it
    for tab in (page, background):
        assert state(tab) == ending
        assert "ETA" not in tab.locator("header").inner_text()
        assert tab.locator("#trouble").is_hidden()
        assert tab.get_by_role("button", name="Complete", exact=True).is_disabled()
    until(page, lambda: traces(page, "Loss")[0]["x"][-1] == last["step"])


def test_closing_reads_nothing_for_a_page_that_has_left(visit, monkeypatch):
    from ssmjax.pages.run_view import RunView

    server, asked = ssmjax.serve(support.DATA / "run_format_1" / "ssm", port=0), []
    monkeypatch.setattr(RunView, "contents", asked.append)
    page = visit(server)
    page.locator("[data-drawn]").wait_for()
    page.goto("about:blank")
    page.wait_for_timeout(1000)
    server.close()
    assert asked == []


@pytest.mark.parametrize("fragment", ["", "#run=live"])
def test_without_news_a_run_is_not_called_running(visit, failing_requests, tmp_path, fragment):
    failing_requests.append("net::ERR_CONNECTION")
    write_running_run(tmp_path / "live", lines(range(1, 11)))
    server = ssmjax.dashboard(tmp_path, port=0)
    page = visit(server, fragment)
    page.locator("[data-state=running]").wait_for()
    server.close()
    page.get_by_text("The server does not answer").wait_for()
    assert state(page) == "unknown"
    assert "ETA" not in page.locator("header").inner_text()
    with ssmjax.dashboard(tmp_path, port=int(server.url.rpartition(":")[2])):
        page.locator("[data-state=running]").wait_for()


@pytest.mark.parametrize("device", [{"timezone_id": "UTC"}])
def test_a_report_made_during_training_says_so_with_its_date(visit, tmp_path):
    started = int(time.time())
    report = ssmjax.report(write_running_run(tmp_path, lines(range(1, 11))))
    ended = time.time()
    page = visit(report.path)
    assert state(page) == "unfinished"
    header = page.locator("header").inner_text()
    assert "ETA" not in header
    made = re.search(r"made on (.*) UTC, while the run was still training", header)[1]
    assert started <= datetime.strptime(made, "%d %B %Y at %H:%M:%S").replace(tzinfo=UTC).timestamp() <= ended
