"""Results on standard output."""

import json
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ssmjax.arrays import flatten
from ssmjax.runs.logs import finite_or_none

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_text(text: str, end: str = "\n") -> None:
    """A model's text, which must not be able to send commands to a terminal."""
    print(_CONTROL.sub("\N{REPLACEMENT CHARACTER}", text) if sys.stdout.isatty() else text, end=end, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(finite_or_none(value)))


def print_table(rows: Sequence[Sequence[str]], alignments: str) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        print("  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells).rstrip())


def number(value: float | None, form: str = ".4f") -> str:
    return "-" if value is None else format(value, form)


def _print_terms(terms: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [("term", "held out", "baselines")]
    for name, term in terms.items():
        baselines = ", ".join(f"{label} {number(value, '.3f')}" for label, value in term["baselines"].items())
        rows.append((name, number(term["value"]), baselines))
    print_table(rows, "<><")


def print_evaluation(result: Mapping[str, Any]) -> None:
    if result["tokens"]:
        print(
            f"loss {number(result['loss'])} nats, {number(result['bits_per_byte'])} bits per byte, "
            f"over {result['tokens']:,} tokens in windows of {result['seq_len']}\n"
        )
    _print_terms(result["terms"])


def print_task(result: Mapping[str, Any]) -> None:
    print(f"{result['task']}, {result['questions']:,} questions\n")
    rows = [("score", "value", "standard error")]
    for name, form in {"accuracy": ".2%", "accuracy_norm": ".2%", "perplexity": ",.2f", "chance": ".2%"}.items():
        if name in result:
            rows.append((name, number(result[name], form), number(result.get(f"{name}_stderr"), form)))
    print_table(rows, "<>>")


def _print_rates(summary: Any) -> None:
    trained = {key: sum(stage[key] for stage in summary.stages.values()) for key in ("tokens", "seconds")}
    print()
    for verb, totals in (("Trained", trained), ("Served", summary.served)):
        rate = f", {totals['tokens'] / totals['seconds']:,.1f} a second" if totals["seconds"] else ""
        print(f"{verb} {totals['tokens']:,} tokens{rate}.")


def _print_teacher_table(table: Mapping[str, Any]) -> None:
    lengths = list(table["models"][0]["needles"])
    needles = [f"needles at {int(length):,}" for length in lengths]
    rows = [("model", "loss", "KL", *needles, f"state bytes at {table['state_at']:,}", "decoded tokens/s")]
    for it in table["models"]:
        found = ("{found} of {of}".format(**it["needles"][length]) for length in lengths)
        costs = number(it["state_bytes"], ","), number(it["decoding_tokens_per_second"], ",.1f")
        rows.append((it["model"], number(it["loss"]), number(it["kl"]), *found, *costs))
    text = f"{table['tokens']:,} held-out tokens, in windows of {table['seq_len']:,}"
    print(f"\nOn {text}:" if table["tokens"] else "\nWith no held-out text to score on:")
    print_table(rows, "<" + ">" * (len(rows[0]) - 1))


def print_summary(summary: Any) -> None:
    rows = [("stage", "steps", "skipped", "seconds", "tokens/s", "MFU")]
    terms: dict[str, Any] = {}
    unvalidated = [("term", "training, last step")]
    samples: list[str] = []
    for name, stage in summary.stages.items():
        speed = stage["tokens"] / stage["seconds"]
        counts = (f"{stage['steps']:,}", f"{stage['skipped']:,}", f"{stage['seconds']:,.1f}", f"{speed:,.0f}")
        rows.append((name, *counts, f"{stage['mfu']:.0%}" if stage.get("mfu") else "unknown"))
        scores = stage["scores"]
        terms |= {f"{name}: {term}": score for term, score in scores.items() if term != "loss" or len(scores) == 1}
        if not scores:
            unvalidated += [(f"{name}: {term}", number(it)) for term, it in stage.get("last_terms", {}).items()]
        samples = stage.get("samples", samples)
    print_table(rows, "<>>>>>")
    if terms:
        print()
        _print_terms(terms)
    if unvalidated[1:]:
        print()
        print_table(unvalidated, "<>")
    if summary.served:
        _print_rates(summary)
    run = shlex.quote(str(summary.run))
    if summary.stopped_by:
        print(f"\nStopped by {summary.stopped_by} and saved. Continue with: ssmjax resume {run}")
        return
    if summary.teacher_table:
        _print_teacher_table(summary.teacher_table)
    for sample in samples:
        print_text(f"\nSample:\n{sample}")
    print(f"\nFinished in {summary.seconds:,.1f} s. The run is in {run}.")


def print_parts(description: Mapping[str, Any]) -> None:
    counts = {**description["parts"], "parameters": description["parameters"]}
    print_table([(name, f"{count:,}") for name, count in counts.items()], "<>")


def print_description(description: Mapping[str, Any]) -> None:
    print_parts(description)
    if progress := description.get("progress"):
        print(f"\nLatest checkpoint: {progress['stage']}, step {progress['step']:,}")
    settings = dict(description["settings"])
    settings["stages"] = {stage["name"]: stage for stage in settings["stages"]}
    print()
    print_table([(key, json.dumps(value, ensure_ascii=False)) for key, value in flatten(settings).items()], "<<")
