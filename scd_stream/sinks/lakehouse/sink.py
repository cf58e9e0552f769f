"""The `Sink` for lakehouse tables. It implements compare-and-set with the table format's optimistic commit."""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from scd_stream.common.retry import RetryPolicy
from scd_stream.config import DimensionSchema
from scd_stream.config.target import Target
from scd_stream.errors import OutageError, ScdError, UsageError
from scd_stream.history.row_size import batch_rows
from scd_stream.model.published_columns import get_decimal_columns
from scd_stream.outputs.arrow_columns import (
    UnrepresentableValueError,
    get_column_type,
    to_arrow_array,
    to_arrow_table,
    to_canonical_values,
)
from scd_stream.sinks.base import RowReplacement, SinkBatch, SinkCheckpoint, TableDescription, TableScan
from scd_stream.sinks.lakehouse.committer import Committer
from scd_stream.sinks.lakehouse.data_files import DataFileWriter, read_data_file
from scd_stream.sinks.lakehouse.errors import build_unsupported_error, translate_errors
from scd_stream.sinks.lakehouse.key_index import to_key_array
from scd_stream.sinks.lakehouse.superseded_rows import iter_superseded_rows
from scd_stream.sinks.lakehouse.table import NO_POSITIONS, CommitConflictError, IntArray, LakehouseTable, WriterState
from scd_stream.sinks.lakehouse.table_schema import build_table_schema, plan_schema
from scd_stream.sinks.target_layout import ComparableRow, TargetLayout, get_former_names

log = logging.getLogger(__name__)
_COMMIT_RETRY_POLICY = RetryPolicy(initial_delay_seconds=0.02, max_delay_seconds=1, has_jitter=True, max_attempts=10)
_MAX_RESYNC_ATTEMPTS = 4
_MIN_LOCK_SECONDS = 10
_MAX_MAINTENANCE_INTERVAL_SECONDS = 600
_CONVERSION_BATCH_ROWS = 5000


class LakehouseSink:
    """See `Sink` for the contract of each public method."""

    def __init__(self, table: LakehouseTable, target: Target) -> None:
        self._table, self._target, self.name = table, target, table.name
        self._own_lock = 0.0
        """The `locked_until` that this sink has committed."""
        self._next_maintenance = 0.0

    def describe_table(self, schemas: list[DimensionSchema]) -> TableDescription:
        self.layout, self._former_names = TargetLayout(schemas, {}), get_former_names(schemas)
        self._committer = Committer(self._table, self.layout.names[0], self._target.purge_interval_seconds)
        self._refresh()
        schema = self._table.schema
        for field in schema or ():
            if field.name in self.layout.names and not get_column_type(field.type):
                raise build_unsupported_error(self.name, f"the column {field.name!r} of type {field.type}")
        key_name, description = self.layout.names[0], TableDescription(bool(schema), self._list_missing_columns())
        if schema and key_name in schema.names and pa.types.is_integer(key_type := schema.field(key_name).type):
            return dataclasses.replace(description, max_key=2 ** (key_type.bit_width - 1) - 1)
        return description

    def ensure_schema(self, schemas: list[DimensionSchema]) -> None:
        def update_schema() -> None:
            if not self.describe_table(schemas).exists:
                self._table.create(build_table_schema(schemas[-1]))
                log.info("Created the table %s", self.name)
                self._refresh()
            plan = plan_schema(self.name, self._table.schema, schemas)
            if plan.schema != self._table.schema:
                self._committer.commit_schema(plan)
                log.info("Changed the columns of %s", self.name)

        self._retry_conflicts(update_schema)

    def check_compatibility(self, schemas: list[DimensionSchema], samples: Mapping[str, Collection[Any]]) -> list[str]:
        exists = self.describe_table(schemas).exists
        columns = build_table_schema(schemas[-1])
        if exists:
            columns = plan_schema(self.name, self._table.schema, schemas).schema
        for name, values in samples.items():
            try:
                to_arrow_array(list(values), columns.field(name), [None] * len(values))
            except UnrepresentableValueError as error:
                raise UsageError(f"target: {error}") from None
        return [
            f"{name} will be decimal({arrow_type.precision},{arrow_type.scale}), and a value with more digits stops "
            "`apply`. Set its `precision` and `scale`."
            for name, column in get_decimal_columns(schemas[-1]).items()
            if not exists and not column.precision and pa.types.is_decimal(arrow_type := columns.field(name).type)
        ]

    def is_empty(self) -> bool:
        self._refresh()
        with self._translate_errors():
            return not self._table.schema or not any(file.live_row_count for file in self._table.list_files(None))

    def read_checkpoint(self) -> SinkCheckpoint | None:
        return self._refresh().checkpoint

    @contextmanager
    def scan_rows(self) -> Iterator[TableScan]:
        yield TableScan(self._refresh().checkpoint, self._iter_rows())

    def scan_superseded_rows(self, surrogate_keys: Collection[int]) -> Iterator[ComparableRow]:
        key_name = self.layout.names[0]
        key_names = [key_name, *self._former_names[key_name]]
        self._refresh()
        with self._translate_errors():
            for rows in iter_superseded_rows(self._table, key_names, surrogate_keys):
                yield from self._to_comparable_rows(rows)

    def write_batch(
        self, batch: SinkBatch, expected_checkpoint: SinkCheckpoint, new_checkpoint: SinkCheckpoint
    ) -> bool:
        if self._refresh_unlocked().checkpoint != expected_checkpoint:
            return False
        is_committed = self._commit_batches([batch], new_checkpoint)
        self.on_idle()
        return is_committed

    def replace_rows(self, plan_replacement: Callable[[TableScan], RowReplacement]) -> None:
        try:
            for _ in range(_MAX_RESYNC_ATTEMPTS):
                start_time = time.monotonic()
                replacement = plan_replacement(TableScan(self._refresh_unlocked().checkpoint, self._iter_rows()))
                if self._commit_batches(replacement.batches, replacement.checkpoint):
                    return
                # A running `apply` would win every race against a scan that takes longer than its commit interval.
                self._set_lock(time.time() + _MIN_LOCK_SECONDS + 3 * (time.monotonic() - start_time))
            raise self._build_contention_error()
        finally:
            if self._own_lock:
                with suppress(ScdError):  # The lock also expires.
                    self._set_lock(0)

    def on_idle(self) -> None:
        """Purge deleted rows and expire old versions, if that is due."""
        if time.monotonic() < self._next_maintenance:
            return
        interval = min(self._target.retention_seconds / 4, _MAX_MAINTENANCE_INTERVAL_SECONDS)
        self._next_maintenance = time.monotonic() + interval
        state = self._refresh()
        if not state.checkpoint or self._is_locked() or self._list_missing_columns():
            return
        with self._translate_errors(), suppress(CommitConflictError):
            if self._committer.is_purge_due(state.deleted_since):
                self._committer.commit_rows(state)
                self._table.refresh()
            self._table.expire_versions(self._target.retention_seconds)

    def _commit_batches(self, batches: Iterable[SinkBatch], checkpoint: SinkCheckpoint) -> bool:
        """Return False if another writer has changed the checkpoint or the columns since the last refresh."""
        table, schema, expected_checkpoint = self._table, self._table.schema, self._table.state.checkpoint
        if missing_columns := self._list_missing_columns():
            raise OutageError(f"target: another writer removed the column {missing_columns[0]!r} of {self.name}.")
        # 1. Write the new rows. After a crash they are orphan files, which no reader sees.
        writer = self._committer.create_writer(schema)
        try:
            key_arrays = [self._write_rows(batch, writer, schema) for batch in batches]
            with self._translate_errors():
                added_files = writer.finish()
        except Exception:
            with suppress(OSError):
                writer.delete_files()
            raise
        keys = np.sort(np.concatenate([NO_POSITIONS, *key_arrays]))
        key_arrays.clear()

        # 2. Delete their old versions, add the files and set the checkpoint, in one commit.
        def commit_rows() -> bool:
            if (self._refresh().checkpoint, table.schema) != (expected_checkpoint, schema) or self._is_locked():
                writer.delete_files()
                return False
            state = replace(table.state, checkpoint=checkpoint, locked_until=0)
            self._committer.commit_rows(state, keys, added_files)
            self._own_lock = 0
            return True

        # A conflict that leaves the checkpoint as it was, such as a compaction, only moves rows between files.
        return self._retry_conflicts(commit_rows)

    def _write_rows(self, batch: SinkBatch, writer: DataFileWriter, schema: pa.Schema) -> IntArray:
        """Return the surrogate keys whose existing rows the batch deletes or replaces."""
        published_columns = pa.schema(map(schema.field, self.layout.names))
        with self._translate_errors():
            for rows in batch_rows(batch.rows, _CONVERSION_BATCH_ROWS, iter):
                table = to_arrow_table(rows, published_columns)
                columns = dict(zip(table.column_names, table.columns, strict=True))
                arrays = [columns.get(field.name, pa.nulls(len(rows), field.type)) for field in schema]
                writer.write(pa.table(arrays, schema=schema))
        return to_key_array([*batch.deleted_keys, *(row[0] for row in batch.rows)])

    def _iter_rows(self) -> Iterator[ComparableRow]:
        table = self._table
        with self._translate_errors():
            for file in table.list_files(None) if table.schema else ():
                for rows in read_data_file(table.storage, file.path, table.schema, file.deleted_positions):
                    yield from self._to_comparable_rows(rows)

    def _to_comparable_rows(self, rows: pa.Table) -> Iterator[ComparableRow]:
        names = set(rows.column_names)
        columns = (
            to_canonical_values(rows[name]) if name in names else [None] * len(rows) for name in self.layout.names
        )
        return zip(*columns, strict=True)

    def _list_missing_columns(self) -> list[str]:
        names = set(self._table.schema.names) if self._table.schema else set()
        return [name for name in self.layout.names if name not in names]

    def _set_lock(self, locked_until: float) -> None:
        def commit_lock() -> None:
            self._committer.commit_rows(replace(self._refresh_unlocked(), locked_until=locked_until))
            self._own_lock = locked_until

        self._retry_conflicts(commit_lock)

    def _is_locked(self) -> bool:
        locked_until = self._table.state.locked_until
        return locked_until != self._own_lock and locked_until > time.time()

    def _refresh(self) -> WriterState:
        with self._translate_errors():
            self._table.refresh()
        return self._table.state

    def _refresh_unlocked(self) -> WriterState:
        state = self._refresh()
        if self._is_locked():
            raise OutageError(
                f"target: another process is reloading {self.name}. Its lock expires in "
                f"{state.locked_until - time.time():.0f} s."
            )
        return state

    def _retry_conflicts[T](self, operation: Callable[[], T]) -> T:
        try:
            with self._translate_errors():
                return _COMMIT_RETRY_POLICY.call(
                    operation, is_retriable=lambda error: isinstance(error, CommitConflictError)
                )
        except CommitConflictError:
            raise self._build_contention_error() from None

    def _build_contention_error(self) -> OutageError:
        return OutageError(f"target: {self.name} is unavailable: other writers won every attempt to commit.")

    def _translate_errors(self) -> AbstractContextManager[None]:
        return translate_errors(self._table, self._target)
