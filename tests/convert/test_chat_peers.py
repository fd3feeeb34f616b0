"""Chat templates and merged adapters, against transformers."""

import openai
import pytest

import ssmjax
from ssmjax.data.chat import prompt_ids, read_messages
from tests.convert.test_peers import assert_close, transformers_logits
from tests.support import SMALL

pytestmark = pytest.mark.peers

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def their_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_an_imported_model_chats_as_in_transformers(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, theirs = AutoTokenizer.from_pretrained(INSTRUCT), AutoModelForCausalLM.from_pretrained(INSTRUCT).float()
    ours, messages = ssmjax.load(ssmjax.import_hf(INSTRUCT, out=tmp_path / "run")), []
    with ssmjax.serve(ours, port=0) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        for text in ("What is the capital of France?", "And of Italy? Café ☕", "\nWhich did I ask about first?"):
            messages.append({"role": "user", "content": text})
            ids = their_ids(tokenizer, messages)
            assert prompt_ids(ours.tokenizer, read_messages(messages)).tolist() == ids
            drawn = theirs.generate(torch.tensor([ids]), max_new_tokens=30, do_sample=False)[0, len(ids) :]
            reply, options = tokenizer.decode(drawn, skip_special_tokens=True), {"max_tokens": 30, "temperature": 0}
            assert ours.chat(messages, **options) == reply
            options |= {"model": "run", "messages": messages}
            assert client.chat.completions.create(**options).choices[0].message.content == reply
            chunks = client.chat.completions.create(**options, stream=True)
            assert "".join(it.choices[0].delta.content for it in chunks) == reply
            messages.append({"role": "assistant", "content": reply})
    ssmjax.export(ours, format="hf", out=tmp_path / "hf")
    assert their_ids(AutoTokenizer.from_pretrained(tmp_path / "hf"), messages[:-1]) == ids


@pytest.mark.parametrize("name", ["byte", "bpe:280"])
def test_an_export_has_the_adapters_and_our_template(name, corpus, chats, tmp_path):
    import gguf
    import jax
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from ssmjax.models.storage import for_model

    def unmerged(training):
        ids = prompt_ids(training.tokenizer, read_messages(messages))[None]
        found[:] = ids, jax.device_get(training.model(for_model(training.model, training.params), ids)[0])

    found, messages = [], [{"role": role, "content": "say cat"} for role in ("system", "user", "assistant", "user")]
    source = ssmjax.new_model("transformer-small", data=corpus, settings=SMALL | {"data.tokenizer": name})
    settings = {"steps": 3, "adapter_rank": 4, "precision": "fp32", "schedule.warmup_steps": 0, "model.context": 64}
    run = tmp_path / "run"
    ssmjax.train("chat", data=chats, out=run, init_from=source, settings=settings, callbacks=[unmerged])
    ssmjax.export(run, format="hf", out=tmp_path / "hf")
    assert their_ids(AutoTokenizer.from_pretrained(tmp_path / "hf"), messages) == found[0][0].tolist()
    assert_close(found[1], transformers_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), found[0]))
    ssmjax.export(run, format="gguf", out=tmp_path / "model.gguf")
    stored = gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.chat_template"].contents()
    assert stored == ssmjax.load(tmp_path / "hf").tokenizer.chat_template.text
