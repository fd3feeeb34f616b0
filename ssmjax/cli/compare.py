"""`compare`, and the tables of groups that `sweep` and `probe` print too."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import reported
from ssmjax.experiments.tables import Row, rank
from ssmjax.runs.groups import by

commands = typer.Typer()


@commands.command()
def compare(
    runs: Annotated[list[str], Argument(metavar="RUN|FOLDER...", help="Runs, or folders of them such as a sweep's.")],
    data: options.Data = None,
    seq_len: options.SequenceLength = None,
    csv: Annotated[str | None, Option(metavar="FILE", help="Also write the rows here.")] = None,
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw a figure: a .png, .pdf or .svg.")] = None,
    figure: Annotated[
        str | None,
        Option(metavar="KIND", help="Loss against tokens (the default), seconds or position. For probes: length."),
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Tabulate and draw runs, with the mean and spread of those that differ only in their seed."""
    reported(ssmjax.use_device, device, on_demand=True)
    rows = reported(ssmjax.compare, runs, data=data or (), seq_len=seq_len, csv=csv, plot=plot, figure=figure)
    (printing.print_json if as_json else _print_probes if "task" in rows[0] else _print_runs)(rows)


def _print_runs(rows: Sequence[Row]) -> None:
    forms = {"bits_per_byte": ".4f", "loss": ".4f", "seq_len": ",", "parameters": ",", "tokens": ",", "seconds": ",.1f"}
    table: list[Sequence[str]] = [("run", "bits/byte", "loss", "window", "parameters", "tokens", "seconds", "")]
    for row in rows:
        mark = f"unfinished: {row['unfinished']}" if row["unfinished"] else ""
        table.append((row["run"], *(printing.number(row[key], form) for key, form in forms.items()), mark))
    printing.print_table(table, "<>>>>>><")
    if any(row["seeds"] > 1 for row in rows):
        print()
        print_groups(rows)


def print_groups(rows: Sequence[Row]) -> None:
    forms = {"bits_per_byte": ".4f", "loss": ".4f", "parameters": ",.0f", "seconds": ",.1f"}
    table: list[Sequence[str]] = [("group", "seeds", "bits/byte", "loss", "parameters", "seconds")]
    for members in sorted(by(rows, lambda row: row["group"]).values(), key=lambda members: rank(members[0]["mean"])):
        first = members[0]
        seeds = str(first["seeds"]) if first["seeds"] == len(members) else f"{first['seeds']} of {len(members)}"
        table.append((first["group"], seeds, *(_statistic(first, key, form) for key, form in forms.items())))
    printing.print_table(table, "<>>>>>")


def _print_probes(rows: Sequence[Row]) -> None:
    for number, (task, of_task) in enumerate(by(rows, lambda row: row["task"]).items()):
        lines = []
        for name, members in by(of_task, lambda row: row["group"]).items():
            labels = (name, str(members[0]["seeds"]), f"{members[0]['trained_length']:,}")
            lines.append((labels, members))
        print("\n" * bool(number) + f"Accuracy on {task} by length\n")
        print_accuracies(("group", "seeds", "trained at"), lines)


def print_accuracies(headings: Sequence[str], lines: Sequence[tuple[Sequence[str], list[Row]]]) -> None:
    """Each line has its labels, and then the mean of its rows at each length."""
    lengths = sorted({row["length"] for _, rows in lines for row in rows})
    table = [(*headings, *(f"at {length:,}" for length in lengths), "chance")]
    for labels, rows in lines:
        cells = {length: _accuracy(same) for length, same in by(rows, lambda row: row["length"]).items()}
        table.append((*labels, *(cells.get(length, "-") for length in lengths), f"{rows[0]['chance']:.3f}"))
    printing.print_table(table, "<" + ">" * (len(table[0]) - 1))


def _accuracy(rows: Sequence[Row]) -> str:
    if "spread" in rows[0]:
        return _statistic(rows[0], "accuracy", ".3f")
    return f"{statistics.fmean(row['accuracy'] for row in rows):.3f}"


def _statistic(row: Mapping[str, Any], key: str, form: str) -> str:
    mean, spread = printing.number(row["mean"][key], form), row["spread"][key]
    return mean if spread is None or key == "parameters" else f"{mean} ± {spread:{form}}"
