"""Converts between comparable rows and the values that a driver writes and reads, by the SQL type of each column."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time
from typing import Any, Self
from zoneinfo import ZoneInfo

from scd_stream.common.timestamps import format_timestamp, to_micros
from scd_stream.config import Column, DimensionSchema
from scd_stream.model.published_columns import get_column_types
from scd_stream.sinks.sql.ddl import ExistingColumn, choose_sql_types, read_existing_columns
from scd_stream.sinks.sql.dialects import TargetDialect, get_target_dialect
from scd_stream.sinks.target_layout import ComparableRow, TargetLayout, convert_columns
from scd_stream.sql.connection import SqlConnection, SqlRow
from scd_stream.sql.dialects import TableName
from scd_stream.values.converters import ConversionError, Converter, build_converter, build_python_converter
from scd_stream.values.json import to_json

_is_padded_type = re.compile(r"(char|nchar|character)\(").match
_is_text_type = re.compile(r"char|text").search
_is_naive_timestamp_type = re.compile(r"(small)?datetime(?!offset)|timestamp(.* without time zone|_[mn]?s|$)").match
_INVALID_VALUE_PREFIX = "<not a valid"
_JSON_ESCAPE = re.compile(r"\\u0000|\\.")


@dataclass(frozen=True)
class ColumnMapping:
    """A published column, with the conversions that its SQL type requires. None is the identity conversion."""

    name: str
    sql_name: str | None
    """The name in the table, or None if the table lacks the column."""
    sql_type: str
    to_comparable: Converter | None
    to_driver_value: Converter | None
    from_driver_value: Converter
    is_lossy: bool
    """Whether the database might round or truncate a value without an error."""

    def is_preserved(self, driver_value: Any, expected: Any) -> bool:
        """Return whether the `driver_value` that was read back equals the comparable value `expected`."""
        if driver_value is None or expected is None:
            return driver_value is expected
        actual = self.from_driver_value(driver_value)
        if actual == expected:
            return True
        # A message from before a migration can have the column's earlier type.
        return actual == self.from_driver_value(expected) and not str(actual).startswith(_INVALID_VALUE_PREFIX)


class TableMapping:
    """`columns` is in the order of `layout.names`."""

    def __init__(
        self,
        dialect: TargetDialect,
        schemas: list[DimensionSchema],
        existing_columns: dict[str, ExistingColumn],
        replace_nul: str | None,
    ) -> None:
        schema = schemas[-1]
        sql_types = choose_sql_types(dialect, schema)
        self.columns = []
        for name, column_type in get_column_types(schema).items():
            sql_name, sql_type = existing_columns.get(name, (None, sql_types[name]))
            self.columns.append(_map_column(dialect, schema, name, column_type, sql_name, sql_type, replace_nul))
        self.layout = TargetLayout(schemas, {column.name: column.to_comparable for column in self.columns})

    @classmethod
    def read(
        cls, connection: SqlConnection, table: TableName, schemas: list[DimensionSchema], replace_nul: str | None
    ) -> Self:
        """Map to the columns that `table` has now."""
        columns = read_existing_columns(connection, table, schemas[-1])
        return cls(get_target_dialect(connection.dialect), schemas, columns, replace_nul)

    def to_staging_rows(self, rows: Sequence[ComparableRow]) -> list[SqlRow]:
        """Convert to driver values, and append the `is_current` flag of the staging table."""
        driver_rows = convert_columns(list(rows), [column.to_driver_value for column in self.columns])
        flags = map(self.layout.is_current, rows)
        return [(*row, 1 if is_current else 0) for row, is_current in zip(driver_rows, flags, strict=True)]

    def from_driver_rows(self, rows: Sequence[SqlRow]) -> list[ComparableRow]:
        return convert_columns(list(rows), [column.from_driver_value for column in self.columns])


def _map_column(
    dialect: TargetDialect,
    schema: DimensionSchema,
    name: str,
    column_type: str,
    sql_name: str | None,
    sql_type: str,
    replace_nul: str | None,
) -> ColumnMapping:
    is_lossy = sql_type != dialect.types[column_type] or column_type in dialect.lossy_types
    is_padded = bool(_is_padded_type(sql_type))
    to_comparable: Converter | None = None
    to_driver_value: Converter | None = None
    if column_type == "timestamp" and sql_type == "date":
        to_comparable, column_type = _build_date_normalizer(ZoneInfo(schema.history.timezone)), "date"
    elif column_type == "timestamp":
        has_zone = dialect.types["timestamp"] == "text" or not _is_naive_timestamp_type(sql_type)
        to_comparable = None if has_zone else _build_local_time_normalizer(schema, name)
        to_driver_value = dialect.format_timestamp
    elif column_type == "float" and _is_text_type(sql_type):
        to_driver_value = str  # The database's own conversion may keep only six digits.
    elif column_type == "bytes":
        to_driver_value = build_python_converter("bytes")
    elif column_type == "bool" and sql_type != "boolean":
        to_driver_value = int
    elif column_type == "string" and (replace_nul is not None or is_padded):
        to_comparable = _build_text_normalizer(replace_nul, is_padded)
    elif column_type == "json" and replace_nul is not None:
        to_comparable = _build_json_normalizer(replace_nul)
    from_driver_value = _build_value_reader(column_type, is_padded)
    return ColumnMapping(name, sql_name, sql_type, to_comparable, to_driver_value, from_driver_value, is_lossy)


def _build_value_reader(column_type: str, is_padded: bool) -> Converter:
    convert = build_converter(Column.model_validate({"type": column_type}), "UTC")

    def read_value(value: Any) -> Any:
        if is_padded:
            value = _strip_padding(value)
        try:
            return convert(int(value) if column_type == "int" and type(value) is bool else value)
        except ConversionError:
            return f"{_INVALID_VALUE_PREFIX} {column_type}: {value!r}>"

    return read_value


def _build_text_normalizer(replace_nul: str | None, is_padded: bool) -> Converter:
    def normalize(text: Any) -> Any:
        if replace_nul is not None and type(text) is str:
            text = text.replace("\0", replace_nul)
        return _strip_padding(text) if is_padded else text

    return normalize


def _build_json_normalizer(replace_nul: str) -> Converter:
    replacement = json.dumps(replace_nul)[1:-1]

    def normalize(text: str) -> str | None:
        if r"\u0000" not in text:
            return text
        return to_json(_JSON_ESCAPE.sub(lambda escape: replacement if escape[0] == r"\u0000" else escape[0], text))

    return normalize


def _strip_padding(value: Any) -> Any:
    return value.rstrip(" ") if type(value) is str else value


def _build_local_time_normalizer(schema: DimensionSchema, name: str) -> Converter | None:
    """A column without a time zone stores local time, in the zone in which `import` reads it."""
    history = schema.history
    zone = schema.source.timezone if name in schema.column_indexes else history.timezone
    if zone == "UTC":
        return None
    sentinels = {format_timestamp(to_micros(bound)) for bound in (history.first_start, history.open_end) if bound}

    def normalize(text: str) -> str:
        timestamp = datetime.fromisoformat(text)
        if text in sentinels or not 1 < timestamp.year < 9999:
            return text
        return format_timestamp(to_micros(timestamp.astimezone(ZoneInfo(zone)).replace(tzinfo=UTC)))

    return normalize


def _build_date_normalizer(zone: ZoneInfo) -> Converter:
    """A DATE column stores a timestamp that is midnight in `zone`, or in UTC like `open_end`."""

    def normalize(text: str) -> str:
        timestamp = datetime.fromisoformat(text)
        if timestamp.time() != time.min and 1 < timestamp.year < 9999:
            timestamp = timestamp.astimezone(zone)
        return timestamp.date().isoformat() if timestamp.time() == time.min else text

    return normalize
