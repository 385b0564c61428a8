"""Files as people save them."""

import bz2
import csv
import gzip
import json
import lzma
from pathlib import Path

import datasets
import pyarrow
import pytest
import zstandard
from helpers.zoo import write_rows
from pyarrow import parquet

from loomtrain import UserError
from loomtrain.data import Source
from loomtrain.data.diagnostics import Diagnostics
from loomtrain.data.sources.csv import Dialect
from loomtrain.data.sources.row import LONGEST_ROW

TEXTS = [
    "NA",
    "null",
    "007",
    "2024-01-02",
    'say "hi"; then, go',
    "two\nlines",
    "a\u2028b",
    "[bold]é$(x)",
]
ROWS = [{"text": text, "label": "ab"[index % 2]} for index, text in enumerate(TEXTS)]
COLUMNS = ("text", "label")


def write_sheet(path, delimiter=",", header=COLUMNS, padding=()):
    """Write as a spreadsheet does: with a byte-order mark, and with empty rows."""
    lines = [[*header, *padding]]
    lines += [[*row.values(), *padding] for row in ROWS]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([*lines[:3], [], ["", ""], *lines[3:], []])


def write_windows_jsonl(path):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    path.write_text("\r\n".join(lines) + "\r\n\r\n", "utf-8-sig")


def write_splits(path):
    test = datasets.Dataset.from_list(ROWS[:1])
    datasets.DatasetDict(test=test, train=datasets.Dataset.from_list(ROWS)).save_to_disk(str(path))


WRITERS = {
    "comma.csv": write_sheet,
    "semicolon.CSV": lambda path: write_sheet(path, ";", (" Text", "LABEL "), ("", "")),
    "tabs.tsv": lambda path: write_sheet(path, "\t"),
    "rows.jsonl": write_windows_jsonl,
    "lines.json": lambda path: write_rows(path, ROWS),
    "list.json": lambda path: path.write_text(json.dumps(ROWS, indent=2), "utf-8-sig"),
    "rows.parquet": lambda path: datasets.Dataset.from_list(ROWS).to_parquet(path),
    "saved": lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(str(path)),
    "splits": write_splits,
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstandard.compress,
}


def written(name):
    WRITERS[name](Path(name))
    return Path(name)


def read(location, **dialect):
    rows = []
    for row in Source(str(location), dialect=Dialect(**dialect)).rows():
        rows.append({name: row.text(name, f"data.{name}_column") for name in COLUMNS})
    return rows


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_of_a_file_gives_the_same_rows(name):
    assert read(written(name)) == ROWS


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["tabs.tsv", "rows.jsonl", "list.json"])
class TestACompressedFile:
    @pytest.fixture
    def packed(self, name, suffix):
        """It has two parts, as when `cat` joins two files."""
        content = written(name).read_bytes()
        compress = COMPRESSORS[suffix]
        path = Path(f"{name}.{suffix}")
        path.write_bytes(compress(content[:40]) + compress(content[40:]))
        return path

    def test_gives_the_same_rows(self, packed):
        assert read(packed) == ROWS

    def test_is_refused_if_it_is_truncated(self, packed):
        packed.write_bytes(packed.read_bytes()[:-9])
        with pytest.raises(UserError, match="cannot be read"):
            read(packed)


def test_a_field_keeps_its_white_space():
    Path("a.csv").write_bytes(b'label,text\r\na,  indented\r\nb,"one\r\ntwo"\r\nc,plain\r\n')
    assert [row["text"] for row in read("a.csv")] == ["  indented", "one\r\ntwo", "plain"]


def test_a_space_after_the_delimiter_is_dropped_if_the_header_has_one_too():
    Path("a.csv").write_text('label, text\na, "so, then"\n')
    assert read("a.csv") == [{"text": "so, then", "label": "a"}]


class TestTablesWithoutAHeader:
    @pytest.fixture(autouse=True)
    def _files(self):
        Path("1.txt").write_text('"so" it is, then;a\r\n\r\n')
        Path("2.txt").write_text("007;b")

    def test_get_the_delimiter_that_fits_the_columns(self):
        assert read("2.txt", columns=COLUMNS) == [{"text": "007", "label": "b"}]

    def test_ask_for_the_delimiter_if_two_fit(self):
        with pytest.raises(UserError, match=r"at ',' or at ';'\. Set data\.delimiter"):
            read("1.txt", columns=COLUMNS)

    def test_keep_their_quotes_in_a_text_file(self):
        texts = [row["text"] for row in read("*.txt", columns=COLUMNS, delimiter=";")]
        assert texts == ['"so" it is, then', "007"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "b.parquet", "saved"])
def test_json_gives_the_same_nested_rows_as_a_table(name):
    calls = [{"arguments": {"city": "Oslo"}}, {"arguments": {"days": 2}}]
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "calls": calls}]
    rows = [{"messages": messages, "system": "brief"}, {"messages": []}]
    features = datasets.Features(
        messages=datasets.List(datasets.Json()), system=datasets.Value("string")
    )
    write_rows(Path("a.jsonl"), rows)
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    datasets.Dataset.from_list(rows, features).to_parquet("b.parquet")
    datasets.Dataset.from_list(rows, features).save_to_disk("saved")

    for row, expected in zip(Source(name).rows(), rows, strict=True):
        assert {key: value for key, value in row.values.items() if row.column(key)} == expected


def test_a_file_whose_name_says_nothing_is_known_by_its_content():
    Path("set").mkdir()
    write_rows(Path("set/part-00000"), [{"text": "json"}])
    Path("set/part-00001").write_text("{plain} text")
    datasets.Dataset.from_list([{"text": "parquet"}]).to_parquet("set/part-00002")
    write_rows(Path("set/part.1"), [{"text": "numbered"}])
    datasets.Dataset.from_list([{"text": "arrow"}]).save_to_disk("set/saved")
    texts = [row.values["text"] for row in Source("set").rows()]
    assert texts == ["json", "{plain} text", "parquet", "numbered", "arrow"]


@pytest.mark.parametrize(
    ("name", "locations"),
    [
        ("comma.csv", ["comma.csv, line 2", "comma.csv, line 3", "comma.csv, line 6"]),
        ("list.json", ["list.json, row 1", "list.json, row 2", "list.json, row 3"]),
        ("saved", ["saved, row 1", "saved, row 2", "saved, row 3"]),
    ],
)
def test_a_row_knows_its_location(name, locations):
    rows = Source(str(written(name)), limit=3).rows()
    assert [str(row.location) for row in rows] == locations


@pytest.mark.parametrize(
    ("name", "content", "code", "line"),
    [
        ("a.csv", "text,label\na,b\nText,label\n", "repeated-header", 3),
        ("a.txt", '{"text": "a"}\nb\n', "json-read-as-text", 1),
    ],
)
def test_an_odd_row_is_reported(name, content, code, line):
    Path(name).write_text(content)
    diagnostics = Diagnostics()
    assert len(list(Source(name).rows(diagnostics))) == 2
    assert list(diagnostics.findings) == [code]
    assert diagnostics.findings[code].first.line == line


FIRST_JSON = '{"text": "w1", "label": "calm"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "body,label\nw1,calm\n",
            "line 2 has no column 'text', only 'body', 'label'. Set data.text_column. If the file",
        ),
        ("a.csv", 'text,label\n"w1\nw2",calm\nw1, w2,glad\n', "a.csv, line 4 has 3 fields for 2"),
        ("a.csv", "text,label\nw1\n", "a.csv, line 2 has 1 of the 2 fields"),
        ("a.csv", "My tickets\ntext,label\nw1,calm\n", "If 'My tickets' is a title"),
        ("a.csv", "text,label\ncaf\udce9,calm\n", "a.csv is not UTF-8"),
        ("a.tsv", 'text\tlabel\n"w1\tcalm\nw2\tglad\nw3"\tcalm\n', "a.tsv, line 2 opens a quote"),
        ("a.tsv", 'text\tlabel\n"w1\tcalm\nw2\tglad\n', "a.tsv, line 2 has a stray quote"),
        ("a.jsonl", FIRST_JSON + '{"text": \n', "a.jsonl, line 2 is not JSON"),
        ("a.jsonl", FIRST_JSON + '{"text": "w2"}\n', r"line 2 .* Set data\.label_column\.$"),
        ("a.jsonl", '{"text": null}\n', "a.jsonl, line 1 has null as its 'text'"),
        ("a.json", '[\n{"text": 1},\n}', "a.json, line 3 is not JSON"),
        ("a.jsonl", f"// tickets\n{FIRST_JSON}", "line 1 is not JSON .it has a comment"),
        ("a.json", f"```json\n[{FIRST_JSON}]\n```", "line 1 is not JSON .it has Markdown's ```"),
        ("a.json", f"[{FIRST_JSON},\n]", "line 3 is not JSON .it has a comma before ]"),
        ("a.jsonl", "{'text': 'w1'}", "line 1 is not JSON .it has single quotes"),
        ("a.jsonl", '{"text": None}', "line 1 is not JSON .Expecting value at 'None}'"),
        ("a.txt", "w1;calm\n", "plain text.*data.column_names"),
        ("a.txt", FIRST_JSON, r"plain text.*rename it to \.jsonl"),
        ("a.xlsx", "PK", "unsupported file type"),
    ],
)
def test_a_broken_file_is_refused_with_its_row(name, content, message):
    Path(name).write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=message):
        read(name)


def test_a_row_past_the_limit_is_refused():
    Path("a.csv").write_text("text,label\n" + "w" * LONGEST_ROW + ",calm\n")
    with pytest.raises(UserError, match="line 2 is longer than the limit"):
        read("a.csv")


def test_a_title_of_several_lines_is_named_as_a_possible_cause():
    Path("a.csv").write_text("My tickets\nMay 2025\ntext,label\nw1,calm\n")
    with pytest.raises(UserError, match=r"line 3 has 2 fields.*If 'My tickets' is a title"):
        list(Source("a.csv").rows())
