"""`sweep`."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.compare import print_groups
from ssmjax.cli.progress import outliving_the_terminal, reported
from ssmjax.cli.training import FIRST_STEADY_STEP, exit_status
from ssmjax.errors import UserError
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
    match: Annotated[
        str | None,
        Option(
            metavar="WHAT[:SIZE]",
            help="Adjust one size until the models agree in parameters, state or seconds.",
        ),
    ] = None,
    tune: Annotated[
        str | None, Option(metavar="KEY", help="Search each group's best value of this setting, on the first seed.")
    ] = None,
    by: Annotated[str | None, Option(metavar="TERM", help="Tune and rank by this term, not the main score.")] = None,
    parallel: Annotated[
        int, Option(metavar="N", help="Trials at once, each with a device or a part of the cores to itself.")
    ] = 1,
    share: Annotated[str, Option(metavar="I/N", help="Run only the Ith of N shares of the trials.")] = "1/1",
    data: options.Data = None,
    val_data: options.ValidationData = None,
    test_data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Text for the table, on which no choice is made. Repeatable.")
    ] = None,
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
    assignments: options.Assignments = None,
    set_for: Annotated[
        list[str] | None,
        Option(metavar="VALUE:KEY=X", help="A setting for the trials with one varied value: mamba2:model.depth=4."),
    ] = None,
    stop_after: options.StopAfter = None,
    profile: options.Profile = False,
    device: options.Device = None,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> int:
    """Train a recipe for every combination of some settings. The same command, run again, resumes."""
    flags: dict[str, Any] = {
        "steps": steps,
        "batch_size": batch_size,
        "seq_len": seq_len,
        "seed": seed,
        "precision": precision,
    }
    flags |= {"objective.teacher": teacher, "swap": swap}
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
            match=match,
            tune=tune,
            by=by,
            data=data or (),
            val_data=val_data or (),
            test_data=test_data or (),
            stages=stage or (),
            init_from=init_from,
            settings=settings,
            settings_for=read_set_for(set_for or ()),
            stop_after=stop_after,
            parallel=parallel,
            share=share,
        )
        printing.print_json(result) if as_json else _print_sweep(result, out)
    return exit_status(result["stopped_by"]) or int(bool(_failed(result)))


def read_set_for(assignments: Sequence[str]) -> dict[str, dict[str, Typed]]:
    found: dict[str, dict[str, Typed]] = {}
    for assignment in assignments:
        target, equals, value = assignment.partition("=")
        name, _, key = target.rpartition(":")
        if not (name and equals):
            raise UserError(f"--set-for {assignment} is incomplete. Write it like mamba2:model.depth=4.")
        found.setdefault(_unwrap(name.strip()), {})[key.strip()] = Typed(value)
    return found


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


def _failed(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A search expects some of its trials to diverge, so those are no failures."""
    return [row for row in [*result.get("search", ()), *result["trials"]] if row["state"] == "failed"]


def _print_sweep(result: Mapping[str, Any], out: str) -> None:
    trials = result["trials"]
    print_groups(trials)
    if complaint := (result.get("match") or {}).get("complaint"):
        printing.print_text(complaint)
    if failed := _failed(result):
        print()
        for row in failed:
            printing.print_text(f"Failed: {row['run']}: {row['error']}")
    done = f"{sum(row['state'] == 'finished' for row in trials):,} of {len(trials):,} trials have finished"
    if result["stopped_by"]:
        print(f"\nStopped by {result['stopped_by']} and saved. {done}, and the same command goes on from here.")
    elif result.get("files"):
        printing.print_text(f"\n{done}. Tables and figures: {', '.join(result['files'])}")
    else:
        print(f"\n{done}. For a figure: ssmjax compare {shlex.quote(out)} --plot loss.png")
