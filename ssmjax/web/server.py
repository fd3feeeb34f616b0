"""An HTTP server on a thread of its own, so that nothing it does can stop its caller."""

import errno
import os
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from ssmjax.errors import UserError
from ssmjax.web.guard import Guard, Refusal, is_loopback, json_response

_SHORTEST_TOKEN = 16


class Server:
    """A running server: its `url`, `wait()` and `close()`. A `with` block closes it."""

    def __init__(self, host: str, port: int) -> None:
        """Takes the port at once, so that a mistake shows before any slow work. Port 0 is any free one."""
        self._host, self._token = host, os.environ.get("SSMJAX_TOKEN") or None
        if not is_loopback(host) and len(self._token or "") < _SHORTEST_TOKEN:
            raise UserError(
                f"Listening on {host!r} lets other machines in. Set SSMJAX_TOKEN to a secret of at least "
                f"{_SHORTEST_TOKEN} characters, or keep 127.0.0.1 and use an SSH tunnel."
            )
        self._socket = _listen(host, port)
        shown = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{self._socket.getsockname()[1]}"
        self._running: tuple[uvicorn.Server, threading.Thread, Callable[[], None]] | None = None

    def _start(self, routes: Sequence[BaseRoute], on_close: Callable[[], None] = lambda: None) -> None:
        handlers: dict[Any, Any] = dict.fromkeys((Refusal, UserError, HTTPException), _explain)
        app = Guard(Starlette(routes=routes, exception_handlers=handlers), self._host, self._token)
        quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False}
        plain: dict[str, Any] = {"lifespan": "off", "ws": "none", "proxy_headers": False, "server_header": False}
        # Longer than clients keep an idle connection, so that none is closed just as it is used again.
        server = uvicorn.Server(
            uvicorn.Config(app, timeout_keep_alive=75, timeout_graceful_shutdown=2, **quiet, **plain)
        )
        thread = threading.Thread(target=server.run, args=([self._socket],), name="server", daemon=True)
        self._running = server, thread, on_close
        thread.start()

    def wait(self) -> None:
        """Block until it is closed."""
        while (running := self._running) and running[1].is_alive():
            running[1].join(0.5)

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            server, thread, on_close = running
            on_close()
            server.should_exit = True
            thread.join(5)
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Stop what uses it, or choose another --port.") from None
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Check --host and --port.") from None
    # Connections inherit this. Without it a reply's second packet waits 40 ms for the first one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, error.detail)
    refusal = error if isinstance(error, Refusal) else Refusal(400, str(error))
    return json_response(refusal.body(), refusal.status)
