"""`dashboard`, `report` and `serve`."""

import signal
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ssmjax
from ssmjax.cli import options
from ssmjax.cli.progress import reported

commands = typer.Typer()


@commands.command()
def dashboard(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A folder of runs, or one run.")] = "runs",
    host: options.Host = "127.0.0.1",
    port: options.Port = 8080,
) -> None:
    """Watch and compare runs in a browser."""
    _keep_open(ssmjax.dashboard(folder, host=host, port=port), "The dashboard is at {0}")


@commands.command()
def report(
    run: Annotated[str, Argument(metavar="RUN", help="A run, or the folder of a sweep or a probe.")],
    out: Annotated[str | None, Option(metavar="FILE", help="The page.  [default: RUN/report.html]")] = None,
) -> None:
    """Write the page of a run, a sweep or a probe as one HTML file."""
    print(ssmjax.report(run, out=out).path)


@commands.command()
def serve(
    run: options.Run,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8080,
    tokens_per_second: Annotated[float | None, Option(metavar="RATE", help="Pace each stream at this rate.")] = None,
    checkpoint: options.Checkpoint = "latest",
    precision: options.Precision = None,
    device: options.Device = None,
) -> None:
    """Answer OpenAI completion requests, beside the run's page."""
    reported(ssmjax.use_device, device, on_demand=True)
    server = reported(
        ssmjax.serve,
        run,
        host=host,
        port=port,
        tokens_per_second=tokens_per_second,
        checkpoint=checkpoint,
        precision=precision,
    )
    _keep_open(server, "The page is at {0} and the API at {0}/v1")


def _keep_open(server: Any, announcement: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with server, suppress(KeyboardInterrupt):
        print(announcement.format(server.url), "(Ctrl-C stops it)", flush=True)
        server.wait()
