"""A chat page whose replies the test writes piece by piece, so that nothing depends on a model's speed."""

import asyncio
import json
import queue

from starlette.responses import StreamingResponse
from starlette.routing import Route

from ssmjax.pages.routes import dashboard_routes
from ssmjax.web.guard import json_response
from ssmjax.web.server import Server
from tests.web.pages import until


class ScriptedServer(Server):
    """The real dashboard, beside a model that says what it is told to. Playwright's routes cannot hold half a body."""

    def __init__(self, run, port=0):
        super().__init__("127.0.0.1", port)
        self.port, self.asked, self._streams = int(self.url.rpartition(":")[2]), [], []
        routes, self._ending = dashboard_routes(lambda: run, serving=True)
        self.model = {"chat": True, "sampling": {}, "max_tokens": 8192}
        routes.append(Route("/v1/models", lambda _: json_response({"data": [self.model]})))
        routes += [Route(it, self._answer, methods=["POST"]) for it in ("/v1/chat/completions", "/v1/completions")]
        self._start(routes, self._end_streams)

    def _end_streams(self):
        self._ending.announce()
        for stream in self._streams:
            stream.put(None)

    async def _answer(self, request):
        body, stream = await request.json(), queue.SimpleQueue()
        self._streams.append(stream)
        self.asked.append(body)

        async def events():
            while (event := await asyncio.to_thread(stream.get)) is not None:
                yield f"data: {json.dumps(event)}\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    def write(self, text, finish=None):
        piece = {"delta": {"content": text}} if "messages" in self.asked[-1] else {"text": text}
        self._streams[-1].put({"choices": [piece | {"finish_reason": finish}]})

    def finish(self, text, reason="stop", tokens=3):
        self.write(text, reason)
        self._streams[-1].put({"choices": [], "usage": {"completion_tokens": tokens}})
        self._streams[-1].put(None)


class ChatPage:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.box, self.outcome = page.get_by_label("Prompt", exact=True), page.locator("#outcome")
        self.pane = page.locator("#conversation")
        self.wait_until_ready()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def wait_until_ready(self):
        self.button("Send").wait_for()

    def reload(self):
        self.page.reload()
        self.wait_until_ready()

    def turns(self):
        return self.page.locator(".turn").all_text_contents()

    def remarks(self):
        return self.page.locator(".remark").all_text_contents()

    def request_after(self, action):
        """The texts of the messages that reach the server."""
        count = len(self.server.asked)
        action()
        until(self.page, lambda: len(self.server.asked) > count)
        return [it["content"] for it in self.server.asked[-1].get("messages", [])]

    def send(self, text):
        self.box.fill(text)
        return self.request_after(self.button("Send").click)

    def stream(self, text):
        self.server.write(text)
        until(self.page, lambda: self.turns()[-1].endswith(text))

    def finish(self, *ending):
        self.server.finish(*ending)
        self.wait_until_ready()

    def exchange(self, text, *ending):
        sent = self.send(text)
        self.finish(*ending)
        return sent
