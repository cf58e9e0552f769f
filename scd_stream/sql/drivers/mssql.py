"""SQL Server, through pymssql. It has not been run against a server."""

import re
from collections.abc import Sequence
from typing import Any

import pymssql

from scd_stream.errors import UsageError
from scd_stream.sql.connection import ClassifiedError, SqlConnection, SqlRow
from scd_stream.sql.dialects import DIALECTS
from scd_stream.sql.drivers.urls import parse_server_url

_MAX_INSERT_ROWS = 1000  # In one VALUES clause.
_CLIENT_ERRORS = range(20_000, 20_300)  # FreeTDS's own errors, such as a lost connection.
# A deadlock, a lock timeout, a shutdown, a full log, and Azure's transient faults.
_TRANSIENT_ERRORS = {1205, 1222, 6005, 9002, 40197, 40501, 40613}
# A conversion, an overflow, a truncation, a unique index.
_DATA_ERRORS = {220, 232, 241, 242, 245, 248, 8114, 8115, 8169, 2628, 8152, 2601, 2627}
# NOT NULL, a constraint and a row that is too wide. Their messages identify columns and contain no value.
_DATA_ERRORS_WITHOUT_VALUE = {511, 515, 547}
# T-SQL drops a backslash before a line break, and FreeTDS ends a statement at NUL.
_UNSAFE_IN_LITERAL = re.compile(r"\\[\r\n]|\x00")


class Driver(SqlConnection):
    dialect = DIALECTS["mssql"]
    error_types = (pymssql.Error,)

    def _connect(self, url: str, write: bool) -> Any:
        options = parse_server_url(url, "mssql+pymssql", self.setting_name)
        try:
            connection = pymssql.connect(**options, autocommit=True, login_timeout=10)
        except TypeError as error:
            raise UsageError(f"{self.setting_name}: {error}. Remove that option from the URL.") from None
        connection.cursor().execute("SET XACT_ABORT ON; SET NOCOUNT ON; SET LOCK_TIMEOUT 10000")
        return connection

    def _classify_error(self, error: pymssql.Error) -> ClassifiedError:
        details = error.args[0] if isinstance(error.args[0], tuple) else error.args
        number = details[0]
        if number in _DATA_ERRORS:
            return "data", f"error {number}"  # Its message contains the value.
        is_transient = (
            number in _TRANSIENT_ERRORS or number in _CLIENT_ERRORS or isinstance(error, pymssql.InterfaceError)
        )
        text = details[-1].decode(errors="replace") if isinstance(details[-1], bytes) else str(details[-1])
        if number in _DATA_ERRORS_WITHOUT_VALUE:
            return "data", text.partition("DB-Lib")[0]
        return "outage" if is_transient else "usage", text

    def _bulk_insert(self, destination: str, rows: Sequence[SqlRow]) -> None:
        for start in range(0, len(rows), _MAX_INSERT_ROWS):
            self._connection.cursor().execute(*build_insert(destination, rows[start : start + _MAX_INSERT_ROWS]))


def build_insert(destination: str, rows: Sequence[SqlRow]) -> tuple[str, tuple[Any, ...]]:
    """Return a statement and its parameters, which pymssql inlines as literals."""
    columns = [_unify_types(values) for values in zip(*rows, strict=True)]
    bound_rows = [[_bind_value(value) for value in row] for row in zip(*columns, strict=True)]
    value_lists = ", ".join(f"({', '.join(placeholder for placeholder, _ in row)})" for row in bound_rows)
    return f"INSERT INTO {destination} VALUES {value_lists}", tuple(
        parameter for row in bound_rows for _, parameter in row
    )


def _unify_types(values: SqlRow) -> SqlRow:
    """A multi-row VALUES clause would convert text, such as N'NaN', to the numeric type of the other rows."""
    if str not in set(map(type, values)):
        return values
    return tuple(str(value) if type(value) in (int, float) else value for value in values)


def _bind_value(value: Any) -> tuple[str, Any]:
    if type(value) is str and _UNSAFE_IN_LITERAL.search(value):
        return "CAST(%s AS nvarchar(max))", bytearray(value.encode("utf-16-le"))
    # pymssql writes `bytes` as text, and a bytearray as binary.
    return "%s", bytearray(value) if type(value) is bytes else value
