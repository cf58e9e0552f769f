import pytest

from scd_stream.errors import UsageError
from scd_stream.model.observation import InvalidInput
from tests.sources.files.builders import FileDimension

GERMAN = {"decimal_mark": ",", "thousands_mark": ".", "date_order": "dmy"}


def open_cells(directory, column, cells, separator=",", **files):
    text = f"id{separator}x\n" + "".join(f'{number}{separator}"{cell}"\n' for number, cell in enumerate(cells))
    return FileDimension(directory, {"x": column}, files=files).open_snapshot(text)


@pytest.mark.parametrize(
    ("column", "cell", "files", "value"),
    [
        ("decimal", "1.234,50", GERMAN, "1234.5"),
        ("decimal", "1.234", GERMAN, "1234"),
        ("decimal", "1,234", GERMAN, "1.234"),
        ("decimal", "1.234", {}, "1.234"),
        ("decimal", "12,34,567.5", {"thousands_mark": ","}, "1234567.5"),
        ("decimal", "\u22121\u202f234,5", {"decimal_mark": ",", "thousands_mark": " "}, "-1234.5"),
        ("decimal", "12345678901234567890123.000000000001", {}, "12345678901234567890123.000000000001"),
        ("decimal", "1.2345E+03", {}, "1234.5"),
        ("decimal", "(1.234,5)", GERMAN, "-1234.5"),
        ("decimal", "7.25-", {}, "-7.25"),
        ("float", "1,5E-3", GERMAN, 0.0015),
        ("int", "1'000", {"thousands_mark": "'"}, 1000),
        ("int", "1.000", GERMAN, 1000),
        ("int", "1.000", {"decimal_mark": "."}, 1),
        ("int", " 12.0 ", {}, 12),
        ("int", "9007199254740993", {}, 9007199254740993),
        ("int", "", {}, None),
        ("bool", " ", {}, None),
        ("bool", "TRUE", {}, True),
        ("date", "03/04/2024", GERMAN, "2024-04-03"),
        ("date", "3/4/2024", {"date_order": "mdy"}, "2024-03-04"),
        ("date", "2024/3/4", {}, "2024-03-04"),
        ("date", "4-Mar-2024", {}, "2024-03-04"),
        ("date", "Sept. 4, 2024", {}, "2024-09-04"),
        ({"type": "date", "format": "%m/%d/%y"}, "03/04/24", GERMAN, "2024-03-04"),
        ("timestamp", "3/4/2024 12:05 AM", {"date_order": "mdy"}, "2024-03-04T00:05:00Z"),
        ("timestamp", "04.03.2024 1:05:06,5 pm +0100", GERMAN, "2024-03-04T12:05:06.500000Z"),
        ("timestamp", "2024-03-04 09:00:00 UTC", {}, "2024-03-04T09:00:00Z"),
        ("string", " 1.234,5 ", GERMAN, " 1.234,5 "),
    ],
)
def test_locale_formatted_cell_gives_canonical_value(tmp_path, column, cell, files, value):
    assert [row.values[1] for row in open_cells(tmp_path, column, [cell], **files)] == [value]


@pytest.mark.parametrize(
    ("column", "cells", "options", "setting"),
    [
        ("date", ["03/04/2024"], {}, "date_order"),
        ("date", ["2024-03-04", "03.04.2024"], {}, "date_order"),
        ("date", ["31/01/2024", "01/31/2024"], {}, "date_order"),
        ("date", ["03/04/2024", "31/01/2024"], {"date_order": "mdy"}, "date_order"),
        ("decimal", ["1.5", "12,5"], {}, "decimal_mark"),
        ("decimal", ["1,234"], {}, "decimal_mark"),
        ("decimal", ["7", "1.234"], {"separator": ";"}, "decimal_mark"),
        ("decimal", ["1.234"], {"decimal_mark": ","}, "thousands_mark"),
        ("decimal", ["1.5"], GERMAN, 'decimal_mark = "."'),
        ("float", ["1 234.5", "1,234.5"], {}, "thousands_mark"),
        ("int", ["5", "1.000"], {}, "decimal_mark"),
        ("int", ["5", "1,000"], {}, "thousands_mark"),
    ],
)
def test_ambiguous_column_rejects_file_and_names_setting(tmp_path, column, cells, options, setting):
    with pytest.raises(UsageError, match=rf"t\.csv, line \d, column 'x': .*files\.{setting}"):
        open_cells(tmp_path, column, cells, **options)


@pytest.mark.parametrize(
    ("column", "good", "bad", "expected_message"),
    [
        ("date", "2024-03-04", "03/04/24", "`format`"),
        ("date", "2024-03-04", "30 Feb 2024", "not a valid date"),
        ("date", "2024-03-04", "45355", "serial date"),
        ("decimal", "1.5", "1.23457E+15", "lost its last digits"),
        ("int", "5", "1.23457E+15", "all its digits"),
        ("int", "5", "#N/A", "'#N/A'"),
    ],
)
def test_single_malformed_cell_invalidates_one_row(tmp_path, column, good, bad, expected_message):
    first, second = open_cells(tmp_path, column, [good, bad])
    assert not isinstance(first, InvalidInput)
    assert (second.reason, second.column, second.offset, second.business_key) == ("wrong_type", "x", 3, b"\x01")
    assert expected_message in second.message
    assert bad.encode() in second.raw
