import csv
import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scd_stream.errors import UsageError
from scd_stream.sources.files import lines
from scd_stream.sources.readers import read_snapshot
from tests.sources.files.builders import FileDimension, summarize_rows

EXPECTED_ROWS = [(1, "Zürich"), (2, "Paris, Texas")]
TWO_COLUMNS = {"name": "string", "city": "string"}


def build_filler_rows(first, count):
    return "".join(f"{number},Rome\n" for number in range(first, first + count))


@pytest.mark.parametrize(
    "text",
    [
        'id,city\n1,Zürich\n2,"Paris, Texas"',
        '\ufeff"id","city"\r\n"1","Zürich"\r\n"2","Paris, Texas"\r\n',
        "ID;City\r1;Zürich\r2;Paris, Texas\r;\r",
        " Id \tCITY\xa0\n1\tZürich\n\n   \n2\tParis, Texas\n\t\n",
        "sep=:\nid:city\n1:Zürich\n2:Paris, Texas\n",
        "city|extra|id|\nZürich|x|1|\nParis, Texas|y|2|\n",
        'id, city\n1, Zürich\n2, "Paris, Texas"\n',
        'Customers, by "city\nExported;today\n;\nid;city\n1;Zürich\n2;Paris, Texas\n',
        'id,"city\n"\n1,Zürich\n2,"Paris, Texas"\n',
        "id;city\n1;Zürich\nid;city\n2;Paris, Texas\n",
    ],
)
def test_csv_dialect_variants_give_same_rows(tmp_path, text):
    assert FileDimension(tmp_path).read_rows(text) == EXPECTED_ROWS


def test_header_matching_normalizes_spaces_and_prefers_exact_name(tmp_path):
    dimension = FileDimension(tmp_path, {"first_name": "string"})
    assert dimension.read_rows("_id,id,First Name\n9,1,A\n") == [(1, "A")]
    assert dimension.read_rows("id,First Name,first_name\n1,A,B\n") == [(1, "B")]


def test_csv_quoted_null_marker_is_text(tmp_path):
    text = 'id,name,city\n1,,""\n2,"a,"",b",\n3,NULL,"NULL"\n4,007,NA\n'
    rows = FileDimension(tmp_path, TWO_COLUMNS, files={"null": ["NULL"]}).read_rows(text)
    assert rows == [(1, None, ""), (2, 'a,",b', None), (3, None, "NULL"), (4, "007", "NA")]


def test_csv_ragged_row_reports_line_and_business_key(tmp_path):
    rows = list(
        FileDimension(tmp_path, TWO_COLUMNS).open_snapshot(
            'Title\nid,name,city\n1,"two\nlines",A\n2,B\n3,B,C,D\n4,B,C\n'
        )
    )
    assert summarize_rows(rows) == [(1, "two\nlines", "A"), "ragged_row@5", "ragged_row@6", (4, "B", "C")]
    assert [row.business_key for row in rows] == [b"\x01", b"\x02", b"\x03", b"\x04"]


@pytest.mark.parametrize("later_line", ["3,Cy,Oslo", '3,"Cy",Oslo', '3,Cy 6",Oslo', '3,Cy,Oslo"'])
def test_csv_unclosed_quote_loses_no_row(tmp_path, later_line):
    rows = list(
        FileDimension(tmp_path, TWO_COLUMNS).open_snapshot(f'id,name,city\n1,"Al,Rome\n2,Bo,Bern\n{later_line}\n')
    )
    assert summarize_rows(rows)[:2] == ["unreadable@2", (2, "Bo", "Bern")]
    assert [row.business_key for row in rows] == [b"\x01", b"\x02", b"\x03"]


def test_csv_unclosed_quote_in_large_file_loses_no_row(tmp_path):
    rows = FileDimension(tmp_path).read_rows(f'id,city\n1,"Rome\n{build_filler_rows(2, 110_000)}')
    assert (rows[0], rows[1], len(rows)) == ("unreadable@2", (2, "Rome"), 110_001)


def test_csv_trust_quotes_accepts_row_like_cell(tmp_path):
    text = 'id,city\n1,"Main St\nParis, Texas"\n'
    assert "files.trust_quotes" in next(iter(FileDimension(tmp_path).open_snapshot(text))).message
    assert FileDimension(tmp_path, files={"trust_quotes": True}).read_rows(text) == [(1, "Main St\nParis, Texas")]


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("t.csv", "id,city\n1,A\n2,", "\n3,C\n"),
        ("t.jsonl", '\n{"id":1,"city":"A"}\n{"id":2,"city":"', '"}\n{"id":3,"city":"C"}'),
    ],
)
def test_oversized_line_is_invalid_in_bounded_memory(tmp_path, name, start, end):
    dimension = FileDimension(tmp_path)
    path = dimension.write_file(start + "x" * 80_000_000 + end, name)
    tracemalloc.start()
    rows = list(read_snapshot(dimension.config, dimension.schema, path, 0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    path.unlink()
    assert summarize_rows(rows) == [(1, "A"), "too_large@3", (3, "C")]
    assert rows[1].original_size > 80_000_000
    assert peak < 30_000_000


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        ("Title\nid,citty\n1,A\n", "no column 'city'.*Is it 'citty'"),
        ("1,A\n2,B\n", "no column 'id'"),
        ("id,City,CITY\n1,A,B\n", "columns 2 and 3"),
    ],
)
def test_csv_bad_header_rejects_file(tmp_path, text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        FileDimension(tmp_path).open_snapshot(text)


@settings(max_examples=150, deadline=None)
@given(
    cells=st.lists(st.tuples(*[st.text('a ,"\r\né', min_size=1, max_size=5)] * 2), max_size=12),
    end=st.sampled_from(["\n", "\r\n"]),
    block=st.integers(14, 60),
)
def test_csv_rows_are_independent_of_block_size(tmp_path_factory, cells, end, block):
    rows = [(number, *pair) for number, pair in enumerate(cells)]
    text = ""
    for row in [("id", "name", "city"), *rows]:
        csv.writer(line := io.StringIO()).writerow(row)
        text += line.getvalue().removesuffix("\r\n") + end
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_SIZE", block)
        assert (
            FileDimension(tmp_path_factory.getbasetemp(), TWO_COLUMNS, files={"trust_quotes": True}).read_rows(text)
            == rows
        )
