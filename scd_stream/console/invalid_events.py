"""All messages of the `invalid` output, in a private SQLite database that has no name on disk."""

import json
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from scd_stream.common.timestamps import to_micros
from scd_stream.config import DimensionSchema
from scd_stream.console.formatting import format_typed_value
from scd_stream.model.reports import InvalidRecord

_MAX_TEXT_CHARACTERS = 1000
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE event (time, origin, offset, business_key, key_text, reason, "column", input, message, text);
CREATE INDEX by_time ON event (time);
CREATE INDEX by_key ON event (business_key);
CREATE INDEX by_reason ON event (reason, time);
"""


class InvalidEvent(NamedTuple):
    time: int | None
    """When it was rejected. For a record of release 0.1.0: its Kafka timestamp, if it has one."""
    origin: str
    offset: int
    business_key: str | None
    """As in `InvalidRecord`, but None if it is not a member's key."""
    key_text: str | None
    """The values of the business key, separated by commas."""
    reason: str
    column: str | None
    input: str
    message: str
    text: str | None


class InvalidFilter(NamedTuple):
    """An event must satisfy every field that is not None."""

    reason: str | None = None
    origin: str | None = None
    business_key: str | None = None
    key_text: str | None = None
    text: str | None = None
    since: int | None = None
    before: int | None = None


_CONDITIONS = {
    "reason": "reason = :reason",
    "origin": "instr(lower(origin), lower(:origin))",
    "business_key": "business_key = :business_key",
    "key_text": "instr(lower(', ' || key_text || ', '), lower(', ' || :key_text || ', '))",
    "text": "instr(lower(message || ' ' || ifnull(text, '') || ' ' || ifnull(\"column\", '')), lower(:text))",
    "since": "time >= :since",
    "before": "time < :before",
}


class InvalidEventStore:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connection = _create_database()
        self.reason_counts = Counter[str]()
        """Copied on write."""

    def add_records(self, records: Iterable[InvalidRecord], schema: DimensionSchema) -> None:
        events = [_convert_record(record, schema) for record in records]
        with self._lock, self._connection:
            self._connection.executemany("INSERT INTO event VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", events)
            self.reason_counts = self.reason_counts + Counter(event.reason for event in events)

    def delete_all(self) -> None:
        """Delete the database's file, since a deleted row stays in its page."""
        with self._lock:
            self._connection.close()
            self._connection, self.reason_counts = _create_database(), Counter()

    def count_events(self, event_filter: InvalidFilter) -> int:
        count: int = self._select("count(*)", event_filter)[0][0]
        return count

    def list_events(self, event_filter: InvalidFilter, skip_count: int, limit: int) -> list[InvalidEvent]:
        """Return the newest events first."""
        clauses = f"ORDER BY time DESC, rowid DESC LIMIT {limit:d} OFFSET {skip_count:d}"
        return list(map(InvalidEvent._make, self._select("*", event_filter, clauses)))

    def _select(self, columns: str, event_filter: InvalidFilter, clauses: str = "") -> list[Any]:
        parameters = {name: value for name, value in event_filter._asdict().items() if value is not None}
        condition = " AND ".join(_CONDITIONS[name] for name in parameters) or "1"
        with self._lock:
            statement = f"SELECT {columns} FROM event WHERE {condition} {clauses}"
            return self._connection.execute(statement, parameters).fetchall()


def _create_database() -> sqlite3.Connection:
    connection = sqlite3.connect("", check_same_thread=False)
    connection.executescript(_SCHEMA)
    return connection


def list_key_texts(business_key: str) -> list[str]:
    """Return the values of `InvalidRecord.business_key` as a user would type them."""
    values = json.loads(business_key)
    return list(map(format_typed_value, values if isinstance(values, list) else [values]))


def _convert_record(record: InvalidRecord, schema: DimensionSchema) -> InvalidEvent:
    join_name = record.input.partition(":")[2]
    has_member_key = not join_name or (join_name in schema.joins and schema.joins[join_name].is_child)
    kafka_time = None if record.timestamp is None else record.timestamp * 1000
    return InvalidEvent(
        time=to_micros(record.rejected_at) if record.rejected_at else kafka_time,
        origin=record.origin,
        offset=record.offset,
        business_key=record.business_key if has_member_key else None,
        key_text=record.business_key and ", ".join(list_key_texts(record.business_key)),
        reason=record.reason,
        column=record.column,
        input=record.input,
        message=record.message[:_MAX_TEXT_CHARACTERS],
        text=record.text and record.text[:_MAX_TEXT_CHARACTERS],
    )
