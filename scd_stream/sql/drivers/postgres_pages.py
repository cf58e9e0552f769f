"""Fetches a cursor's rows in pages that stay in libpq's memory, so that only the needed cells become Python values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any

import psycopg
from psycopg import generators, pq
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGresult

from scd_stream.sql.connection import INITIAL_FETCH_ROWS, SqlRow, compute_fetch_size

_MAX_PAGE_ROWS = 20_000
_CELL_OVERHEAD_BYTES = 17
ErrorTranslator = Callable[[], AbstractContextManager[None]]


class PostgresPage:
    """A `RowPage`. Its cells are in the text format."""

    def __init__(
        self, connection: psycopg.Connection[Any], result: PGresult, translate_errors: ErrorTranslator
    ) -> None:
        self._result, self._translate_errors, self.row_count = result, translate_errors, result.ntuples
        self._transformer = Transformer(connection)
        self._transformer.set_pgresult(result)
        last_row = [result.get_value(self.row_count - 1, index) or b"" for index in range(result.nfields)]
        self.row_size = sum(map(len, last_row)) + len(last_row) * _CELL_OVERHEAD_BYTES
        self.column_types = list(map(result.ftype, range(result.nfields)))

    def iter_encoded_cells(self, index: int) -> Iterator[bytes | None]:
        return map(self._result.get_value, range(self.row_count), repeat(index))

    def load_column(self, index: int) -> list[Any]:
        load = self._transformer.get_loader(self.column_types[index], pq.Format.TEXT).load
        with self._translate_errors():
            return [None if cell is None else load(cell) for cell in self.iter_encoded_cells(index)]

    def load_rows(self, positions: Sequence[int]) -> list[SqlRow]:
        with self._translate_errors():
            return list(map(self._transformer.load_row, positions, repeat(tuple)))


def fetch_pages(
    connection: psycopg.Connection[Any], cursor_name: str, translate_errors: ErrorTranslator
) -> Iterator[PostgresPage]:
    """Request each page before yielding the previous one, so that the server works while the caller does."""

    def request_page(row_count: int) -> None:
        connection.pgconn.send_query(f"FETCH FORWARD {row_count} FROM {cursor_name}".encode())

    with translate_errors():
        request_page(INITIAL_FETCH_ROWS)
        while True:
            result = connection.wait(generators.execute(connection.pgconn))[0]
            if result.status != pq.ExecStatus.TUPLES_OK:
                raise error_from_result(result)
            if not result.ntuples:
                return
            page = PostgresPage(connection, result, translate_errors)
            request_page(compute_fetch_size(page.row_count, page.row_size, _MAX_PAGE_ROWS))
            yield page
