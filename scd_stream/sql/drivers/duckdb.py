"""DuckDB, with bulk inserts from Arrow tables."""

from collections.abc import Callable, Sequence
from datetime import date, datetime
from typing import Any

import duckdb
import pyarrow

from scd_stream.sql.connection import (
    ClassifiedError,
    RowStream,
    SqlConnection,
    SqlRow,
    fetch_rows,
    strip_quoted_values,
    wrap_subquery,
)
from scd_stream.sql.dialects import DIALECTS
from scd_stream.sql.drivers.urls import parse_file_path

_TIMESTAMP_TYPES = ("timestamp", "timestamp with time zone", "timestamp_s", "timestamp_ms", "timestamp_ns")
# These are fetched as text, since the driver widens floats, clamps dates, and needs pytz for zones.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "date": date.fromisoformat,
    **dict.fromkeys(_TIMESTAMP_TYPES, datetime.fromisoformat),
}


class Driver(SqlConnection):
    dialect = DIALECTS["duckdb"]
    error_types = (duckdb.Error,)
    holds_exclusive_lock = True

    def _connect(self, url: str, write: bool) -> Any:
        connection = duckdb.connect(parse_file_path(url, self.setting_name, must_exist=not write), read_only=not write)
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        return connection

    def _classify_error(self, error: duckdb.Error) -> ClassifiedError:
        if isinstance(error, duckdb.ConstraintException):
            return "data", strip_quoted_values(str(error))
        if isinstance(error, duckdb.DataError | duckdb.InvalidInputException):
            return "data", type(error).__name__
        is_busy = isinstance(error, duckdb.IOException) and "lock" in str(error)
        return "outage" if is_busy or isinstance(error, duckdb.TransactionException) else "usage", str(error)

    def _execute(self, statement: str) -> list[SqlRow]:
        # A DuckDB cursor is another connection, outside the transaction.
        return list(self._connection.execute(statement).fetchall())

    def _stream(self, query: str) -> RowStream:
        subquery = wrap_subquery(query)
        columns = self._execute(f"DESCRIBE SELECT * FROM {subquery}")
        parsers = [_PARSERS.get(column[1].lower()) for column in columns]
        select_list = ", ".join(
            f"CAST(#{number} AS VARCHAR)" if parse else f"#{number}" for number, parse in enumerate(parsers, 1)
        )
        rows = fetch_rows(self._connection.execute(f"SELECT {select_list} FROM {subquery}"))
        names = [column[0] for column in columns]
        return names, (tuple(map(_parse_value, parsers, row, strict=True)) for row in rows) if any(parsers) else rows

    def _bulk_insert(self, destination: str, rows: Sequence[SqlRow]) -> None:
        columns = {f"c{index}": _build_array(values) for index, values in enumerate(zip(*rows, strict=True))}
        self._connection.register("scd_stream_rows", pyarrow.table(columns))
        self._execute(f"INSERT INTO {destination} SELECT * FROM scd_stream_rows")


def _parse_value(parse: Callable[[str], Any] | None, value: Any) -> Any:
    try:
        return parse(value) if parse and value is not None else value
    except ValueError:
        return value  # Such as `infinity`.


def _build_array(values: Sequence[Any]) -> Any:
    try:
        return pyarrow.array(values)
    except pyarrow.ArrowInvalid, pyarrow.ArrowTypeError:  # Numbers mixed with text, such as "NaN".
        return pyarrow.array([None if value is None else str(value) for value in values])
