"""A chat template: the Jinja text that spells out a conversation for one model. It may be a stranger's."""

import atexit
import json
import queue
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ssmjax.errors import RunError, UserError
from ssmjax.hardware.workers import Ended, Worker

_MOST_BYTES = 2**29
_SECONDS, _SECONDS_A_MESSAGE = 2, 0.001  # of the processor's time. Published templates take a few milliseconds

# Each thread takes a process for itself, so one slow conversation holds up no other.
_idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()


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
    from ssmjax.formats import jinja  # only models that chat need Jinja

    worker = _take_process()
    try:
        worker.call(jinja.set_limits, _MOST_BYTES)
        return worker.call(jinja.answer, json.dumps(request, default=str))
    except Ended as ended:
        if ended.signal == "SIGPROF":
            return {"failure": f"it ran for over {request['seconds']:.0f} s"}
        cause = "The process that renders the chat template ended early. If memory ran out, free some."
        raise RunError(cause) from ended
    finally:
        if worker.is_spent:  # after a Ctrl-C too, or the next request would get this one's answer
            worker.close(0)
        else:
            _idle.put(worker)


def _take_process() -> Worker:
    with suppress(queue.Empty):
        while (worker := _idle.get_nowait()).is_spent:
            worker.close(0)
        return worker
    return Worker(keeps_log=True, own_session=True)


@atexit.register
def _end_idle() -> None:
    while not _idle.empty():
        _idle.get().close(0)
