"""A table that has each dimension row's member and start, in which the key of a fact is looked up.

The dimension's own table cannot serve: its business key compares by a collation instead of by `ignore_case` and `trim`,
may have a type that allows no index, and its bounds depend on `history.end` and on their SQL type.
"""

import hashlib
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import batched
from typing import Any
from zoneinfo import ZoneInfo

from scd_stream.common.spill_file import SpillFile
from scd_stream.common.timestamps import to_micros
from scd_stream.history.comparison import build_key_encoder
from scd_stream.model.observation import MAX_TIME, MIN_TIME, Values
from scd_stream.sinks.base import SinkCheckpoint
from scd_stream.sinks.sql.checkpoint_table import CheckpointTable
from scd_stream.sinks.sql.dialects import get_target_dialect
from scd_stream.sinks.sql.table_mapping import TableMapping
from scd_stream.sinks.target_layout import ComparableRow
from scd_stream.sql.connection import SqlConnection
from scd_stream.sql.dialects import TableName

IndexEntry = tuple[int, bytes, int, int]
"""The surrogate key, the member's digest, 1 if the interval is empty, and its start in microseconds."""
ChangedMembers = dict[bytes, int]
"""By member, the earliest start of an entry that was added, moved or removed."""
_COLUMNS = "row_key, member_digest, is_empty, start_micros"
_MAX_KEYS_PER_QUERY = 1000
_DIGEST_BYTES = 16


class IntervalIndex:
    """It equals the dimension's table whenever their checkpoints are equal."""

    def __init__(self, connection: SqlConnection, dimension_table: TableName) -> None:
        self._connection, self._dialect = connection, get_target_dialect(connection.dialect)
        suffix = f"{zlib.crc32(dimension_table.name.encode()):08x}"
        self.table = TableName(dimension_table.schema, f"scd_stream_intervals_{suffix}")
        self._quoted_table = self._dialect.quote_table(self.table)
        self.checkpoint_table = CheckpointTable(connection, self.table, SinkCheckpoint)

    def ensure_table(self) -> None:
        dialect, execute = self._dialect, self._connection.execute
        self.checkpoint_table.ensure_row()
        if not execute(dialect.build_tables_query(self.table)):
            self.checkpoint_table.write(None)
            types = dialect.types["int"], dialect.get_indexable_type("bytes"), *[dialect.types["int"]] * 2
            execute(dialect.build_create_table(self.table, dict(zip(_COLUMNS.split(", "), types, strict=True))))
        query = dialect.build_indexed_columns_query(self.table)
        if query and ("member_digest",) not in execute(query):
            execute(dialect.build_create_index(self.table, f"{self.table.name}_member", *_COLUMNS.split(", ")[1:]))

    def build_lookup(self, member: str, time: str, default: str) -> str:
        """Return the SQL for a fact's key, by the rule of `MemberHistory.find_row_at`. The arguments are SQL."""
        select = f"SELECT r.row_key FROM {self._quoted_table} AS r WHERE r.member_digest = {member}"
        limit = self._dialect.limit_one_clause
        return (
            f"coalesce(({select} AND r.is_empty = 0 AND r.start_micros <= {time} ORDER BY r.start_micros DESC {limit}),"
            f" ({select} ORDER BY r.is_empty, r.start_micros, r.row_key {limit}), {default})"
        )

    def build_has_earlier_row(self, member: str, time: str) -> str:
        return (
            f"EXISTS (SELECT 1 FROM {self._quoted_table} AS r "
            f"WHERE r.member_digest = {member} AND r.is_empty = 0 AND r.start_micros < {time})"
        )

    def has_key(self, key: int) -> bool:
        return any(self._read_entries([key]))

    def update_entries(self, keys: Collection[int], entries: Iterable[IndexEntry]) -> ChangedMembers:
        """Replace the entries of `keys` with `entries`."""
        stored, expected = set(self._read_entries(keys)), set(entries)
        for key_list in _format_key_lists(entry[0] for entry in stored - expected):
            self._connection.execute(f"DELETE FROM {self._quoted_table} WHERE row_key IN ({key_list})")
        if added := sorted(expected - stored):
            self._connection.bulk_insert(f"{self._quoted_table} ({_COLUMNS})", added)
        members: ChangedMembers = {}
        for _, member, _, start in stored ^ expected:
            members[member] = min(start, members.get(member, start))
        return members

    def rebuild_entries(self, entries: Iterable[IndexEntry]) -> None:
        """`entries` may stream from the connection, and may repeat a key."""
        with tempfile.TemporaryFile() as file:
            spill_file: SpillFile[IndexEntry] = SpillFile(file, tuple[int, bytes, int, int])
            for entry in entries:
                spill_file.add(entry)
            self._connection.execute(f"DELETE FROM {self._quoted_table}")
            for batch in spill_file.iter_batches():
                by_key = {entry[0]: entry for entry in batch}
                self.update_entries(by_key, by_key.values())

    def _read_entries(self, keys: Iterable[int]) -> Iterator[IndexEntry]:
        for key_list in _format_key_lists(keys):
            query = f"SELECT {_COLUMNS} FROM {self._quoted_table} WHERE row_key IN ({key_list})"
            yield from self._connection.execute(query)


def _format_key_lists(keys: Iterable[int]) -> Iterator[str]:
    return (", ".join(map("{:d}".format, batch)) for batch in batched(keys, _MAX_KEYS_PER_QUERY, strict=False))


class EntryEncoder:
    """Converts a dimension table's rows, and the business keys of facts, to the values in the index."""

    def __init__(self, mapping: TableMapping) -> None:
        schema, names = mapping.layout.schema, mapping.layout.names
        self._encode_key: Callable[[Any], bytes] = build_key_encoder(schema)
        self._key_indexes = {schema.column_indexes[name]: names.index(name) for name in schema.business_key}
        self._columns, self._is_inclusive = mapping.columns, schema.history.end == "inclusive"
        self._zone = ZoneInfo(schema.history.timezone)
        self._bound_indexes = [name and names.index(name) for name in (schema.table.valid_from, schema.table.valid_to)]

    def encode_row(self, row: ComparableRow) -> IndexEntry:
        start_index, end_index = self._bound_indexes
        start, end = self._read_bound(row, start_index, MIN_TIME), self._read_bound(row, end_index, MAX_TIME)
        member = self._hash_key({column_index: row[index] for column_index, index in self._key_indexes.items()})
        return row[0], member, int(end < start if self._is_inclusive else end == start), start

    def encode_member(self, values: Values) -> bytes:
        """Return the digest of the business key in a member's `values`, as the table would store that key."""
        key_values = {}
        for column_index, index in self._key_indexes.items():
            normalize, value = self._columns[index].to_comparable, values[column_index]
            key_values[column_index] = normalize(value) if normalize else value
        return self._hash_key(key_values)

    def _hash_key(self, key_values: dict[int, Any]) -> bytes:
        return hashlib.blake2b(self._encode_key(key_values), digest_size=_DIGEST_BYTES).digest()

    def _read_bound(self, row: Sequence[Any], index: Any, default: int) -> int:
        if not index or row[index] is None:
            return default
        try:
            bound = datetime.fromisoformat(row[index])
        except ValueError:  # Another writer stored it. `verify` reports the row.
            return default
        return to_micros(bound.replace(tzinfo=self._zone) if self._columns[index].to_comparable else bound)
