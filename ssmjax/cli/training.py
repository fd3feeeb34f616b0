"""`train` and `resume`."""

import signal
from collections.abc import Callable
from functools import partial
from inspect import Signature, signature
from typing import Annotated, Any

import typer
from typer import Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import outliving_the_terminal, reported
from ssmjax.errors import UserError

commands = typer.Typer()

FIRST_STEADY_STEP = 10


def _launch(
    verb: Callable[..., Any],
    flags: dict[str, Any],
    *,
    assignments: options.Assignments = None,
    stop_after: options.StopAfter = None,
    serve: Annotated[
        bool, Option("--serve", help="Show the run's page, and answer prompts from its newest weights.")
    ] = False,
    host: Annotated[
        str | None, Option(metavar="ADDRESS", help="With --serve: where to listen.  [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, Option(metavar="N", help="With --serve: the port.  [default: 8080]")] = None,
    profile: options.Profile = False,
    device: options.Device = None,
    memory: options.Memory = None,
    distributed: Annotated[
        bool, Option("--distributed", help="Join the other hosts of a Slurm job or a TPU slice.")
    ] = False,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Join other processes through process 0.")
    ] = None,
    processes: Annotated[
        int | None, Option(metavar="N", help="With --coordinator: how many processes there are.")
    ] = None,
    process_id: Annotated[
        int | None, Option(metavar="I", help="With --coordinator: which one this is, from 0.")
    ] = None,
) -> int:
    """Run `verb` with the options that `train` and `resume` share. `flags` are the command's own settings."""
    if not serve and (host, port) != (None, None):
        raise UserError("--host and --port say where to serve. Add --serve.")
    watching = {"serve.host": host, "serve.port": port, "profile.at_step": FIRST_STEADY_STEP if profile else None}
    settings = options.gather(assignments, flags | watching | {"memory": memory})
    with outliving_the_terminal():
        reported(ssmjax.use_device, device)
        if distributed or (coordinator, processes, process_id) != (None, None, None):
            ssmjax.join_hosts(coordinator, processes, process_id)
        summary = reported(verb, settings=settings, stop_after=stop_after, serve=serve)
        printing.print_summary(summary)
    return exit_status(summary.stopped_by)


def exit_status(stopped_by: str | None) -> int:
    """The shell's convention for a signal, so that `ssmjax train && next` does not go on."""
    name = "SIGTERM" if stopped_by == "another process" else stopped_by or ""
    return 128 + signal.Signals[name] if name in signal.Signals.__members__ else 0


def _with_launch_options(command: Any) -> Any:
    """Typer has no groups of options, so this shows it those of `_launch` in place of the command's `**shared`."""
    own = [it for it in signature(command).parameters.values() if it.kind is not it.VAR_KEYWORD]
    shared = [it for it in signature(_launch).parameters.values() if it.kind is it.KEYWORD_ONLY]
    command.__signature__ = Signature(own + shared)
    return command


@commands.command()
@_with_launch_options
def train(
    recipe: options.Recipe = "dlm",
    data: options.Data = None,
    val_data: options.ValidationData = None,
    out: Annotated[str | None, Option(metavar="RUN", help="The run folder.  [default: runs/RECIPE]")] = None,
    stage: options.Stages = None,
    init_from: options.InitFrom = None,
    teacher: options.Teacher = None,
    swap: options.Swap = None,
    steps: options.Steps = None,
    budget: options.Budget = None,
    batch_size: options.BatchSize = None,
    seq_len: options.SequenceLength = None,
    seed: options.Seed = None,
    tokenizer: options.Tokenizer = None,
    precision: options.Precision = None,
    **shared: Any,
) -> int:
    """Train a recipe. The same command, run again, resumes."""
    flags = {"steps": steps, "batch_size": batch_size, "seq_len": seq_len, "seed": seed, "precision": precision}
    verb = partial(
        ssmjax.train, recipe, data=data or (), val_data=val_data or (), out=out, stages=stage or (), init_from=init_from
    )
    return _launch(
        verb,
        flags | {"data.tokenizer": tokenizer, "budget": budget, "objective.teacher": teacher, "swap": swap},
        **shared,
    )


@commands.command()
@_with_launch_options
def resume(
    run: options.Run,
    data: options.Data = None,
    val_data: options.ValidationData = None,
    teacher: options.Teacher = None,
    steps: options.Steps = None,
    budget: options.Budget = None,
    **shared: Any,
) -> int:
    """Go on with a run. Give --data or --teacher only if they have moved."""
    verb = partial(ssmjax.resume, run, data=data or (), val_data=val_data or ())
    return _launch(verb, {"steps": steps, "budget": budget, "objective.teacher": teacher}, **shared)
