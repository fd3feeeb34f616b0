"""Small inputs in the shapes of public data sets, each with the value that it must give."""

import csv
import json
import math
import shutil

import numpy as np
import pytest
import tokenizers

import ssmjax
from ssmjax import Reporter, UserError
from ssmjax.data.corpus import load_corpus
from ssmjax.data.decisions import DecisionFormat
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.formats.streams import zstd
from ssmjax.settings.schema import DataSettings
from tests.support import DATA, SMALL_SSM
from tests.tokenizer_kinds import byte_level

CASES = DATA / "cases"
STORY = CASES / "story.txt"
PIECES = CASES / "sentencepiece-choices/tokenizer.json"
END = "<|endoftext|>"


def load(path, **settings):
    return load_corpus(DataSettings((str(CASES / path),), **{"validation_fraction": 0} | settings), Reporter())


def documents(path, split="train", **settings):
    corpus = load(path, tokenizer="bpe:257", **settings)
    return corpus.tokenizer.decode(getattr(corpus, split)).split(END)[:-1]


def rows(path):
    return [json.loads(line) for line in (CASES / path).read_text().splitlines()]


def decisions(path, tokenizer="byte", **fields):
    return [DecisionFormat(**fields).decision(row, named_tokenizer(str(tokenizer)), None) for row in rows(path)]


def spelt(decision):
    return [bytes([*decision.context, *branch]).decode() for branch in decision.branches]


def test_choices_get_the_ids_of_the_joined_text():
    truth, path = tokenizers.Tokenizer.from_file(str(PIECES)), "sentencepiece-choices/rows.jsonl"
    for row, decision in zip(rows(path), decisions(path, PIECES), strict=True):
        for choice, branch in zip(row["choices"], decision.branches, strict=True):
            assert [*decision.context, *branch] == truth.encode(row["context"] + choice, add_special_tokens=False).ids


@pytest.mark.parametrize("text", [STORY, CASES / "bpb/cjk.txt"], ids=["latin", "chinese"])
def test_bits_per_byte_counts_the_bytes_of_the_text(text):
    definition = CASES / "bpb/no-space-token.json"
    model = ssmjax.new_model("ssm-tiny", data=STORY, settings=SMALL_SSM | {"data.tokenizer": definition})
    scores = ssmjax.evaluate(model, data=text)
    counted = scores["loss"] * scores["tokens"] / math.log(2) / scores["bits_per_byte"]
    first = (
        tokenizers.Tokenizer.from_file(str(definition)).encode(text.read_text(), add_special_tokens=False).offsets[0]
    )
    assert counted == pytest.approx(len(text.read_text()[first[1] :].encode()))


@pytest.mark.parametrize(
    "fields", [{}, {"context_field": "question", "choices_field": "choices.text", "answer_field": "answerKey"}]
)
def test_a_rows_own_labels_decide(fields):
    found = decisions("arc-digit-keys/three.jsonl", **fields) + decisions("arc-digit-keys/four.jsonl", **fields)
    assert [it.answer.argmax() for it in found] == [0, 0, 2, 3]


def test_choices_in_separate_fields_and_a_blank_to_fill():
    (piqa,), (winogrande,), (mmlu,) = (
        decisions(f"two-option-rows/{it}.jsonl") for it in ("piqa", "winogrande", "mmlu")
    )
    assert spelt(piqa) == ["To dry a wet boot stuff it with paper", "To dry a wet boot fill it with soup"]
    assert spelt(winogrande) == [f"The lid did not fit the jar as the {it} was too wide." for it in ("lid", "jar")]
    assert [it.answer.argmax() for it in (piqa, winogrande, mmlu)] == [0, 0, 1]
    (named,) = decisions("two-option-rows/winogrande.jsonl", context_field="sentence", choices_field="option1,option2")
    assert (spelt(named), named.answer.argmax()) == (spelt(winogrande), 0)
    hellaswag = decisions("two-option-rows/hellaswag.jsonl")
    assert spelt(hellaswag[0])[0] == "A man lifts a kettle. He pours tea."
    assert [None if it.answer is None else it.answer.argmax() for it in hellaswag] == [0, 0, None]


def test_a_digit_that_could_be_an_index_or_a_fields_number_is_refused():
    row, fields = {"context": "a", "choice1": "b", "choice2": "c", "answer": "1"}, {"choices_field": "choice1,choice2"}
    with pytest.raises(UserError, match="ambiguous"):
        DecisionFormat(**fields).decision(row, named_tokenizer("byte"), None)
    for kind, right in {"index": 1, "label": 0}.items():
        assert DecisionFormat(**fields, answer_kind=kind).decision(row, named_tokenizer("byte"), None).answer[right]


def test_a_line_that_spells_the_end_of_a_text_ends_a_document(caplog):
    stories = (CASES / "endoftext/stories.txt").read_text().split(f"{END}\n")[:40]
    corpus = load("endoftext/stories.txt", tokenizer="bpe:300")
    assert (corpus.train == corpus.tokenizer.end_of_text).sum() == corpus.reading.documents == 40
    assert documents("endoftext/stories.txt") == stories
    assert bytes(load("endoftext/stories.txt").train).decode() == "".join(stories)
    assert not caplog.text


@pytest.mark.parametrize(
    ("path", "counts"),
    [("endoftext/stories.txt", {END: 40}), ("chatml/chat.jsonl", {"<|im_start|>": 20, "<|im_end|>": 20})],
)
def test_special_tokens_that_the_text_spells(path, counts, tmp_path, caplog):
    (definition := tmp_path / "tokenizer.json").write_text(byte_level(STORY.read_text()))
    ids = {text: tokenizers.Tokenizer.from_file(str(definition)).token_to_id(text) for text in counts}
    assert not np.isin(load(path, tokenizer=str(definition), separator="").train[:-1], list(ids.values())).any()
    assert all(f"{count} of {text}" in caplog.text for text, count in counts.items())
    assert "data.special_tokens=tokens" in caplog.text
    caplog.clear()
    tokens = load(path, tokenizer=str(definition), special_tokens="tokens").train
    assert {text: (tokens == token).sum() for text, token in ids.items()} == counts
    assert not caplog.text


def test_a_downloaded_folder_keeps_its_splits(cli):
    for split in ("train", "validation"):
        assert documents("dataset-folder/set", split) == [
            it["text"] for it in rows(f"dataset-folder/set/{split}.jsonl")
        ]
    printed = cli("prepare", "--data", CASES / "dataset-folder/set", "--tokenizer", "bpe:257").out
    table = {line[:14].strip(): line[14:].strip() for line in printed.splitlines()[2:]}
    assert table["trains on"].endswith("train.jsonl") and table["validates on"].endswith("validation.jsonl")
    assert all(it in table["left out"] for it in ("README.md", "paper.pdf (a PDF)", "test.jsonl (the test split)"))
    assert (table["documents"], table["unknown tokens"], table["bytes a token"]) == ("24", "0", "0.99")
    assert table["starts with"] == repr(rows("dataset-folder/set/train.jsonl")[0]["text"])
    assert any("TEST" in it for it in documents("dataset-folder/set", keep_splits=False))


def test_scoring_a_data_set_reads_its_validation_split():
    model, folder = ssmjax.new_model("ssm-tiny", data=STORY, settings=SMALL_SSM), CASES / "dataset-folder/set"
    assert ssmjax.evaluate(model, data=folder) == ssmjax.evaluate(model, data=folder / "validation.jsonl")


def test_a_csv_gives_one_column():
    with (CASES / "csv/stories.csv").open(newline="") as file:
        assert documents("csv/stories.csv") == [row["text"] for row in csv.DictReader(file)]
    with pytest.raises(UserError, match=r"no field 'story' .*'id', 'text'"):
        load("csv/stories.csv", field="story")
    assert documents("csv/stories.csv", format="text") == [(CASES / "csv/stories.csv").read_text()]


def test_llm_c_shards(tmp_path):
    corpus = load("llmc-shards", tokenizer="ids:50257")
    assert (len(corpus.train), len(corpus.validation)) == (600, 200)
    assert corpus.train.tobytes() == (CASES / "llmc-shards/web_train_000001.bin").read_bytes()[1024:]
    np.array([20240801, 7, 3, *[0] * 253, 128_000, 5, 70_000], "<u4").tofile(wide := tmp_path / "wide.bin")
    assert load(wide, tokenizer="ids:128256").train.tolist() == [128_000, 5, 70_000]
    wide.write_bytes(wide.read_bytes()[:-4])
    with pytest.raises(UserError, match="promises 3 ids, but it holds 2"):
        load(wide, tokenizer="ids:128256")


def test_arrow_and_zstandard(tmp_path):
    import pyarrow

    table = pyarrow.ipc.open_stream(CASES / "save-to-disk/set/data-00000-of-00001.arrow").read_all()
    assert documents("save-to-disk/set") == table["text"].to_pylist()
    for split in ("train", "test"):
        shutil.copytree(CASES / "save-to-disk/set", tmp_path / split)
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert documents(tmp_path) == table["text"].to_pylist()
    lines = zstd.decompress((CASES / "zstd/shard.jsonl.zst").read_bytes()).splitlines()
    assert documents("zstd/shard.jsonl.zst") == [json.loads(line)["text"] for line in lines]


def test_rows_that_are_lines_can_be_joined(caplog):
    assert len(documents("wikitext-rows/rows.jsonl")) == 24 and "data.join_rows=true" in caplog.text
    lines = [row["text"] or "\n" for row in rows("wikitext-rows/rows.jsonl")]
    assert documents("wikitext-rows/rows.jsonl", join_rows=True) == ["".join(lines)]


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("messages.jsonl", "User: The miller found the boat.\n\nAssistant: The fox sold the map."),
        ("sharegpt.json", "User: The fox found a lamp.\n\nAssistant: A goat found the gate."),
        ("alpaca.json", "User: Repeat this.\n\nThe miller mended the map.\n\nAssistant: The miller mended the map."),
    ],
)
def test_instructions_are_read_as_conversations(name, first):
    assert documents(f"instructions/{name}")[0] == first


def test_a_role_may_be_padded_or_punctuated_but_not_empty(tmp_path):
    def read(*roles):
        turns = [{"role": role, "content": "Hi"} for role in roles]
        (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
        return documents(tmp_path / "chat.jsonl")

    assert read(" user ", "GPT:", "\uff35ser.") == ["User: Hi\n\nAssistant: Hi\n\nUser: Hi"]
    with pytest.raises(UserError, match="line 1: each of 'messages' must be like"):
        read("user", "")
