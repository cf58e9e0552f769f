"""The `Sink` for SQL databases. It implements compare-and-set with a row lock on the checkpoint."""

import logging
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
from typing import Any

from pydantic import SecretStr

from scd_stream.config import DimensionSchema
from scd_stream.config.target import Target
from scd_stream.sinks.base import RowReplacement, SinkBatch, SinkCheckpoint, SinkMode, TableDescription, TableScan
from scd_stream.sinks.sql import capacity, ddl
from scd_stream.sinks.sql.batch_writer import BatchWriter
from scd_stream.sinks.sql.checkpoint_table import CheckpointTable
from scd_stream.sinks.sql.dialects import get_target_dialect
from scd_stream.sinks.sql.key_range import find_max_key
from scd_stream.sinks.sql.table_mapping import TableMapping
from scd_stream.sinks.target_layout import CONVERSION_BATCH_ROWS, ComparableRow
from scd_stream.sql.connection import SqlConnection, connect, get_database_file

log = logging.getLogger(__name__)


class SqlSink:
    """See `Sink` for the contract of each public method."""

    def __init__(self, connection: SqlConnection, target: Target, display_name: str | None = None) -> None:
        self._connection, self._target = connection, target
        self._dialect = get_target_dialect(connection.dialect)
        self._table, self._exists = ddl.resolve_table(connection, target.table)
        self.name = display_name or str(self._table)
        self._quoted_table = self._dialect.quote_table(self._table)
        self._checkpoint_table = CheckpointTable(connection, self._table, SinkCheckpoint)
        self._writer: BatchWriter | None = None

    def describe_table(self, schemas: list[DimensionSchema]) -> TableDescription:
        columns = ddl.read_existing_columns(self._connection, self._table, schemas[-1]) if self._exists else {}
        self._mapping = TableMapping(self._dialect, schemas, columns, self._target.replace_nul)
        self.layout = self._mapping.layout
        max_key = find_max_key(self._dialect.engine, self._mapping.columns[0].sql_type)
        return TableDescription(self._exists, [name for name in self.layout.names if name not in columns], max_key)

    def ensure_schema(self, schemas: list[DimensionSchema]) -> None:
        self._disconnect()  # The staging table may have outdated columns.
        ddl.run_concurrent_ddl(self._connection, lambda: self._create_or_alter_table(schemas))
        self.describe_table(schemas)

    def check_compatibility(self, schemas: list[DimensionSchema], samples: Mapping[str, Collection[Any]]) -> list[str]:
        self.describe_table(schemas)
        if self._exists:
            ddl.plan_alterations(self._connection, self._table, schemas)
        else:
            capacity.require_row_fits(self._dialect, schemas[-1])
        with _connect_for_temporary_tables(self._target.url) as connection:
            capacity.require_values_fit(connection, self._mapping, samples)
        return [] if self._exists else capacity.list_precision_warnings(self._dialect, schemas[-1])

    def is_empty(self) -> bool:
        query = f"SELECT 1 WHERE EXISTS (SELECT 1 FROM {self._quoted_table})"
        return not self._exists or not self._connection.execute(query)

    def read_checkpoint(self) -> SinkCheckpoint | None:
        return self._checkpoint_table.read()

    @contextmanager
    def scan_rows(self) -> Iterator[TableScan]:
        with self._connection.read_transaction():
            yield TableScan(self._checkpoint_table.read(), self._iter_rows())

    def scan_superseded_rows(self, surrogate_keys: Collection[int]) -> Iterator[ComparableRow]:
        return iter(())  # The database manages its own files.

    def write_batch(
        self, batch: SinkBatch, expected_checkpoint: SinkCheckpoint, new_checkpoint: SinkCheckpoint
    ) -> bool:
        with self._get_writer().transaction():
            # 1. Lock and compare. A crash before the commit rolls back all three steps.
            if self._lock_checkpoint() != expected_checkpoint:
                return False
            # 2. Write the rows.
            self._write_rows(batch)
            # 3. Set the checkpoint. After the commit, a restart resumes from it.
            self._write_checkpoint(new_checkpoint)
        return True

    def replace_rows(self, plan_replacement: Callable[[TableScan], RowReplacement]) -> None:
        with self._get_writer().transaction():
            replacement = plan_replacement(TableScan(self._lock_checkpoint(), self._iter_rows()))
            for batch in replacement.batches:
                self._write_rows(batch)
            self._write_checkpoint(replacement.checkpoint)

    def on_idle(self) -> None:
        if self._connection.holds_exclusive_lock:
            self._disconnect()

    def _lock_checkpoint(self) -> SinkCheckpoint | None:
        return self._checkpoint_table.lock()

    def _write_rows(self, batch: SinkBatch) -> None:
        self._get_writer().write(batch)

    def _write_checkpoint(self, checkpoint: SinkCheckpoint) -> None:
        self._checkpoint_table.write(checkpoint)

    def _create_or_alter_table(self, schemas: list[DimensionSchema]) -> None:
        """Run outside a transaction, since MySQL commits implicitly on DDL."""
        execute = self._connection.execute
        self._exists = bool(execute(self._dialect.build_tables_query(self._table)))
        if self._exists:
            for statement in ddl.plan_alterations(self._connection, self._table, schemas):
                log.info("%s", statement)
                execute(statement)
        self._checkpoint_table.ensure_row()
        if not self._exists:
            execute(self._dialect.build_create_table(self._table, ddl.choose_sql_types(self._dialect, schemas[-1])))
            log.info("Created the table %s", self.name)
            self._exists = True

    def _iter_rows(self) -> Iterator[ComparableRow]:
        if not self._exists:
            return
        select_list = ", ".join(
            f"{self._dialect.quote(column.sql_name) if column.sql_name else 'NULL'} AS c{index}"
            for index, column in enumerate(self._mapping.columns)
        )
        _, rows = self._connection.stream(f"SELECT {select_list} FROM {self._quoted_table}")
        for row_batch in batched(rows, CONVERSION_BATCH_ROWS, strict=False):
            yield from self._mapping.from_driver_rows(row_batch)

    def _get_writer(self) -> BatchWriter:
        self._writer = self._writer or BatchWriter(self._connection, self._table, self._mapping)
        return self._writer

    def _disconnect(self) -> None:
        self._writer = None
        self._connection.close()


@contextmanager
def open_sql_sink(target: Target, mode: SinkMode) -> Iterator[SqlSink]:
    file = get_database_file(target.url)
    if mode == "check" and file and file.parent.is_dir() and not file.exists():
        with _connect_for_temporary_tables(target.url) as connection:
            yield SqlSink(connection, target, display_name=str(file))
    else:
        with connect(target.url, "target", write=mode == "write") as connection:
            yield SqlSink(connection, target)


@contextmanager
def _connect_for_temporary_tables(url: SecretStr) -> Iterator[SqlConnection]:
    """Substitute an empty database for a database file, which `check` must neither create nor lock."""
    with tempfile.TemporaryDirectory(prefix="scd-stream-") as directory:
        if get_database_file(url):
            url = SecretStr(f"{url.get_secret_value().partition(':///')[0]}:///{directory}/scratch.db")
        with connect(url, "target", write=True) as connection:
            yield connection
