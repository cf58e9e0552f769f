"""The text that pymssql would send. No SQL Server runs in the testbed, so none has executed it."""

import pytest
from pymssql._mssql import substitute_params

from scd_stream.config import parse_config
from scd_stream.schema.versions import build_schema
from scd_stream.sinks.sql.dialects import TARGET_DIALECTS
from scd_stream.sinks.sql.table_mapping import TableMapping
from scd_stream.sql.drivers.mssql import build_insert


def render_values(column_type, sql_type, values):
    """The literals of one column in the staging table's INSERT."""
    config = parse_config({"name": "d", "business_key": "id", "columns": {"id": {}, "v": {"type": column_type}}})
    mapping = TableMapping(TARGET_DIALECTS["mssql"], [build_schema(config)], {"v": ("v", sql_type)}, None)
    index = mapping.layout.names.index("v")
    rows = [
        (row[index],)
        for row in mapping.to_staging_rows(mapping.layout.to_comparable_rows([{"v": value} for value in values]))
    ]
    return substitute_params(*build_insert("t", rows)).decode().removeprefix("INSERT INTO t VALUES ")


@pytest.mark.parametrize("text", ["a\\\nb", "a\\\r\nb😀", "a\0b"])
def test_build_insert_unsafe_literal_is_sent_as_binary(text):
    expected = f"(CAST(0x{text.encode('utf-16-le').hex()} AS nvarchar(max))), (N'c\\d''%s'), (NULL)"
    assert render_values("string", "nvarchar(max)", [text, "c\\d'%s", None]) == expected


def test_build_insert_timestamp_has_no_trailing_zeros():
    times = [f"2024-03-01T09:00:{second}Z" for second in ("00", "10.120000", "10.000001")]
    expected = "(N'2024-03-01T09:00:00'), (N'2024-03-01T09:00:10.12'), (N'2024-03-01T09:00:10.000001')"
    assert render_values("timestamp", "datetime", times) == expected


def test_build_insert_mixed_text_and_numbers_become_text():
    assert render_values("float", "nvarchar(max)", [0.1234567891, "NaN"]) == "(N'0.1234567891'), (N'NaN')"
    assert render_values("float", "nvarchar(max)", [0.1234567891]) == "(N'0.1234567891')"
    assert render_values("string", "nvarchar(max)", [7, "007"]) == "(N'7'), (N'007')"  # Across a migration.
    assert render_values("float", "float", [0.5, None]) == "(0.5), (NULL)"
