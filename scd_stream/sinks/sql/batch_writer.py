"""Writes batches through a temporary staging table, and identifies the row that the database rejected."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched
from operator import call
from typing import Any

from scd_stream.sinks.base import RowRejectedError, SinkBatch
from scd_stream.sinks.sql.capacity import suggest_remedy
from scd_stream.sinks.sql.dialects import get_target_dialect
from scd_stream.sinks.sql.file_lock import lock_database_file
from scd_stream.sinks.sql.table_mapping import TableMapping
from scd_stream.sinks.target_layout import ComparableRow
from scd_stream.sql.connection import SqlConnection, SqlDataError, SqlRow
from scd_stream.sql.dialects import TableName

_MAX_KEYS_PER_DELETE = 1000


@dataclass(eq=False)
class _StagingError(Exception):
    """Defers the diagnosis of `rows` until the failed transaction has been rolled back."""

    rows: Sequence[ComparableRow]
    cause: SqlDataError


@dataclass(eq=False)
class _ConstraintError(Exception):
    """Defers the diagnosis of a failed `write(items)`. `keys[i]` is the key of `items[i]`."""

    keys: Sequence[Any]
    items: Sequence[Any]
    write: Callable[[Sequence[Any]], None]
    cause: SqlDataError


class _RollbackRequest(Exception):
    """Ends a diagnostic transaction without a commit."""


class BatchWriter:
    """Creates the staging table, so it is valid only until `connection` is closed or the table is altered."""

    _row_remedy = " `scd-stream export` shows the row."

    def __init__(self, connection: SqlConnection, table: TableName, mapping: TableMapping, key_count: int = 1) -> None:
        self._key_count = key_count
        self._connection, self._table, self._mapping = connection, table, mapping
        self._dialect = get_target_dialect(connection.dialect)
        self._sql_names = [column.sql_name for column in mapping.columns if column.sql_name]
        self._deleted_keys: list[int | None] = []
        """The deletes of the open transaction."""
        connection.execute(self._dialect.build_create_staging(table, self._sql_names))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Open a transaction for `write`. Raises RowRejectedError after the rollback, if a row was rejected."""
        self._deleted_keys = []
        try:
            with lock_database_file(self._connection), self._connection.transaction(self._dialect.begin_write):
                yield
        except _StagingError as error:
            raise self._diagnose_staging_error(error.rows, error.cause) from None
        except _ConstraintError as error:
            raise self._build_constraint_error(error.cause, self._find_rejected_key(error)) from None
        except SqlDataError as error:  # For example, a deferred constraint failed at commit.
            raise self._build_constraint_error(error, None) from None

    def write(self, batch: SinkBatch) -> None:
        try:
            self._delete_rows(batch.deleted_keys)
        except SqlDataError as error:
            raise _ConstraintError(batch.deleted_keys, batch.deleted_keys, self._delete_rows, error) from None
        self._deleted_keys += batch.deleted_keys
        if batch.rows:
            self._upsert_rows(batch.rows)

    def _delete_rows(self, keys: Iterable[int | None]) -> None:
        table, column = self._dialect.quote_table(self._table), self._dialect.quote(self._sql_names[0])
        for key_batch in batched(keys, _MAX_KEYS_PER_DELETE, strict=False):
            key_list = ", ".join("NULL" if key is None else str(int(key)) for key in key_batch)
            null_clause = f" OR {column} IS NULL" if None in key_batch else ""
            self._connection.execute(f"DELETE FROM {table} WHERE {column} IN ({key_list}){null_clause}")

    def _upsert_rows(self, rows: Sequence[ComparableRow]) -> None:
        staging_rows = self._mapping.to_staging_rows(rows)
        try:
            self._stage_rows(staging_rows)
        except SqlDataError as error:
            raise _StagingError(rows, error) from None
        self._require_lossless_staging(rows)
        try:
            self._merge_staged_rows(staging_rows)
        except SqlDataError as error:
            keys = [self._get_key(row) for row in sorted(rows, key=self._mapping.layout.is_current)]
            staging_rows.sort(key=lambda row: row[-1])
            raise _ConstraintError(keys, staging_rows, self._stage_and_merge, error) from None

    def _stage_rows(self, staging_rows: Sequence[SqlRow]) -> None:
        columns = "".join(f"c{index}, " for index in range(len(self._sql_names))) + "is_current"
        self._connection.execute(self._dialect.clear_staging_table)
        self._connection.bulk_insert(f"{self._dialect.staging_table} ({columns})", staging_rows)

    def _merge_staged_rows(self, staging_rows: Sequence[SqlRow]) -> None:
        """Update closed rows before current ones, so that a unique index on the current row is never violated."""
        for is_current in sorted({row[-1] for row in staging_rows}):
            self._connection.execute(self._dialect.build_update(self._table, self._sql_names, is_current))
        self._connection.execute(self._dialect.build_insert(self._table, self._sql_names))

    def _stage_and_merge(self, staging_rows: Sequence[SqlRow]) -> None:
        self._stage_rows(staging_rows)
        self._merge_staged_rows(staging_rows)

    def _require_lossless_staging(self, rows: Sequence[ComparableRow]) -> None:
        """Read the lossy columns back, since databases round numbers and timestamps without an error."""
        columns = self._mapping.columns
        key_count = self._key_count
        lossy_columns = [(index, column) for index, column in enumerate(columns) if column.is_lossy]
        if not lossy_columns:
            return
        key_list = [f"c{index} AS k{index}" for index in range(key_count)]
        select_list = ", ".join([*key_list, *(f"c{index}" for index, _ in lossy_columns)])
        _, staged_rows = self._connection.stream(f"SELECT {select_list} FROM {self._dialect.staging_table}")
        key_readers = [column.from_driver_value for column in columns[:key_count]]
        values_by_key = {
            tuple(map(call, key_readers, staged, strict=False)): staged[key_count:] for staged in staged_rows
        }
        for row in rows:
            values = values_by_key.get(row[:key_count])
            if values is None:
                raise self._build_value_error(row, lossy_columns[0][0], "it would change the key")
            for (index, column), value in zip(lossy_columns, values, strict=True):
                if not column.is_preserved(value, row[index]):
                    raise self._build_value_error(row, index, "it would be rounded, truncated or changed")

    def _diagnose_staging_error(self, rows: Sequence[ComparableRow], cause: SqlDataError) -> RowRejectedError:
        """Bisect to the row and the column. A bulk load's error identifies neither, except by quoting the value."""

        def is_rejected(candidates: Sequence[ComparableRow]) -> bool:
            try:
                self._stage_rows(self._mapping.to_staging_rows(candidates))
            except SqlDataError:
                return True
            return False

        while len(rows) > 1:
            first_half = rows[: len(rows) // 2]
            rows = first_half if is_rejected(first_half) else rows[len(first_half) :]
        row, reason = rows[0], str(cause).removeprefix(f"{self._connection.setting_name}: ")
        for column_index in range(len(row)):
            if is_rejected([tuple(value if index == column_index else None for index, value in enumerate(row))]):
                return self._build_value_error(row, column_index, reason)
        return RowRejectedError(
            f"target: {self._table} cannot hold {self._describe_row(self._get_key(row))}: {reason}."
        )

    def _find_rejected_key(self, failure: _ConstraintError) -> Any:
        """Bisect by repeating and rolling back prefixes of the write. Return None if the error does not recur."""

        def is_rejected(last_index: int) -> bool:
            try:
                with suppress(_RollbackRequest), self._connection.transaction(self._dialect.begin_write):
                    self._delete_rows(self._deleted_keys)
                    failure.write(failure.items[: last_index + 1])
                    raise _RollbackRequest
            except SqlDataError as error:
                return str(error) == str(failure.cause)
            return False

        index = bisect_left(range(len(failure.items)), True, key=is_rejected)
        return failure.keys[index] if index < len(failure.keys) else None

    def _build_constraint_error(self, cause: SqlDataError, key: Any) -> RowRejectedError:
        change = "a change" if key is None else f"the change of {self._describe_row(key)}"
        return RowRejectedError(
            f"{cause}. A constraint or a trigger of {self._table} rejects {change}. "
            "Relax it, or give the column a default, and run this again."
        )

    def _build_value_error(self, row: ComparableRow, column_index: int, reason: str) -> RowRejectedError:
        column = self._mapping.columns[column_index]
        return RowRejectedError(
            f"target: the column {column.sql_name!r} ({column.sql_type}) of {self._table} cannot hold its value in "
            f"{self._describe_row(self._get_key(row))}: {reason}. {suggest_remedy([row[column_index]])}, and run this "
            f"again.{self._row_remedy}"
        )

    def _get_key(self, row: ComparableRow) -> Any:
        return row[0]

    def _describe_row(self, key: Any) -> str:
        return f"the row with surrogate key {key}"
