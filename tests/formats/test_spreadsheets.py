import csv
import io

import pytest

from ssmjax import Reporter, UserError
from ssmjax.formats.sources import find_files
from ssmjax.formats.streams import Listener
from ssmjax.settings.schema import DataSettings

TEXTS = ['She said, "Look."\n\nHe did; twice.', "café | tea\tor not", "=1+1", "plain, with a comma"]
TABLE = [["id", "text", "stars"], *([number, text, "4,5"] for number, text in enumerate(TEXTS))]


def saved(rows=TABLE, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (source,) = find_files([str(tmp_path / name)], DataSettings(**settings), Reporter(), "training").used
        return list(map("".join, source.documents(DataSettings(**settings), Listener())))

    return read


FORMS = {
    **{f"delimiter {it!r}": saved(delimiter=it) for it in ",;\t|"},
    "every cell quoted": saved(quoting=csv.QUOTE_ALL, delimiter=";"),
    "Excel's UTF-8": saved().encode("utf-8-sig"),
    "Excel's UTF-8, with semicolons": saved(delimiter=";").encode("utf-8-sig"),
    "Excel's line that names the delimiter": "sep=;\r\n" + saved(delimiter=";"),
    "Macintosh": saved().replace("\r\n", "\r"),
    "titles and empty rows": saved([["Stories, 2026", "", ""], ["", "", ""], *TABLE[:2], [], *TABLE[2:], ["", "", ""]]),
    "empty columns": saved([["", *row, "", ""] for row in TABLE]),
    "an untidy header": saved([["ID", " Text ", "Stars"], *TABLE[1:]]),
    "two files joined": saved(TABLE[:3]) + "\ufeff" + saved([TABLE[0], *TABLE[3:]]),
    "one column": saved([row[1:2] for row in TABLE]),
    "one column, where commas need no quotes": saved([row[1:2] for row in TABLE], delimiter=";"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_ordinary_way_of_saving_gives_the_same_documents(read, form):
    assert read(FORMS[form]) == TEXTS


def test_excels_unicode_text(read):
    assert read(saved(delimiter="\t").encode("utf-16"), "table.txt") == TEXTS


def test_a_tsv_without_quoting_keeps_its_quotations(read):
    assert read('text\tlabel\n"No," she said.\t0\n"Unclosed\t1\n', "a.tsv") == ['"No," she said.', '"Unclosed']


def test_a_space_after_each_comma(read):
    assert read('id, text\n1, "a, b"\n2, c\n') == ["a, b", "c"]


def test_columns_by_number_need_no_header(read):
    assert read(saved(TABLE[1:]), field="2") == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,a\n2,b\n3,c, and d\n", "line 4: 3 cells, under a header of 2"),
        ('id,text\n1,a\n2,"cut\nshort', "line 3: not valid CSV"),
        ("id,type,body\n1,text,Hello\n2,text,World\n", "no field 'text'"),
        ("text,text\na,b\n", "two columns named 'text'"),
        ("id;story\n1;a, b\n", "no field 'text' .*'id', 'story'"),
    ],
)
def test_what_is_unclear_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)
