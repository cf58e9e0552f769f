"""Postgres, through psycopg."""

import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Loader
from psycopg.pq import Format
from psycopg.types import TypeInfo
from psycopg.types.hstore import register_hstore
from psycopg.types.string import TextLoader

from scd_stream.common.timestamps import MICROSECOND
from scd_stream.sql.connection import ClassifiedError, RowPage, RowStream, SqlConnection, SqlRow, fetch_rows
from scd_stream.sql.dialects import DIALECTS
from scd_stream.sql.drivers.postgres_pages import fetch_pages
from scd_stream.sql.drivers.urls import parse_server_url
from scd_stream.values.temporal import INTERVAL_UNIT_SECONDS

# Keepalives detect a server that failed without closing the connection.
_DEFAULT_OPTIONS = {
    "connect_timeout": 10,
    "application_name": "scd-stream",
    "keepalives_idle": 30,
    "keepalives_interval": 10,
}
_CURSOR_NAME = "scd_stream_rows"
_SESSION_SETUP = (
    "SET DateStyle = ISO; SET IntervalStyle = iso_8601; SET extra_float_digits = 3; SET lc_monetary = 'C'; "
    "SET standard_conforming_strings = on"
)
_TYPES_READ_AS_TEXT = (
    "json", "jsonb", "inet", "cidr", "int4range", "int8range", "numrange", "daterange", "tsrange", "tstzrange",
    "int4multirange", "int8multirange", "nummultirange", "datemultirange", "tsmultirange", "tstzmultirange",
)  # fmt: skip
# A failed login has no SQLSTATE in libpq.
_LOGIN_FAILURE = re.compile(
    r'authentication failed|no password supplied|" does not exist|pg_hba|permission denied|invalid '
)
# By SQLSTATE: the connection, a deadlock, resources, a shutdown, I/O, and timeouts.
_TRANSIENT_SQLSTATES = ("08", "40", "53", "57", "58", "55P03", "25P03")
_INTERVAL = re.compile(r"P(?:(.+?)Y)?(?:([^T]+?)M)?(?:(.+?)D)?(?:T(?:(.+?)H)?(?:(.+?)M)?(?:(.+?)S)?)?")


class _TemporalLoader(Loader):
    """Returns text for values outside the range of Python's types, such as `infinity` and `24:00:00`."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        default_loader = psycopg.adapters.get_loader(oid, Format.TEXT)
        assert default_loader
        self._load = default_loader(oid, context).load

    def load(self, data: Buffer) -> Any:
        try:
            return self._load(data)
        except psycopg.DataError:
            return str(data, "ascii")


class _IntervalLoader(Loader):
    def load(self, data: Buffer) -> timedelta | str:
        text = str(data, "ascii")
        if not (parts := _INTERVAL.fullmatch(text)):
            return text
        counts = zip(parts.groups("0"), INTERVAL_UNIT_SECONDS, strict=True)
        micros = sum(int(Decimal(count) * seconds * 10**6) for count, seconds in counts)
        return MICROSECOND * micros if abs(micros) < timedelta.max // MICROSECOND else text


class _MoneyLoader(Loader):
    def load(self, data: Buffer) -> Decimal:
        return Decimal(re.sub("[$,]", "", str(data, "ascii")))


_LOADERS: dict[str, type[Loader]] = {
    **dict.fromkeys(_TYPES_READ_AS_TEXT, TextLoader),
    **dict.fromkeys(("date", "timestamp", "timestamptz", "time", "timetz"), _TemporalLoader),
    "interval": _IntervalLoader,
    "money": _MoneyLoader,
}


class Driver(SqlConnection):
    dialect = DIALECTS["postgres"]
    error_types = (psycopg.Error,)
    _cursor: Any = None

    def _connect(self, url: str, write: bool) -> Any:
        options = (
            _DEFAULT_OPTIONS
            | parse_server_url(url, "postgresql+psycopg", self.setting_name)
            | {"client_encoding": "utf8"}
        )
        connection = psycopg.connect(**options, autocommit=True, prepare_threshold=None)  # type: ignore[arg-type]
        connection.execute(_SESSION_SETUP)
        for name, loader in _LOADERS.items():
            connection.adapters.register_loader(name, loader)
        return connection

    def _classify_error(self, error: psycopg.Error) -> ClassifiedError:
        sqlstate, diagnostic = error.sqlstate or "", error.diag
        if isinstance(error, psycopg.DataError | psycopg.IntegrityError) or sqlstate.startswith(("P0", "54")):
            name = diagnostic.constraint_name or diagnostic.column_name
            return "data", type(error).__name__ + (f" on {name}" if name else "")
        text = diagnostic.message_primary or str(error)
        is_disconnected = (
            not sqlstate and isinstance(error, psycopg.OperationalError) and not _LOGIN_FAILURE.search(text)
        )
        return "outage" if is_disconnected or sqlstate.startswith(_TRANSIENT_SQLSTATES) else "usage", text

    def _stream(self, query: str) -> RowStream:
        self._execute("SET LOCAL cursor_tuple_fraction = 1")  # Plan for all the rows, not the first.
        if hstore := TypeInfo.fetch(self._connection, "hstore"):  # An extension, so its oid varies.
            register_hstore(hstore, self._connection)
        if self._cursor:
            self._cursor.close()  # Reading its pages leaves it open.
        cursor = self._cursor = self._connection.cursor(_CURSOR_NAME)
        cursor.execute(query)

        def iter_rows() -> Iterator[SqlRow]:
            yield from fetch_rows(cursor)
            cursor.close()

        return [column.name for column in cursor.description or []], iter_rows()

    def get_pages(self) -> Iterator[RowPage]:
        return fetch_pages(self._connection, _CURSOR_NAME, self._translate_errors)

    def close(self) -> None:
        super().close()
        if self._cursor:
            self._cursor.close()

    def _bulk_insert(self, destination: str, rows: Sequence[SqlRow]) -> None:
        with self._connection.cursor().copy(f"COPY {destination} FROM STDIN") as copy:
            write = copy.write_row
            for row in rows:
                write(row)
