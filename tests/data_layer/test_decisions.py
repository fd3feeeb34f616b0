import json

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as some

from ssmjax import Reporter, UserError
from ssmjax.data.decisions import DecisionFormat
from ssmjax.data.examples import load_examples
from ssmjax.data.packing import deal, fill_rows, round_up
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.settings.schema import DataSettings

BYTES = named_tokenizer("byte")
ROW = {"context": "I saw a", "choices": [" cat", " dog", " A"], "answer": 1}


def parse(changes, limit=None, **options):
    return DecisionFormat(**options).decision(ROW | changes, BYTES, limit)


@pytest.mark.parametrize("answer", [1, 1.0, "1", "B", "b", "(B)", " dog", "dog", [0, 1, 0], [0, 0.99, 0]])
def test_an_answer_is_an_index_a_letter_a_text_or_probabilities(answer):
    assert parse({"answer": answer}).answer.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": "A"}, "ambiguous: choice 2 by its text or choice 0 by its letter"),
        ({"choices": ["1", "2"], "answer": "1"}, "ambiguous"),
        ({"choices": ["yes", "yes"], "answer": "yes"}, "ambiguous"),
        *(({"answer": it}, "names none") for it in (3, -1, 0.5, True, "D", "bird", {}, float("nan"))),
        *(({"answer": it}, "3 probabilities") for it in ([1, 0], [1, 1, 0], [2, -1, 0], ["1", 0, 0], [])),
        ({"context": None}, "'context' is missing or null.*context_field"),
        ({"choices": ["one"]}, "at least two"),
        ({"choices": [None, "b"]}, "at least two texts"),
        ({"choices": [1, 2]}, "ambiguous.*Use --set objective.answer_kind"),
        ({"choices": ["a", ""]}, "choice 1 is empty"),
        ({"context": "a" * 20_000}, "at most 16,384"),
    ],
)
def test_what_is_unclear_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        parse(changes)


def test_settings_settle_ambiguity_and_reach_other_fields():
    assert [parse({"answer": "A"}, answer_kind=kind).answer.argmax() for kind in ("letter", "text")] == [0, 2]
    assert parse({"choices": ["1", "2", "3"], "answer": 2}, answer_kind="text").answer.argmax() == 1
    assert parse({"choices": ["A", "B"], "answer": "B"}).answer.argmax() == 1  # both readings agree
    nested = parse({"options": {"text": ["x", "y"]}, "answer": ""}, choices_field="options.text", separator=" ")
    assert ([BYTES.decode(it) for it in nested.branches], nested.answer) == ([" x", " y"], None)


def test_a_context_loses_its_start_to_fit():
    assert BYTES.decode(parse({}, limit=6).context) == "w a"
    assert [parse({}, limit=limit).shortened for limit in (9, 10)] == [True, False]
    assert BYTES.decode(parse({}, context_tokens=5).context) == "saw a"
    assert parse({"context": ""}).context.tolist() == [BYTES.start_token]
    with pytest.raises(UserError, match="at most 3"):
        parse({}, limit=3)


def load(path, **settings):
    return load_examples(DataSettings((str(path),), **settings), BYTES, parse, Reporter())


def test_files_are_split_and_a_fault_is_given_its_line(tmp_path):
    rows = [{"context": str(n)} for n in range(20)]
    (path := tmp_path / "rows.jsonl").write_text("\r\n".join(map(json.dumps, rows)), "utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for examples in (load(path), load(tmp_path / "rows.parquet")):
        assert (len(examples.train), [BYTES.decode(it.context) for it in examples.validation]) == (18, ["3", "13"])
    with pytest.raises(UserError, match="both training and validation"):
        load(path, validation_paths=(str(path),))
    path.write_text('{}\n\n{"answer": "A"}\n')
    with pytest.raises(UserError, match=r"rows.jsonl, line 3: the answer 'A' is ambiguous"):
        load(path)


@given(some.lists(some.integers(1, 700), max_size=40))
def test_rows_hold_every_example_once(lengths):
    rows = fill_rows(lengths)
    assert sorted(index for row, _ in rows for index in row) == list(range(len(lengths)))
    for row, length in rows:
        total = sum(lengths[index] for index in row)
        assert total <= length <= 1.25 * total + 3
        assert total <= 512 or len(row) == 1


def test_dealing_evens_lengths_out_so_that_few_shapes_are_needed():
    lengths = np.random.default_rng(0).integers(50, 400, size=256)
    groups = deal(np.arange(256), lengths, 64)
    assert sorted(groups.flat) == list(range(256))
    assert len({round_up(int(total), 16) for total in lengths[groups].sum(axis=1)}) <= 3
