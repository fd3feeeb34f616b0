"""`dashboard`: runs in a browser. It never starts JAX."""

import os
from pathlib import Path

from ssmjax.errors import UserError
from ssmjax.pages.routes import dashboard_routes
from ssmjax.web.server import Server


def dashboard(folder: str | Path, *, host: str = "127.0.0.1", port: int = 8080) -> Server:
    """Serve the page of a run, or of a folder of runs, in the background. Port 0 is any free one."""
    path = Path(folder).expanduser()
    if not os.path.isdir(path):
        raise UserError(f"{path} is not a folder. Give a run, or the folder that holds your runs.")
    routes, _ = dashboard_routes(lambda: path)
    server = Server(host, port)
    server._start(routes)
    return server
