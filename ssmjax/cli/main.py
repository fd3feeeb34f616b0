"""The entry point: it gathers the commands, and turns errors into one line and an exit status."""

import gc
import io
import logging
import os
import sys
import time
from typing import Any, NoReturn

import typer
from absl import logging as absl_logging

from ssmjax.cli import check, compare, data, hardware, inference, probe, profiling, sweep, training, transfer, web
from ssmjax.errors import RunError, UserError
from ssmjax.hardware import process, termination

app = typer.Typer(
    help="Train small state-space language models on the hardware you own.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (training, data, sweep, probe, compare, inference, web, profiling, transfer, hardware, check):
    app.add_typer(group.commands)


def run(arguments: list[str]) -> int:
    """Run one command and return its exit status."""
    try:
        return app(arguments or ["--help"], prog_name="ssmjax", standalone_mode=False) or 0
    except UserError as error:
        return _fail(str(error), 2)
    except RunError as error:
        return _fail(str(error), 1)
    except typer.TyperException as error:
        return _fail(f"{error.format_message().rstrip('.')}. See --help.", 2)
    except OSError as error:
        return _fail(f"{error}. Check the path, its permissions and the free space.", 1)


def _fail(message: str, status: int) -> int:
    print("error:", *message.splitlines(), file=sys.stderr)
    return status


def _quieten_orbax() -> None:
    """When a save fails, it logs tracebacks and its other writes find their event loop closed. We report the cause."""

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = hook
    absl_logging.get_absl_logger().setLevel(logging.CRITICAL)


def main() -> NoReturn:
    process.command_started = time.monotonic() - time.process_time()  # the imports so far kept one core busy
    process.tune_process()
    gc.set_threshold(100_000)  # importing and tracing make many objects and little garbage
    _quieten_orbax()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a sample may hold what the terminal cannot show
    with termination.cleaning_up_on("SIGTERM", "SIGHUP"):
        status = run(sys.argv[1:])
    if status in (1, 2) and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stdout.flush()
        os._exit(status)  # an orderly exit would wait minutes for processes that are waiting for this one
    if status not in (0, 2):  # the device may hang, or still be at work that was given up
        termination.leave(status)
    gc.freeze()  # or the interpreter walks all of them again on its way out
    sys.exit(status)
