"""What is held out, when no validation data is named."""

import gzip
import json
import random

import numpy as np
import pytest

from ssmjax import Reporter
from ssmjax.data.corpus import load_corpus
from ssmjax.data.examples import load_examples
from ssmjax.data.tokenizers import named_tokenizer, subword
from ssmjax.settings.schema import DataSettings


def lines(name, count):
    draw = random.Random(name)
    return [f"{name} {number} {draw.getrandbits(64):x}\n" for number in range(count)]


def records(texts):
    return "".join(json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(texts))


@pytest.fixture
def split(tmp_path):
    def split(files, **settings):
        """The lines on each side."""
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        corpus = load_corpus(DataSettings((str(tmp_path),), **settings), Reporter())
        texts = (
            corpus.tokenizer.decode(it).replace(subword.END_OF_TEXT, "") for it in (corpus.train, corpus.validation)
        )
        return [text.splitlines(keepends=True) for text in texts]

    return split


def test_every_file_gives_its_end_and_a_small_last_one_is_trained_on(split):
    large, small = lines("large", 9000), lines("small", 50)
    train, validation = split({"a.txt": "".join(large), "z.txt": "".join(small)})

    def last_tenth(text):
        return text[-(len(text) // 10) - 1 :].splitlines(keepends=True)[1:]  # its whole lines

    assert validation == last_tenth("".join(large)) + last_tenth("".join(small))
    held_out = set(validation)
    assert train == [line for line in large + small if line not in held_out]


def test_a_copied_file_leaks_nothing(split):
    text = "".join(lines("copied", 500))
    train, validation = split({"a.txt": text, "b.txt": "".join(lines("other", 500)), "c.txt": text})
    assert 140 <= len(validation) <= 150
    assert not set(train) & set(validation)


@pytest.mark.parametrize("form", ["records", "small files", "separated"])
def test_records_are_chosen_by_content_whatever_their_order_or_copies(split, form):
    texts = lines("early", 180) + lines("late", 20)
    twice = texts + texts[::-1]
    files = {
        "records": {"a.jsonl": records(twice)},
        "small files": {f"{number}.txt": text for number, text in enumerate(twice)},
        "separated": {"a.txt": "<|endoftext|>\n".join(texts), "b.txt": "<|endoftext|>\n".join(texts[::-1])},
    }
    train, validation = split(files[form])
    assert sorted(train + validation) == sorted(twice)
    assert (len(validation), len(set(validation))) == (40, 20)
    assert len(set(texts[-20:]) & set(train)) >= 15


def test_too_few_records_each_give_their_end(split):
    books = [lines(name, 100) for name in "abc"]
    _, validation = split({"a.jsonl": records(map("".join, books))})
    assert {line for book in books for line in book[-9:]} <= set(validation) and len(validation) <= 30


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_limit_is_shared_among_the_files_and_loses_no_text(split, pack):
    one, two, rows = (lines(name, 3000) for name in ("one", "two", "row"))
    files = {"a.txt": "".join(one), "b.jsonl": records(rows), "c.txt": "".join(two)}
    train, validation = split({name: pack(text.encode()) for name, text in files.items()}, validation_limit=6000)
    assert sorted(train + validation) == sorted(one + two + rows)
    assert 4000 < len("".join(validation)) <= 6000
    assert all(sum(line.startswith(name) for line in validation) > 40 for name in ("one", "two", "row"))


def test_every_tokenizer_holds_out_the_same_text_and_bpe_learns_from_none_of_it(split, monkeypatch):
    samples = []
    monkeypatch.setattr(subword, "_break_long_runs", lambda texts: samples.append("".join(texts)) or texts)
    files = {"a.txt": "".join(lines("text", 300)), "b.jsonl": records(lines("row", 300))}
    train, validation = split(files, tokenizer="bpe:300")
    assert [train, validation] == split(files) == split(files, tokenizer="char")
    assert samples == ["".join(train)]


def test_each_file_of_ids_gives_its_end(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    np.save(tmp_path / "b.npy", np.arange(100, 110))
    corpus = load_corpus(DataSettings((str(tmp_path),), tokenizer="ids:110"), Reporter())
    assert corpus.train.tolist() == [*range(90), *range(100, 109)]
    assert corpus.validation.tolist() == [*range(90, 100), 109]


def test_a_stored_runs_settings_hold_out_the_end_of_the_joined_text(tmp_path):
    texts = ["one\n<|endoftext|>\n" * 5, "the last!\n"]
    for name, text in zip("ab", texts, strict=True):
        (tmp_path / name).write_text(text)
    corpus = load_corpus(DataSettings((str(tmp_path),), split="end", separator=""), Reporter())
    assert [bytes(it).decode() for it in (corpus.train, corpus.validation)] == texts


def test_conversations_are_chosen_by_content(tmp_path):
    prompts = lines("prompt", 100)
    rows = [{"id": number, "instruction": it, "output": "Yes."} for number, it in enumerate(prompts * 2)]
    (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def load(**settings):
        data = DataSettings((str(path),), **settings)
        return load_examples(data, named_tokenizer("byte"), lambda record: record["instruction"], Reporter())

    spread, end = load(), load(split="end")
    assert (len(spread.train), len(spread.validation)) == (180, 20)
    assert not set(spread.train) & set(spread.validation)
    assert end.validation == prompts[-20:] and end.digest != spread.digest
    assert load(strict=False, split="end", separator="", encoding="cp1252").guessed_digest == end.digest
