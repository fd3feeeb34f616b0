"""`sweep`, `probe` and `compare`."""

import json
import re
import shlex
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import outliving_the_terminal, reported
from ssmjax.cli.training import FIRST_STEADY_STEP, exit_status
from ssmjax.errors import UserError
from ssmjax.experiments.tables import Row, rank
from ssmjax.runs.groups import by
from ssmjax.settings.validation import Typed

commands = typer.Typer()


@commands.command()
def sweep(
    recipe: options.Recipe,
    out: Annotated[str, Option(metavar="FOLDER", help="Gets a run folder for each trial.")],
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B",
            help="A setting and its values. One that holds commas goes in brackets: 'KEY=A,[B,C]'. Repeatable.",
        ),
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="Seeds for each combination, counted up from --seed.")] = 1,
    parallel: Annotated[
        int, Option(metavar="N", help="Trials at once, each with a device or a part of the cores to itself.")
    ] = 1,
    share: Annotated[str, Option(metavar="I/N", help="Run only the Ith of N shares of the trials.")] = "1/1",
    data: options.Data = None,
    val_data: options.ValidationData = None,
    stage: options.Stages = None,
    init_from: options.InitFrom = None,
    steps: options.Steps = None,
    budget: options.Budget = None,
    batch_size: options.BatchSize = None,
    seq_len: options.SequenceLength = None,
    seed: options.Seed = None,
    tokenizer: options.Tokenizer = None,
    precision: options.Precision = None,
    assignments: options.Assignments = None,
    stop_after: options.StopAfter = None,
    profile: options.Profile = False,
    device: options.Device = None,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> int:
    """Train a recipe for every combination of some settings. The same command, run again, resumes."""
    flags = {"steps": steps, "batch_size": batch_size, "seq_len": seq_len, "seed": seed, "precision": precision}
    watching = {"profile.at_step": FIRST_STEADY_STEP if profile else None}
    settings = options.gather(
        assignments, flags | watching | {"data.tokenizer": tokenizer, "budget": budget, "memory": memory}
    )
    with outliving_the_terminal():
        reported(ssmjax.use_device, device)
        result = reported(
            ssmjax.sweep,
            recipe,
            out=out,
            vary=read_vary(vary or ()),
            seeds=seeds,
            data=data or (),
            val_data=val_data or (),
            stages=stage or (),
            init_from=init_from,
            settings=settings,
            stop_after=stop_after,
            parallel=parallel,
            share=share,
        )
        printing.print_json(result) if as_json else _print_sweep(result, out)
    return exit_status(result["stopped_by"]) or int(any(row["error"] for row in result["trials"]))


def read_vary(assignments: Sequence[str]) -> dict[str, list[Typed]]:
    found = {}
    for assignment in assignments:
        key, _, text = (it.strip() for it in assignment.partition("="))
        values, depth = [""], 0
        for piece in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
            depth += (piece == "[") - (piece == "]")
            if piece == "," and not depth:
                values.append("")
            else:
                values[-1] += piece
        if depth or not all(map(str.strip, values)):
            cause = "a bracket without its partner" if depth else "an empty value"
            raise UserError(f"--vary {assignment} has {cause}. Write it as KEY=A,B, or 'KEY=A,[B,C]' for a list.")
        if key in found:
            raise UserError(f"--vary names {key} twice. Give its values together, with any list in brackets: A,[B,C].")
        found[key] = [Typed(_unwrap(value.strip())) for value in values]
    return found


def _unwrap(value: str) -> str:
    """A JSON list keeps its brackets, as in `--set`."""
    with suppress(ValueError, RecursionError):
        json.loads(value)
        return value
    return value[1:-1] if value.startswith("[") and value.endswith("]") else value


def _print_sweep(result: Mapping[str, Any], out: str) -> None:
    trials = result["trials"]
    _print_groups(trials)
    if failed := [row for row in trials if row["error"]]:
        print()
        for row in failed:
            printing.print_text(f"Failed: {row['run']}: {row['error']}")
    done = f"{sum(row['state'] == 'finished' for row in trials):,} of {len(trials):,} trials have finished"
    if result["stopped_by"]:
        print(f"\nStopped by {result['stopped_by']} and saved. {done}, and the same command goes on from here.")
    else:
        print(f"\n{done}. For a figure: ssmjax compare {shlex.quote(out)} --plot loss.png")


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
        _print_groups(rows)


def _print_groups(rows: Sequence[Row]) -> None:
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
        _print_accuracies(("group", "seeds", "trained at"), lines)


def _print_seeds(rows: Sequence[Row]) -> None:
    lines = []
    for mixers, of_model in by(rows, lambda row: row["mixers"]).items():
        seeds = by(of_model, lambda row: row["seed"])
        lines += [((mixers, str(seed), f"{own[0]['learning_rate']:g}"), own) for seed, own in seeds.items()]
        if len(seeds) > 1:
            lines.append(((mixers, "mean", ""), of_model))
    print(f"Accuracy on {rows[0]['task']} by length, after training at {rows[0]['trained_length']:,}\n")
    _print_accuracies(("mixers", "seed", "rate"), lines)


def _print_accuracies(headings: Sequence[str], lines: Sequence[tuple[Sequence[str], list[Row]]]) -> None:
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
