"""Reads a query or a table from one consistent snapshot, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, repeat
from zlib import crc32

from pydantic import SecretStr

from scd_stream.common.serde import pack
from scd_stream.errors import UsageError
from scd_stream.sources.files.tabular_file import (
    BATCH_ROWS,
    ChunkFilter,
    ColumnBatch,
    RawChunk,
    TabularFile,
    UnparsedRows,
    build_tabular_file,
)
from scd_stream.sql.connection import RowPage, SqlConnection, SqlDataError, SqlRow, connect


@dataclass(frozen=True)
class QueryResult:
    time: int
    """The database time of the snapshot, in microseconds. On a read replica, the time of the last replayed commit."""
    columns: list[str]
    rows: Iterator[SqlRow]
    """JSON is text, and so is a date outside Python's range, such as `infinity`."""
    pages: Iterator[RowPage] | None
    """An alternative to `rows`."""

    def open_table(self, name: str) -> TabularFile:
        """Return the rows as a table, whose chunks can be filtered before they become Python values."""
        if self.pages is None:
            return build_tabular_file(name, self.columns, self.rows)
        chunks = _iter_page_chunks(self.pages)
        parts = (part for chunk in chunks for part in chunk.parts)
        return TabularFile(name, self.columns, parts, read_chunk=lambda _: next(chunks, None))


def _iter_page_chunks(pages: Iterator[RowPage]) -> Iterator[RawChunk]:
    lines = range(1)
    for page in pages:
        lines = range(lines.stop, lines.stop + page.row_count)
        yield RawChunk(_load_batches(page, lines, range(page.row_count)), partial(_filter_page, page, lines))


def _load_batches(page: RowPage, lines: range, positions: Sequence[int]) -> Iterator[ColumnBatch]:
    for batch in batched(positions, BATCH_ROWS, strict=False):
        yield ColumnBatch(list(map(lines.__getitem__, batch)), list(zip(*page.load_rows(batch), strict=True)))


def _filter_page[T](
    page: RowPage, lines: range, used_indexes: tuple[int, ...], chunk_filter: ChunkFilter[T]
) -> T | None:
    types_checksum = crc32(pack([page.column_types[index] for index in used_indexes]))
    rows = UnparsedRows(
        lines,
        map(pack, zip(repeat(types_checksum), *map(page.iter_encoded_cells, used_indexes))),
        lambda positions: list(_load_batches(page, lines, positions)),
        lambda indexes: list(map(page.load_column, indexes)),
        page.row_count * page.row_size,
    )
    return chunk_filter(rows)


def read_query(url: SecretStr, query: str, setting_name: str = "snapshot") -> AbstractContextManager[QueryResult]:
    """`setting_name` identifies the setting or option in error messages."""
    return _open_query(url, lambda _: query, setting_name)


def read_table(url: SecretStr, table: str, setting_name: str = "import") -> AbstractContextManager[QueryResult]:
    """`table` is `name` or `schema.name`, in any letter case."""

    def build_query(connection: SqlConnection) -> str:
        name, exists = connection.find_table(table)
        if not exists:
            raise UsageError(
                f"{setting_name}: there is no table {name}. Check its name, and the user's privilege to read it."
            )
        return f"SELECT * FROM {connection.dialect.quote_table(name)}"

    return _open_query(url, build_query, setting_name)


@contextmanager
def open_read_transaction(url: SecretStr) -> Iterator[Callable[[str], QueryResult]]:
    """Yield a function whose queries all see one snapshot. Consume a query's rows before running the next."""
    with _begin_read(url, "snapshot") as (_, run_query):
        yield run_query


@contextmanager
def _open_query(
    url: SecretStr, build_query: Callable[[SqlConnection], str], setting_name: str
) -> Iterator[QueryResult]:
    with _begin_read(url, setting_name) as (connection, run_query):
        yield run_query(build_query(connection))


@contextmanager
def _begin_read(url: SecretStr, setting_name: str) -> Iterator[tuple[SqlConnection, Callable[[str], QueryResult]]]:
    with connect(url, setting_name) as connection:
        # The transaction ends with the connection, so rows that the caller leaves unread are never fetched.
        for statement in connection.dialect.begin_read:
            connection.execute(statement)
        time = connection.get_snapshot_time()

        def run_query(query: str) -> QueryResult:
            columns, rows = connection.stream(query)
            if not columns:
                raise UsageError(f"{setting_name}: the query returns no columns. Write one SELECT.")
            return QueryResult(time, columns, rows, connection.get_pages())

        try:
            yield connection, run_query
        except SqlDataError as error:
            raise UsageError(f"{error}. The query fails on some value: run it yourself to see which.") from None
