"""Chats and sampling defaults in GGUF exports, mostly in real llama.cpp."""

import json

import gguf
import pytest

import ssmjax
from ssmjax.data.chat import prompt_ids, read_messages, with_chat_format
from ssmjax.data.tokenizers.extending import with_tokens
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.data.tokenizers.template import ChatTemplate
from tests.convert.llama_server import ONE_LETTER, chat_ids, llama_server, post
from tests.convert.support import SMALL_LLAMA, export, make_run, sentence_pieces

MODEL = SMALL_LLAMA | {"context": 512}
TURNS = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + eos_token + '\n' }}{% endfor %}"
TURNS += "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
CHAT = [{"role": role, "content": "the cat"} for role in ("system", "user", "assistant", "user")]


def chatml(start, **tokens):
    markers = ["<|im_start|>", "<|im_end|>", "<|begin|>", "<|pad|>"]
    tokenizer = with_tokens(SubwordTokenizer.learn(270, ["the cat sat"] * 2), markers, special=True)
    tokenizer.other_endings = (tokenizer.vocabulary_size - 3,)
    tokenizer.chat_template = ChatTemplate(start + TURNS, {"eos_token": "<|im_end|>"} | tokens)
    return tokenizer


def pieces(scheme, start=(1,), template=None):
    definition = json.loads(sentence_pieces().definition)
    definition["pre_tokenizer"]["prepend_scheme"] = scheme
    tokenizer = SubwordTokenizer("pieces", json.dumps(definition))
    tokenizer.prompt_start = start
    tokenizer.chat_template = template and ChatTemplate(template, {"bos_token": "<s>", "eos_token": "</s>"})
    return with_chat_format(tokenizer)


TOKENIZERS = {
    "the template's own start and end": lambda: chatml("{{ bos_token }}", bos_token="<|begin|>"),
    "no start, and other named tokens": lambda: chatml(
        "{{ bos_token }}{{ pad_token }}", pad_token="<|pad|>", eos_token="<|begin|>"
    ),
    "a space only at the very start": lambda: pieces("first"),
    "a space only at the very start, which is a system text": lambda: pieces("first", start=()),
    "a space after every marker": lambda: pieces("always"),
    "a start token that chats lack": lambda: pieces("first", template=TURNS),
}


@pytest.mark.peers
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_reads_a_chat_as_the_same_ids(kind, tmp_path):
    tokenizer = TOKENIZERS[kind]()
    with llama_server(export(make_run(tmp_path / "run", MODEL, tokenizer), "gguf")) as client:
        for messages in (CHAT, CHAT[1:]):
            assert chat_ids(client, messages=messages) == prompt_ids(tokenizer, read_messages(messages)).tolist()


@pytest.mark.peers
def test_the_advice_for_plain_prompts_gives_the_same_ids(tmp_path, caplog):
    tokenizer = pieces("first", template=TURNS)
    with llama_server(export(make_run(tmp_path / "run", MODEL, tokenizer), "gguf")) as client:
        theirs = post(client, "/tokenize", content="<s> the cat", add_special=True)["tokens"]
    assert "there with <s>." in caplog.text and "there with a space." in caplog.text
    assert theirs == tokenizer.encode_prompt("the cat").tolist()


@pytest.mark.peers
def test_llama_cpp_takes_the_model_s_sampling_defaults(tmp_path):
    tokenizer = chatml("")
    tokenizer.generation = {"do_sample": True, "temperature": 0.3, "top_p": 0.9, "repetition_penalty": 2}
    with llama_server(export(make_run(tmp_path / "run", MODEL, tokenizer), "gguf")) as client:
        used = post(client, "/completion", prompt="the", **ONE_LETTER)["generation_settings"]
    expected = {"temperature": 0.3, "top_k": 50, "top_p": 0.9, "min_p": 0, "repeat_penalty": 2, "repeat_last_n": 512}
    assert {name: used[name] for name in expected} == pytest.approx(expected)


def test_the_ids_of_start_and_end_are_the_template_s_own(tmp_path):
    tokenizer = chatml("{{ bos_token }}", bos_token="<|begin|>")
    file = export(make_run(tmp_path / "run", MODEL, tokenizer), "gguf")
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    ids = [fields[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos", "eot")]
    assert tokenizer.decode(ids) == "<|begin|><|im_end|><|endoftext|>"
    assert fields["tokenizer.chat_template"] == ssmjax.load(tmp_path / "run").tokenizer.chat_template.text
    assert not [name for name in fields if name.startswith("general.sampling")]
