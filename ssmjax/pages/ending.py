"""What a closing server leaves with its open pages, so that they can show how the run ended."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

_SECONDS_BETWEEN_LOOKS = 0.1


class Ending:
    """An event stream, because a page in a background tab does not poll."""

    def __init__(self, contents: Callable[[], dict[str, Any]]) -> None:
        self._contents, self._listeners = contents, 0
        self._message: str | None = None

    def announce(self) -> None:
        """Call this just before the server closes. It reads nothing if no page is open."""
        contents = None
        if self._listeners:
            with suppress(OSError):  # the folder may be gone, and the server must still close
                contents = self._contents()
        self._message = json.dumps(contents)

    async def stream(self, request: Request) -> Response:
        return StreamingResponse(self._events(request), media_type="text/event-stream")

    async def _events(self, request: Request) -> AsyncIterator[str]:
        self._listeners += 1
        try:
            yield "data: null\n\n"  # clears what an earlier server on this port left
            while self._message is None:
                if await request.is_disconnected():
                    return
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            yield f"data: {self._message}\n\n"
        finally:
            self._listeners -= 1
