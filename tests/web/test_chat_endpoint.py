"""`/v1/chat/completions`, as the real OpenAI client and the page see it."""

import json
import re

import numpy as np
import openai
import pytest

import ssmjax
from ssmjax.data.chat import TooLong, prompt_ids, read_messages, with_chat_format
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.inference import sampling
from ssmjax.serving.chat_completions import parse_chat

CAT = [{"role": "user", "content": "say cat"}]
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}]


def connect(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60)


@pytest.fixture(scope="module")
def chat(chat_run):
    with ssmjax.serve(chat_run, port=0) as server, connect(server.url) as client:
        yield client.chat.completions


def test_whole_and_streamed_replies(chat):
    whole = chat.create(model="talker", messages=CAT, temperature=0)
    (choice,) = whole.choices
    assert (whole.object, choice.message.role, choice.message.content) == ("chat.completion", "assistant", "cat cat")
    assert (choice.finish_reason, whole.usage.prompt_tokens, whole.usage.completion_tokens) == ("stop", 9, 7)
    parts = [{"role": "user", "content": [{"type": "text", "text": "say dog"}]}]
    options = {"n": 2, "max_completion_tokens": 5, "stream_options": {"include_usage": True}}
    with chat.stream(model="talker", messages=parts, temperature=0, **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        replies = [
            (it.message.role, it.message.content, it.finish_reason) for it in stream.current_completion_snapshot.choices
        ]
    assert replies == [("assistant", "dog d", "length")] * 2 and chunks[-1].usage.completion_tokens == 10


def test_a_last_message_of_the_assistant_is_continued(chat):
    messages = [{"role": "user", "content": "say mat"}, {"role": "assistant", "content": "mat"}]
    options = {"model": "talker", "messages": messages, "temperature": 0}
    assert chat.create(**options).choices[0].message.content == " mat"
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert (
        "".join(it.choices[0].delta.content for it in chat.create(**options, stream=True, extra_body=flags)) == " mat"
    )


def test_conversations_in_turn_each_keep_their_state(chat, monkeypatch):
    read, original, talks = [], sampling.prefill, {"cat": [], "dog": []}
    monkeypatch.setattr(sampling, "prefill", lambda *given: read.append(len(given[2][0])) or original(*given))
    for _ in range(3):
        for word, messages in talks.items():
            messages.append({"role": "user", "content": f"say {word}"})
            messages.append(chat.create(model="talker", messages=messages, temperature=0).choices[0].message)
            assert messages[-1].content == f"{word} {word}"
    assert read[-4:] == [len("|cat cat||say cat")] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": []}, "must be a list"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text can be read"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, "8,192 tokens in a prompt"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 33}, "32 choices"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice demands a call"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0]}, "tool_choice demands a call"),
        ({"function_call": {"name": "count"}}, "function_call demands a call"),
        ({"extra_body": {"continue_final_message": True}}, "continue_final_message asks"),
        ({"extra_body": {"add_generation_prompt": False}}, "add_generation_prompt asks"),
        ({"logprobs": 3}, "true or false"),
        ({"top_logprobs": 3}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "from 0 to 20"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_limits_and_refusals(chat, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat.create(**{"model": "talker", "messages": CAT} | options)


@pytest.mark.parametrize(
    "messages", [[{"role": "user", "content": "a" * size}] for size in (9000, 300_000)] + [CAT * 9000]
)
def test_a_long_conversation_gets_the_code_that_clients_look_for(chat, messages):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat.create(model="talker", messages=messages, stream=True)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "options",
    [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": True},
        {"tools": TOOLS, "tool_choice": "none"},
        {"functions": [TOOLS[0]["function"]]},
        {"max_tokens": -1},
        {"max_completion_tokens": 16384},
        {"logprobs": False, "top_logprobs": 0},
    ],
)
def test_what_clients_send_by_default_changes_nothing(chat, options):
    (choice,) = chat.create(model="talker", messages=CAT, temperature=0, **options).choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == ("cat cat", "stop", None)


def test_a_reply_ends_with_the_context_or_at_the_server_s_limit():
    tokenizer = with_chat_format(named_tokenizer("byte"))
    for asked in (-1, 16384):
        body = {"messages": CAT, "max_tokens": asked}
        assert [parse_chat(body, tokenizer, it).rows[0].text.remaining for it in (10, 100, None)] == [1, 91, 8192]
    with pytest.raises(TooLong, match="context is 9 tokens"):
        parse_chat({"messages": CAT}, tokenizer, 9)


def test_tools_reach_a_template_that_shows_them():
    tokenizer, body = with_chat_format(named_tokenizer("byte")), {"messages": CAT, "tools": TOOLS}
    tokenizer.chat_template = ChatTemplate("{# tools #}No tools{{ ' or tools' }}{{ messages[0].tools }}")
    assert tokenizer.decode(parse_chat(body, tokenizer, None).rows[0].window) == "No tools or tools"
    tokenizer.chat_template = ChatTemplate("{%- if tools %}{{ tools | tojson }}{% endif %}Go")
    assert tokenizer.decode(parse_chat(body, tokenizer, None).rows[0].window) == json.dumps(TOOLS) + "Go"
    assert tokenizer.decode(parse_chat(body | {"tool_choice": "none"}, tokenizer, None).rows[0].window) == "Go"


@pytest.mark.slow
def test_logprobs_are_the_model_s_own_whole_or_streamed(chat, chat_run):
    trained, options = ssmjax.load(chat_run), {"model": "talker", "messages": CAT, "temperature": 0, "logprobs": True}
    content = chat.create(**options, top_logprobs=3).choices[0].logprobs.content
    assert [(it.token, it.bytes) for it in content] == [(it, [ord(it)]) for it in "cat cat"]
    ids = np.concatenate([prompt_ids(trained.tokenizer, read_messages(CAT)), trained.tokenizer.encode("cat ca")])
    logits = np.asarray(trained.model(trained.params, ids[None])[0][0, -7:], np.float64)
    logs = np.sort(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[:, :-4:-1]
    np.testing.assert_allclose([[top.logprob for top in it.top_logprobs] for it in content], logs, atol=1e-4)
    assert all((it.token, it.logprob) == (it.top_logprobs[0].token, it.top_logprobs[0].logprob) for it in content)
    chunks = chat.create(**options, top_logprobs=3, stream=True, extra_body={"tokens_per_second": 1000})
    assert [it for chunk in chunks for it in chunk.choices[0].logprobs.content] == content
    assert [it.top_logprobs for it in chat.create(**options).choices[0].logprobs.content] == [[]] * 7


@pytest.mark.slow
def test_while_adapters_train_the_newest_weights_reply(chat_run, chats, tmp_path):
    class Address(ssmjax.Reporter):
        def note(self, message):
            urls.extend(re.findall(r"(http://\S+)/v1", message))

    def ask(training):
        with connect(urls[0]) as client:
            served = client.chat.completions.create(model="run", messages=CAT, **options).choices[0].message.content
        replies.append((served, source.with_params(training.merged_params()).chat(CAT, **options)))

    urls, replies, source, options = [], [], ssmjax.load(chat_run), {"max_tokens": 20, "seed": 0, "temperature": 2}
    settings = {"steps": 3, "adapter_rank": 2, "optimizer.learning_rate": 0.2, "schedule.warmup_steps": 0}
    settings |= {"serve.port": 0, "serve.share": 1, "precision": "fp32"}
    given = {"data": chats, "init_from": source, "settings": settings, "reporter": Address(), "callbacks": [ask]}
    ssmjax.train("chat", out=tmp_path / "run", serve=True, **given)
    assert all(served == own for served, own in replies) and len(set(replies)) > 1


@pytest.mark.browser
def test_the_page_holds_a_conversation(visit, chat_run):
    page = visit(ssmjax.serve(chat_run, port=0))
    page.get_by_label("Temperature").fill("0")
    for number, word in enumerate(["cat", "dog"], 1):
        page.get_by_label("Prompt", exact=True).fill(f"say {word}")
        with page.expect_request("**/v1/chat/completions") as request:
            page.get_by_role("button", name="Send").click()
        page.locator(".turn", has_text=f"{word} {word}").wait_for()
        assert len(request.value.post_data_json["messages"]) == 2 * number - 1
    assert page.locator(".turn").all_text_contents() == ["say cat", "cat cat", "say dog", "dog dog"]
    page.get_by_role("button", name="New conversation").click()
    assert not page.locator(".turn").count()
    page.get_by_label("Chat").uncheck()
    page.get_by_role("button", name="Complete", exact=True).wait_for()
