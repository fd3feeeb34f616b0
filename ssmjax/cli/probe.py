"""`probe`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.compare import print_tables
from ssmjax.cli.progress import outliving_the_terminal, reported
from ssmjax.cli.sweep import read_vary
from ssmjax.experiments import tables
from ssmjax.experiments.tables import Row
from ssmjax.runs.groups import by
from ssmjax.runs.ranking import CAVEATS
from ssmjax.settings.validation import Typed

commands = typer.Typer()


@commands.command()
def probe(
    task: Annotated[str, Argument(metavar="TASK", help="recall, parity, modular, permutations, copying or induction.")],
    mixers: Annotated[
        list[str] | None,
        Option(metavar="LIST", help="One model's mixers, such as exclusive,attention. Repeatable.  [default: each]"),
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="A setting and its values, such as model.mixer_options.head_size=8,16,32."),
    ] = None,
    match: Annotated[
        str, Option(metavar="WHAT", help="What the models share: parameters, state or none.")
    ] = "parameters",
    seeds: Annotated[int, Option(metavar="N", help="How many seeds to train each model from.")] = 1,
    seed: Annotated[int | None, Option(metavar="N", help="The first of them.  [default: 0]")] = None,
    rates: Annotated[str, Option(metavar="A,B", help="Learning rates to choose from.  [default: a search]")] = "",
    lengths: Annotated[str, Option(metavar="A,B", help="Lengths to test at, beside the trained one.")] = "",
    published: Annotated[bool, Option("--published", help="Use the papers' sizes, which need an accelerator.")] = False,
    out: Annotated[
        str | None, Option(metavar="FOLDER", help="Keep each trial's run here. The same command then resumes.")
    ] = None,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="Draw accuracy against length or, with --vary, the state's bytes.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Steps of each trial.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows in a batch.")] = None,
    seq_len: Annotated[int | None, Option(metavar="N", help="The length to train at.")] = None,
    precision: options.Precision = None,
    assignments: options.Assignments = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train mixers on a synthetic task, and test them at greater lengths."""
    flags = {"steps": steps, "batch_size": batch_size, "seq_len": seq_len, "seed": seed, "precision": precision}
    settings = options.gather(assignments, flags)
    grid: dict[str, Any] = {"mixers": mixers or (), "seeds": seeds, "rates": Typed(rates), "lengths": Typed(lengths)}
    grid |= {"vary": read_vary(vary or ()), "match": None if match == "none" else match}
    with outliving_the_terminal():
        reported(ssmjax.use_device, device)
        rows = reported(ssmjax.probe, task, **grid, published=published, settings=settings, out=out, plot=plot)
        (printing.print_json if as_json else _print_results)(rows)


def _print_results(rows: Sequence[Row]) -> None:
    lengths = sorted({row["length"] for row in rows})
    lines: list[Sequence[str]] = [("group", "seed", "rate", *(f"at {length:,}" for length in lengths))]
    for (group, seed), own in by(rows, lambda row: (row["group"], row["seed"])).items():
        cells = {row["length"]: f"{row['accuracy']:.3f}" for row in own}
        lines.append((group, str(seed), f"{own[0]['learning_rate']:g}", *(cells.get(it, "-") for it in lengths)))
    seeds = tables.Table("Each seed at its best rate", lines, "<" + ">" * (len(lines[0]) - 1))
    print_tables([seeds, *tables.of_probes(rows)])
    if any(row["verdict"] == "undecided" for row in rows):
        print(f"\n{CAVEATS['seeds']} Add --seeds 3.")
