"""`probe`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.compare import print_accuracies
from ssmjax.cli.progress import outliving_the_terminal, reported
from ssmjax.experiments.tables import Row
from ssmjax.runs.groups import by
from ssmjax.settings.validation import Typed

commands = typer.Typer()


@commands.command()
def probe(
    task: Annotated[str, Argument(metavar="TASK", help="recall, parity, modular, permutations, copying or induction.")],
    mixers: Annotated[
        list[str] | None,
        Option(metavar="LIST", help="One model's mixers, such as exclusive,attention. Repeatable.  [default: each]"),
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="How many seeds to train each model from.")] = 1,
    seed: Annotated[int | None, Option(metavar="N", help="The first of them.  [default: 0]")] = None,
    rates: Annotated[str, Option(metavar="A,B", help="Learning rates. Each seed is shown at its best.")] = "",
    lengths: Annotated[str, Option(metavar="A,B", help="Lengths to test at, beside the trained one.")] = "",
    published: Annotated[bool, Option("--published", help="Use the papers' sizes, which need an accelerator.")] = False,
    out: Annotated[
        str | None, Option(metavar="FOLDER", help="Keep each trial's run here. The same command then resumes.")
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
    with outliving_the_terminal():
        reported(ssmjax.use_device, device)
        rows = reported(ssmjax.probe, task, **grid, published=published, settings=settings, out=out)
        (printing.print_json if as_json else _print_seeds)(rows)


def _print_seeds(rows: Sequence[Row]) -> None:
    lines = []
    for mixers, of_model in by(rows, lambda row: row["mixers"]).items():
        seeds = by(of_model, lambda row: row["seed"])
        lines += [((mixers, str(seed), f"{own[0]['learning_rate']:g}"), own) for seed, own in seeds.items()]
        if len(seeds) > 1:
            lines.append(((mixers, "mean", ""), of_model))
    print(f"Accuracy on {rows[0]['task']} by length, after training at {rows[0]['trained_length']:,}\n")
    print_accuracies(("mixers", "seed", "rate"), lines)
