import bz2
import gzip
import lzma
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssmjax.errors import UserError
from ssmjax.formats import text
from ssmjax.formats.streams import BLOCK_BYTES, Listener, zstd

CLEAN = "The café was “naïve” — €5.\n\n\tÉté à Zürich, groß“.\n"
SAVED = {
    "utf-8": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
    "concatenated-marks": CLEAN[:9].encode("utf-8-sig") + CLEAN[9:].encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zstandard": zstd.compress(CLEAN[:9].encode()) + zstd.compress(CLEAN[9:].encode()),
    "xz": lzma.compress(CLEAN.encode()),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    **{name: f"\ufeff{CLEAN}".encode(name) for name in ("utf-16-be", "utf-32-be")},
}


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="auto"):
        path = tmp_path / "sample.txt"
        path.write_bytes(content)
        return list(text.read_text(path, encoding, Listener()))

    return read


@pytest.mark.parametrize("form", SAVED)
def test_every_ordinary_way_of_saving_gives_the_same_text(read, form):
    assert read(SAVED[form]) == [CLEAN]


@pytest.mark.parametrize(
    ("content", "offset"),
    [
        pytest.param("Ağaç ışığı".encode("cp1254"), 1, id="turkish"),
        pytest.param(CLEAN.encode("cp1252"), 7, id="western"),
        pytest.param(CLEAN.encode("utf-16-le"), 14, id="utf-16 without a mark"),
        pytest.param(b"a" * (BLOCK_BYTES - 1) + b"\xe9t", BLOCK_BYTES - 1, id="at the end of a block"),
        pytest.param("é".encode() + b"a" * BLOCK_BYTES + b"\xe9 ", BLOCK_BYTES + 2, id="utf-8 then cp1252"),
        pytest.param("café ".encode() + b"caf\xe9 ", 9, id="a stray byte"),
        pytest.param(b"caf\xe9 " + "café".encode(), 3, id="cp1252 then utf-8"),
        pytest.param("café €".encode()[:-1], 6, id="cut short"),
        pytest.param("1. Привет, мир".encode("cp1251"), 3, id="russian"),
        pytest.param("ab こんにちは".encode("shift_jis"), 3, id="japanese"),
        pytest.param("abc".encode("utf-16")[:-1], 6, id="half a utf-16 unit"),
    ],
)
def test_what_cannot_be_decided_is_reported_with_its_offset(read, content, offset):
    with pytest.raises(UserError, match=f"sample.txt.* offset {offset:,}\\..*data.encoding"):
        read(content)


def test_a_named_encoding_settles_it_but_a_byte_order_mark_outranks_it(read):
    assert read("Привет".encode("cp1251"), "cp1251") == ["Привет"]
    assert read("Привет".encode("utf-16-le"), "UTF-16LE") == ["Привет"]
    assert read("Ağaç ışığı".encode("cp1254"), "cp1254") == ["Ağaç ışığı"]
    with pytest.raises(UserError, match=r"no byte-order mark.*utf-16-le"):
        read("Привет".encode("utf-16-be"), "UTF16")
    assert read("Привет".encode("utf-16"), "cp1251") == ["Привет"]


@pytest.mark.parametrize("name", ["utf-9", "base64", "idna"])
def test_an_unknown_encoding_is_refused(read, name):
    with pytest.raises(UserError, match=f"Unknown encoding '{name}'"):
        read(b"text", name)


@pytest.mark.parametrize("content", ["acgt" * 50 + "µ", "a" * 1000 + "été", "N€ow we shall g", "cafÃ© itâ€™s"])
def test_valid_utf_8_is_never_guessed_at(read, content):
    assert read(content.encode()) == [content]


def test_stray_zero_bytes_do_not_make_a_file_utf_16(read):
    assert read(b"one\0two\0and some more") == ["one\0two\0and some more"]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_a_truncated_archive_is_reported(read, compress):
    with pytest.raises(UserError, match=r"Cannot read .*sample\.txt"):
        read(compress(CLEAN.encode())[:-12])


@given(st.lists(st.text("ae \r\n\ufeff\u0301\u0323\u1112\u1161\u11ab\u0b47\u0b3e", max_size=4), max_size=8))
def test_normalising_a_stream_equals_normalising_the_whole(texts):
    assert "".join(text._normalised(texts)) == text.normalise("".join(texts))


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_a_separators_line_ends_a_document_wherever_blocks_end(size):
    whole = "<e>\none\n<e>\n\n  \ntwo <e>\n<e> three\n" + "x" * 300 + "<e>\n <e> \n<e>\nfour\n<e>"
    blocks = [whole[start : start + size] for start in range(0, len(whole), size)]
    expected = ["one\n", "two <e>\n<e> three\n" + "x" * 300 + "<e>\n", "four\n"]
    assert list(map("".join, text.cut_into_documents(blocks, "<e>"))) == expected
    assert list(map("".join, text.cut_into_documents(blocks, ""))) == [whole]


def test_pieces_end_between_words_whatever_the_encoding(read):
    long = "déjà vu, again and again\n" * 60_000
    pieces = read(long.encode())
    assert pieces == read(long.encode("utf-16"))
    assert "".join(pieces) == long
    assert len(pieces) > 20 and all(piece.startswith(" ") for piece in pieces[1:])


def test_an_endless_word_is_cut_all_the_same(read):
    assert [len(piece) for piece in read(b"a" * (2 * text.PIECE_CHARACTERS + 1))] == [65536, 65536, 1]
