"""`import` and `export`."""

from typing import Annotated

import typer
from typer import Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import terminal_reporter

commands = typer.Typer()
importers = typer.Typer(help="Make a run from another program's weights.")
commands.add_typer(importers, name="import")

NewRun = Annotated[str, Option("--out", metavar="RUN", help="The new run folder.")]


@importers.command("nx")
def import_nx(
    manifold: Annotated[str, Option(metavar="FILE", help="Phase 1.")],
    base: Annotated[str, Option(metavar="FILE", help="Phase 2.")],
    out: NewRun,
    latent: Annotated[str | None, Option(metavar="FILE", help="Phase 3.")] = None,
    adapter: Annotated[str | None, Option(metavar="FILE", help="Phase 4.")] = None,
    tokenizer: options.Tokenizer = None,
) -> None:
    """Read the Elixir notebook's checkpoints."""
    run = ssmjax.import_nx(manifold=manifold, base=base, latent=latent, adapter=adapter, out=out, tokenizer=tokenizer)
    _report(str(run))


def _report(run: str) -> None:
    description = ssmjax.describe(run)
    printing.print_parts(description)
    model = ", ".join(f"{name} {value}" for name, value in description["settings"]["model"].items() if value)
    print(f"\nImported into {run}: {model}.")


@commands.command()
def export(
    run: options.Run,
    format: Annotated[str, Option(metavar="nx", help="The kind of files to write.")],
    out: Annotated[str, Option(metavar="DIR", help="A new or empty folder.")],
    checkpoint: options.Checkpoint = "latest",
) -> None:
    """Write a run's weights for another program."""
    with terminal_reporter() as reporter:
        files = ssmjax.export(run, format=format, out=out, checkpoint=checkpoint, reporter=reporter)
    print(*files, sep="\n")
