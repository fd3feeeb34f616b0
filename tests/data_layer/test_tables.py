"""Tables as people make them: any capitals, numbers for texts, and their own words for roles."""

import json

import pytest

import ssmjax
from ssmjax import Reporter
from ssmjax.data.decisions import DecisionFormat
from ssmjax.data.tasks import read_questions
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.settings.schema import DataSettings
from tests.chat_families import ASK, TURNS, chat_tokenizer

WHOLE = {"data.validation_fraction": 0}


def talk(*roles):
    return json.dumps({"messages": [{"role": role, "content": str(at)} for at, role in enumerate(roles)]})


@pytest.mark.parametrize(
    ("name", "content", "prompt", "reply"),
    [
        ("a.csv", "Instruction,Input,Output\nSay,Salut,Hello", "<|user|>Say\n\nSalut", "Hello"),
        ("a.csv", "instruction,Input,output\nSay,Salut,Hello", "<|user|>Say\n\nSalut", "Hello"),
        ("a.csv", "System,instruction,output\nBe brief,Say,Hello", "Be brief<|user|>Say", "Hello"),
        ("a.csv", "Prompt,Completion\n[1],[2]", "<|user|>[1]", "[2]"),
        ("a.jsonl", '{"instruction": "Square", "input": 12, "output": 144}', "<|user|>Square\n\n12", "144"),
        ("a.jsonl", '{"instruction": "Sort", "input": [2, 0], "output": [0, 2]}', "<|user|>Sort\n\n[2, 0]", "[0, 2]"),
        ("a.jsonl", '{"instruction": "Sum", "input": "", "context": "Long", "output": 0}', "<|user|>Sum\n\nLong", "0"),
        ("a.jsonl", '{"instruction": "Go", "input": NaN, "history": NaN, "output": "a"}', "<|user|>Go", "a"),
        ("a.jsonl", talk("Human", "AI"), "<|user|>0", "1"),
        ("a.jsonl", talk("user:", "assistant "), "<|user|>0", "1"),
    ],
)
def test_a_chat_keeps_every_column(name, content, prompt, reply, tmp_path):
    (tmp_path / name).write_text(content)
    [source] = ssmjax.prepare(tmp_path / name, settings=WHOLE)["sources"]
    assert source["chat_example"] == [[(f"{prompt}<|assistant|>", False), (f"{reply}<|endoftext|>", True)]]
    assert source["start"].endswith(f"{prompt.partition('<|user|>')[2]}\n\nAssistant: {reply}")


def test_an_unknown_role_is_refused_with_a_remedy_that_works(cli, tmp_path):
    (data := tmp_path / "a.jsonl").write_text(talk("user", "assistant") + "\n" + talk("Narrator", "bot"))
    command = "prepare", "--data", data, "--set", "data.validation_fraction=0"
    error = cli(*command, status=2).err
    assert "line 2: the role 'narrator' is unknown" in error and "--set data.roles.narrator=user" in error
    cli(*command, "--set", "data.roles.narrator=user")
    assert "'speaker'" in cli(*command, "--set", "data.roles.narrator=speaker", status=2).err


def test_a_record_with_a_text_of_its_own_may_have_any_roles(tmp_path, caplog):
    (data := tmp_path / "a.jsonl").write_text(json.dumps(json.loads(talk("Ann", "Bo")) | {"text": "Hello"}))
    [source] = ssmjax.prepare(data, settings=WHOLE)["sources"]
    assert (source["start"], source["chat_example"]) == ("Hello", [])
    assert "`train chat` would refuse" in caplog.text


def test_prepare_marks_what_is_learned_in_a_models_own_format(cli, tmp_path):
    (data := tmp_path / "a.jsonl").write_text(talk("user", "assistant"))
    chat_tokenizer(TURNS + ASK).save(tmp_path / "tokenizer")
    shown = cli("prepare", "--data", data, "--tokenizer", tmp_path / "tokenizer", "--set", "data.validation_fraction=0")
    assert shown.out.endswith("<|im_start|>user\n0<|im_end|>\n<|im_start|>assistant\n⟦1<|im_end|>⟧\n")


@pytest.mark.parametrize(
    ("content", "documents", "start"),
    [
        ('id\ttext\n1\t"Hello\n2\tworld\n3\tbye"\n4\tlast\n', 4, '"Hello'),
        ('id\ttext\n1\t"Hello\nworld"\n2\tlast\n', 2, "Hello\nworld"),
        ('id\ttext\n1\t"if x:\n\ty"\n2\tlast\n', 2, "if x:\n\ty"),
    ],
)
def test_stray_quotes_join_no_rows(content, documents, start, tmp_path):
    (tmp_path / "a.tsv").write_text(content)
    [source] = ssmjax.prepare(tmp_path / "a.tsv", settings=WHOLE)["sources"]
    assert source["documents"] == documents and source["start"].startswith(start)


@pytest.mark.parametrize(
    "record",
    [
        {"Question": "Twelve squared?", "Choices": '["24", "144"]', "Answer": "B"},
        {"QUESTION": "Twelve squared?", "Choices": {"Text": ["24", "144"], "Label": ["1", "2"]}, "AnswerKey": "2"},
        {"question": "Twelve squared?", "choices": [24, 144], "answer": 144},
        {"question": "Twelve squared?", "choices": [24, 144], "answer": 1},
    ],
)
def test_a_decision_in_any_case_and_with_numbers(record):
    decision = DecisionFormat().decision(record, tokenizer := named_tokenizer("byte"), None)
    assert list(map(tokenizer.decode, [decision.context, *decision.branches])) == ["Twelve squared?", " 24", " 144"]
    assert decision.answer.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("task", "name", "content"),
    [
        ("piqa", "a.csv", "Goal,Sol1,Sol2,Label\nSquare,24,144,1"),
        ("piqa", "a.jsonl", '{"goal": "Square", "sol1": 24, "sol2": 144, "label": 1}'),
        ("arc", "a.csv", """Question,Choices,AnswerKey\nSquare,"{'text': [24, 144], 'label': ['A', 'B']}",B"""),
    ],
)
def test_so_is_a_task(task, name, content, tmp_path):
    (tmp_path / name).write_text(content)
    [(_, question)] = read_questions(task, DataSettings((str(tmp_path / name),)), Reporter())
    assert question == ([("Question: Square\nAnswer:", text) for text in ("24", "144")], 1)
