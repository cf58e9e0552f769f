"""`source.format = "canal"`: Canal's flat messages, each with the rows of one MySQL binlog event."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, Literal

from msgspec import Struct, field

from scd_stream.config import Column
from scd_stream.config.history import Source
from scd_stream.model.observation import ARRIVAL_POSITION
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.logical_types import LogicalTypeDecoders
from scd_stream.serializers.message import DecodeError, SourceMessage
from scd_stream.sources.base import ChangeEvent, EventParser, UnwrappedRecord
from scd_stream.sources.cells import Record
from scd_stream.sources.change_log import ChangeLogFormat, ChangeLogParser, Count, LogEntry, convert_message
from scd_stream.values.converters import Converter
from scd_stream.values.scalars import ConversionError, truncate_repr

_CHANGE_TYPES: Final = ("INSERT", "UPDATE", "DELETE", "TRUNCATE")
_find_labels = re.compile(r"'((?:[^']|'')*+)'").findall
_is_label_number = re.compile(r"-?\d{1,20}", re.ASCII).fullmatch


class _Message(Struct, gc=False):
    """`id` and `ts` are not read: they number and date Canal's own batches, and differ in a redelivery."""

    type: Literal["INSERT", "UPDATE", "DELETE", "TRUNCATE"]
    es: Count
    data: list[dict[str, Any]] | None = None
    old: list[dict[str, Any] | None] | None = None
    """For each row, the previous values of the fields that an update changed."""
    database: str | None = None
    table: str | None = None
    gtid: str | None = None
    column_types: dict[str, Any] | None = field(default=None, name="mysqlType")


class CanalParser(ChangeLogParser):
    has_binlog_floats = True

    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        change = convert_message(record, _Message, CanalFormat.title)
        if not self._is_selected(f"{change.database}.{change.table}", origin):
            return ()
        entry = LogEntry(change.es * 1000, ARRIVAL_POSITION, change.gtid)
        if change.type == "TRUNCATE":
            return (ChangeEvent("truncate", (), entry.time, entry.position),)
        if not change.data:
            raise DecodeError("unreadable", f"the {change.type} has no `data`. Set MySQL's binlog_format to ROW.")
        rows = _decode_labels(change.data, change.column_types)
        if change.type == "INSERT":
            return [self._build_event("insert", None, row, entry) for row in rows]
        if change.type == "DELETE":
            return [self._build_event("delete", row, None, entry) for row in rows]
        old_rows = _decode_labels([old or {} for old in change.old or [None] * len(rows)], change.column_types)
        if len(old_rows) != len(rows):
            problem = f"the UPDATE has {len(rows)} rows in `data` and {len(old_rows)} in `old`."
            raise DecodeError("unreadable", f"{problem} Send one entry of `old` for each row.")
        return [self._build_event("update", row | old, row, entry) for row, old in zip(rows, old_rows, strict=True)]


def _decode_labels(rows: list[Any], column_types: Any) -> list[Any]:
    """Replace the index of each ENUM and the bit mask of each SET with the text that a query returns."""
    label_types = {
        name: column_type
        for name, column_type in (column_types.items() if type(column_types) is dict else ())
        if type(column_type) is str and column_type[:5].lower().startswith(("enum(", "set("))
    }
    if not label_types:
        return rows
    return [
        row | {name: _decode_label(row[name], label_types[name]) for name in label_types if name in row}
        if type(row) is dict
        else row
        for row in rows
    ]


@lru_cache(maxsize=256)
def _parse_labels(column_type: str) -> list[str]:
    return [label.replace("''", "'") for label in _find_labels(column_type)]


def _decode_label(value: Any, column_type: str) -> Any:
    if type(value) is not str or not _is_label_number(value):
        return value
    number, labels = int(value), _parse_labels(column_type)
    if column_type[0] in "sS":
        return ",".join(label for index, label in enumerate(labels) if number >> index & 1)
    return labels[number - 1] if 0 < number <= len(labels) else "" if number == 0 else value


class _CanalDecoders(LogicalTypeDecoders):
    def build_decoder(self, field: str, column: Column) -> Converter | None:
        return _decode_bytes if column.type == "bytes" else None


def _decode_bytes(value: Any) -> Any:
    """Canal sends each byte as the character with that code."""
    try:
        return value.encode("latin-1") if type(value) is str else value
    except UnicodeError:
        raise ConversionError(f'{truncate_repr(value)} is not binary. Give the column type = "string".') from None


def _is_canal_message(record: Record) -> bool:
    return type(record.get("isDdl")) is bool and "type" in record and "es" in record


class CanalFormat(ChangeLogFormat):
    name = "canal"
    title = "Canal"
    parser_type: type[EventParser] = CanalParser
    missing_key_remedy = "Set MySQL's binlog_row_image to FULL."

    def select_parser(self, record: Record) -> type[EventParser] | None:
        return None if _is_control_message(record) else CanalParser

    def unwrap_record(self, record: Record) -> UnwrappedRecord | None:
        if not _is_canal_message(record):
            return None
        if _is_control_message(record):
            return UnwrappedRecord("control", [])
        data = record.get("data")
        rows = _decode_labels(data, record.get("mysqlType")) if type(data) is list else []
        is_delete = record["type"] == "DELETE"
        return UnwrappedRecord("envelope", [], rows) if is_delete else UnwrappedRecord("envelope", rows)

    def build_decoders(self, schema: ConnectSchema | None, source: Source) -> LogicalTypeDecoders:
        return _CanalDecoders()


def _is_control_message(record: Record) -> bool:
    """Recognize DDL, and the QUERY that holds a statement's text."""
    return _is_canal_message(record) and record["type"] not in _CHANGE_TYPES and not record.get("data")
