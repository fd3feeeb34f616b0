"""An imported generation_config.json says how to sample wherever the user does not."""

import json

import pytest

import ssmjax
from ssmjax.data.chat import with_chat_format
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.inference.sampling import model_defaults
from ssmjax.serving.chat_completions import parse_chat
from ssmjax.serving.completion_request import CompletionRequest
from tests.convert.support import SMALL_LLAMA, export, make_run

GREEDY = {"do_sample": False, "temperature": 0.7, "repetition_penalty": 2.0, "max_new_tokens": 12}
SPELLED_OUT = {"temperature": 0, "repetition_penalty": 2.0, "max_tokens": 12}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    tokenizer = with_chat_format(SubwordTokenizer.learn(260, ["the cat"] * 2))
    return make_run(tmp_path_factory.mktemp("defaults") / "plain", SMALL_LLAMA, tokenizer)


@pytest.fixture(scope="module")
def folder(plain):
    folder = export(plain, "hf")
    (folder / "generation_config.json").write_text(json.dumps(GREEDY))
    return folder


@pytest.fixture(scope="module")
def imported(folder):
    return ssmjax.import_hf(folder, out=folder.with_name("imported"))


@pytest.mark.slow
def test_python_and_the_command_line_use_them_unless_told_otherwise(plain, imported, cli):
    without, model = ssmjax.load(plain), ssmjax.load(imported)
    text, reply = without.sample("the", **SPELLED_OUT), without.chat("the", **SPELLED_OUT)
    assert model.sample("the") == "".join(model.stream("the")) == model.sample_many(["the"])[0] == text
    assert model.chat("the") == reply
    assert model.sample("the", repetition_penalty=1) == without.sample("the", temperature=0, max_tokens=12) != text
    for command in ("sample", "chat"):
        flags = ["--temperature", "0", "--repetition-penalty", "2", "--max-tokens", "12"]
        assert cli(command, imported, "--prompt", "the").out == cli(command, plain, "--prompt", "the", *flags).out


def test_the_server_uses_them_unless_told_otherwise(imported):
    tokenizer = ssmjax.load(imported).tokenizer
    for parse, body in ((CompletionRequest.parse, {}), (parse_chat, {"messages": [{"role": "user", "content": "a"}]})):
        for given in ({"temperature": None}, {"temperature": 1, "repetition_penalty": 1, "max_tokens": 3}):
            sampling = parse(body | given, tokenizer, None).rows[0].sampling
            assert {name: getattr(sampling, name) for name in SPELLED_OUT} == (given if len(given) > 1 else SPELLED_OUT)


def test_what_the_file_leaves_out():
    assert model_defaults({"max_length": 20}) == {}
    assert model_defaults({"temperature": 0.3, "stop_strings": "."}) == {"temperature": 0.3, "stop": (".",)}
    assert model_defaults({"do_sample": True}) == {"temperature": 1.0, "top_k": 50}
    with pytest.raises(ssmjax.UserError, match=r"generation_config\.top_p"):
        model_defaults({"top_p": 2})


@pytest.mark.peers
def test_the_text_is_that_of_transformers(folder, imported):
    import torch
    from transformers import AutoModelForCausalLM

    model = ssmjax.load(imported)
    prompt = model.tokenizer.encode_prompt("the cat").tolist()
    drawn = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([prompt]))[0, len(prompt) :]
    assert len(drawn) == 12 and model.sample("the cat").rstrip("\ufffd") == model.tokenizer.decode(drawn).rstrip(
        "\ufffd"
    )
