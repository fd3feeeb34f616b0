"""How `/v1/chat/completions` differs from `/v1/completions`: its request, and the layout of its reply."""

import json
from dataclasses import replace
from datetime import datetime
from typing import Any

from ssmjax.data.chat import prompt_ids, read_messages
from ssmjax.data.chat_format import chat_format
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.formats.conversations import Message
from ssmjax.inference.decoding import MOST_ALTERNATIVES
from ssmjax.serving.completion_request import MOST_CHARACTERS, MOST_TOKENS, CompletionRequest, check_length
from ssmjax.serving.tool_calls import CallReader, ToolUse, tool_use

# Each would change the reply, unless it is empty or has this value.
_OFF: dict[str, Any] = {"modalities": ["text"]}
_OFF |= dict.fromkeys(("audio", "web_search_options", "echo", "prompt", "chat_template", "chat_template_kwargs"))


def parse_chat(body: dict[str, Any], tokenizer: Tokenizer, context: int | None) -> CompletionRequest:
    """As the completion of the conversation's ids, and so under the same limits."""
    if refused := [name for name, off in _OFF.items() if body.get(name) and body[name] not in (off, "auto")]:
        raise UserError(f"This server's chat does not support {', '.join(refused)}. Leave that out.")
    use = tool_use(body, chat_format(tokenizer))
    messages = _messages(body, use)
    rest = {name: it for name, it in body.items() if name not in (*_OFF, "messages", "top_logprobs")}
    rest["logprobs"] = _alternatives(body)
    rest["prompt"] = _prompt(tokenizer, messages, use, context)
    continues = messages[-1].role == "assistant" or bool(use and use.forced_start)
    request = CompletionRequest.parse(rest, tokenizer, context, is_chat=True, continues=continues)
    if not use:
        return request
    prompt = tokenizer.decode(rest["prompt"])
    return replace(request, call_readers=[CallReader(use, prompt) for _ in request.rows])


def _messages(body: dict[str, Any], use: ToolUse | None) -> list[Message]:
    if not isinstance(body.get("messages"), list):
        raise UserError('A chat needs messages, such as [{"role": "user", "content": "Hello"}].')
    check_length(MOST_TOKENS, len(body["messages"]), "messages in a conversation")
    messages = read_messages(body["messages"])
    written = json.dumps([messages, use.tools if use else []], ensure_ascii=False)
    check_length(MOST_CHARACTERS, len(written), "characters in a conversation")
    continues = messages[-1].role == "assistant"
    for name, implied in (("continue_final_message", continues), ("add_generation_prompt", not continues)):
        if body.get(name) not in (None, implied):
            raise UserError(
                f"This server continues the last message if it is the assistant's, and otherwise replies. {name} asks "
                "for the opposite. Leave it out."
            )
    return messages


def _prompt(tokenizer: Tokenizer, messages: list[Message], use: ToolUse | None, context: int | None) -> list[int]:
    if not (use and use.forced_start):
        return prompt_ids(tokenizer, messages, context, tools=use.tools if use else None).tolist()
    if messages[-1].role == "assistant":
        raise UserError("tool_choice demands a call, so the assistant's last message cannot go on. Leave one out.")
    form = chat_format(tokenizer)
    return form.encode(form.text(messages, use.tools, True, datetime.now()) + use.syntax.lead + use.forced_start)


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


def with_calls(choice: dict[str, Any], reader: CallReader) -> dict[str, Any]:
    """A piece of a choice, less the text of any calls. Those come with its last piece."""
    content = reader.push(choice["text"])
    if not choice["finish_reason"]:
        return choice | {"text": content}
    rest, calls = reader.finish(is_cut=choice["finish_reason"] == "length")
    finish = "tool_calls" if calls and choice["finish_reason"] == "stop" else choice["finish_reason"]
    return choice | {"text": content + rest, "tool_calls": calls, "finish_reason": finish}


def as_chat(choice: dict[str, Any], key: str, with_role: bool = True) -> dict[str, Any]:
    """A completion's choice, with its text and calls as a "message" or, in a stream, as a "delta"."""
    message: dict[str, Any] = ({"role": "assistant"} if with_role else {}) | {"content": choice["text"]}
    if calls := choice.get("tool_calls"):
        message["content"] = choice["text"] or None
        message["tool_calls"] = [{"index": n} | call for n, call in enumerate(calls)] if key == "delta" else calls
    return {name: it for name, it in choice.items() if name not in ("text", "tool_calls")} | {key: message}
