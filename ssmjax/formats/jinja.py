"""Renders chat templates, in a child process whose time and memory are limited.

Jinja's sandbox keeps a template from files and from Python, but not from looping or from filling the memory. This file
is apart from the tokenizers so that the child starts without loading them.
"""

import functools
import json
import re
import resource
import signal
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_ADDED = 1_000_000  # characters that a template may put around the messages


class _Refusal(Exception):
    """The template's own, by `raise_exception`."""


def set_limits(most_bytes: int) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(ValueError):  # macOS refuses this limit, and a lower one may be in force
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))


def answer(request: str) -> dict[str, str]:
    """The request is in JSON, so that a template is handed no object but plain values."""
    return _render(**json.loads(request), room=_MOST_ADDED + 4 * len(request))


def _render(template: str, variables: dict[str, Any], now: str, seconds: float, room: int) -> dict[str, str]:
    # This counts the processor's time, so a busy machine does not matter. Its signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    moment, pieces = datetime.fromisoformat(now), []
    try:
        for piece in _compiled(template).generate(variables | {"strftime_now": lambda form: moment.strftime(form)}):
            pieces.append(piece)
            if (room := room - len(piece)) < 0:
                return {"failure": "it writes far more than the messages"}
        return {"text": "".join(pieces)}
    except _Refusal as refusal:
        return {"refusal": str(refusal)[:500]}
    except MemoryError:
        return {"failure": "it takes too much memory"}
    except Exception as error:  # a template may raise anything
        return {"failure": f"{type(error).__name__}: {error}"[:500]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@functools.lru_cache(4)
def _compiled(text: str) -> Template:
    def refuse(message: str) -> NoReturn:
        raise _Refusal(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    sandbox.globals["raise_exception"] = refuse
    # transformers' own tag marks the replies, and changes no text.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", text))
