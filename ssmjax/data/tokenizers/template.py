"""A chat template: the Jinja text that spells out a conversation for one model. It may be a stranger's."""

import atexit
import json
import queue
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from ssmjax.errors import RunError, UserError
from ssmjax.hardware.children import python_command

_MOST_BYTES = 2**29
_SECONDS, _SECONDS_A_MESSAGE = 2, 0.001  # of the processor's time. Published templates take a few milliseconds

# Each thread takes a process for itself, so one slow conversation holds up no other.
_idle: queue.SimpleQueue[subprocess.Popen] = queue.SimpleQueue()


class Unfit(UserError):
    """A conversation that the template itself refuses, as when two turns of the user follow each other."""


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    tokens: dict[str, str] = field(default_factory=dict)  # the spellings that it may use, such as eos_token

    def render(
        self,
        messages: Sequence[dict[str, Any]],
        asks_for_reply: bool,
        now: datetime,
        tools: Sequence[dict[str, Any]] | None = None,
    ) -> str:
        """With the variables that transformers gives a template."""
        variables = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": asks_for_reply}
        answer = _ask(
            template=self.text,
            variables=self.tokens | variables,
            now=now.isoformat(),
            seconds=_SECONDS + _SECONDS_A_MESSAGE * len(messages),
        )
        if "refusal" in answer:
            raise Unfit(
                f"This model's chat template refuses the conversation: {answer['refusal']}. Change the messages."
            )
        if "failure" in answer:
            raise UserError(
                f"This model's chat template failed ({answer['failure']}). "
                "Correct chat_template.jinja in a copy of the model's folder, and import that."
            )
        return answer["text"]


def _ask(**request: Any) -> dict[str, str]:
    process: Any = _take_process()
    line = b""
    try:
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
    finally:
        if not line.endswith(b"\n"):  # after a Ctrl-C too, or the next request would get this one's answer
            _end(process)
    if line.endswith(b"\n"):
        _idle.put(process)
        return json.loads(line)
    if process.returncode == -signal.SIGPROF:
        return {"failure": f"it ran for over {request['seconds']:.0f} s"}
    raise RunError("The process that renders the chat template ended early. If memory ran out, free some.")


def _take_process() -> subprocess.Popen:
    with suppress(queue.Empty):
        while (process := _idle.get_nowait()).poll() is not None:
            _end(process)
        return process
    # By its path, since importing this package would load all of `tokenizers`.
    script = str(Path(__file__).with_name("template_process.py"))
    command = python_command(f"import runpy; runpy.run_path({script!r}, run_name='__main__')", str(_MOST_BYTES))
    # In a session of its own, so that a Ctrl-C is this process's to answer. It ends when its input closes.
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, **pipes, start_new_session=True)


def _end(process: subprocess.Popen) -> None:
    process.kill()
    process.communicate()


@atexit.register
def _end_idle() -> None:
    while not _idle.empty():
        _end(_idle.get())
