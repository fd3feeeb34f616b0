import gzip
import os
import pickle

import pytest

from ssmjax.errors import UserError
from ssmjax.formats.sources import find_files
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import DataSettings

RECORD = b'{"id": 1, "text": "hello"}\n'


def find(*patterns):
    return find_files(map(str, patterns), DataSettings(), Reporter(), "training").used


def test_folders_and_globs_are_read_in_order_of_name(tmp_path, caplog):
    for name in ("b.txt", "a [1].txt", "sub/c.md", ".git/config", ".hidden"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "picture.png").write_bytes(bytes(range(256)))
    (tmp_path / "sub/loop").symlink_to(tmp_path)

    def names(*patterns):
        return [source.path.name for source in find(*patterns)]

    assert names(tmp_path) == ["a [1].txt", "b.txt", "c.md"]
    assert "picture.png is not text" in caplog.text
    assert names(tmp_path / "sub/*.md", tmp_path / "*.txt") == ["c.md", "a [1].txt", "b.txt"]
    assert names(tmp_path / "a [1].txt") == ["a [1].txt"]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.JSONL.gz", gzip.compress(b'{"body": "hello"}', mtime=0), "json"),
        ("shard-0001", RECORD, "json"),
        ("a.txt", RECORD.decode().encode("utf-16"), "json"),
        ("a.txt", b'{"braces" open this story}', "text"),
        ("a.log", b"\x1b[32mgreen\x1b[0m\x0c\n" * 9, "text"),
        ("a.bin", b"\x01\x00\x02\x00", "ids"),
    ],
)
def test_kinds(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    assert [source.kind for source in find(tmp_path / name)] == [kind]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"%PDF-1.7 words", "a PDF"),
        (b"PK\x03\x04words", "zip archive"),
        (pickle.dumps({"stoi": {}}), "a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (bytes(byte for index in range(65) for byte in (index, 0)), "not text.*token_bits"),
    ],
)
def test_other_formats_are_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UserError, match=message):
        find(tmp_path / "file")


def test_paths_with_nothing_to_read(tmp_path):
    with pytest.raises(UserError, match="No file matches"):
        find(tmp_path / "*.txt")
    with pytest.raises(UserError, match="holds no data"):
        find(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="not a regular file"):
        find(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.txt", "plain words".encode("utf-16-le"), r"offset 1\..*data\.encoding"),
        ("b.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_folders_unreadable_data_is_not_skipped(tmp_path, name, content, message):
    (tmp_path / "a.txt").write_text("text")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        find(tmp_path)


@pytest.mark.parametrize(
    ("names", "trusted"),
    [("notes.md testing.md training.md", "training.md"), ("notes.txt training_tips.jsonl", "training_tips.jsonl")],
)
def test_a_topic_is_no_split_unless_names_are_trusted(tmp_path, names, trusted):
    for name in names.split():
        (tmp_path / name).write_bytes(RECORD if name.endswith(".jsonl") else b"words")
    for keep_splits, expected in [(None, names), (True, trusted)]:
        files = find_files([str(tmp_path)], DataSettings(keep_splits=keep_splits), Reporter(), "training")
        assert [source.path.name for source in files.used] == expected.split()
