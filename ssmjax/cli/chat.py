"""A conversation in the terminal."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ssmjax.cli import printing
from ssmjax.data.chat import prompt_ids, read_messages
from ssmjax.errors import UserError
from ssmjax.formats.conversations import offered_tools
from ssmjax.inference.sampling import REPLY_TOKENS, sampling_for

Messages = list[dict[str, str]]


def read_tools(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). Give --tools a list of tools in OpenAI's form.") from error


def converse(trained: Any, opening: Messages, prompt: str | None, sampling: dict[str, Any], tools: Any) -> None:
    """Reply to `prompt`, or else to each line of standard input."""
    # Mistakes show now, before anything is typed.
    trained.chat([*opening, {"role": "user", "content": ""}], tools=tools, **sampling | {"max_tokens": 0})
    history: Messages = []
    is_typed = prompt is None and sys.stdin.isatty()  # then a mistake or Ctrl+C ends only that turn
    for line in _lines(is_typed) if prompt is None else [prompt]:
        if prompt is None and line.strip() == "/new":
            history = []
            continue
        asked, said = [*history, {"role": "user", "content": line}], ""
        try:
            pieces = _fitting(trained, opening, asked, sampling, tools)
        except UserError as error:
            if not is_typed:
                raise
            print("error:", error, file=sys.stderr)
            continue
        try:
            for piece in pieces:
                printing.print_text(piece, end="")
                said += piece
        except KeyboardInterrupt:
            if not is_typed:
                raise
        printing.print_text("")
        history = [*asked, {"role": "assistant", "content": said}]


def _fitting(trained: Any, opening: Messages, asked: Messages, sampling: dict[str, Any], tools: Any) -> Iterator[str]:
    """The reply, after taking as many of the oldest exchanges out of `asked` as leaves room for it."""
    before, limit = len(asked), trained.model.context_limit()
    reply_tokens = sampling_for(trained.tokenizer, sampling, max_tokens=REPLY_TOKENS).max_tokens
    room = limit and limit - min(reply_tokens, limit // 4)
    offered = offered_tools({"tools": tools})
    while room and len(asked) > 1:
        if len(prompt_ids(trained.tokenizer, read_messages(opening + asked), tools=offered)) <= room:
            break
        del asked[:2]
    pieces = trained.stream_chat(opening + asked, tools=tools, **sampling)
    if len(asked) < before:
        print(f"The context is full, so the model forgets {before - len(asked)} messages.", file=sys.stderr)
    return pieces


def _lines(is_typed: bool) -> Iterator[str]:
    if not is_typed:
        yield from (line.rstrip("\r\n") for line in sys.stdin if line.strip())
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and a history)
    print("Type a message. /new starts again, Ctrl+C cuts a reply short, and Ctrl+D ends.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if (line := input("> ")).strip():
                yield line
    print()
