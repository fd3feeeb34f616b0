"""`doctor` and `env`."""

import json
import os
import shlex
from typing import Annotated

import typer
from typer import Option

import ssmjax
from ssmjax.arrays import flatten
from ssmjax.cli import options, printing
from ssmjax.cli.progress import reported, terminal_reporter
from ssmjax.hardware import presets, selection

commands = typer.Typer()


@commands.command()
def doctor(
    device: options.Device = None,
    bench: Annotated[bool, Option("--bench", help="Also time the scans and real training steps.")] = False,
    as_json: options.Json = False,
) -> int:
    """Check that JAX computes correctly on this machine's device."""
    report = reported(ssmjax.doctor, device, bench=bench)
    if as_json:
        printing.print_json(report)
    else:
        apart = ("kernels", "warnings", "problems")
        facts = flatten({key: value for key, value in report.items() if key not in apart})
        rows = [(key, _show(value)) for key, value in facts.items()]
        for name, it in report.get("kernels", {}).items():
            rows += [(f"kernels.{name}", it["reason"]), *(("", line) for line in it.get("trials", ()))]
        printing.print_table(rows, "<<")
        advice = [
            f"{kind}: {it['cause']} {it['remedy']}" for kind in ("warning", "problem") for it in report[f"{kind}s"]
        ]
        print("", *advice, *([] if report["problems"] else ["No problems found."]), sep="\n")
    return 1 if report["problems"] else 0


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return "not measured" if value is None else value if isinstance(value, str) else json.dumps(value)


@commands.command()
def env(device: options.Device = None) -> None:
    """Print a preset as shell exports, with the reason for each."""
    with terminal_reporter() as reporter:
        name = selection.resolve_device(device, reporter)
    choices = presets.choices_of(name)
    for variable, value in selection.variables_for(name, os.environ).items():
        for choice in choices:
            if variable == ("XLA_FLAGS" if choice.name.startswith("--") else choice.name):
                print(f"# {choice.name}: {choice.reason}")
        print(f"export {variable}={shlex.quote(value)}")
