"""Which rows and columns a table has."""

from pathlib import Path

import pandas
import pytest

from loomtrain import UserError
from loomtrain.data import Source
from loomtrain.data.sources.csv import Dialect


def rows_of(content, **options):
    Path("a.csv").write_text(content)
    return list(Source("a.csv", **options).rows())


def lines_and_texts(content, **options):
    return [(row.location.line, row.values["text"]) for row in rows_of(content, **options)]


EMPTY_ROWS = {
    'text\nsoup\n""\nrice\n': [(2, "soup"), (3, ""), (4, "rice")],
    'text\nsoup\n""\n': [(2, "soup"), (3, "")],
    "\ntext\n\nsoup\n\n\nrice\n\n": [(3, ""), (4, "soup"), (5, ""), (6, ""), (7, "rice")],
    ",\nid,text\n1,soup\n,\n\n \n2,rice\n": [(3, "soup"), (4, ""), (7, "rice")],
}


@pytest.mark.parametrize("content", EMPTY_ROWS)
class TestEmptyRows:
    def test_are_kept_on_request(self, content):
        assert lines_and_texts(content, keeps_empty_rows=True) == EMPTY_ROWS[content]

    def test_are_skipped_otherwise(self, content):
        assert lines_and_texts(content) == [row for row in EMPTY_ROWS[content] if row[1]]


def test_a_table_without_a_header_may_begin_with_an_empty_row():
    rows = rows_of(",\n1,soup\n", dialect=Dialect(("id", "text")), keeps_empty_rows=True)
    assert [row.is_empty for row in rows] == [True, False]


def test_columns_without_a_title_are_named_as_pandas_names_them():
    rows = rows_of(",,text,,label\n1,2,soup,3,good\n")
    assert [row.values for row in rows] == pandas.read_csv("a.csv", dtype=str).to_dict("records")


def test_a_column_without_a_title_replaces_none_that_has_its_name():
    [row] = rows_of(",Unnamed: 0,text\n1,2,soup\n")
    assert list(row.values.values()) == ["1", "2", "soup"]


def test_a_value_under_a_last_empty_title_is_refused_with_both_readings():
    with pytest.raises(UserError, match=r"Quote a text that holds ','\. If .* name them in line 1"):
        rows_of("text,label,\nsoup,good,\nrice,bad,check this\n")
