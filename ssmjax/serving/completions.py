"""OpenAI's `/v1/completions`, `/v1/chat/completions` and `/v1/models`."""

import asyncio
import functools
import json
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ssmjax.data.chat import TooLong
from ssmjax.data.chat_format import NO_FORMAT
from ssmjax.inference.sampling import model_defaults
from ssmjax.serving.chat_completions import as_chat, parse_chat, with_calls
from ssmjax.serving.completion_request import MOST_TOKENS, CompletionRequest
from ssmjax.serving.engine import Busy, Engine, Job, Piece
from ssmjax.web.guard import Refusal, json_response, read_json


def completion_routes(engine: Engine, name: str, pace: float | None) -> list[Route]:
    """`pace` is the tokens a second of a stream that asks for no rate of its own."""
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ssmjax"}
    model["chat"] = engine.tokenizer.chat_template is not None
    model["sampling"] = model_defaults(engine.tokenizer.generation)
    model["max_tokens"] = MOST_TOKENS

    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": [model]})

    async def one_model(request: Request) -> Response:
        if request.path_params["name"] != name:
            raise Refusal(404, f"This server has one model, {name!r}.")
        return json_response(model)

    async def complete(request: Request) -> Response:
        return await answer(request, CompletionRequest.parse)

    async def chat(request: Request) -> Response:
        if not model["chat"]:
            raise Refusal(404, f"{NO_FORMAT} Use /v1/completions, or teach it with `ssmjax train chat`.")
        return await answer(request, parse_chat)

    async def answer(request: Request, parse: Callable[..., CompletionRequest]) -> Response:
        body = await read_json(request)
        try:
            # In a thread, since encoding a large body, or refusing a template, may take seconds.
            asked = await run_in_threadpool(parse, body, engine.tokenizer, engine.context)
        except TooLong as error:
            raise Refusal(400, str(error), "context_length_exceeded") from None
        if not engine.has_weights():
            raise Refusal(503, "Training has not yet reached the parts that produce text. Try again later.")
        reply = _Reply(request, asked, engine, name, pace)
        if asked.delivery.stream:
            return StreamingResponse(
                reply.events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"}
            )
        return json_response(await reply.whole())

    return [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/v1/completions", complete, methods=["POST"]),
    ]


class _Reply:
    """One request's jobs, which are in the engine from now until they end or the client hangs up."""

    def __init__(
        self, request: Request, asked: CompletionRequest, engine: Engine, name: str, pace: float | None
    ) -> None:
        self._asked, self._engine, self._loop = asked, engine, asyncio.get_running_loop()
        self._pace = (asked.delivery.tokens_per_second or pace) if asked.delivery.stream else None
        of_chat = "chat.completion.chunk" if asked.delivery.stream else "chat.completion"
        self._head = {
            "id": f"{'chat' * asked.is_chat}cmpl-{uuid.uuid4().hex}",
            "object": of_chat if asked.is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }
        self._arrived: asyncio.Queue[tuple[int, Piece | Exception]] = asyncio.Queue()
        self._due = [(0.0, 0)] * len(asked.rows)  # when each row's last piece is released, and its tokens
        self._waiting: list[deque[Piece]] = [deque() for _ in asked.rows]  # each row's pieces that are not yet due
        self._jobs = [Job(row, functools.partial(self._deliver, n), self._pace) for n, row in enumerate(asked.rows)]
        try:
            engine.submit(self._jobs)
        except Busy as busy:
            raise Refusal(429, str(busy)) from None
        self._watcher = asyncio.create_task(self._watch(request))

    async def _watch(self, request: Request) -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._engine.cancel(self._jobs)
            self._arrived.put_nowait((0, ConnectionError("The client hung up")))

    def _deliver(self, index: int, pieces: Sequence[Piece] | Exception) -> None:
        with suppress(RuntimeError):  # the server's loop has closed
            self._loop.call_soon_threadsafe(self._release, index, pieces)

    def _release(self, index: int, pieces: Sequence[Piece] | Exception) -> None:
        for piece in [pieces] if isinstance(pieces, Exception) else pieces:
            if self._pace and isinstance(piece, Piece):
                # Counted from the piece before, so that a stall is not followed by a burst.
                due, tokens = self._due[index]
                due = max(due + max(1, piece.tokens - tokens) / self._pace, self._loop.time())
                self._due[index] = due, piece.tokens
                self._waiting[index].append(piece)
                self._loop.call_at(due, self._release_oldest, index)
            else:
                self._arrived.put_nowait((index, piece))

    def _release_oldest(self, index: int) -> None:
        """A timer carries no piece of its own, since uvloop rounds times and may run close timers in any order."""
        self._arrived.put_nowait((index, self._waiting[index].popleft()))

    async def _pieces(self) -> AsyncIterator[tuple[dict[str, Any], Piece]]:
        echoes, open_rows = list(self._asked.echoes), len(self._jobs)
        try:
            while open_rows:
                index, piece = await self._arrived.get()
                if isinstance(piece, Exception):
                    raise Refusal(503, f"The completion was cut short: {piece}.")
                text, echoes[index] = echoes[index] + piece.text, ""
                open_rows -= piece.finish is not None
                choice = {"index": index, "text": text, "logprobs": None, "finish_reason": piece.finish}
                if self._asked.call_readers:
                    choice = with_calls(choice, self._asked.call_readers[index])
                if choice["text"] or piece.finish:
                    yield choice, piece
        finally:
            self._watcher.cancel()

    def _with_logprobs(self, choice: dict[str, Any], piece: Piece) -> dict[str, Any]:
        """Those up to `piece`, less any that were sent before."""
        if not self._asked.logprobs:
            return choice
        logprobs = self._asked.logprobs[choice["index"]]
        if self._asked.is_chat:
            return choice | {"logprobs": logprobs.take_for_chat(piece.tokens)}
        # An end-of-text token is listed too: clients that score a prompt ask for one token, and drop the last entry.
        ended = piece.finish is not None and self._asked.rows[choice["index"]].text.ended
        return choice | {"logprobs": logprobs.take(piece.tokens + ended)}

    def _usage(self) -> dict[str, int]:
        rows = self._asked.rows
        read = sum(row.prompt_tokens for row in rows[:: self._asked.delivery.n])
        written = sum(row.text.tokens for row in rows)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def whole(self) -> dict[str, Any]:
        choices = [{"text": ""}] * len(self._jobs)
        async for choice, piece in self._pieces():
            choice = self._with_logprobs(choice, piece) if piece.finish else choice
            choices[choice["index"]] = choice | {"text": choices[choice["index"]]["text"] + choice["text"]}
        choices = [as_chat(it, "message") for it in choices] if self._asked.is_chat else choices
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        begun: set[int] = set()
        try:
            async with aclosing(self._pieces()) as choices:  # type: ignore[type-var]
                async for choice, piece in choices:
                    if self._asked.is_chat:
                        choice = as_chat(choice, "delta", with_role=choice["index"] not in begun)
                        begun.add(choice["index"])
                    yield _event(self._head | {"choices": [self._with_logprobs(choice, piece)]})
            if self._asked.delivery.include_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except Refusal as refusal:
            yield _event(refusal.body())
        yield "data: [DONE]\n\n"


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
