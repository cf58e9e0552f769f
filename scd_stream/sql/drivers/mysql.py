"""MySQL and MariaDB, through PyMySQL."""

import ssl
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import pymysql
from pymysql.constants import FIELD_TYPE
from pymysql.converters import conversions, convert_date, convert_datetime
from pymysql.cursors import DictCursor, SSCursor

from scd_stream.common.float32 import shorten_float32
from scd_stream.config.base import SECOND
from scd_stream.errors import OutageError, UsageError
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
from scd_stream.sql.drivers.mysql_tls import configure_tls
from scd_stream.sql.drivers.urls import parse_server_url

# The server drops a reader that pauses for longer than net_write_timeout.
_SESSION_SETUP = "SET time_zone = '+00:00', net_write_timeout = 3600"
_WRITER_SESSION_SETUP = (
    "SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION', innodb_lock_wait_timeout = 10",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
)
# No connection, a shutdown, a full disk, a lock timeout, a deadlock, a killed query.
_TRANSIENT_ERRORS = {0, 2002, 2003, 2006, 2013, 2055, 1040, 1053, 1021, 1114, 1205, 1213, 1317, 1927, 4031}
_DATA_ERRORS_WITHOUT_VALUE = {1048, 1118, 1364, 1451, 1452, 3819, 4025}
_DATA_ERRORS_WITH_VALUE = {1153, 1292, 1300, 1411, 1586, 1644, 3140}
_DUPLICATE_ENTRY = 1062
_NO_PRIVILEGE = 1227


def _wrap_zero_as_null(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Debezium sends a zero date as null."""
    return lambda text: None if text.startswith("0000-00-00") else convert(text)


def _parse_utc_timestamp(text: str) -> Any:
    timestamp = convert_datetime(text)
    return timestamp.replace(tzinfo=UTC) if isinstance(timestamp, datetime) else timestamp


_CONVERSIONS = conversions | {
    FIELD_TYPE.DATE: _wrap_zero_as_null(convert_date),
    FIELD_TYPE.DATETIME: _wrap_zero_as_null(convert_datetime),
    FIELD_TYPE.TIMESTAMP: _wrap_zero_as_null(_parse_utc_timestamp),
}


class Driver(SqlConnection):
    dialect = DIALECTS["mysql"]
    error_types = (pymysql.Error,)
    _unbuffered_cursor: Any = None

    def _connect(self, url: str, write: bool) -> Any:
        options = parse_server_url(url, "mysql+pymysql", self.setting_name)
        options = configure_tls(options, self.setting_name) | {"charset": "utf8mb4"}
        try:
            connection = pymysql.connect(**options, autocommit=True, conv=_CONVERSIONS)
        except TypeError as error:
            raise UsageError(f"{self.setting_name}: {error}. Remove that option from the URL.") from None
        except pymysql.OperationalError as error:
            cause = getattr(error, "original_exception", None)
            if isinstance(cause, ssl.SSLCertVerificationError):  # PyMySQL reports it as an unreachable server.
                raise UsageError(
                    f"{self.setting_name}: the server's certificate was refused: "
                    f"{cause.verify_message.rstrip('.')}. Set "
                    "ssl_ca to its CA and use a host name that it lists. ssl_verify_identity=false checks only the CA."
                ) from None
            raise
        for statement in (_SESSION_SETUP, *(_WRITER_SESSION_SETUP if write else ())):
            connection.cursor().execute(statement)
        return connection

    def _classify_error(self, error: pymysql.Error) -> ClassifiedError:
        code, text = error.args if len(error.args) == 2 else (None, str(error))
        if code in _TRANSIENT_ERRORS:
            return "outage", text or "the connection is closed"
        if code in _DATA_ERRORS_WITHOUT_VALUE or code is None:  # The driver itself rejects NaN and infinity.
            return "data", text
        if code == _DUPLICATE_ENTRY and " for key " in text:  # The index's name follows the value.
            return "data", f"Duplicate entry for key {text.rpartition(' for key ')[2]}"
        if isinstance(error, pymysql.DataError | pymysql.IntegrityError) or code in _DATA_ERRORS_WITH_VALUE:
            return "data", strip_quoted_values(text)
        return "usage", text

    def get_snapshot_time(self) -> int:
        return super().get_snapshot_time() - self._fetch_replica_lag_seconds() * SECOND

    def _fetch_replica_lag_seconds(self) -> int:
        [(read_only,)] = self.execute("SELECT @@read_only")
        with self._translate_errors():
            cursor = self._connection.cursor(DictCursor)
            try:
                cursor.execute("SHOW REPLICA STATUS")
            except pymysql.OperationalError as error:
                if error.args[0] == _NO_PRIVILEGE and not read_only:
                    return 0  # Reading a primary should need no privilege except SELECT.
                raise
        delays = [row.get("Seconds_Behind_Source", row.get("Seconds_Behind_Master")) for row in cursor.fetchall()]
        if None in delays:
            raise OutageError(f"{self.setting_name}: this replica is not replicating. Start it, or use the primary.")
        return int(max(delays, default=0))

    def _stream(self, query: str) -> RowStream:
        # The server writes only six digits of a FLOAT, so those columns are selected as doubles.
        subquery = wrap_subquery(query)
        probe = self._connection.cursor()
        probe.execute(f"SELECT * FROM {subquery} LIMIT 0")
        names = [column[0] for column in probe.description]
        float32_flags = [column[1] == FIELD_TYPE.FLOAT for column in probe.description]
        if any(float32_flags):
            quoted = zip(map(self.dialect.quote, names), float32_flags, strict=True)
            select_list = ", ".join(f"CAST({name} AS DOUBLE)" if is_float32 else name for name, is_float32 in quoted)
            query = f"SELECT {select_list} FROM {subquery}"
        self._unbuffered_cursor = self._connection.cursor(SSCursor)
        self._unbuffered_cursor.execute(query)
        rows = fetch_rows(self._unbuffered_cursor)
        return names, _shorten_floats(rows, float32_flags) if any(float32_flags) else rows

    def _bulk_insert(self, destination: str, rows: Sequence[SqlRow]) -> None:
        # PyMySQL combines these rows into statements of about a megabyte.
        placeholders = ", ".join(["%s"] * len(rows[0]))
        self._connection.cursor().executemany(f"INSERT INTO {destination} VALUES ({placeholders})", rows)

    def close(self) -> None:
        if self._unbuffered_cursor and self._unbuffered_cursor._result:
            # PyMySQL would read an abandoned result to its end, and has no public way to drop one.
            self._unbuffered_cursor._result.unbuffered_active = False
            self._unbuffered_cursor.connection = None
        super().close()


def _shorten_floats(rows: Iterator[SqlRow], float32_flags: list[bool]) -> Iterator[SqlRow]:
    for row in rows:
        yield tuple(
            shorten_float32(value) if is_float32 and value else value
            for value, is_float32 in zip(row, float32_flags, strict=True)
        )
