import gzip
import json

import pytest

from scd_stream.config import load_config
from scd_stream.errors import UsageError
from scd_stream.sources.files import json_documents
from tests.sources.files.builders import FileDimension

FILLER_ROW_COUNT = 30_000
"""Enough rows to exceed the first block of every pass."""
TEXT_KEY = {"id": "string", "city": "string", "balance": "decimal"}


def read_column(directory, column_type, cells, separator=",", **files):
    quoted_cells = (f'"{cell}"' if separator in cell else cell for cell in cells)
    text = f"id{separator}x\n" + "".join(f"{number}{separator}{cell}\n" for number, cell in enumerate(quoted_cells))
    return [row[1] for row in FileDimension(directory, {"x": column_type}, files=files).read_rows(text)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", '\ufeff"id",city\ufeff\n1,Malmö\n'),
        ("t.txt", "id\tcity\r\n1\tMalmö\r\n\ufeffid\tcity\r\n"),
        ("t.txt", '{"id":1,"city":"Malmö"}\r\n'),
        ("t.json", '[\r\n{"id":1,\r\n"city":"Malmö"}]'),
    ],
)
def test_byte_order_mark_overrides_configured_encoding(tmp_path, encoding, name, text):
    dimension = FileDimension(tmp_path, files={"encoding": "cp1252"})
    assert dimension.read_rows(("\ufeff" + text).encode(encoding), name) == [(1, "Malmö")]


@pytest.mark.parametrize(
    ("name", "line"), [("t.csv", "1,{}\n"), ("t.csv.gz", "1,{}\n"), ("t.jsonl", '{{"id":1,"city":"{}"}}\n')]
)
def test_late_undecodable_byte_rejects_file(tmp_path, name, line):
    content = ("id,city\n" + line.format("Amsterdam") * FILLER_ROW_COUNT + line.format("Malmö")).encode("cp1252")
    with pytest.raises(UsageError, match=f"line {FILLER_ROW_COUNT + 2}: the text is not utf-8"):
        FileDimension(tmp_path).open_snapshot(gzip.compress(content) if name.endswith("gz") else content, name)


def test_configured_code_page_reads_its_files_and_rejects_utf8(tmp_path):
    dimension, text = FileDimension(tmp_path, files={"encoding": "cp1252"}), "id,city\n1,Malmö\n"
    assert dimension.read_rows(text.encode("cp1252")) == [(1, "Malmö")]
    with pytest.raises(UsageError, match=r"is UTF-8, and files\.encoding"):
        dimension.open_snapshot(text)


@pytest.mark.parametrize(
    ("column_type", "cells", "expected"),
    [
        ("date", ["02/11/2023", "15/03/2024"], ["2023-11-02", "2024-03-15"]),
        ("date", ["02/11/2023", "3/15/2024", "2024-01-02"], ["2023-02-11", "2024-03-15", "2024-01-02"]),
        ("date", ["01.01.2024"], ["2024-01-01"]),
        ("timestamp", ["1/2/2024 1:00 PM", "1/13/2024"], ["2024-01-02T13:00:00Z", "2024-01-13T00:00:00Z"]),
        ("decimal", ["1.234", "12,5"], ["1234", "12.5"]),
        ("decimal", ["1,234", "12.5"], ["1234", "12.5"]),
        ("decimal", ["1,234", "1.234.567"], ["1.234", "1234567"]),
        ("decimal", ["1\xa0234,5 €", "-7,25 €", "0"], ["1234.5", "-7.25", "0"]),
        ("decimal", ["$1,234.50", "-$7.25", "$-1", "($2.50)", "$(3)"], ["1234.5", "-7.25", "-1", "-2.5", "-3"]),
        ("int", ["5", "1,234", "2,000"], [5, 1234, 2000]),
        ("float", ["1'234.5", "NULL"], [1234.5, None]),
        ("bool", ["true", "\\N"], [True, None]),
        ({"type": "timestamp", "format": "%Y%m%d %S.%f"}, ["20240315 01.1234567"], ["2024-03-15T00:00:01.123456Z"]),
        ({"type": "timestamp", "format": "%Y%m%d %S.%f"}, ["20240315 01"], ["2024-03-15T00:00:01Z"]),
    ],
)
@pytest.mark.parametrize("separator", [",", ";"])
def test_column_cells_determine_its_conventions(tmp_path, column_type, cells, expected, separator):
    assert read_column(tmp_path, column_type, cells, separator) == expected


@pytest.mark.parametrize(
    ("column_type", "filler", "last", "expected"),
    [("date", "02/11/2023", "03/15/2024", "2023-02-11"), ("decimal", "1.234", "12,5", "1234")],
)
def test_last_cell_determines_earlier_cells(tmp_path, column_type, filler, last, expected):
    assert read_column(tmp_path, column_type, [filler] * FILLER_ROW_COUNT + [last])[0] == expected


def test_late_contradiction_rejects_file(tmp_path):
    with pytest.raises(UsageError, match=r"line 30002, column 'x': '12,5' contradicts .* '1\.25' in line 2"):
        read_column(tmp_path, "decimal", ["1.25"] * FILLER_ROW_COUNT + ["12,5"])


def test_two_currency_signs_reject_file(tmp_path):
    with pytest.raises(UsageError, match="contradicts the currency"):
        read_column(tmp_path, "decimal", ["$1", "€1"])


def test_configured_mark_invalidates_only_contradicting_row(tmp_path):
    dimension = FileDimension(tmp_path, {"x": "decimal"}, files={"decimal_mark": ","})
    assert dimension.read_rows("id;x\n1;12,5\n2;1.5\n3;1.234\n") == [(1, "12.5"), "wrong_type@3", (3, "1234")]


def test_null_marker_in_typed_column_applies_to_unquoted_text(tmp_path):
    rows = FileDimension(tmp_path, TEXT_KEY).read_rows('id,city,balance\na,\\N,1\nb,"\\N",1\nc,NULL,\\N\n')
    assert rows == [("a", None, "1"), ("b", "\\N", "1"), ("c", "NULL", None)]


def test_null_marker_in_text_columns_only_needs_setting(tmp_path):
    text = 'id,city\n1,"NULL"\n2,NULL\n'
    with pytest.raises(UsageError, match=r"line 3, column 'city': NULL .*files\.null"):
        FileDimension(tmp_path).open_snapshot(text)
    assert FileDimension(tmp_path, files={"null": []}).read_rows(text) == [(1, "NULL"), (2, "NULL")]


@pytest.mark.parametrize(
    "text",
    [
        "id,city,balance\n--,----,-------\na,Oslo,1.5\n\n(1 rows affected)\n",
        " id | city  | balance \n----+-------+---------\n a  | Oslo  |     1.5\n(1 row)\n\n",
        "id  ,city  ,balance\r\n----,------,-------\r\na   ,Oslo  ,    1.5\r\n\r\n1 row selected.\r\n",
        'id,city,balance\na,Oslo,1.5\n,,\nGrand Total,,"1,5"\n',
        "id,city,balance\na,Oslo,1.5\n----,----,----\n,Total:,$1.50",
        "id,city,balance\n--,--,--\n(0 rows affected)\nid,city,balance\n--,--,--\na,Oslo,1.5\n",
    ],
)
def test_rules_row_counts_and_totals_are_skipped(tmp_path, text):
    assert FileDimension(tmp_path, TEXT_KEY).read_rows(text) == [("a", "Oslo", "1.5")]


def test_member_named_total_is_kept(tmp_path):
    rows = FileDimension(tmp_path, TEXT_KEY).read_rows("id,city,balance\nTotal,,1\nTOTAL,Paris,1\n")
    assert rows == [("Total", None, "1"), ("TOTAL", "Paris", "1")]


@pytest.mark.parametrize("block_size", [1, 7, 1000])
@pytest.mark.parametrize("is_array", [True, False])
def test_indented_json_gives_rows_with_their_lines(tmp_path, monkeypatch, block_size, is_array):
    monkeypatch.setattr(json_documents, "SCAN_BLOCK_SIZE", block_size)
    records = [{"id": 1, "city": '}],"\\'}, {"id": "x", "city": "A"}, {"id": 3, "city": "Malmö"}]
    text = json.dumps(records, indent=2) if is_array else "\n" + "\n".join(json.dumps(r, indent=2) for r in records)
    assert FileDimension(tmp_path).read_rows(text, "t.json") == [(1, '}],"\\'), "wrong_type@6", (3, "Malmö")]


@pytest.mark.parametrize("end", ["", ",", ' {"id":2}]', ',{"id":2,]', "," + "[" * 100_000], ids=len)
def test_json_array_with_invalid_syntax_rejects_file(tmp_path, end):
    with pytest.raises(UsageError, match="line 1: invalid JSON"):
        FileDimension(tmp_path).open_snapshot('[{"id":1,"city":"A"}' + end, "t.json")


def test_totals_label_beside_business_key_is_kept(tmp_path):
    assert FileDimension(tmp_path).read_rows("city,id\nTotal,5\n") == [(5, "Total")]


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        (["4-Mar-2024", "March 5, 2024", None], ["2024-03-04", "2024-03-05", None]),
        (["02/11/2023", "15/03/2024"], ["2023-11-02", "2024-03-15"]),
    ],
)
def test_json_dates_follow_csv_rules(tmp_path, dates, expected):
    text = "\n".join(json.dumps({"id": 1, "día": date}) for date in dates)
    assert [row[1] for row in FileDimension(tmp_path, {"día": "date"}).read_rows(text, "t.jsonl")] == expected


def test_snapshot_unescapes_formulas_only_in_exported_file(tmp_path):
    dimension = FileDimension(tmp_path)
    assert dimension.read_rows(f'{dimension.schema.table.surrogate_key},id,city\n7,1,"\'+47"\n') == [(1, "+47")]
    assert dimension.read_rows('id,city\n1,"\'+47"\n') == [(1, "'+47")]


def test_config_in_utf16_is_loaded(tmp_path):
    path = tmp_path / "dim.toml"
    path.write_text('name = "dim"\r\nbusiness_key = "år"\r\n[columns]\r\n"år" = {}\r\n', "utf-16")
    assert list(load_config(path).columns) == ["år"]


@pytest.mark.parametrize(
    ("keys", "amount", "expected_row_count"),
    [("ab", "3", 3), ("ab", '"1,012.50"', 2), ("ab", "1012", 2), ("ab", "2", 2), ("12", "3", 2)],
)
def test_last_row_named_total_without_sum_is_member(tmp_path, keys, amount, expected_row_count):
    text = f"id,city,balance\n{keys[0]},Oslo,1005.5\n{keys[1]},Rome,7\nTotal,,{amount}\n"
    assert len(FileDimension(tmp_path, TEXT_KEY).read_rows(text)) == expected_row_count


def test_nested_json_dates_follow_csv_rules(tmp_path):
    users = [{"joined": "02/11/2023"}, {"joined": "15/03/2024"}, None]
    text = json.dumps([{"id": 1, "user": user} for user in users])
    dimension = FileDimension(tmp_path, {"joined": {"type": "date", "from": "user.joined"}})
    assert dimension.read_rows(text, "t.json") == [(1, "2023-11-02"), (1, "2024-03-15"), (1, None)]
