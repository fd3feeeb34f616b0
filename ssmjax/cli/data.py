"""`prepare` and `cache`."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from typer import Option

import ssmjax
from ssmjax.cli import options, printing
from ssmjax.cli.progress import reported

commands = typer.Typer()

_MOST_NAMES = 6
_EXCERPT_CHARACTERS = 400


@commands.command()
def prepare(
    data: options.Data = None,
    val_data: options.ValidationData = None,
    tokenizer: options.Tokenizer = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Write a token store here, not in the cache.")] = None,
    assignments: options.Assignments = None,
) -> None:
    """Turn data into tokens ahead of training, and show what was read."""
    settings = options.gather(assignments, {"data.tokenizer": tokenizer})
    store = reported(ssmjax.prepare, data or (), val_data=val_data or (), out=out, settings=settings)
    print(f"{store['train']:,} training and {store['validation']:,} held-out tokens in {store['path']}")
    for source in store["sources"]:
        print()
        printing.print_table([row for row in _what_was_read(source) if row[1]], "<<")
        if source["chat_example"]:
            print(
                "\nThat is the text for pretraining. `train chat` reads a record like this, and learns what is in ⟦ ⟧:"
            )
        for passage in source["chat_example"]:
            print("\n" + "".join(f"⟦{_excerpt(text)}⟧" if learned else _excerpt(text) for text, learned in passage))


@commands.command()
def cache(
    prune: Annotated[bool, Option("--prune", help="Delete what can be rebuilt.")] = False,
    older_than: Annotated[
        str | None, Option(metavar="TIME", help="With --prune: only what has lain unused this long, such as 30d.")
    ] = None,
) -> None:
    """Show the cache of tokens and compiled programs, or prune it."""
    found = ssmjax.cache(prune=prune, older_than=older_than)
    if prune:
        print(f"Freed {decimal(found['freed'])}.")
    print(f"{found['path']} holds {decimal(sum(found['bytes'].values()))}.\n")
    printing.print_table([(kind, decimal(size)) for kind, size in found["bytes"].items()], "<>")
    rows = [("tokens of", "size", "last used")]
    for it in found["stores"]:
        day = time.strftime("%Y-%m-%d", time.localtime(it["last_used"]))
        rows.append((_shown(it["sources"] or it["path"].name), decimal(it["bytes"]), day))
    if rows[1:]:
        print()
        printing.print_table(rows, "<><")


def _what_was_read(source: Mapping[str, Any]) -> list[tuple[str, str]]:
    held_out = "a held-out part of that" if source["validation"] and source["train_files"] else ""
    known = {name: "" if source[name] is None else f"{source[name]:,}" for name in ("documents", "unknown_tokens")}
    return [
        ("source", source["name"] and f"{source['name']}, for {source['share']:.0%} of the rows, in {source['path']}"),
        ("trains on", _list([_name(it) for it in source["train_files"]])),
        ("validates on", _list([_name(it) for it in source["validation_files"]]) or held_out),
        ("left out", _list([f"{_name(path)} ({reason})" for path, reason in source["left_out"].items()])),
        ("documents", known["documents"]),
        ("tokens", f"{source['train'] + source['validation']:,} ({_shown(source['tokenizer'])})"),
        ("bytes a token", f"{source['bytes_per_token']:.2f}" if source["bytes_per_token"] else ""),
        ("unknown tokens", known["unknown_tokens"]),
        ("starts with", repr(source["start"])),
    ]


def _excerpt(text: str) -> str:
    """Both ends, since a template's markers are there."""
    half = _EXCERPT_CHARACTERS // 2
    text = text if len(text) <= _EXCERPT_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
    return "".join(it if it.isprintable() or it == "\n" else repr(it)[1:-1] for it in text)


def _list(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f", and {more:,} more" if more > 0 else "")


def _name(path: Path) -> str:
    return _shown(str(path).removeprefix(os.getcwd() + os.sep))


def _shown(text: str) -> str:
    """A file's name must not be able to send commands to a terminal."""
    return text if text.isprintable() else repr(text)
