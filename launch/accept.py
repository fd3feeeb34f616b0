"""Tests and times this clone on this machine's card, and writes one report. Start it with launch/accept.sh.

Each part is a process of its own with a time limit, so that a crash or a hang costs only that part.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from ssmjax.diagnosis.advice import remedy_for
from ssmjax.errors import UserError, unknown
from ssmjax.files import write_atomically
from ssmjax.hardware import presets, selection

ROOT = Path(__file__).resolve().parents[1]
CHILD = [sys.executable, str(ROOT / "launch/accept_parts.py")]
Record = Callable[[str, dict[str, Any]], None]  # takes a part's name and outcome
MINUTES = 10  # for our own parts
MIXERS = ("mamba2", "deltanet", "kda", "deltaproduct")
PEERS = {"fla": ("fla", "torch"), "jla": ("jla",)}  # and the modules that each needs


@dataclass(frozen=True)
class Part:
    name: str
    call: tuple[str, ...]  # a function of accept_parts.py, and its arguments
    share: float  # of the time, against the others' shares
    alone: bool = True  # on the card, because it is timed or takes the memory that training would
    optional: bool = False  # it times another library, whose failure says nothing about ours


def all_parts(short: bool) -> list[Part]:
    # The numerical tests that hold on any device. The others are about a CPU's exact bits, or pose as other devices.
    tests = {
        "scans": ("ops/test_exclusive.py", "ops/test_products.py"),
        "chunks": ("ops/test_chunked.py", "ops/test_attention.py"),
        "matrices": ("ops/test_matrix_recurrence.py",),
        "models": ("models/test_ssm.py", "models/test_dlm.py"),
        "step": ("training/test_step.py",),
    }
    if short:
        tests = {"scans": ("ops/test_exclusive.py::test_states_and_every_gradient_match_float64", tests["scans"][1])}
    speeds = {"dlm-notebook": 20, "ssm-base": 65, "gpt-tinystories": 60, "mamba2-base": 80, "deltanet-base": 80}
    peers = [name for name, modules in PEERS.items() if all(map(find_spec, modules))]
    return [
        Part("doctor", ("doctor",), 30),
        *(Part(f"tests:{name}", ("tests", *files), 80, False) for name, files in tests.items()),
        Part("notebook", ("tests", "cli/test_notebook.py::test_stage_four_reproduces_the_notebook"), 40, False),
        Part("resume", ("resume",), 50, False),
        *(Part(f"scan:{name}", ("scan", name), 15) for name in ("exclusive", "linear")),
        *(Part(f"attention:{name}", ("attention", name), 20) for name in ("kernel", "cudnn")),
        *(Part(f"matrix:{mixer}", ("matrix", mixer), 35) for mixer in MIXERS),
        Part("profile", ("profile",), 25),
        *(Part(f"speed:{recipe}", ("speed", recipe), share) for recipe, share in speeds.items()),
        *(Part(f"{it}:{mixer}", ("peer", it, mixer), 50, optional=True) for it in peers for mixer in MIXERS),
    ]


def run_all(parts: list[Part], together: bool, seconds: float, environment: dict[str, str], record: Record) -> None:
    """Neighbours that need not be alone may run `together`."""
    groups = [list(group) for _, group in groupby(parts, lambda part: (part.alone or not together) and part.name)]
    shares, deadline = [max(part.share for part in group) for group in groups], time.monotonic() + seconds
    shares = [seconds * share / sum(shares) for share in shares]
    for number, group in enumerate(groups):
        # Up to twice its share of what is left, as long as each later part keeps half of its own.
        left = deadline - time.monotonic()
        limit = min(2 * left * shares[number] / sum(shares[number:]), left - sum(shares[number + 1 :]) / 2)
        print(f"Running {', '.join(part.name for part in group)}, for at most {limit:.0f} s ...", file=sys.stderr)
        run_group(group, limit, environment, record)


def run_group(group: list[Part], limit: float, environment: dict[str, str], record: Record) -> None:
    with ExitStack() as held:
        started, running = time.monotonic(), {}
        for part in group:
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="ssmjax-accept-")))
            sharing = {} if part.alone else {presets.PREALLOCATE.name: "false"}
            with (folder / "log").open("wb") as log:
                process = subprocess.Popen(
                    [*CHILD, folder, *part.call],
                    cwd=ROOT,
                    env=environment | sharing | {"TMPDIR": str(folder)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            held.callback(end, process)
            running[part] = process, folder
        while running:
            time.sleep(0.05)
            seconds = time.monotonic() - started
            for part, (process, folder) in list(running.items()):
                if (status := process.poll()) is not None or seconds > limit:
                    end(process)
                    found = {"seconds": round(seconds, 1)} | outcome(status, folder)
                    is_excused = part.optional and found["status"] == "failed"
                    record(part.name, found | {"status": "skipped"} if is_excused else found)
                    del running[part]


def end(process: subprocess.Popen) -> None:
    """With whatever it has started. A hung driver can hold on to a killed process, so the wait is short."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def outcome(status: int | None, folder: Path) -> dict[str, Any]:
    """`status` is None for a part that ran out of time."""
    found = json.loads(path.read_bytes()) if (path := folder / "outcome.json").exists() else {}
    if status == 0 and found.get("status") in ("passed", "skipped"):
        return found
    log = (folder / "log").read_text(errors="replace").strip()
    if status is None:
        summary = "It ran out of time. Give it more with --only and --minutes."
    elif status < 0:
        summary = f"It crashed with {signal.Signals(-status).name}."
    else:
        summary = found.get("summary") or (log.splitlines() or [f"It ended with status {status}."])[-1][:300]
    return found | {"status": "failed", "summary": summary, "remedy": remedy_for(log), "log": log[-8000:]}


def kernel_times(parts: dict[str, dict[str, Any]]) -> dict[str, dict[str, float]]:
    """For each kernel that ran: the seconds of its forward and backward pass, and those of the other ways."""
    times = {}
    for name, part in parts.items():
        if part.get("kernel_seconds"):
            theirs = {it: parts.get(name.replace("matrix:", f"{it}:"), {}).get("peer_seconds") for it in PEERS}
            times[name] = {"kernel": part["kernel_seconds"], "plain": part["lax_seconds"]}
            times[name] |= {peer: seconds for peer, seconds in theirs.items() if seconds}
    return times


def print_times(times: dict[str, dict[str, float]]) -> None:
    if columns := list(dict.fromkeys(column for row in times.values() for column in row)):
        print(f"\n{'ms, forward and backward':26}", *(f"{it:>10}" for it in columns))
        for name, row in times.items():
            print(f"{name:26}", *(f"{1000 * row[it]:10.3f}" if it in row else f"{'-':>10}" for it in columns))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("launch/accept.sh", description=__doc__.partition(" Start")[0])
    parser.allow_abbrev = False  # launch/docker.sh knows --out by its whole name
    parser.add_argument("--device", help="a preset (default: SSMJAX_DEVICE, or auto)")
    parser.add_argument("--short", action="store_true", help="tiny models and few tests, for a CPU")
    parser.add_argument("--only", action="append", metavar="PART", help="a part or a kind, such as speed; repeatable")
    limit = f"the limit for the whole (default: {MINUTES}, and 1 for each part that times another library)"
    parser.add_argument("--minutes", type=float, help=limit)
    parser.add_argument("--out", type=Path, default=Path("accept-report.json"), metavar="FILE", help="the report")
    options, started = parser.parse_args(arguments), time.monotonic()

    parts = all_parts(options.short)
    names = [{part.name, part.name.partition(":")[0]} for part in parts]
    known = sorted(set().union(*names))
    if absent := [name for name in options.only or () if name not in known]:
        raise unknown("part", absent[0], known)
    parts = [part for part, own in zip(parts, names, strict=True) if own.intersection(options.only or own)]
    minutes = MINUTES + sum(part.optional for part in parts) if options.minutes is None else options.minutes
    if not 0 < minutes < 1e6:
        raise UserError(f"--minutes {minutes} leaves no time. Give a positive number.")
    device = options.device or os.environ.get("SSMJAX_DEVICE") or "auto"
    if device == "auto":
        device, warning = presets.detect(os.environ)
        if warning:  # a report from the CPU would pass for the card's
            raise UserError(warning.replace(", so the CPU is used", ""))
    selection.check_present(device, selection.variables_for(device, os.environ))
    if device == "cpu" and not (options.short or options.only):
        raise UserError("This would run on the CPU, which the full-size models need hours on. Add --short.")

    report: dict[str, Any] = {"passed": False, "preset": device, "short": options.short, "seconds": 0}
    report["parts"] = {part.name: {"status": "not run"} for part in parts}

    def save() -> None:
        report["passed"] = all(it["status"] in ("passed", "skipped") for it in report["parts"].values())
        report["kernel_times"] = kernel_times(report["parts"])
        report["seconds"] = round(time.monotonic() - started, 1)
        write_atomically(options.out, json.dumps(report, indent=2).encode())

    def record(name: str, found: dict[str, Any]) -> None:
        report["parts"][name] = found
        words = filter(None, (found["summary"], found.get("remedy")))
        print(f"{found['status']:8}{name:22}{found['seconds']:4.0f} s ", *words, flush=True)
        save()  # after each part, in case the next one takes the machine down

    try:
        save()
    except OSError as error:
        raise UserError(f"Cannot write {options.out}: {error.strerror}. Choose another --out.") from error
    with tempfile.TemporaryDirectory(prefix="ssmjax-accept-") as cache:  # so that no earlier trial's verdict counts
        given = {"SSMJAX_DEVICE": device, "SSMJAX_CACHE": cache, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        given |= {"ACCEPT_SHORT": "1" if options.short else "", "JAX_TRACEBACK_FILTERING": "off"}
        together = presets.PRESETS[device].platform in ("cuda", "rocm")  # a TPU admits one process at a time
        run_all(parts, together, 60 * minutes, os.environ | given, record)
    print_times(report["kernel_times"])
    verdict = "passed" if report["passed"] else "FAILED"
    print(f"The preset {device} {verdict} in {report['seconds']:.0f} s. The report is {options.out}.")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # an orderly exit, which ends the parts too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
