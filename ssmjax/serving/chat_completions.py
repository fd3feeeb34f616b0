"""How `/v1/chat/completions` differs from `/v1/completions`: its request, and the layout of its reply."""

import functools
import itertools
from contextlib import suppress
from typing import Any

from ssmjax.data.chat import prompt_ids, read_messages
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.inference.decoding import MOST_ALTERNATIVES
from ssmjax.serving.completion_request import MOST_CHARACTERS, MOST_TOKENS, CompletionRequest, check_length

# Each would change the reply, unless it is empty or has this value.
_OFF: dict[str, Any] = {"modalities": ["text"]}
_OFF |= dict.fromkeys(("audio", "web_search_options", "echo", "prompt"))
_OFF |= dict.fromkeys(("chat_template", "chat_template_kwargs", "continue_final_message"))
_TOOL_FIELDS = {"tools": "tool_choice", "functions": "function_call"}  # what is offered, and what may demand a call


def parse_chat(body: dict[str, Any], tokenizer: Tokenizer, context: int | None) -> CompletionRequest:
    """As the completion of the conversation's ids, and so under the same limits."""
    refused = [name for name, off in _OFF.items() if body.get(name) and body[name] not in (off, "auto")]
    if refused := refused + ["add_generation_prompt"] * (body.get("add_generation_prompt") is False):
        raise UserError(f"This server's chat does not support {', '.join(refused)}. Leave that out.")
    _check_tools(body, tokenizer)
    if not isinstance(body.get("messages"), list):
        raise UserError('A chat needs messages, such as [{"role": "user", "content": "Hello"}].')
    check_length(MOST_TOKENS, len(body["messages"]), "messages in a conversation")
    messages = read_messages(body["messages"])
    check_length(MOST_CHARACTERS, sum(len(it.content) for it in messages), "characters in a conversation")
    rest = {name: it for name, it in body.items() if name not in (*_OFF, "messages", "top_logprobs")}
    rest["logprobs"] = _alternatives(body)
    rest["prompt"] = prompt_ids(tokenizer, messages, context).tolist()
    return CompletionRequest.parse(rest, tokenizer, context, is_chat=True)


def _check_tools(body: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Some clients attach tools to every turn. Where the template would not show them, they change nothing."""
    for offer, choice in _TOOL_FIELDS.items():
        if body.get(choice) and body[choice] not in ("none", "auto"):
            raise UserError(f'{choice} demands a call, and this server makes none. Leave it out, or send "auto".')
        if body.get(offer) and tokenizer.chat_template and _reads_tools(tokenizer.chat_template.text):
            raise UserError(
                f"This server's chat does not support {offer} for a model whose template uses them. Leave that out."
            )


@functools.lru_cache(maxsize=1)
def _reads_tools(template: str) -> bool:
    """Whether it names the variable, and not just the word. Splitting it into tokens runs none of it."""
    import jinja2

    with suppress(jinja2.TemplateSyntaxError):  # rendering reports that
        tokens = ((kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace")
        return any(it == ("name", "tools") and before != ("operator", ".") for before, it in itertools.pairwise(tokens))
    return False


def _alternatives(body: dict[str, Any]) -> int | None:
    """A chat's two fields, as a completion's `logprobs`."""
    wanted, count = body.get("logprobs"), body.get("top_logprobs")
    if wanted and wanted is not True:
        raise UserError("In a chat, logprobs is true or false. Give the number of alternatives as top_logprobs.")
    if count is not None and not (type(count) is int and 0 <= count <= MOST_ALTERNATIVES):
        raise UserError(f"top_logprobs must be a whole number from 0 to {MOST_ALTERNATIVES}. Change it.")
    if count and not wanted:
        raise UserError("top_logprobs needs logprobs. Set that to true, or leave top_logprobs out.")
    return (count or 0) if wanted else None


def as_chat(choice: dict[str, Any], key: str, with_role: bool = True) -> dict[str, Any]:
    """A completion's choice, with its text as a "message" or, in a stream, as a "delta"."""
    message = ({"role": "assistant"} if with_role else {}) | {"content": choice["text"]}
    return {name: it for name, it in choice.items() if name != "text"} | {key: message}
