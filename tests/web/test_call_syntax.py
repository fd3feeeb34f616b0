"""Calls are read in whichever way a template writes them."""

import json
import random

import pytest

import ssmjax
from ssmjax.data.chat_format import chat_format
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.formats.conversations import Message, ToolCall
from ssmjax.serving.chat_completions import parse_chat, with_calls
from ssmjax.serving.tool_calls import CallReader, tool_use

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "add_all")]
QUESTION = {"role": "user", "content": "Go"}
OBJECT = """{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}"""
EACH = "{% for c in m.tool_calls %}"
STYLES = {
    "hermes": EACH + "{{ '\\n' if m.content or not loop.first }}<tool_call>\n" + OBJECT + "}\n</tool_call>{% endfor %}",
    "name and text": EACH + "<call>{{ c.function.name + ' ' + c.function.arguments }}</call>{% endfor %}",
    "a list": "[CALLS] [" + EACH + OBJECT + ', "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]',
    "ids and no closing": EACH + "[CALLS]{{ c.function.name }}[ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}",
    "two wrappers": "<calls>" + EACH + "<one>{{ c.function.name }}\n```json\n{{ c.function.arguments }}\n```</one>"
    "{% endfor %}</calls>",
    "tagged": EACH + "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    "{% endfor %}",
    "unmarked": "{% if m.tool_calls[1:] %}{{ raise_exception('one at a time') }}{% endif %}"
    + (EACH + OBJECT.replace('"arguments"', '"parameters"') + "}{% endfor %}"),
}
ONE = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def tokenizer_for(calls, thought=""):
    tokenizer = with_tokens(named_tokenizer("byte"), ["<|endoftext|>", "<tool_call>", "</tool_call>"], special=True)
    tokenizer.chat_template = ChatTemplate(
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ '" + thought + "' if m.role == 'assistant' }}"
        "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|endoftext|>{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    return tokenizer


@pytest.fixture(scope="module")
def hermes():
    return tokenizer_for(STYLES["hermes"], thought="<think></think>")


def read(tokenizer, text, **options):
    """The content and the calls, which must not depend on the size of the pieces."""
    results = []
    for size in (1, 7, len(text) + 1):
        reader = CallReader(tool_use({"tools": TOOLS} | options, chat_format(tokenizer)))
        content = "".join(reader.push(text[start : start + size]) for start in range(0, len(text), size))
        rest, calls = reader.finish()
        results.append(
            (content + rest, [(it["function"]["name"], json.loads(it["function"]["arguments"])) for it in calls])
        )
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize("style", STYLES)
def test_whatever_the_template_writes_is_read_back(style):
    tokenizer, chance = tokenizer_for(STYLES[style]), random.Random(0)
    values = [1, None, "é 雨", 'a "}" </call> [CALLS]', {"name": "add", "deep": [{}]}]
    for _ in range(15):
        count = 1 if style == "unmarked" else chance.randint(1, 3)
        content = "" if style == "unmarked" else chance.choice(["", "Let me see.", "1 < 2 [so] {it} is"])
        calls = [
            (chance.choice(["add", "add_all"]), {key: chance.choice(values) for key in "ab"[: chance.randint(0, 2)]})
            for _ in range(count)
        ]
        reply = Message("assistant", content, tool_calls=tuple(ToolCall(*call, "Ab3dEf6hI") for call in calls))
        text = chat_format(tokenizer).text([Message("user", "Go"), reply], TOOLS, False)
        text = text.partition("<assistant>")[2].removesuffix("<|endoftext|>")
        assert read(tokenizer, text) == (content, calls)
        start = tool_use({"tools": TOOLS, "tool_choice": "required"}, chat_format(tokenizer)).forced_start
        assert read(tokenizer, text[text.index(start) + len(start) :], tool_choice="required") == ("", calls)


@pytest.mark.parametrize(
    "text",
    [
        "No call. \n",
        "Nearly <tool_c",
        ONE[:-1],
        ONE[:30],
        ONE.replace("1}", "1,}"),
        ONE.replace("1", "NaN"),
        ONE.replace('{"a": 1}', "[1]"),
        ONE.replace('"add"', '"remove"'),
        ONE.replace('"add"', '["add"]'),
        ONE.replace("1", "[" * 5000),
        f"<think>Perhaps {ONE}</think>No.",
    ],
    ids=range(11),
)
def test_what_is_no_whole_call_stays_content(hermes, text):
    assert read(hermes, text) == (text, [])


@pytest.mark.parametrize(
    ("text", "finish", "calls"),
    [
        (f"Perhaps {ONE}</think>No.", "stop", 0),
        (f"Perhaps {ONE}", "length", 0),
        (f"Perhaps {ONE}</think>{ONE}", "stop", 1),
        (ONE, "stop", 1),
    ],
    ids=["considered", "cut while thinking", "considered and made", "no thought at all"],
)
def test_a_call_within_a_thought_that_the_prompt_opened_is_content(text, finish, calls):
    tokenizer = tokenizer_for(STYLES["hermes"])
    tokenizer.chat_template = ChatTemplate(tokenizer.chat_template.text + "{{ '<think>' if add_generation_prompt }}")
    (reader,) = parse_chat({"messages": [QUESTION], "tools": TOOLS}, tokenizer, None).call_readers
    choice = with_calls({"text": text, "finish_reason": finish}, reader)
    assert (choice["text"], len(choice["tool_calls"])) == (text.removesuffix(ONE * calls), calls)


def test_a_model_need_not_copy_the_template_exactly(hermes):
    call = ("add", {"a": 1})
    assert read(hermes, '<tool_call>{ "arguments":{"a":1},"name":"add" }</tool_call>\n') == ("", [call])
    assert read(hermes, ONE.replace('{"a": 1}', json.dumps('{"a": 1}'))) == ("", [call])
    assert read(hermes, f"Before.\n{ONE}\nAfter.") == ("Before.\nAfter.", [call])
    assert read(hermes, f"{ONE}\n{ONE[:30]}") == (ONE[:30].strip(), [call])
    assert read(hermes, ONE + ONE.replace("1", "2"), parallel_tool_calls=False) == ("", [call])


def test_a_tagged_argument_gets_its_type_from_the_schema():
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    cases = {
        "code": ({"type": "string"}, "12", "12"),
        "lines": ({"type": "string"}, " a\n\n b\n", " a\n\n b\n"),
        "count": ({"type": "integer"}, "12", 12),
        "flag": ({"type": "boolean"}, "True", True),
        "absent": (optional, "None", None),
        "present": ({"type": ["string", "null"]}, "[1]", "[1]"),
        "ratio": ("no schema", "NaN", "NaN"),
    }
    schema = {"properties": {name: case[0] for name, case in cases.items()}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
    written = "".join(f"<parameter={name}>\n{case[1]}\n</parameter>\n" for name, case in cases.items())
    tokenizer, text = (
        tokenizer_for(STYLES["tagged"]),
        f"<tool_call>\n<function=add>\n{written}</function>\n</tool_call>",
    )
    assert read(tokenizer, text, tools=tools) == ("", [("add", {name: case[2] for name, case in cases.items()})])
    for broken in (text[:60], text.replace("=add", "=remove"), text.replace("</function>", "")):
        assert read(tokenizer, broken, tools=tools) == (broken, [])


def test_unmarked_json_within_prose_is_no_call():
    text = 'You could send {"name": "add", "parameters": {}}'
    assert read(tokenizer_for(STYLES["unmarked"]), text) == (text, [])


def test_a_template_that_shows_tools_but_writes_no_calls_is_read_as_hermes():
    assert read(tokenizer_for(""), ONE) == ("", [("add", {"a": 1})])


def test_a_demanded_call_is_begun_in_the_prompt(hermes):
    for choice, ending in (("required", '"'), (TOOLS[1], '"add_all", "arguments":')):
        prompt = (
            parse_chat({"messages": [QUESTION], "tools": TOOLS, "tool_choice": choice}, hermes, None).rows[0].window
        )
        assert hermes.decode(prompt).endswith('<assistant><think></think><tool_call>\n{"name": ' + ending)
        assert "<tool_call>" in [hermes.decode([token]) for token in prompt]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": None, "tool_choice": "required"}, "has no tools"),
        ({"tool_choice": "always"}, "tool_choice must be"),
        ({"tool_choice": {"function": {"name": "remove"}}}, "not among the tools"),
        ({"tools": [{"name": "a<|endoftext|>"}], "tool_choice": "required"}, "holds a marker"),
        ({"tools": [{"type": "web_search"}]}, "Each of tools must be"),
        ({"functions": [{"name": "add"}]}, "Send them as tools"),
        ({"tools": [{"name": "add", "description": "a" * 300_000}]}, "characters in a conversation"),
        ({"tool_choice": "required", "messages": [QUESTION, {"role": "assistant", "content": "I"}]}, "cannot go on"),
    ],
)
def test_refusals(hermes, options, message):
    with pytest.raises(ssmjax.UserError, match=message):
        parse_chat({"messages": [QUESTION], "tools": TOOLS} | options, hermes, None)


def test_calls_in_an_unknown_form_are_refused_unless_none_is_wanted():
    tags = "<call={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}"
    tokenizer, body = tokenizer_for(EACH + tags + "{% endfor %}"), {"messages": [QUESTION], "tools": TOOLS}
    with pytest.raises(ssmjax.UserError, match="cannot read"):
        parse_chat(body, tokenizer, None)
    assert not parse_chat(body | {"tool_choice": "none"}, tokenizer, None).call_readers
