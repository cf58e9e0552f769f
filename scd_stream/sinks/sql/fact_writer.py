"""Writes facts by primary key, and looks their surrogate keys up in the same transaction."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from scd_stream.history.comparison import iter_set_bits
from scd_stream.model.observation import Values
from scd_stream.sinks.base import SinkBatch
from scd_stream.sinks.sql.batch_writer import BatchWriter
from scd_stream.sinks.sql.table_mapping import TableMapping
from scd_stream.sinks.target_layout import ComparableRow, convert_columns
from scd_stream.sql.connection import SqlConnection, SqlRow
from scd_stream.sql.dialects import TableName


class FactRow(NamedTuple):
    values: Values
    """A canonical value for each column of the table. For a delete, only those of the primary key are set."""
    unchanged_mask: int
    is_delete: bool
    location: str


class FactWriter(BatchWriter):
    """`key_assignments` is the SQL that sets the staging table's key columns."""

    _row_remedy = ""

    def __init__(
        self, connection: SqlConnection, table: TableName, mapping: TableMapping, key_assignments: str
    ) -> None:
        super().__init__(connection, table, mapping, len(mapping.layout.schema.business_key))
        self._key_assignments = key_assignments
        self._locations: dict[Values, str] = {}
        self._unchanged_mask = 0

    def write_facts(self, facts: Sequence[FactRow]) -> None:
        """Write the net effect of `facts` on each primary key."""
        normalizers = [column.to_comparable for column in self._mapping.columns]
        rows = convert_columns([fact.values for fact in facts], normalizers)
        latest: dict[Values, FactRow] = {}
        for fact, row in zip(facts, rows, strict=True):
            key, mask = row[: self._key_count], fact.unchanged_mask
            if mask and (previous := latest.get(key)):  # After a delete, the unchanged values are null.
                values = list(row)
                for index in iter_set_bits(mask):
                    values[index] = previous.values[index]
                row, mask = tuple(values), mask & previous.unchanged_mask
            latest[key] = FactRow(row, mask, fact.is_delete, fact.location)
        self._locations = {key: fact.location for key, fact in latest.items()}
        rows_by_mask: defaultdict[int, list[ComparableRow]] = defaultdict(list)
        for fact in latest.values():
            if not fact.is_delete:
                rows_by_mask[fact.unchanged_mask].append(fact.values)
        self.write(SinkBatch([key for key, fact in latest.items() if fact.is_delete]))  # type: ignore[misc]
        for mask, mask_rows in rows_by_mask.items():
            self._unchanged_mask = mask
            self.write(SinkBatch(rows=mask_rows))

    def _delete_rows(self, keys: Iterable[Any]) -> None:
        nulls = (None,) * (len(self._sql_names) - self._key_count)
        if rows := [key + nulls for key in keys]:
            self._stage_rows(self._mapping.to_staging_rows(rows))
            self._require_lossless_staging(rows)
            self._connection.execute(self._dialect.build_delete(self._table, self._sql_names[: self._key_count]))

    def _merge_staged_rows(self, staging_rows: Sequence[SqlRow]) -> None:
        dialect, execute, names = self._dialect, self._connection.execute, self._sql_names
        execute(f"UPDATE {dialect.staging_table} SET {self._key_assignments}")
        assignments = {
            name: f"s.c{index}"
            for index, name in enumerate(names)
            if index >= self._key_count and not self._unchanged_mask >> index & 1
        }
        execute(
            dialect.build_joined_update(self._table, assignments, dialect.build_key_match(names[: self._key_count]))
        )
        execute(dialect.build_insert(self._table, names, self._key_count))

    def _get_key(self, row: ComparableRow) -> Any:
        return row[: self._key_count]

    def _describe_row(self, key: Any) -> str:
        return f"the fact at {self._locations[key]}"
