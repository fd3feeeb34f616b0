"""Teaching a model to reply, and talking to it."""

import io
import json

import numpy as np
import pytest

import ssmjax
from ssmjax import UserError
from ssmjax.data.run_data import RunData
from ssmjax.inference import sampling
from ssmjax.objectives.chat import Chat
from ssmjax.objectives.contract import Context
from ssmjax.settings.schema import DataSettings, Settings, StageSettings
from tests.chat_families import ASK, QWEN_3, TURNS, chat_tokenizer
from tests.support import SMALL_DLM, SMALL_GPT, assert_same_run, conversations, random_params


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture(scope="module")
def talker(chat_run):
    return ssmjax.load(chat_run)


def test_it_replies_and_ends_by_itself(talker):
    assert [talker.chat(f"say {word}", temperature=0) for word in ("cat", "dog")] == ["cat cat", "dog dog"]
    assert talker.chat(said("say cat", "cat cat", "say mat"), temperature=0) == "mat mat"


def test_eval_and_compare_give_the_loss_of_its_replies(talker, chat_run):
    loss = talker.progress.stages["chat"]["scores"]["reply"]["value"]
    assert ssmjax.evaluate(talker)["terms"]["reply"]["value"] == ssmjax.compare([chat_run])[0]["loss"] == loss


@pytest.mark.numerical
@pytest.mark.slow
def test_packed_conversations_have_the_loss_of_each_alone(talker):
    model, params, chat = talker.model, random_params(talker.model), Chat()
    examples, losses = [chat.example(it, talker.tokenizer, model) for it in conversations(3)], []
    for ids, is_reply in (example.passages[0] for example in examples):
        logits = np.asarray(model(params, ids[None, :-1])[0][0], np.float64)
        losses += list((np.logaddexp.reduce(logits, axis=1) - logits[range(len(logits)), ids[1:]])[is_reply[1:]])
    loss = chat(model, params, chat.pack([examples], 128), Context(None, None, False))[0]["loss"]
    assert loss.weight == len(losses) == 6 * len("cat cat.")
    assert loss.value == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_late_turn_reads_no_more_than_an_early_one_and_says_the_same(talker, monkeypatch):
    model, read, original = talker.with_params(random_params(talker.model)), [], sampling.prefill
    monkeypatch.setattr(sampling, "prefill", lambda *given: read.append(len(given[2][0])) or original(*given))
    texts, options = [], {"max_tokens": 12, "seed": 0}
    for _ in range(30):
        texts += ["say cat"]
        reply = model.chat(said(*texts), **options)
        texts += ["cat cat"]
    assert read[1:] == [len("|cat cat||say cat")] * 29
    assert reply == model.with_params(model.params).chat(said(*texts[:-1]), **options)
    assert sum(read[30:]) == sum(read[:30])


@pytest.mark.parametrize(
    ("recipe", "settings"), [("gpt-tiny", SMALL_GPT | {"data.tokenizer": "char"}), ("dlm", SMALL_DLM)]
)
@pytest.mark.slow
def test_other_models_resume_and_export_with_their_format(recipe, settings, corpus, chats, tmp_path, caplog):
    source = ssmjax.new_model(recipe, data=corpus, settings=settings)
    lonely = json.dumps({"messages": said("nobody answers")})
    (data := tmp_path / "data.jsonl").write_text(f"{lonely}\n{chats.read_text()}")
    options = {"data": data, "init_from": source, "settings": {"steps": 3, "objective.context_tokens": 16}}
    whole = ssmjax.train("chat", out=tmp_path / "whole", **options).run
    assert "1 of 101 records have nothing to learn from" in caplog.text
    assert sum(line["shortened"] for line in ssmjax.read_metrics(whole))
    ssmjax.train("chat", out=tmp_path / "cut", callbacks=[lambda training: training.stop()], **options)
    assert_same_run(whole, ssmjax.resume(tmp_path / "cut").run)
    ssmjax.export(whole, format="safetensors", out=tmp_path / "export")
    replies = [ssmjax.load(it).chat("say", max_tokens=5, temperature=0) for it in (whole, tmp_path / "export")]
    assert replies[0] == replies[1]


def test_the_command(cli, chat_run, monkeypatch):
    assert cli("chat", chat_run, "--prompt", "say dog", "--temperature", 0).out == "dog dog\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("say cat\r\n\nsay mat\n/new\nsay dog"))
    assert cli("chat", chat_run, "--temperature", 0).out == "cat cat\nmat mat\ndog dog\n"


@pytest.mark.slow
def test_a_full_context_forgets_the_oldest_turns(cli, corpus, chats, tmp_path, monkeypatch):
    source = ssmjax.new_model("gpt-tiny", data=corpus, settings=SMALL_GPT)
    assert "train chat" in cli("chat", source.save(tmp_path / "plain"), status=2).err
    settings = {"steps": 1, "objective.context_tokens": 16}
    run = ssmjax.train("chat", data=chats, out=tmp_path / "run", init_from=source, settings=settings).run
    monkeypatch.setattr("sys.stdin", io.StringIO("say cat\nsay mat\n"))
    assert "forgets 2 messages" in cli("chat", run, "--max-tokens", 2).err
    assert len(list(ssmjax.load(run).stream_chat("a" * 12, seed=0))) <= 1  # the context has room for two tokens
    assert "context is 16 tokens" in cli("chat", run, "--prompt", "a" * 20, status=2).err


def test_what_is_no_conversation_is_refused(talker, tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"text": "a"}')
    with pytest.raises(UserError, match=r"line 1.*no conversation \(it has 'text'\)"):
        ssmjax.train("chat", data=data, out=tmp_path / "run", init_from=talker)
    with pytest.raises(UserError, match="--init-from"):
        ssmjax.train("chat", data=data, out=tmp_path / "run")


def test_reasoning_that_the_template_cannot_show_is_not_dropped_in_silence(talker, tmp_path, caplog):
    record = {"messages": [*said("Go"), {"role": "assistant", "content": "Yes.", "reasoning_content": "So."}]}
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    settings = Settings(model={}, data=DataSettings((str(path),), validation_fraction=0))
    data = RunData(settings, chat_tokenizer(TURNS + ASK), False, ssmjax.Reporter())
    Chat().feed(StageSettings(name="chat", objective={"name": "chat"}, steps=1, batch_size=1), talker.model, data, [0])
    assert "no place for the reasoning of 1 conversations" in caplog.text


def test_each_passage_of_a_conversation_starts_from_a_fresh_state(talker):
    chat, tokenizer = Chat(), chat_tokenizer(QWEN_3)
    example = chat.example({"messages": said("a", "b", "c", "d")}, tokenizer, talker.model)
    batch = chat.pack([[example]], chat.length(example))
    assert np.flatnonzero(batch["resets"]).tolist() == [0, len(example.passages[0].ids) - 1]
    replies = "".join(f"<think>\n\n</think>\n\n{text}<|im_end|>" for text in "bd")
    assert tokenizer.decode(batch["targets"][batch["mask"]]) == replies
