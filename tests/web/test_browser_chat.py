"""The prompt box, used as people use it: impatiently, at length, and across reloads and servers."""

import json
import shutil

import pytest

import ssmjax
from ssmjax.web import guard
from tests.web.chat_page import ChatPage, ScriptedServer
from tests.web.pages import until
from tests.web.runs import HOSTILE, write_run

pytestmark = pytest.mark.browser
CHAT = "**/v1/chat/completions"
DESKTOP = {"viewport": {"width": 1300, "height": 600}}
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
TOO_LONG = {"error": {"message": "Leave out earlier messages.", "code": "context_length_exceeded"}}
# Whether the page shows the last line of a node, rather than something in front of it or nothing.
END_IS_IN_VIEW = """node => {
    const {left, bottom} = node.getBoundingClientRect();
    return node.contains(document.elementFromPoint(left + 8, bottom - 8));
}"""


def run_with_identity(folder, identity):
    path = write_run(folder) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"identity": identity}))
    return folder


def hold(page, pattern):
    held = []
    page.route(pattern, lambda route: held.append(route), times=1)
    return held


@pytest.fixture
def run(tmp_path):
    return run_with_identity(tmp_path / "first", "a")


@pytest.fixture
def chat(visit, run):
    server = ScriptedServer(run)
    return ChatPage(visit(server), server)


def test_a_reply_without_a_word_leaves_no_turn(chat):
    chat.exchange("one", "first")
    chat.send("two")
    chat.button("Stop").click()
    assert (chat.turns(), chat.box.input_value()) == (["one", "first"], "two")
    chat.exchange("two", " \n")
    assert "reply was empty" in chat.outcome.inner_text()
    assert (chat.turns(), chat.box.input_value()) == (["one", "first"], "two")
    assert chat.exchange("three", "third") == ["one", "first", "three"]


def test_a_double_click_sends_once_or_stops_once(chat):
    chat.exchange("one", "first")
    chat.box.fill("two")
    chat.request_after(chat.button("Send").dblclick)
    chat.finish("second")
    assert (chat.turns(), chat.remarks()) == (["one", "first", "two", "second"], [])
    chat.send("three")
    chat.button("Stop").dblclick()
    assert (chat.outcome.inner_text(), chat.box.input_value(), len(chat.server.asked)) == ("Stopped", "three", 3)
    chat.button("New conversation").dispatch_event("click", {"detail": 2})  # it moved under the second click
    assert chat.turns() == ["one", "first", "two", "second"]


def test_a_conversation_outlasts_a_reload_and_the_chat_box_in_its_own_tab_as_text(chat):
    page = chat.page
    chat.exchange(HOSTILE, HOSTILE)
    page.get_by_label("Chat").uncheck()
    assert chat.pane.is_hidden()
    page.get_by_label("Chat").check()
    assert chat.pane.is_visible() and chat.turns() == [HOSTILE] * 2
    chat.box.fill("unsent")
    chat.reload()
    assert (chat.turns(), chat.box.input_value()) == ([HOSTILE] * 2, "unsent")
    assert chat.pane.locator("img, a").count() == 0
    assert chat.exchange("two", "second") == [HOSTILE, HOSTILE, "two"]
    other = page.context.new_page()
    other.goto(page.url)
    assert ChatPage(other, chat.server).turns() == []
    chat.button("New conversation").click()
    chat.reload()
    assert chat.turns() == []


def test_a_reload_during_a_reply_loses_nothing(chat):
    chat.send("one")
    chat.reload()
    assert (chat.turns(), chat.box.input_value()) == ([], "one")
    chat.send("one")
    chat.stream("half")
    chat.reload()
    assert (chat.turns(), chat.remarks()) == (["one", "half"], ["Interrupted."])


def test_chat_works_where_the_browser_allows_no_storage(chat):
    chat.page.add_init_script("Object.defineProperty(window, 'sessionStorage', {get() { throw new Error('No'); }})")
    chat.reload()
    chat.exchange("one", "first")
    assert chat.exchange("two", "second") == ["one", "first", "two"]


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_newest_reply_is_in_view_until_the_reader_scrolls_back(chat):
    newest, lines = chat.page.locator(".turn").last, "line\n" * 60
    chat.exchange("one", lines)
    chat.send("two")
    chat.stream(lines + "a")
    assert newest.evaluate(END_IS_IN_VIEW) and chat.button("Stop").evaluate(END_IS_IN_VIEW)
    chat.pane.evaluate("pane => pane.scrollTop = 100")
    chat.stream(lines + "b")
    assert chat.pane.evaluate("pane => pane.scrollTop") == 100
    chat.pane.evaluate("pane => pane.scrollTop = pane.scrollHeight")
    chat.stream(lines + "c" * 300)
    assert newest.evaluate(END_IS_IN_VIEW)
    assert chat.page.evaluate("document.documentElement.scrollWidth") == chat.page.viewport_size["width"]
    chat.pane.evaluate("pane => pane.scrollTop = 100")
    chat.finish("end")
    assert chat.pane.evaluate("pane => pane.scrollTop") == 100
    chat.exchange("three", "third")
    assert newest.evaluate(END_IS_IN_VIEW)
    chat.reload()
    chat.pane.scroll_into_view_if_needed()
    assert newest.evaluate(END_IS_IN_VIEW)


def test_stop_works_while_a_field_is_invalid(chat):
    chat.send("one")
    chat.stream("half")
    chat.page.get_by_label("Temperature").fill("-1")
    chat.button("Stop").click()
    assert (chat.outcome.inner_text(), chat.turns(), chat.remarks()) == ("Stopped", ["one", "half"], ["Stopped."])
    chat.page.get_by_label("Temperature").fill("1")
    assert chat.exchange("two", "second") == ["one", "half", "two"]


def test_text_that_reaches_a_limit_says_which(chat):
    chat.page.get_by_label("Tokens", exact=True).fill("5")
    chat.exchange("one", "whole", "stop", 5)
    chat.exchange("two", "cut", "length", 5)
    chat.exchange("three", "cut", "length", 4)
    by_tokens, by_context = chat.remarks()
    assert "token limit" in by_tokens and "context is full" in by_context
    chat.page.get_by_label("Chat").uncheck()
    chat.request_after(chat.button("Complete").click)
    chat.server.finish("cut", "length", 5)
    chat.button("Complete").wait_for()
    assert "token limit" in chat.outcome.inner_text()


def test_the_server_s_own_limit_is_not_blamed_on_the_context(chat):
    for asked in ("20000", "8192"):
        chat.page.get_by_label("Tokens", exact=True).fill(asked)
        chat.exchange("one", "cut", "length", 8192)
    assert chat.remarks() == ["Cut off at 8,192 tokens, the most that this server writes at once."] * 2


def test_the_fields_start_from_the_model_s_defaults(chat):
    chat.server.model["sampling"] = {"temperature": 0, "max_tokens": 77, "top_k": 5}
    chat.reload()
    chat.exchange("one", "first")
    assert (chat.server.asked[-1]["temperature"], chat.server.asked[-1]["max_tokens"]) == (0, 77)


def test_an_empty_message_is_not_sent(chat):
    for text in ("", " \n"):
        chat.box.fill(text)
        chat.button("Send").click()
        assert (chat.outcome.inner_text(), chat.turns()) == ("Type a message first.", [])
    assert chat.exchange("one", "first") == ["one"] and len(chat.server.asked) == 1


def test_enter_during_a_reply_keeps_the_reply_and_the_text(chat):
    chat.send("one")
    chat.stream("half")
    chat.box.fill("two")
    chat.box.press("Control+Enter")
    assert "still writing" in chat.outcome.inner_text()
    chat.page.get_by_label("Temperature").press("Enter")
    chat.finish(" and half")
    assert chat.request_after(lambda: chat.box.press("Control+Enter")) == ["one", "half and half", "two"]


def test_text_typed_just_after_send_is_kept(chat):
    held = hold(chat.page, CHAT)
    chat.box.fill("one")
    chat.box.press("Control+Enter")
    until(chat.page, lambda: held)
    chat.page.keyboard.type("two")
    chat.request_after(held[0].continue_)
    chat.finish("first")
    assert (chat.turns(), chat.box.input_value()) == (["one", "first"], "two")
    chat.send("two")
    chat.box.fill("three")
    chat.button("Stop").click()
    assert chat.box.input_value() == "two\nthree"


@pytest.mark.parametrize("pattern", [CHAT, "**/api/runs?*"])
def test_a_lost_server_is_explained_and_the_message_is_kept(chat, failing_requests, pattern):
    failing_requests.append("net::ERR_CONNECTION")
    chat.page.route(pattern, lambda route: route.abort("connectionrefused"), times=1)
    chat.box.fill("one")
    chat.button("Send").click()
    chat.wait_until_ready()
    assert chat.outcome.inner_text().startswith("The server does not answer. Check")
    assert chat.request_after(chat.button("Send").click) == ["one"]


def test_a_connection_that_breaks_during_a_reply_is_explained(chat, failing_requests):
    failing_requests.append("net::ERR_INCOMPLETE_CHUNKED_ENCODING")
    chat.send("one")
    chat.stream("half")
    chat.server.write(b"no JSON can hold this, so the server drops the connection")
    chat.wait_until_ready()
    assert chat.outcome.inner_text().startswith("The server does not answer. Check")
    assert (chat.turns(), chat.remarks()) == (["one", "half"], ["Interrupted."])


def test_a_full_context_gets_advice_that_the_page_can_carry_out(chat, failing_requests):
    def refuse(text):
        chat.page.route(CHAT, lambda route: route.fulfill(status=400, json=TOO_LONG), times=1)
        chat.box.fill(text)
        chat.button("Send").click()
        chat.wait_until_ready()
        assert chat.box.input_value() == text
        return chat.outcome.inner_text()

    failing_requests.append("status of 400")
    forget = chat.button("Forget older turns and send")
    assert "Shorten it" in refuse("long") and forget.is_hidden()
    chat.exchange("one", "first")
    chat.exchange("two", "second")
    assert "Forget older turns, or start a new conversation" in refuse("three")
    assert chat.request_after(forget.click) == ["two", "second", "three"]
    chat.finish("third")
    chat.reload()
    assert chat.page.locator(".forgotten").all_text_contents() == ["one", "first"]
    assert chat.exchange("four", "fourth") == ["two", "second", "three", "third", "four"]
    refuse("five")
    chat.button("New conversation").click()
    assert chat.request_after(chat.button("Send").click) == ["five"]


@pytest.mark.parametrize(("length", "status"), [(9000, 400), (30_000, 413)])
def test_a_real_server_s_refusal_of_one_long_message_costs_no_turns(
    visit, failing_requests, chat_run, monkeypatch, length, status
):
    monkeypatch.setattr(guard, "MOST_BODY_BYTES", 20_000)  # a browser takes long to lay out megabytes
    failing_requests.append(f"status of {status}")
    server = ssmjax.serve(chat_run, port=0)
    chat = ChatPage(visit(server), server)
    chat.page.get_by_label("Temperature").fill("0")
    for text in ("say cat", "a" * length):
        chat.box.fill(text)
        chat.button("Send").click()
        chat.wait_until_ready()
    with chat.page.expect_response(CHAT) as response:
        chat.button("Forget older turns and send").click()
    chat.wait_until_ready()
    assert response.value.status == status
    assert "Shorten it" in chat.outcome.inner_text() and chat.box.input_value() == "a" * length
    assert chat.turns() == ["say cat", "cat cat"] and chat.page.locator(".forgotten").count() == 0


@pytest.mark.parametrize("successor", ["another name", "the same name", "the same folder"])
def test_another_run_on_the_port_has_its_own_name_and_conversation(chat, failing_requests, run, successor):
    failing_requests.append("net::ERR_")
    page, port = chat.page, chat.server.port
    chat.exchange("one", "first")
    chat.server.close()
    place = {"another name": run.with_name("second"), "the same name": run.parent / "other" / run.name}.get(successor)
    other = shutil.copytree(run, place) if place else run_with_identity(run, "b")
    with page.expect_event("load"):
        server = ScriptedServer(other, port)
    with server:
        chat = ChatPage(page, server)
        assert (page.locator("h1").inner_text(), page.title()) == (other.name, f"{other.name} · ssmjax")
        assert chat.exchange("two", "second") == ["two"]
    with page.expect_event("load"):
        server = ScriptedServer(run_with_identity(run, "a"), port)
    with server:
        assert ChatPage(page, server).turns() == ["one", "first"]


def test_a_run_that_the_page_has_not_yet_noticed_is_sent_nothing(chat, failing_requests, run):
    failing_requests.append("net::ERR_")
    chat.exchange("one", "first")
    held = hold(chat.page, "**/api/progress?*")
    chat.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    until(chat.page, lambda: held)
    chat.server.close()
    with ScriptedServer(write_run(run.with_name("second")), chat.server.port) as server:
        chat.box.fill("two")
        with chat.page.expect_event("load"):
            chat.button("Send").click()
        chat.wait_until_ready()
        assert (chat.page.locator("h1").inner_text(), chat.turns(), server.asked) == ("second", [], [])


def test_a_dashboard_that_takes_the_port_replaces_the_page(chat, failing_requests, run):
    failing_requests += ["net::ERR_", "status of 404"]
    chat.server.close()
    with ssmjax.dashboard(write_run(run.with_name("second")), port=chat.server.port):
        chat.page.locator("h1", has_text="second").wait_for()
        assert chat.box.count() == 0
