"""The dashboard: a page, and the JSON that it polls. It reads run folders and never starts JAX."""

import asyncio
import functools
import math
import os
import zlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ssmjax.pages import markers
from ssmjax.pages.assets import POLICY, STATIC, plotly_script
from ssmjax.pages.comparison import comparison
from ssmjax.pages.ending import Ending
from ssmjax.pages.folder_view import listing, named_runs
from ssmjax.pages.identity import site_identity
from ssmjax.pages.run_view import RunView
from ssmjax.runs import manifest
from ssmjax.runs.reader import EXPORT
from ssmjax.runs.safe_files import conform, own_file
from ssmjax.web.guard import Refusal, json_response, read_json

_LOGS_IN_MEMORY = 16
_PAGE_POLICY = f"{POLICY}; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"
# Some systems' own tables call JavaScript plain text, which a browser refuses to run.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_Endpoint = Callable[[Request], Awaitable[Response]]


def dashboard_routes(folder: Callable[[], Path], serving: bool = False) -> tuple[list[Route], Ending]:
    """With `serving`, the folder is the one run whose model answers at /v1/completions, and pages await its ending."""
    site = _Site(folder, serving)
    ending = Ending(site.contents)
    paths = {it.name: it for it in STATIC.iterdir() if it.suffix in _TYPES} | {"plotly.js": plotly_script()}
    # From memory: a file sent in pieces would wait for the interpreter's lock at each, while a log is being parsed.
    files = {name: path.read_bytes() for name, path in paths.items()}
    tags = {name: f'"{zlib.crc32(content)}"' for name, content in files.items()}
    # Named at once, or the browser would discover them one level of imports at a time.
    modules = ", ".join(f"<static/{it.name}>; rel=modulepreload" for it in STATIC.glob("*.js"))

    async def static(request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in files:
            raise Refusal(404, "There is no such file.")
        headers = {"Content-Security-Policy": _PAGE_POLICY, "Cache-Control": "no-cache", "ETag": tags[name]}
        if name == "index.html":
            headers["Link"] = modules
        if request.headers.get("if-none-match") == tags[name]:
            return Response(None, 304, headers)
        return Response(files[name], 200, headers, _TYPES[paths[name].suffix])

    async def mark(request: Request) -> Response:
        run, body = site.find(request), await read_json(request)
        if request.method == "DELETE":
            return json_response(await asyncio.to_thread(markers.remove_marker, run, body.get("id")))
        place = (body.get(name) for name in ("stage", "step", "label"))
        return json_response(await asyncio.to_thread(markers.add_marker, run, *place))

    async def compare(request: Request) -> Response:
        body = await read_json(request)
        names = conform(body.get("runs"), list[str], [])
        return await _answering(lambda _: site.comparison(names, conform(body.get("by"), str)))(request)

    def for_this_site(answer: _Endpoint) -> _Endpoint:
        """A page that an earlier server on this port left open gets 205, Reset Content, and loads itself again."""

        async def checked(request: Request) -> Response:
            expected = request.headers.get("ssmjax-site")
            if expected and expected != await asyncio.to_thread(site.identity):
                return Response(None, 205)
            return await answer(request)

        return checked

    routes = [
        Route("/", static),
        Route("/static/{name}", static),
        Route("/api/runs", for_this_site(_answering(site.runs))),
        Route("/api/progress", for_this_site(_answering(site.progress))),
        Route("/api/details", for_this_site(_answering(site.details))),
        Route("/api/comparison", for_this_site(compare), methods=["POST"]),
        Route("/api/markers", for_this_site(mark), methods=["POST", "DELETE"]),
    ]
    if serving:
        routes.append(Route("/api/ending", ending.stream))
    return routes, ending


def _answering(read: Callable[[Request], Any]) -> _Endpoint:
    async def answer(request: Request) -> Response:
        try:
            return await asyncio.to_thread(lambda: json_response(read(request)))
        except OSError as error:
            raise Refusal(409, f"The folder cannot be read ({error.strerror}). Check its permissions.") from error

    return answer


class _Site:
    def __init__(self, folder: Callable[[], Path], serving: bool) -> None:
        self._locate, self._serving = folder, serving
        self._view = functools.lru_cache(_LOGS_IN_MEMORY)(RunView)
        self._first_place = self._folder

    @property
    def _folder(self) -> Path:
        """Found again for each request, because a run may be moved while it trains."""
        return Path(os.path.realpath(self._locate()))

    def identity(self) -> str:
        return site_identity(self._first_place, self._folder, self._serving)

    def _is_single(self) -> bool:
        return self._serving or any(own_file(self._folder, name) for name in (manifest.NAME, EXPORT))

    def find(self, request: Request) -> Path:
        return self._named(request.query_params.get("run", ""))

    def _named(self, name: str) -> Path:
        if self._is_single():
            if name in ("", self._folder.name, self._first_place.name):
                return self._folder
        elif "\0" not in name:
            path = self._folder / name
            # A path that equals its real form has no link and no ".." in it.
            is_inside = path.is_relative_to(self._folder) and Path(os.path.realpath(path)) == path
            if is_inside and own_file(path, manifest.NAME):
                return path
        raise Refusal(404, "This folder has no such run. Choose one from the list.")

    def runs(self, request: Request) -> dict[str, Any]:
        single = self._is_single()
        found = {} if single else named_runs(self._folder)
        runs = [{"name": name, **it} for name, path in found.items() if (it := listing(path))]
        site = {"folder": self._folder.name, "identity": self.identity(), "single": single, "serving": self._serving}
        return site | {"runs": runs}

    def progress(self, request: Request) -> dict[str, Any]:
        asked = request.query_params
        try:
            first, last = float(asked.get("first", -math.inf)), float(asked.get("last", math.inf))
        except ValueError:
            raise Refusal(400, "`first` and `last` are steps. Give numbers.") from None
        return self._view(self.find(request)).progress(
            asked.get("stage"), first=first, last=last, hurry="hurry" in asked
        )

    def details(self, request: Request) -> dict[str, Any]:
        return self._view(self.find(request)).details()

    def comparison(self, names: list[str], by: str | None) -> dict[str, Any]:
        return comparison({name: self._named(name) for name in names}, by)

    def contents(self) -> dict[str, Any]:
        return self._view(self._folder).contents() | {"identity": self.identity()}
