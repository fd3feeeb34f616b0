import json
import tracemalloc
from datetime import UTC, datetime, time, timedelta

import pyarrow.parquet
import pytest

from ssmjax.errors import UserError
from ssmjax.formats import records
from ssmjax.formats.conversations import Message, conversation
from ssmjax.formats.sources import Source
from ssmjax.formats.streams import Listener
from ssmjax.settings.schema import DataSettings

TEXTS = ["one\u2028line", "café\n\u0303", "", "x\x85y"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def texts(path, kind, field):
    return map("".join, Source(path, kind, 0).documents(DataSettings(field=field), Listener()))


def read(folder, content, field="text"):
    path = folder / "data.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(texts(path, "json", field))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("\ufeff" + "\n\n".join(LINES) + "\n \n", id="mark and blank lines"),
        pytest.param("\r\n".join(LINES).encode("utf-16"), id="utf-16 and crlf"),
        pytest.param(json.dumps(RECORDS), id="array"),
        pytest.param("\n".join(json.dumps(record, indent=2) for record in RECORDS), id="indented"),
    ],
)
def test_ordinary_layouts_give_the_same_documents(tmp_path, content):
    assert read(tmp_path, content) == TEXTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": null}', "'text' is null"),
        ('{"text": ["a"]}', "'text' is of type list"),
        ('{"body": "a"}', "no field 'text' .*'body'.*data.field"),
        ('{"text": "cut sh', "not valid JSON"),
        ("17", "expected an object"),
        pytest.param('{"a":' * 100_000, "too deeply nested", id="nested"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(tmp_path, line, message):
    with pytest.raises(UserError, match=f"data.jsonl, line 3: {message}"):
        read(tmp_path, f"{LINES[0]}\n\n{line}\n{LINES[1]}\n")


def test_a_large_file_streams_and_its_lines_are_still_counted(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text((json.dumps({"body": "word " * 400}) + "\n") * 10_000 + "{")
    count = 0
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="line 10001:"):
            for document in texts(path, "json", "body"):
                count += document == "word " * 400
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 10_000
    assert peak < path.stat().st_size / 2


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    content = json.dumps({"text": "a" * 3_000_000})
    assert read(tmp_path, content) == ["a" * 3_000_000]
    monkeypatch.setattr(records, "RECORD_CHARACTERS", 1_000_000)
    with pytest.raises(UserError, match="no record ends within 1,000,000"):
        read(tmp_path, content)


def test_parquet(tmp_path):
    import pyarrow
    from pyarrow import parquet

    path = tmp_path / "data.parquet"
    parquet.write_table(pyarrow.table({"text": TEXTS, "title": ["a", "b", None, "d"]}), path, row_group_size=3)
    assert list(texts(path, "parquet", "text")) == TEXTS
    with pytest.raises(UserError, match="row 3: 'title' is null"):
        list(texts(path, "parquet", "title"))
    with pytest.raises(UserError, match="it has 'text', 'title'"):
        list(texts(path, "parquet", "body"))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="as Parquet"):
        list(texts(path, "parquet", "text"))


def test_an_array_that_is_cut_off_between_records_is_refused(tmp_path):
    for content in (json.dumps(RECORDS)[:-1], json.dumps(RECORDS, indent=1)[:-2] + ",\n"):
        with pytest.raises(UserError, match="cut off"):
            read(tmp_path, content)


def test_what_python_writes_and_strict_json_forbids_is_read(tmp_path):
    rows = [{"text": "a", "score": float("nan")}, {"text": "b\ud83d"}, {"text": "c", "id": 10**30}]
    assert read(tmp_path, "".join(json.dumps(row) + "\n" for row in rows)) == ["a", "b\ufffd", "c"]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("title,text", ["T\n\nbody", "other"]),
        ("{n}. {title}:\\n{text}", ["1. T:\nbody", "2. :\nother"]),
        ("{title}", ["T", ""]),
        ("about.author", ["Ann", "Bo"]),
        ("a,b", ["x", "y"]),  # a field that has this very name
    ],
)
def test_several_fields_or_a_template(tmp_path, field, expected):
    rows = [
        {"n": 1, "title": "T", "text": "body", "about": {"author": "Ann"}, "a,b": "x"},
        {"n": 2, "title": None, "text": "other", "about": {"author": "Bo"}, "a,b": "y"},
    ]
    assert read(tmp_path, json.dumps(rows), field) == expected
    with pytest.raises(UserError, match="line 1: no field 'titel'"):
        read(tmp_path, json.dumps(rows), "{titel} {text}")


@pytest.mark.parametrize("opener", ["new_stream", "new_file"])
def test_arrow(tmp_path, opener):
    import pyarrow

    table, path = pyarrow.Table.from_pylist(RECORDS), tmp_path / "data.arrow"
    with getattr(pyarrow.ipc, opener)(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    assert list(texts(path, "arrow", "text")) == TEXTS
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match="as Arrow"):
        list(texts(path, "arrow", "text"))


def test_parts_get_a_line_each(tmp_path):
    joined = "Sum up\nCats purr."
    parts = [{"type": "text", "text": it} for it in ("Sum up", "Cats purr.")]
    written = {"messages": [{"role": "user", "content": parts}]}
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(written))
    source = Source(path, "json", 0)
    [(_, record)] = source.records(DataSettings(), Listener())
    assert record == written
    assert conversation(record) == [Message("user", joined)]
    for field in ("text", "messages"):
        documents = source.documents(DataSettings(field=field), Listener())
        assert list(map("".join, documents)) == [f"User: {joined}"]


def table_records(folder, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path := folder / "data.parquet")
    return [it for _, it in Source(path, "parquet", 0).records(DataSettings(), Listener())]


def test_nanoseconds_are_dropped_at_any_depth(tmp_path):
    stamp = pyarrow.timestamp("ns", "UTC")
    turn = pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.string(), "at": stamp})
    [record] = table_records(
        tmp_path,
        messages=pyarrow.array([[{"role": "user", "content": "Hi", "at": 1001}]], pyarrow.list_(turn)),
        created=pyarrow.array([1001], stamp),
        took=pyarrow.array([1001], pyarrow.duration("ns")),
        clock=pyarrow.array([1001], pyarrow.time64("ns")),
        edits=pyarrow.array([[("first", 1001)]], pyarrow.map_(pyarrow.string(), stamp)),
        pair=pyarrow.array([[1001, None]], pyarrow.list_(stamp, 2)),
    )
    moment = datetime(1970, 1, 1, microsecond=1, tzinfo=UTC)
    assert record == {
        "messages": [{"role": "user", "content": "Hi", "at": moment}],
        "created": moment,
        "took": timedelta(microseconds=1),
        "clock": time(microsecond=1),
        "edits": [("first", moment)],
        "pair": [moment, None],
    }


def test_a_date_beyond_python_s_is_refused_with_its_file(tmp_path):
    with pytest.raises(UserError, match=r"data\.parquet has a value that Python cannot hold"):
        table_records(tmp_path, created=pyarrow.array([2**50], pyarrow.timestamp("ms")))
