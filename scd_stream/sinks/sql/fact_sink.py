"""The `FactSink` for SQL databases."""

import logging
import re
import zlib
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from scd_stream.config import Column, DimensionSchema
from scd_stream.config.facts import KeyColumnNames
from scd_stream.config.target import Target
from scd_stream.errors import UsageError
from scd_stream.sinks.base import SinkCheckpoint
from scd_stream.sinks.fact_base import FactCheckpoint, FactTable
from scd_stream.sinks.sql import ddl
from scd_stream.sinks.sql.checkpoint_table import CheckpointTable
from scd_stream.sinks.sql.dialects import get_target_dialect
from scd_stream.sinks.sql.fact_writer import FactRow, FactWriter
from scd_stream.sinks.sql.interval_index import EntryEncoder, IntervalIndex
from scd_stream.sinks.sql.table_mapping import TableMapping
from scd_stream.sources.fact_rows import FactChange, build_row_schema
from scd_stream.sql.connection import SqlConnection, connect

log = logging.getLogger(__name__)
_KEY_COLUMN_TYPES = Column(type="int"), Column(type="bytes"), Column(type="int")
_match_member_column = re.compile(r"_(.+)_member").fullmatch


class SqlFactSink:
    """See `FactSink` for the contract of each public method. `targets` has the target of each reference."""

    def __init__(self, connection: SqlConnection, table: FactTable, targets: list[Target]) -> None:
        self._connection, self._dialect = connection, get_target_dialect(connection.dialect)
        self._fact_table, self._targets = table, targets
        self._table, _ = ddl.resolve_table(connection, table.name)
        self.name = str(self._table)
        self._checkpoint_table = CheckpointTable(connection, self._table, FactCheckpoint)
        self._key_names = [KeyColumnNames.from_key(reference.column) for reference in table.references]
        key_columns = {
            name: column for names in self._key_names for name, column in zip(names, _KEY_COLUMN_TYPES, strict=True)
        }
        source = table.references[0].config.source
        self._schema = build_row_schema(source, table.primary_key, table.columns | key_columns)
        self._dimension_tables = [ddl.resolve_table(connection, target.table)[0] for target in targets]
        self._indexes = [IntervalIndex(connection, name) for name in self._dimension_tables]
        self._writer: FactWriter | None = None

    def ensure_schema(self, schemas: list[list[DimensionSchema]]) -> None:
        self._dimension_schemas = schemas
        self._disconnect()
        ddl.run_concurrent_ddl(self._connection, self._create_or_alter_table)

    def read_checkpoint(self) -> FactCheckpoint | None:
        return self._checkpoint_table.read()

    def read_dimension_checkpoints(self) -> list[SinkCheckpoint | None]:
        checkpoints = []
        for index, reference in zip(self._indexes, self._fact_table.references, strict=True):
            checkpoint, unknown = index.checkpoint_table.read(), reference.fact.unknown
            checkpoints.append(checkpoint if checkpoint and (unknown is None or index.has_key(unknown)) else None)
        return checkpoints

    def write_changes(
        self, changes: Sequence[FactChange], checkpoints: tuple[FactCheckpoint | None, FactCheckpoint] | None
    ) -> bool:
        writer = self._get_writer()
        rows = list(map(self._build_row, changes))
        with writer.transaction():
            stored_checkpoint = self._checkpoint_table.lock()
            if checkpoints and stored_checkpoint != checkpoints[0]:
                return False
            writer.write_facts(rows)
            if checkpoints:
                self._checkpoint_table.write(checkpoints[1])
        return True

    def on_idle(self) -> None:
        if self._connection.holds_exclusive_lock:
            self._disconnect()

    def _build_row(self, change: FactChange) -> FactRow:
        row = change.row
        values, location = row.values, f"{row.origin}:{row.offset}"
        if not values:
            nulls = (None,) * (len(self._schema.columns) - len(change.primary_key))
            return FactRow(change.primary_key + nulls, 0, True, location)
        for encoder, reference in zip(self._encoders, change.references, strict=True):
            member = b64encode(encoder.encode_member(reference.values)).decode() if reference.business_key else None
            values += (None, member, reference.time)
        return FactRow(values, row.unchanged_mask, False, location)

    def _get_writer(self) -> FactWriter:
        """The dimensions' tables must exist, since their column types determine the digest of a business key."""
        if not self._writer:
            connection, assignments = self._connection, []
            dimensions = zip(self._dimension_tables, self._dimension_schemas, self._targets, strict=True)
            self._encoders = [
                EntryEncoder(TableMapping.read(connection, table, schemas, target.replace_nul))
                for table, schemas, target in dimensions
            ]
            for index, reference in zip(self._indexes, self._fact_table.references, strict=True):
                number, unknown = self._schema.column_indexes[reference.column], reference.fact.unknown
                lookup = index.build_lookup(
                    f"c{number + 1}", f"c{number + 2}", "NULL" if unknown is None else str(unknown)
                )
                assignments.append(f"c{number} = {lookup}")
            mapping = TableMapping.read(connection, self._table, [self._schema], self._targets[0].replace_nul)
            self._writer = FactWriter(connection, self._table, mapping, ", ".join(assignments))
        return self._writer

    def _create_or_alter_table(self) -> None:
        connection, dialect, primary_key = self._connection, self._dialect, self._fact_table.primary_key
        sql_types = ddl.choose_sql_types(dialect, self._schema)
        indexed_names = {*primary_key, *(names.member for names in self._key_names)}
        for column in self._schema.columns:
            if column.name in indexed_names and column.column.type in dialect.indexable_types:
                sql_types[column.name] = dialect.get_indexable_type(column.column.type)
        self._checkpoint_table.ensure_row()
        if not connection.execute(dialect.build_tables_query(self._table)):
            self._checkpoint_table.write(None)
            connection.execute(dialect.build_create_table(self._table, sql_types, len(primary_key)))
            log.info("Created the table %s", self.name)
        ddl.require_transactions(connection, self._table)
        self._require_all_dimensions()
        existing = ddl.match_columns(connection, self._table, sql_types)
        for name, sql_type in sql_types.items():
            if name in primary_key and name not in existing:
                raise UsageError(f"target: {self.name} has no column {name!r}. Correct the facts' `primary_key`.")
            if name not in existing:
                connection.execute(dialect.build_add_column(self._table, name, sql_type))
                log.info("Added the column %s to %s", name, self.name)
        self._ensure_index(primary_key)
        for names in self._key_names:
            self._ensure_index([names.member, names.time])

    def _ensure_index(self, names: list[str]) -> None:
        connection, query = self._connection, self._dialect.build_indexed_columns_query(self._table)
        sql_names = [column.sql_name for column in ddl.match_columns(connection, self._table, names).values()]
        if query and {name for (name,) in connection.execute(query)}.isdisjoint(sql_names):
            index_name = f"scd_stream_fact_{zlib.crc32(f'{self._table.name}.{names[0]}'.encode()):08x}"
            connection.execute(self._dialect.build_create_index(self._table, index_name, *sql_names))

    def _require_all_dimensions(self) -> None:
        sql_names = {name.lower() for name in self._connection.read_column_types(self._table)}
        own_names = {name.lower() for name in self._schema.column_indexes}
        for match in filter(None, map(_match_member_column, sorted(sql_names - own_names))):
            if sql_names.issuperset(KeyColumnNames.from_key(match[1])):
                raise UsageError(
                    f"target: {self.name} also has the key column {match[1]} of another dimension. Pass the configs of "
                    f"all its dimensions to one `apply`. To take that dimension out of the star, drop {match[0]}."
                )

    def _disconnect(self) -> None:
        self._writer = None
        self._connection.close()


@contextmanager
def open_sql_fact_sink(table: FactTable, targets: list[Target]) -> Iterator[SqlFactSink]:
    with connect(targets[0].url, "target", write=True) as connection:
        yield SqlFactSink(connection, table, targets)
