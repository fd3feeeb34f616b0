"""`train`, `resume` and `prepare`."""

import signal
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import terminal_reporter

commands = typer.Typer()


@commands.command()
def train(
    recipe: Annotated[str, Argument(help="A name from `ssmjax recipes`, or a Python file.")] = "dlm",
    data: options.Data = None,
    val_data: options.ValidationData = None,
    out: Annotated[str | None, Option(metavar="RUN", help="The run folder.  [default: runs/RECIPE]")] = None,
    stage: Annotated[list[str] | None, Option(metavar="NAME", help="Run only this stage. Repeatable.")] = None,
    init_from: Annotated[str | None, Option(metavar="RUN", help="Start from this run's weights.")] = None,
    steps: options.Steps = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Windows in a batch.")] = None,
    seq_len: options.SequenceLength = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seed of the weights and the batches.")] = None,
    tokenizer: options.Tokenizer = None,
    precision: options.Precision = None,
    assignments: options.Assignments = None,
    stop_after: options.StopAfter = None,
) -> int:
    """Train a recipe. The same command, run again, resumes."""
    flags = {"steps": steps, "batch_size": batch_size, "seq_len": seq_len, "seed": seed, "precision": precision}
    with terminal_reporter() as reporter:
        summary = ssmjax.train(
            recipe,
            data=data or (),
            val_data=val_data or (),
            out=out,
            stages=stage or (),
            init_from=init_from,
            settings=options.gather(assignments, flags | {"data.tokenizer": tokenizer}),
            stop_after=stop_after,
            reporter=reporter,
        )
    return _close(summary)


@commands.command()
def resume(
    run: options.Run,
    data: options.Data = None,
    val_data: options.ValidationData = None,
    steps: options.Steps = None,
    assignments: options.Assignments = None,
    stop_after: options.StopAfter = None,
) -> int:
    """Go on with a run. Give --data only if its files have moved."""
    settings = options.gather(assignments, {"steps": steps})
    with terminal_reporter() as reporter:
        summary = ssmjax.resume(
            run, data=data or (), val_data=val_data or (), settings=settings, stop_after=stop_after, reporter=reporter
        )
    return _close(summary)


def _close(summary: Any) -> int:
    printing.print_summary(summary)
    # The shell's convention for a signal, so that `ssmjax train && next` does not go on.
    return 128 + signal.Signals[summary.stopped_by] if summary.stopped_by in ("SIGINT", "SIGTERM") else 0


@commands.command()
def prepare(
    data: options.Data = None,
    val_data: options.ValidationData = None,
    tokenizer: options.Tokenizer = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Write a token store here, not in the cache.")] = None,
    assignments: options.Assignments = None,
) -> None:
    """Turn data into tokens ahead of training."""
    settings = options.gather(assignments, {"data.tokenizer": tokenizer})
    with terminal_reporter() as reporter:
        store = ssmjax.prepare(data or (), val_data=val_data or (), out=out, settings=settings, reporter=reporter)
    print(f"{store['train']:,} training and {store['validation']:,} held-out tokens in {store['path']}")
