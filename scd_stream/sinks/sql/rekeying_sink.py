"""The `Sink` of a dimension with fact tables. Each of its transactions also re-keys the facts that it affects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from scd_stream.config import Config, DimensionSchema
from scd_stream.config.facts import Fact, KeyColumnNames
from scd_stream.config.target import Target
from scd_stream.model.observation import MIN_TIME
from scd_stream.sinks.base import (
    RowRejectedError,
    RowReplacement,
    SinkBatch,
    SinkCheckpoint,
    SinkMode,
    TableDescription,
    TableScan,
)
from scd_stream.sinks.fact_base import FactCheckpoint, FactKeyReport, WrongFactKey
from scd_stream.sinks.sql import ddl
from scd_stream.sinks.sql.batch_writer import BatchWriter
from scd_stream.sinks.sql.checkpoint_table import CheckpointTable
from scd_stream.sinks.sql.interval_index import ChangedMembers, EntryEncoder, IntervalIndex
from scd_stream.sinks.sql.key_range import find_max_key
from scd_stream.sinks.sql.sink import SqlSink
from scd_stream.sql.connection import SqlConnection, SqlDataError, connect
from scd_stream.sql.dialects import TableName

_NULL_KEY = 1 - 2**63
"""Stands for null in comparisons. No row has this key."""


class _KeyColumn(NamedTuple):
    table: TableName
    names: KeyColumnNames
    fact: Fact


class RekeyingSink(SqlSink):
    def __init__(self, connection: SqlConnection, target: Target, config: Config) -> None:
        super().__init__(connection, target)
        self._index = IntervalIndex(connection, self._table)
        self._member_staging = self._dialect.with_staging_suffix("_members")
        self._key_columns = [
            _KeyColumn(
                ddl.resolve_table(connection, fact.table)[0],
                KeyColumnNames.from_key(config.get_fact_column(name)),
                fact,
            )
            for name, fact in config.facts.items()
            if fact.table
        ]
        # Sorted, so that the dimensions of several stars cannot deadlock.
        fact_tables = sorted({column.table for column in self._key_columns})
        self._fact_checkpoints = [CheckpointTable(connection, table, FactCheckpoint) for table in fact_tables]
        self._existing_columns: dict[int, _KeyColumn] = {}
        self._is_replacing = False

    def describe_table(self, schemas: list[DimensionSchema]) -> TableDescription:
        """The facts' key columns must hold the surrogate keys too."""
        description = super().describe_table(schemas)
        max_keys = [
            find_max_key(self._dialect.engine, self._connection.read_column_types(column.table)[column.names.key])
            for column in self._iter_existing_columns()
        ]
        return replace(description, max_key=min([description.max_key, *max_keys]))

    def ensure_schema(self, schemas: list[DimensionSchema]) -> None:
        super().ensure_schema(schemas)
        self._encoder = EntryEncoder(self._mapping)
        with self._get_writer().transaction():
            self._lock_checkpoint()

    def replace_rows(self, plan_replacement: Callable[[TableScan], RowReplacement]) -> None:
        self._is_replacing = True
        try:
            super().replace_rows(plan_replacement)
        finally:
            self._is_replacing = False

    def check_fact_keys(self, limit: int) -> FactKeyReport:
        quote = self._dialect.quote
        wrong_count, examples = 0, list[WrongFactKey]()
        with self._connection.read_transaction():
            columns = list(self._iter_existing_columns())
            if columns and self._index.checkpoint_table.read() != self.read_checkpoint():
                return FactKeyReport(["The table was written without its fact tables, whose keys may be stale."], 0, [])
            for column in columns:
                expected, is_wrong = self._build_key_expressions(column)
                source = f"FROM {self._dialect.quote_table(column.table)} AS t WHERE {is_wrong}"
                sql_names = ddl.match_columns(self._connection, column.table, column.fact.primary_key).values()
                select_list = "".join(f", t.{quote(existing.sql_name)}" for existing in sql_names)
                query = f"SELECT t.{quote(column.names.key)}, {expected}{select_list} {source}"
                for actual_key, expected_key, *primary_key in self._connection.stream(query)[1]:
                    wrong_count += 1
                    if len(examples) < limit:
                        name, values = f"{column.table}.{column.names.key}", list(map(str, primary_key))
                        examples.append(WrongFactKey(name, values, actual_key, expected_key))
        return FactKeyReport([], wrong_count, examples)

    def _create_or_alter_table(self, schemas: list[DimensionSchema]) -> None:
        super()._create_or_alter_table(schemas)
        self._index.ensure_table()
        for checkpoint_table in self._fact_checkpoints:
            checkpoint_table.ensure_row()

    def _get_writer(self) -> BatchWriter:
        if not self._writer:
            columns = ["member_digest", "start_micros"]
            self._connection.execute(self._member_staging.build_create_staging(self._index.table, columns))
        return super()._get_writer()

    def _lock_checkpoint(self) -> SinkCheckpoint | None:
        for checkpoint_table in self._fact_checkpoints:
            checkpoint_table.acquire_lock()  # Before any read, which would fix MySQL's snapshot.
        checkpoint = super()._lock_checkpoint()
        if self._is_replacing or self._index.checkpoint_table.read() != checkpoint:
            rows = (row for row in self._iter_rows() if type(row[0]) is int)
            self._index.rebuild_entries(map(self._encoder.encode_row, rows))
            self._index.checkpoint_table.write(checkpoint)
            # A replacement may delete any row that a fact references, and may insert the rows that a member lacks.
            self._rekey_facts(keeps_unmatched=self._is_replacing)
        return checkpoint

    def _write_rows(self, batch: SinkBatch) -> None:
        """Facts leave a row before it is deleted and enter one after it is inserted, as a foreign key requires."""
        if batch.deleted_keys:
            unknown_keys = {column.fact.unknown for column in self._key_columns}
            self._write_rows(SinkBatch(rows=[row for row in batch.rows if row[0] in unknown_keys]))
            keys = [key for key in batch.deleted_keys if type(key) is int]
            self._rekey_members(self._index.update_entries(keys, []))
        super()._write_rows(batch)
        keys = [row[0] for row in batch.rows]
        self._rekey_members(self._index.update_entries(keys, map(self._encoder.encode_row, batch.rows)))

    def _write_checkpoint(self, checkpoint: SinkCheckpoint) -> None:
        if self._is_replacing:
            self._rekey_facts()
        self._index.checkpoint_table.write(checkpoint)
        super()._write_checkpoint(checkpoint)

    def _rekey_members(self, members: ChangedMembers) -> None:
        """Read only these members' facts from the changed time on, and their earlier ones if the first row changed."""
        if not members or not list(self._iter_existing_columns()):
            return
        staging, execute, quote = self._member_staging, self._connection.execute, self._dialect.quote
        execute(staging.clear_staging_table)
        self._connection.bulk_insert(
            f"{staging.staging_table} (c0, c1, is_current)", [(*item, 0) for item in members.items()]
        )
        has_earlier_row = self._index.build_has_earlier_row("c0", "c1")
        execute(f"UPDATE {staging.staging_table} SET c1 = {MIN_TIME} WHERE NOT {has_earlier_row}")
        for column in self._iter_existing_columns():
            expected, is_wrong = self._build_key_expressions(column)
            match = f"t.{quote(column.names.member)} = s.c0 AND t.{quote(column.names.time)} >= s.c1"
            self._execute_rekey(
                column, staging.build_joined_update(column.table, {column.names.key: expected}, match, is_wrong)
            )

    def _rekey_facts(self, *, keeps_unmatched: bool = False) -> None:
        for column in self._iter_existing_columns():
            expected, is_wrong = self._build_key_expressions(column, keeps_unmatched)
            self._execute_rekey(
                column, self._dialect.build_table_update(column.table, {column.names.key: expected}, is_wrong)
            )

    def _execute_rekey(self, column: _KeyColumn, statement: str) -> None:
        try:
            self._connection.execute(statement)
        except SqlDataError as error:
            raise RowRejectedError(
                f"{error}. {column.table} rejects a new {column.names.key} for a fact. A fact whose member has no row "
                "gets the `unknown` key, or else null. Set `unknown` or relax the constraint, and run this again."
            ) from None

    def _build_key_expressions(self, column: _KeyColumn, keeps_unmatched: bool = False) -> tuple[str, str]:
        """Return the SQL for the expected key of the fact `t`, and for the condition that it has another."""
        key, member, time = (f"t.{self._dialect.quote(name)}" for name in column.names)
        unknown = "NULL" if column.fact.unknown is None else str(column.fact.unknown)
        expected = self._index.build_lookup(member, time, key if keeps_unmatched else unknown)
        # A row without a time was not written by `apply`.
        return expected, f"{time} IS NOT NULL AND coalesce({key}, {_NULL_KEY}) <> coalesce({expected}, {_NULL_KEY})"

    def _iter_existing_columns(self) -> Iterator[_KeyColumn]:
        """Another connection creates a fact table, at any time before it writes the first fact."""
        for index, column in enumerate(self._key_columns):
            if index not in self._existing_columns and self._connection.execute(
                self._dialect.build_tables_query(column.table)
            ):
                matches = ddl.match_columns(self._connection, column.table, column.names).values()
                if len(matches) == len(column.names):
                    names = KeyColumnNames(*(existing.sql_name for existing in matches))
                    self._existing_columns[index] = column._replace(names=names)
            if index in self._existing_columns:
                yield self._existing_columns[index]


@contextmanager
def open_rekeying_sink(config: Config, target: Target, mode: SinkMode) -> Iterator[RekeyingSink]:
    with connect(target.url, "target", write=mode == "write") as connection:
        yield RekeyingSink(connection, target, config)
