"""The import reader, alone and in a round trip with `export`."""

import csv

import pytest

from scd_stream.errors import ScdError, UsageError
from scd_stream.model.member_state import IMPORTED_FLAG, INFERRED_FLAG, AuditValues, Row
from scd_stream.outputs.export import write_rows
from scd_stream.sources.import_reader import read_import_file, read_import_records
from tests.sources.files.builders import NOW, FileDimension, parse_micros, summarize_rows

COLUMNS = {
    "name": {"from": "Full Name", "on_null": "invalid", "on_missing": "keep"},
    **{kind + "_value": kind for kind in ("float", "decimal", "bool", "date", "timestamp", "uuid", "bytes", "json")},
}
TEXTS = [None, "", " ", "null", "NULL", "=1+1", "'=1+1", "''-", "'tis", "\t@x", 'a,"b";\r\nc', "007", "Zürich 🙂"]
TYPED_VALUES = [
    (None,) * 8,
    (1.234, "1.234", True, "0001-01-01", "2024-03-04T09:00:00.000001Z", None, "+/8=", '"123"'),
    ("NaN", "-12345678901234567890123456789012345678901.5", False, None, None, None, "", "-1"),
    (1e300, "0", None, "9999-12-31", None, "123e4567-e89b-12d3-a456-426614174000", None, '{"a":[1.5,null,""]}'),
]
CONVENTIONS = {
    "history": {"granularity": "day", "timezone": "Europe/Zurich", "end": "inclusive", "open_end": "9999-12-31"},
    "table": {
        "valid_from": "Valid From",
        "current_values": ["Current", "Expired"],
        "inferred_values": [1, 0],
        **{role: role for role in ("version", "row_added", "last_changed", "scd1_updated", "scd2_changed", "reason")},
    },
    "files": {"decimal_mark": ",", "thousands_mark": ".", "encoding": "utf-16", "null": ["NULL", "0"]},
}
HEADER = "surrogate_key,id,city,valid_from,valid_to,is_current\n"


def read_import_text(dimension, text, name="t.csv", **options):
    return list(
        read_import_file(dimension.config, dimension.schema, dimension.write_file(text, name), now=NOW, **options)
    )


@pytest.mark.parametrize("settings", [{}, CONVENTIONS], ids=["defaults", "conventions"])
@pytest.mark.parametrize("name", ["d.jsonl", "d.csv", "d.tsv", "d.parquet", "d.csv.gz", "d.jsonl.zst", "d.parquet.xz"])
def test_export_then_import_gives_the_same_rows(tmp_path, name, settings):
    dimension = FileDimension(tmp_path, COLUMNS, **settings)
    start, next_day = parse_micros("2024-03-30T23:00"), parse_micros("2024-03-31T22:00")  # A day of 23 hours in Zurich.
    audit = AuditValues(2, start, next_day, None, start, "changed: name") if settings else None
    rows = [
        Row(
            n - 1,
            start,
            (None, next_day, start)[n % 3],
            (n, text, *TYPED_VALUES[n % 4]),
            IMPORTED_FLAG | INFERRED_FLAG * (n % 2),
            0,
            audit,
        )
        for n, text in enumerate(TEXTS)
    ]
    assert write_rows(dimension.schema, iter(rows), tmp_path / name, None, dimension.config.files) == len(rows)
    import_rows = list(read_import_file(dimension.config, dimension.schema, tmp_path / name, now=NOW))
    assert [getattr(item, "row", item) for item in import_rows] == rows
    assert [item.current for item in import_rows] == [row.end is None for row in rows]


@pytest.mark.parametrize("name", ["d.jsonl", "d.csv", "d.parquet"])
def test_export_then_import_empty_dimension_gives_no_rows(tmp_path, name):
    dimension = FileDimension(tmp_path)
    write_rows(dimension.schema, [], tmp_path / name)
    assert list(read_import_file(dimension.config, dimension.schema, tmp_path / name, now=NOW)) == []


@pytest.mark.parametrize(("escape", "expected_cell"), [(True, "'=HYPERLINK(1)"), (False, "=HYPERLINK(1)")])
def test_export_escapes_formulas_and_import_unescapes(tmp_path, capsys, escape, expected_cell):
    dimension = FileDimension(tmp_path, files={"escape_formulas": escape})
    write_rows(dimension.schema, [Row(-1, 0, None, (-5, "=HYPERLINK(1)"))], None, "csv", dimension.config.files)
    text = capsys.readouterr().out
    assert list(csv.reader(text.splitlines()))[1][:3] == ["-1", "-5", expected_cell]
    assert read_import_text(dimension, text)[0].row.values == (-5, "=HYPERLINK(1)")


def test_export_failure_keeps_existing_file(tmp_path):
    dimension = FileDimension(tmp_path, files={"encoding": "cp1252"})
    path = dimension.write_file("old")
    with pytest.raises(ScdError, match=r"files\.encoding"):
        write_rows(dimension.schema, [Row(1, 0, None, (1, "東京"))], path, None, dimension.config.files)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("t.csv", "old")]


@pytest.mark.parametrize(("name", "expected_message"), [("d.txt", "no format"), ("missing/d.csv", "No such file")])
def test_export_bad_path_raises_usage_error(tmp_path, name, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        write_rows(FileDimension(tmp_path).schema, [], tmp_path / name)


def test_import_applies_timezone_flags_and_open_end(tmp_path):
    dimension = FileDimension(tmp_path, history={"timezone": "Europe/Zurich"}, table={"current_values": ["Y", "N"]})
    text = HEADER + "1,1,A,2024-01-01,2024-02-01 01:00, n\n2,1,B,2024-02-01T00:00Z,2999-01-01,y\n"
    closed, current = read_import_text(dimension, text + "3,2,,2024-01-01,9999-12-31 23:59:59.9999999,\n")[:2]
    assert (closed.row.start, closed.row.end, closed.current) == (
        parse_micros("2023-12-31T23:00"),
        parse_micros("2024-02-01"),
        False,
    )
    assert (current.row.end, current.current, current.business_key, current.line) == (None, True, b"\x01", 3)


def test_import_flag_only_table_infers_null_rows(tmp_path):
    dimension = FileDimension(tmp_path, table={"valid_from": False, "valid_to": False})
    columns, rows = ["SURROGATE_KEY", "ID", "CITY", "IS_CURRENT"], [(7, 1, "A", 0), (8, 2, None, 1)]
    import_rows = read_import_records(
        dimension.config, dimension.schema, "t", columns, rows, now=NOW, null_rows_inferred=True
    )
    assert [(item.row.start, item.row.flags, item.current) for item in import_rows] == [
        (0, IMPORTED_FLAG, False),
        (0, IMPORTED_FLAG | INFERRED_FLAG, True),
    ]


def test_import_invalid_row_reports_business_and_surrogate_key(tmp_path):
    text = HEADER + "-1,,A,2024-01-01,,1\n2,2,A,,,1\n3,3,A,2024-01-01,,maybe\nx,4,A,2024-01-01,,1\n5,5,A\n"
    rows = read_import_text(FileDimension(tmp_path), text)
    assert summarize_rows(rows) == ["null_key@2", "null_value@3", "wrong_type@4", "wrong_type@5", "ragged_row@6"]
    assert [row.business_key for row in rows] == [None, b"\x02", b"\x03", b"\x04", b"\x05"]
    assert [getattr(row, "key", None) for row in rows] == [-1, 2, 3, None, None]
    assert "table.current_values" in rows[2].message


def test_import_misnamed_column_is_error(tmp_path):
    dimension = FileDimension(tmp_path)
    with pytest.raises(UsageError, match=r"no column 'valid_to'.*table\.valid_to"):
        read_import_text(dimension, HEADER.replace("valid_to", "end"))
    (row,) = read_import_text(
        dimension, '{"surrogate_key":1,"id":1,"city":"A","valid_from":"2024-01-01","end":null}', "t.jsonl"
    )
    assert (row.reason, row.column, row.business_key, row.key) == ("missing_field", "valid_to", b"\x01", 1)
