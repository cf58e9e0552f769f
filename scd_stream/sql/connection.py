"""A connection to any SQL engine. Its errors are classified by remedy, and contain no secrets or row values."""

import importlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC
from functools import cached_property
from operator import length_hint
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from pydantic import SecretStr

from scd_stream.common.timestamps import to_micros
from scd_stream.errors import OutageError, ScdError, UsageError
from scd_stream.history.row_size import MAX_BATCH_BYTES
from scd_stream.sql.dialects import DIALECTS, Dialect, TableName, get_engine_name

SqlRow = tuple[Any, ...]
RowStream = tuple[list[str], Iterator[SqlRow]]
"""The column names and the rows of a query."""
ClassifiedError = tuple[Literal["outage", "data", "usage"], str]
INITIAL_FETCH_ROWS = 100
_MAX_FETCH_ROWS = 5000


class SqlDataError(ScdError):
    """The database rejected a value, or could not return one."""


class RowPage(Protocol):
    """Consecutive rows of a query, whose cells are still in the server's encoding."""

    row_count: int
    row_size: int
    """An estimate, in bytes."""
    column_types: list[int]

    def iter_encoded_cells(self, index: int) -> Iterator[bytes | None]:
        """Return the cells of one column. Equal cells of one type are equal values."""

    def load_column(self, index: int) -> list[Any]: ...

    def load_rows(self, positions: Sequence[int]) -> list[SqlRow]: ...


class SqlConnection(ABC):
    """Connects on first use. Outside a transaction, each statement autocommits.

    Every method that executes a statement blocks, and raises OutageError for a transient failure, SqlDataError for
    a rejected value, and UsageError for anything else. `setting_name` is the prefix of those errors' messages.
    """

    dialect: ClassVar[Dialect]
    error_types: ClassVar[tuple[type[Exception], ...]]
    holds_exclusive_lock: ClassVar[bool] = False
    """Whether an open connection prevents other processes from using the database."""

    def __init__(self, url: str, setting_name: str, write: bool) -> None:
        self.setting_name = setting_name
        self._url, self._write = url, write

    @cached_property
    def _connection(self) -> Any:
        return self._connect(self._url, self._write)

    @abstractmethod
    def _connect(self, url: str, write: bool) -> Any: ...

    @abstractmethod
    def _classify_error(self, error: Any) -> ClassifiedError:
        """Return the category and the message. The message of a `data` error must not contain row values."""

    @abstractmethod
    def _bulk_insert(self, destination: str, rows: Sequence[SqlRow]) -> None: ...

    def _execute(self, statement: str) -> list[SqlRow]:
        cursor = self._connection.cursor()
        cursor.execute(statement)
        return list(cursor.fetchall()) if cursor.description else []

    def _stream(self, query: str) -> RowStream:
        cursor = self._connection.cursor()
        cursor.execute(query)
        return [column[0] for column in cursor.description or []], fetch_rows(cursor)

    def execute(self, statement: str) -> list[SqlRow]:
        with self._translate_errors():
            return self._execute(statement)

    def stream(self, query: str) -> RowStream:
        """Read rows incrementally, inside a transaction. Consume all of them before the next statement."""

        def iter_rows() -> Iterator[SqlRow]:
            with self._translate_errors():
                yield from rows

        with self._translate_errors():
            columns, rows = self._stream(query)
        return columns, iter_rows()

    def get_pages(self) -> Iterator[RowPage] | None:
        """Return the rows of the last `stream` in pages, if the driver can. Consume either those or its rows."""
        return None

    def bulk_insert(self, destination: str, rows: Sequence[SqlRow]) -> None:
        """Insert `rows` by the driver's fastest method. `destination` is SQL of the form `table (column, ...)`."""
        with self._translate_errors():
            self._bulk_insert(destination, rows)

    def get_snapshot_time(self) -> int:
        """Return the time, in microseconds, up to which commits are visible to the open transaction."""
        if not self.dialect.clock_query:
            return time.time_ns() // 1000
        [(now,)] = self.execute(self.dialect.clock_query)
        if now is None:
            raise OutageError(f"{self.setting_name}: this replica has replayed nothing yet. Wait, or use the primary.")
        return to_micros(now if now.tzinfo else now.replace(tzinfo=UTC))

    def find_table(self, text: str) -> tuple[TableName, bool]:
        """Resolve `name` or `schema.name` case-insensitively. Return the catalog's name, and whether it exists."""
        table = TableName.parse(text)
        if not table.schema:
            [(schema,)] = self.execute(self.dialect.current_schema_query)
            if not schema:
                raise UsageError(f"{self.setting_name}: there is no default schema. Name the table as schema.{text}.")
            table = TableName(schema, table.name)
        matches = [TableName(*row) for row in self.execute(self.dialect.build_tables_query(table))]
        if table in matches or not matches:
            return table, bool(matches)
        if len(set(matches)) > 1:
            raise UsageError(
                f"{self.setting_name}: the table name {text!r} is ambiguous: it matches "
                f"{' and '.join(map(str, matches))}. Use one of these names, in its exact case."
            )
        return matches[0], True

    def read_column_types(self, table: TableName) -> dict[str, str]:
        """Return the lowercase SQL type of each column of `table`."""
        return {name: sql_type.lower() for name, sql_type in self.execute(self.dialect.build_columns_query(table))}

    def read_transaction(self) -> AbstractContextManager[None]:
        return self.transaction(self.dialect.begin_read)

    @contextmanager
    def transaction(self, begin_statements: Sequence[str]) -> Iterator[None]:
        """Commit when the block ends, or roll back if it raises."""
        for statement in begin_statements:
            self.execute(statement)
        try:
            yield
        except Exception:
            with suppress(ScdError):  # Report the original failure.
                self.execute("ROLLBACK")
            raise
        self.execute("COMMIT")

    def close(self) -> None:
        """Disconnect, which drops temporary tables. The next statement reconnects."""
        if connection := vars(self).pop("_connection", None):
            with suppress(*self.error_types):  # The connection may be broken already.
                connection.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self.error_types as error:
            category, text = self._classify_error(error)
            text = " ".join(text.split()).rstrip(".")
            if category == "data":
                raise SqlDataError(f"{self.setting_name}: {text}") from None
            if category == "outage":
                raise OutageError(f"{self.setting_name}: the database is unavailable or busy: {text}.") from None
            raise UsageError(
                f"{self.setting_name}: {text}. Check the URL, the identifiers and the user's privileges."
            ) from None


@contextmanager
def connect(url: SecretStr, setting_name: str, write: bool = False) -> Iterator[SqlConnection]:
    """Load the driver for `url`. `setting_name` identifies the URL in error messages."""
    scheme = re.match(r"([\w+]+)://", url.get_secret_value())
    engine = get_engine_name(scheme[1]) if scheme else None
    if engine not in DIALECTS:
        raise UsageError(
            f"{setting_name}: start the URL with postgresql://, mysql://, mssql://, sqlite:/// or duckdb:///."
        )
    try:
        driver = importlib.import_module(f"scd_stream.sql.drivers.{engine}")
    except ImportError as error:
        raise UsageError(
            f'{setting_name}: {error.name} is not installed. Run: pip install "scd-stream[{engine}]"'
        ) from None
    connection: SqlConnection = driver.Driver(url.get_secret_value(), setting_name, write)
    try:
        yield connection
    finally:
        connection.close()


def get_database_file(url: SecretStr) -> Path | None:
    """Return the path of a SQLite or DuckDB database, or None for a server."""
    scheme, _, path = url.get_secret_value().partition(":///")
    return Path(path) if path and scheme.split("+")[0] in ("sqlite", "duckdb") else None


def fetch_rows(cursor: Any) -> Iterator[SqlRow]:
    """Size each fetch by the last row of the previous one, so that memory stays bounded for wide rows."""
    row_count = INITIAL_FETCH_ROWS
    while rows := cursor.fetchmany(row_count):
        row_count = compute_fetch_size(row_count, sum(map(length_hint, rows[-1])) + 1, _MAX_FETCH_ROWS)
        yield from rows


def compute_fetch_size(last_row_count: int, row_size: int, max_row_count: int) -> int:
    return min(max_row_count, 2 * last_row_count, MAX_BATCH_BYTES // row_size + 1)


def wrap_subquery(query: str) -> str:
    return f"(\n{query.rstrip().rstrip(';')}\n) AS q"


def strip_quoted_values(message: str) -> str:
    """Remove the quoted text from a server's `message`, since it may contain row values."""
    return re.sub(r"""['"].*['"]""", "...", message, flags=re.DOTALL)
