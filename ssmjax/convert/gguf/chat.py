"""What makes llama.cpp give a conversation the ids that the model was trained on.

llama.cpp has one rule for the start token and one for the leading space, for chats and for plain text alike. Where the
two need different rules, a model with a chat format gets those of its chats.
"""

import json
from typing import Any

from ssmjax.data.chat import prompt_ids, read_messages
from ssmjax.data.chat_format import chat_format
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.errors import UserError
from ssmjax.reporting import Reporter

_QUESTION = {"role": "user", "content": "Hello"}
_OPENINGS = {"user": [_QUESTION], "system": [{"role": "system", "content": "Hello"}, _QUESTION]}
_WITHOUT_EMPTY_DESCRIPTIONS = """\
{% if tools %}
{% set given = namespace(tools=[]) %}
{% for tool in tools %}
{% set bare = {"name": tool.function.name, "parameters": tool.function.parameters} %}
{% set given.tools = given.tools + [tool if tool.function.description else {"type": "function", "function": bare}] %}
{% endfor %}
{% set tools = given.tools %}
{% endif %}
"""


def for_chat(
    entries: dict[str, Any], tokenizer: SubwordTokenizer, template: ChatTemplate, reporter: Reporter
) -> tuple[dict[str, Any], str]:
    """The tokenizer's `entries`, changed to suit chats, and the text of the template to store."""
    entries = entries | _named_ids(entries, template)
    preamble = _definitions(entries, template)
    if _shows_empty_descriptions(tokenizer):
        preamble += _WITHOUT_EMPTY_DESCRIPTIONS
    first_ids = _first_ids(tokenizer)
    if entries["add_bos_token"] and first_ids.get("user", entries["bos_token_id"]) != entries["bos_token_id"]:
        entries["add_bos_token"] = False
        reporter.warn(
            "This model's chats have no start token, so llama.cpp is told to add none. "
            f"Begin a plain prompt there with {entries['tokens'][entries['bos_token_id']]}."
        )
    if entries.get("add_space_prefix") and not _has_space_after_markers(tokenizer):
        entries["add_space_prefix"] = False
        roles = [role for role, token in first_ids.items() if entries["tokens"][token].startswith("▁")]
        if roles:
            preamble += f"{{% if messages[0].role in {json.dumps(roles)} %}}{{{{ ' ' }}}}{{% endif %}}\n"
        reporter.warn(
            "This tokenizer puts a space before a text but none after a chat's markers, and llama.cpp does both or "
            "neither. It is told to add none, which is right for chats. Begin a plain prompt there with a space."
        )
    return entries, preamble + template.text


def _named_ids(entries: dict[str, Any], template: ChatTemplate) -> dict[str, int]:
    """llama.cpp gives a template the tokens of these two ids, so each is the template's own where that is harmless."""
    ids = {}
    start = template.tokens.get("bos_token")
    if not entries["add_bos_token"] and start in entries["tokens"]:
        ids["bos_token_id"] = entries["tokens"].index(start)
    for key in ("eot_token_id", "eom_token_id"):
        if key in entries and entries["tokens"][entries[key]] == template.tokens.get("eos_token"):
            ids |= {"eos_token_id": entries[key], key: entries["eos_token_id"]}
    return ids


def _definitions(entries: dict[str, Any], template: ChatTemplate) -> str:
    """Jinja that sets each token that the template uses, and that llama.cpp would leave out or spell differently."""
    supplied = {name: entries["tokens"][entries[f"{name}_id"]] for name in ("bos_token", "eos_token")}
    return "".join(
        f"{{% set {name} = {json.dumps(spelling, ensure_ascii=False)} %}}\n"
        for name, spelling in (dict.fromkeys(supplied, "") | template.tokens).items()
        if name in template.text and spelling != supplied.get(name)
    )


def _shows_empty_descriptions(tokenizer: SubwordTokenizer) -> bool:
    """llama.cpp gives one to each tool that has no description, which changes the prompt if the template prints it."""
    bare = {"name": "add", "parameters": {"type": "object", "properties": {}}}
    try:
        without, with_empty = (
            chat_format(tokenizer).text(read_messages([_QUESTION]), [{"type": "function", "function": function}], True)
            for function in (bare, bare | {"description": ""})
        )
    except UserError:  # it demands a description
        return False
    return without != with_empty


def _first_ids(tokenizer: SubwordTokenizer) -> dict[str, int]:
    """The first token of a prompt, for each role that may open a conversation."""
    found = {}
    for role, messages in _OPENINGS.items():
        try:
            found[role] = int(prompt_ids(tokenizer, read_messages(messages))[0])
        except UserError:  # many templates refuse a system message
            continue
    return found


def _has_space_after_markers(tokenizer: SubwordTokenizer) -> bool:
    marker = tokenizer.decode(tokenizer.endings[:1])
    alone, marked = tokenizer.encode_each(["a", f"{marker}a"], reads_specials=True)
    return marked[-len(alone) :] == alone
