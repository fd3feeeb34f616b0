"""`serve`: a model behind the completions endpoint, beside its run's page."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ssmjax.api.load import Source, load
from ssmjax.callbacks import SharedWeights
from ssmjax.pages.routes import dashboard_routes
from ssmjax.reporting import Reporter
from ssmjax.serving.completions import completion_routes
from ssmjax.serving.engine import Engine
from ssmjax.settings.schema import ServeSettings
from ssmjax.settings.validation import build
from ssmjax.training.experiment import Experiment
from ssmjax.web.server import Server


def serve(
    run: Source,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    tokens_per_second: float | None = None,
    checkpoint: str = "latest",
    precision: str | None = None,
    reporter: Reporter | None = None,
) -> Server:
    """Start serving a run, an export or a loaded model in the background. `tokens_per_second` paces each stream."""
    reporter, settings = reporter or Reporter(), build(ServeSettings, {"tokens_per_second": tokens_per_second})
    server = Server(host, port)
    try:
        trained = load(run, checkpoint=checkpoint, precision=precision, reporter=reporter)
        engine = Engine(trained.model, trained.tokenizer, SharedWeights(trained.language_params), reporter)
        with reporter.task("compiling", None):
            engine.warm_up()
        cleanup, folder = ExitStack(), trained.path
        if folder is None:  # weights that no folder holds get the page of an empty one
            (folder := Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "model")).mkdir()
        place = folder.resolve()
        _start(server, engine, lambda: place, settings, cleanup.close)
    except BaseException:
        server.close()
        raise
    return server


def serve_training(server: Server, experiment: Experiment, run: Callable[[], Path]) -> Engine:
    """The engine answers from the newest weights once it is among training's callbacks."""
    settings, reporter = experiment.settings.serve, experiment.reporter
    engine = Engine(experiment.model, experiment.data.tokenizer, SharedWeights({}), reporter, settings.share)
    _start(server, engine, run, settings)
    reporter.note(f"The page is at {server.url} and the API at {server.url}/v1")
    return engine


def _start(
    server: Server,
    engine: Engine,
    run: Callable[[], Path],
    settings: ServeSettings,
    cleanup: Callable[[], None] = lambda: None,
) -> None:
    """Closing the server closes the engine, and sends open pages the run's last state."""
    routes = completion_routes(engine, run().resolve().name, settings.tokens_per_second)
    page_routes, ending = dashboard_routes(run, serving=True)

    def on_close() -> None:
        engine.close()
        ending.announce()
        cleanup()

    engine.start()
    server._start([*routes, *page_routes], on_close)
