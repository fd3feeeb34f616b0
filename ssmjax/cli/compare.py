"""`compare`, and the tables of groups that `sweep` and `probe` print too."""

from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Argument, Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import reported
from ssmjax.experiments import tables
from ssmjax.experiments.tables import Row

commands = typer.Typer()


@commands.command()
def compare(
    runs: Annotated[list[str], Argument(metavar="RUN|FOLDER...", help="Runs, or folders of them such as a sweep's.")],
    data: options.Data = None,
    seq_len: options.SequenceLength = None,
    rare_in: Annotated[
        list[str] | None, Option(metavar="PATH", help="Count the recall slice's bigrams in this text, for all alike.")
    ] = None,
    csv: Annotated[str | None, Option(metavar="FILE", help="Also write the rows here.")] = None,
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw a figure: a .png, .pdf or .svg.")] = None,
    figure: Annotated[
        str | None,
        Option(
            metavar="KIND", help="Loss against tokens (the default), seconds or position. For probes: length or state."
        ),
    ] = None,
    by: Annotated[
        str | None, Option(metavar="TERM", help="Rank by this term of `eval`, not by the objective's main score.")
    ] = None,
    latex: Annotated[
        str | None, Option(metavar="FILE", help="Also write the tables of groups here, for LaTeX.")
    ] = None,
    assignments: options.Assignments = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Rank, tabulate and draw runs, with the mean and spread of those that differ only in their seed."""
    reported(ssmjax.use_device, device, on_demand=True)
    rows = reported(
        ssmjax.compare,
        runs,
        data=data or (),
        seq_len=seq_len,
        rare_in=rare_in or (),
        settings=options.gather(assignments),
        by=by,
        csv=csv,
        latex=latex,
        plot=plot,
        figure=figure,
    )
    if as_json:
        printing.print_json(rows)
    elif "task" in rows[0]:
        print_tables(tables.of_probes(rows))
    else:
        if finished := [row for row in rows if row["seeds"]]:
            print_groups(finished)
            print()
        _print_runs(rows)


def _print_runs(rows: Sequence[Row]) -> None:
    forms = {"bits_per_byte": ".4f", "loss": ".4f", "seq_len": ",", "parameters": ",", "tokens": ",", "seconds": ",.1f"}
    table: list[Sequence[str]] = [("run", "bits/byte", "loss", "window", "parameters", "tokens", "seconds", "")]
    for row in rows:
        mark = f"unfinished: {row['unfinished']}" if row["unfinished"] else ""
        table.append((row["run"], *(printing.number(row[key], form) for key, form in forms.items()), mark))
    printing.print_table(table, "<>>>>>><")


def print_groups(rows: Sequence[Row]) -> None:
    print_tables(tables.of_groups(rows))


def print_tables(found: Sequence[tables.Table]) -> None:
    for number, table in enumerate(found):
        if number:
            print()
        if table.title:
            print(f"{table.title}\n")
        printing.print_table(table.lines, table.alignments)
