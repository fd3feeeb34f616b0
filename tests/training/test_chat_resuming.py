"""A run that stored no hash of its examples goes on only if they come out as they did when it began."""

import json

import numpy as np
import pytest

import ssmjax
from ssmjax import Reporter
from ssmjax.data.examples import Examples, fingerprint
from ssmjax.data.replies import Passage
from ssmjax.data.run_data import RunData
from ssmjax.objectives.chat import Chat, Conversation
from ssmjax.settings.schema import DataSettings, Settings, StageSettings
from tests.chat_families import FAMILIES, TOOLS, chat_tokenizer
from tests.support import SMALL_SSM

USER, REPLY = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "Yes."}
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


@pytest.fixture(scope="module")
def model(corpus):
    return ssmjax.new_model("ssm-tiny", data=corpus, settings=SMALL_SSM).model


@pytest.mark.parametrize(
    ("family", "record", "is_the_same"),
    [
        ("chatml", {"messages": [USER, REPLY, USER, REPLY, USER], "system": "Be brief."}, True),
        ("chatml", {"messages": [USER, REPLY | {"weight": 1}], "tools": TOOLS}, True),  # it shows no tools
        ("chatml", {"conversations": [{"from": "human", "value": "<|im_end|>"}, {"from": "gpt", "value": "a"}]}, True),
        ("chatml", {"instruction": "Go", "input": "on", "output": "Yes."}, True),
        ("chatml", {"instruction": "Go", "output": "Yes.", "history": [["a", "b"]]}, False),
        ("chatml", {"instruction": "Go", "Input": "on", "output": "Yes."}, False),
        ("chatml", {"messages": [USER, REPLY | {"weight": 0}, USER, REPLY]}, False),
        ("chatml", {"messages": [USER, REPLY, USER, REPLY | {"role": "AI"}]}, False),
        ("chatml", {"messages": [USER | {"content": PARTS}, REPLY]}, False),
        ("qwen 3 with tools", {"messages": [USER, REPLY]}, True),
        ("qwen 3 with tools", {"messages": [USER, REPLY], "tools": TOOLS}, False),
        ("qwen 3 with tools", {"messages": [USER, REPLY | {"reasoning_content": "So."}]}, False),
        ("qwen 3 with tools", {"messages": [USER | {"content": "<tool_call>"}, REPLY]}, False),
        ("mistral", {"messages": [USER, REPLY, USER, REPLY], "system": "Be brief."}, False),
    ],
)
def test_its_hashes_match_only_for_the_same_examples(family, record, is_the_same, model, tmp_path):
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    tokenizer = chat_tokenizer(FAMILIES[family].template, FAMILIES[family].end)
    settings = Settings(model={}, data=DataSettings((str(path),), validation_fraction=0))
    data = RunData(settings, tokenizer, False, Reporter())
    Chat().feed(StageSettings(name="chat", objective={"name": "chat"}, steps=1, batch_size=1), model, data, [0])
    recorded = dict(data.hashes)
    del recorded["examples of stage chat"]
    data.recognise(recorded, release=2)
    assert (data.hashes == recorded) == is_the_same


def test_the_hash_of_the_examples_sees_one_changed_target():
    def hashed(is_reply):
        conversation = Conversation([Passage(np.arange(3), np.array(is_reply))], False, False)
        return fingerprint(Examples([conversation], [], None, ""))

    assert hashed([False, True, True]) == hashed([False, True, True]) != hashed([False, False, True])
