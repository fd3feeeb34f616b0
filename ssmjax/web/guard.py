"""What every request passes before it reaches a route: its Host, its Origin, the token and its size."""

import asyncio
import hmac
import ipaddress
import json
import os
import re
import socket
from typing import Any
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_BODY_BYTES = 1 << 22  # the most prompts of the most token ids take half of this
_SECONDS_FOR_A_BODY = 10
_COOKIE = "ssmjax_token"
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "service_unavailable",
}


class Refusal(Exception):
    """Raised anywhere in a request, it becomes an error in the form that OpenAI's clients read."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or _CODES.get(status, str(status))

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def json_response(value: Any, status: int = 200) -> Response:
    """In ASCII, which also carries text that has no UTF-8 form."""
    return Response(json.dumps(value), status, media_type="application/json")


async def read_json(request: Request) -> dict[str, Any]:
    """The body, which must be a small JSON object and arrive promptly."""
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for piece in request.stream():
                body += piece
                _check_size(len(body))
        value = json.loads(body)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The body did not arrive within {_SECONDS_FOR_A_BODY} s. Send it again.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not valid JSON ({error}). Send a JSON object.") from None
    if not isinstance(value, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return value


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise Refusal(413, f"A request may have at most {MOST_BODY_BYTES:,} bytes. Send less.")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = _address(name)
    return name == "localhost" if address is None else address.is_loopback


class Guard:
    """A page elsewhere can make a browser call this server, or point a name of its own at it. Both show in headers."""

    def __init__(self, app: ASGIApp, host: str, token: str | None) -> None:
        self._app, self._token, self._exposed = app, token, not is_loopback(host)
        own = [host, socket.gethostname()] if self._exposed else []
        self._names = {it.strip().lower() for it in [*own, *os.environ.get("SSMJAX_HOSTS", "").split(",")]} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        try:
            handler = self._check(Request(scope)) or self._app
        except Refusal as refusal:
            handler = json_response(refusal.body(), refusal.status)
        await handler(scope, receive, send_with_headers)

    def _check(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        name = re.sub(r":\d+$", "", host)
        if not (is_loopback(name) or name in self._names or (self._exposed and _address(name))):
            raise Refusal(403, "This server does not answer to that Host. Behind a proxy, name it in SSMJAX_HOSTS.")
        if origin is not None and re.sub("^https?://", "", origin.lower()) not in (host, *self._names):
            raise Refusal(403, "Requests from pages of another Origin are refused.")
        _check_size(int(request.headers.get("content-length", 0)))
        if self._token is None:
            return None
        # Browsers share a host's cookies among its ports.
        cookie, spelt = f"{_COOKIE}_{request.scope['server'][1]}", quote(self._token, safe="")
        if request.url.path == "/" and _same(request.query_params.get("token", ""), self._token):
            response = RedirectResponse("/", 303)  # which takes the token out of the address bar
            response.set_cookie(cookie, spelt, httponly=True, samesite="lax")
            return response
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if _same(bearer, self._token) or _same(request.cookies.get(cookie, ""), spelt):
            return None
        raise Refusal(401, "This server needs its token. Send it as the API key, or open /?token=TOKEN.")


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
