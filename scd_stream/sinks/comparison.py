"""Compares the rows of a table with the rows of the state, in a temporary on-disk database."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import msgspec

from scd_stream.history.comparison import build_key_encoder
from scd_stream.sinks.target_layout import ComparableRow, TargetLayout

DifferenceKind = Literal["missing", "extra", "different", "repeated", "overlap", "two_current", "fact_key"]
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(tuple).decode
_OPEN_END = "~"  # Sorts after every date.

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -32000;
CREATE TABLE actual (key, row, member, start, stop, is_current);
CREATE TABLE expected (key INTEGER PRIMARY KEY, row, is_current);
CREATE TABLE ignored (key INTEGER PRIMARY KEY);
"""
_IS_COMPARED = "coalesce(key NOT IN ignored, 1)"
_EXTRA = f"SELECT key FROM actual WHERE (key IS NULL OR key NOT IN (SELECT key FROM expected)) AND {_IS_COMPARED}"
_REPEATED = "SELECT key FROM actual WHERE key IS NOT NULL GROUP BY key HAVING count(*) > 1"
_MISSING = f"""
SELECT key FROM expected WHERE NOT EXISTS (SELECT 1 FROM actual WHERE actual.key = +expected.key) AND {_IS_COMPARED}
"""
_DIFFERENT = f"""
SELECT key, actual.row, expected.row FROM actual JOIN expected USING (key)
WHERE actual.row <> expected.row AND {_IS_COMPARED}
"""
_TWO_CURRENT = "SELECT min(key), max(key) FROM actual WHERE is_current GROUP BY member HAVING count(*) > 1"
_OVERLAPS = """
SELECT key FROM (
    SELECT key, start, max(stop) OVER (
        PARTITION BY member ORDER BY start, key ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ) AS previous_stop
    FROM actual WHERE start {before} stop
) WHERE start {before} previous_stop
"""
_ROWS_TO_WRITE = """
SELECT row FROM expected WHERE is_current = ?
AND (SELECT count(*) = 1 AND min(actual.row) = expected.row FROM actual WHERE actual.key = +expected.key) IS NOT 1
"""


class Difference(msgspec.Struct, omit_defaults=True):
    kind: DifferenceKind
    key: Any
    """The surrogate key. For `fact_key`, the values of the fact's primary key as text."""
    columns: dict[str, dict[str, Any]] = {}
    """For `different` and `fact_key`: by column, the values in the `table` and in the `state`."""
    other_key: Any = None
    """For `two_current`: the key of another current row of the member."""


class RowComparison:
    """Add the table's rows (actual) once, then the state's rows (expected) in any number of calls."""

    def __init__(self, layout: TargetLayout) -> None:
        self.layout = layout
        schema = layout.schema
        self._encode_key: Callable[[Any], bytes] = build_key_encoder(schema)
        self._key_indexes = {schema.column_indexes[name]: layout.names.index(name) for name in schema.business_key}
        self._database = sqlite3.connect("")  # A temporary file, which SQLite deletes on close.
        self._database.executescript(_SCHEMA)
        self.actual_row_count = self.expected_row_count = 0

    def close(self) -> None:
        self._database.close()

    def add_actual_rows(self, rows: Iterable[ComparableRow]) -> None:
        names, table, is_current = self.layout.names, self.layout.schema.table, self.layout.is_current
        bound_indexes = [names.index(name) for name in (table.valid_from, table.valid_to) if name]

        def get_bounds(row: ComparableRow) -> list[str | None]:
            if len(bound_indexes) < 2:
                return [None, None]
            # Without the Z, a whole second sorts before the same second with a fraction.
            return [_OPEN_END if row[index] is None else row[index].rstrip("Z") for index in bound_indexes]

        entries = ((row[0], _pack(row), self._get_member_key(row), *get_bounds(row), is_current(row)) for row in rows)
        cursor = self._database.executemany("INSERT INTO actual VALUES (?, ?, ?, ?, ?, ?)", entries)
        self.actual_row_count = cursor.rowcount
        self._database.execute("CREATE INDEX actual_by_key ON actual (key)")

    def add_expected_rows(self, rows: list[ComparableRow]) -> None:
        entries = [(row[0], _pack(row), self.layout.is_current(row)) for row in rows]
        self._database.executemany("INSERT INTO expected VALUES (?, ?, ?)", entries)
        self.expected_row_count += len(rows)

    def ignore_keys(self, keys: Iterable[int]) -> None:
        """Exclude the rows with these surrogate keys from `missing`, `extra` and `different`."""
        self._database.executemany("INSERT OR IGNORE INTO ignored VALUES (?)", zip(keys))

    def iter_differences(self) -> Iterator[Difference]:
        execute = self._database.execute
        key_queries: dict[DifferenceKind, str] = {"missing": _MISSING, "extra": _EXTRA, "repeated": _REPEATED}
        for kind, query in key_queries.items():
            yield from (Difference(kind, key) for (key,) in execute(query))
        for key, actual, expected in execute(_DIFFERENT):
            values = zip(self.layout.names, _unpack(actual), _unpack(expected), strict=True)
            yield Difference("different", key, {name: {"table": a, "state": b} for name, a, b in values if a != b})
        before = "<=" if self.layout.schema.history.end == "inclusive" else "<"
        yield from (Difference("overlap", key) for (key,) in execute(_OVERLAPS.format(before=before)))
        yield from (Difference("two_current", key, other_key=other_key) for key, other_key in execute(_TWO_CURRENT))

    def count_conflicting_keys(self) -> int:
        """Count the table's rows whose key the state lacks, or assigns to another member."""
        pairs = self._database.execute("SELECT member, expected.row FROM actual LEFT JOIN expected USING (key)")
        return sum(row is None or member_key != self._get_member_key(_unpack(row)) for member_key, row in pairs)

    def count_reassigned_keys(self) -> int:
        """Count the table's rows whose key the state assigns to another member."""
        pairs = self._database.execute("SELECT member, expected.row FROM actual JOIN expected USING (key)")
        return sum(member_key != self._get_member_key(_unpack(row)) for member_key, row in pairs)

    def count_unmatched_keys(self) -> int:
        """Count the table's rows whose key the state lacks, or assigns to another member or version."""
        valid_from = self.layout.schema.table.valid_from
        index = self.layout.names.index(valid_from) if valid_from else 0

        def get_version_id(packed_row: bytes) -> tuple[bytes, Any]:
            row = _unpack(packed_row)
            return self._get_member_key(row), row[index]

        pairs = self._database.execute("SELECT actual.row, expected.row FROM actual LEFT JOIN expected USING (key)")
        return sum(expected is None or get_version_id(actual) != get_version_id(expected) for actual, expected in pairs)

    def iter_keys_to_delete(self) -> Iterator[int | None]:
        return (key for (key,) in self._database.execute(f"{_EXTRA} UNION {_REPEATED}"))

    def iter_rows_to_write(self) -> Iterator[ComparableRow]:
        """Yield the upserts that follow the deletes. Current rows are last, so no member ever has two of them."""
        for is_current in (False, True):
            yield from (_unpack(row) for (row,) in self._database.execute(_ROWS_TO_WRITE, (is_current,)))

    def _get_member_key(self, row: ComparableRow) -> bytes:
        return self._encode_key({column_index: row[index] for column_index, index in self._key_indexes.items()})
