"""A tiny model that was tuned to call a tool, with the real OpenAI client and in real llama.cpp."""

import json

import openai
import pytest

import ssmjax
from ssmjax.data.chat import prompt_ids, read_messages
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.data.tokenizers.template import ChatTemplate
from tests.convert.llama_server import chat_ids, llama_server, post
from tests.convert.support import export, make_run

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + (m.content or '') }}{% for c in m.tool_calls or [] %}"
    "{{ '<call>' + c.function.name + ' ' + c.function.arguments + '</call>' }}{% endfor %}{{ '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"shelf": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "count_jars", "parameters": SCHEMA}}]
ASKED = {"model": "jars", "tools": TOOLS, "temperature": 0}
CALL = '<call>count_jars {"shelf": 3}</call>'


def conversation(*shelves):
    calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": "count_jars", "arguments": json.dumps({"shelf": n})}}
        for n in shelves
    ]
    return [
        {"role": "user", "content": f"How many jars are on shelf {' and '.join(map(str, shelves))}?"},
        {"role": "assistant", "content": "Both." if shelves[1:] else None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in calls),
        {"role": "assistant", "content": "Seven jars."},
    ]


GREETING = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day."}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    records = [{"tools": TOOLS, "messages": it} for it in (conversation(3), conversation(1, 2), GREETING)]
    records.append({"messages": [conversation(3)[0], GREETING[1]]})
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records * 4)))
    tokenizer = SubwordTokenizer.learn(400, map(json.dumps, records * 2))
    tokenizer = with_tokens(tokenizer, ["<|im_start|>", "<|im_end|>"], special=True)
    tokenizer.other_endings = (tokenizer.vocabulary_size - 1,)
    tokenizer.chat_template = ChatTemplate(TEMPLATE, {"eos_token": "<|im_end|>"})
    model = {"name": "stack", "depth": 2, "width": 32, "heads": 2, "context": 512, "mlp_width": 64}
    settings = {"steps": 150, "optimizer.learning_rate": 0.01, "precision": "fp32", "batch_size": 4}
    settings["data.validation_fraction"] = 0
    base = make_run(folder / "base", model, tokenizer)
    return ssmjax.train("chat", data=folder / "chats.jsonl", out=folder / "jars", init_from=base, settings=settings).run


@pytest.fixture(scope="module")
def chat(run):
    with ssmjax.serve(run, port=0) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        yield client.chat.completions


def whole(chat, **options):
    return chat.create(**ASKED | options).choices[0]


def streamed(chat, **options):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(**ASKED | options, stream=True, extra_body={"tokens_per_second": 5000}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(it.function.name, it.function.arguments) for it in choice.message.tool_calls or []]


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(("shelves", "content"), [((3,), None), ((1, 2), "Both.")])
def test_a_round_trip(chat, ask, shelves, content):
    messages = conversation(*shelves)[:1]
    choice = ask(chat, messages=messages)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", content)
    assert calls_of(choice) == [("count_jars", f'{{"shelf": {shelf}}}') for shelf in shelves]
    ids = {call.id for call in choice.message.tool_calls}
    assert len(ids) == len(shelves)
    messages += [choice.message, *({"role": "tool", "tool_call_id": it, "content": "7"} for it in ids)]
    choice = ask(chat, messages=messages)
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("stop", "Seven jars.", [])


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_cut_call_is_content_and_logprobs_list_the_tokens_of_calls(chat, ask):
    choice = ask(chat, messages=conversation(3)[:1], logprobs=True)
    tokens = [it.token for it in choice.logprobs.content]
    assert "".join(tokens) == CALL
    choice = ask(chat, messages=conversation(3)[:1], max_tokens=len(tokens) - 1)
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("length", "".join(tokens[:-1]), [])


def test_tool_choice(chat):
    assert whole(chat, messages=GREETING[:1]).message.content == "Good day."
    assert whole(chat, messages=conversation(3)[:1], tool_choice="none").message.content == "Good day."
    for demand in ("required", {"type": "function", "function": {"name": "count_jars"}}):
        choice = whole(chat, messages=conversation(1, 2)[:1], tool_choice=demand)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)  # without its "Both."
        assert calls_of(choice)[0][0] == "count_jars"


def test_python_takes_tools_too(run):
    assert ssmjax.load(run).chat(conversation(3)[:1], tools=TOOLS, temperature=0) == CALL


@pytest.mark.peers
def test_llama_cpp_gives_the_same_ids_for_the_prompts_and_the_replies(run, chat):
    tokenizer = ssmjax.load(run).tokenizer
    with llama_server(export(run, "gguf")) as client:
        both = [*TOOLS, {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}]
        ids = prompt_ids(tokenizer, read_messages(GREETING[:1]), tools=both).tolist()
        assert chat_ids(client, messages=GREETING[:1], tools=both) == ids
        for messages in (conversation(3)[:1], conversation(3)[:3]):
            ids = chat_ids(client, messages=messages, tools=TOOLS)
            assert ids == prompt_ids(tokenizer, read_messages(messages), tools=TOOLS).tolist()
            *reply, end = post(client, "/completion", prompt=ids, temperature=0, return_tokens=True)["tokens"]
            ours = whole(chat, messages=messages, logprobs=True).logprobs.content
            assert [tokenizer.token_bytes(token) for token in reply] == [bytes(it.bytes) for it in ours]
            assert end in tokenizer.endings


def test_the_terminal_offers_the_tools_of_a_file(run, cli, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS), "utf-16")
    ask = ("chat", run, "--temperature", 0, "--prompt", "How many jars are on shelf 3?")
    assert cli(*ask, "--tools", tools).out.strip() == CALL
    assert cli(*ask).out.strip() == "Good day."
    tools.write_text("count_jars")
    assert "is not JSON" in cli(*ask, "--tools", tools, status=2).err
