"""`source.format = "dms"`: the JSON that AWS Database Migration Service writes to a Kafka target."""

from collections.abc import Sequence
from typing import Any, Final, Literal

from msgspec import Struct, field

from scd_stream.model.observation import ARRIVAL_POSITION
from scd_stream.serializers.message import DecodeError, SourceMessage
from scd_stream.sources.base import ChangeEvent, EventParser, UnwrappedRecord
from scd_stream.sources.cells import Record
from scd_stream.sources.change_log import ChangeLogFormat, ChangeLogParser, LogEntry, convert_message

_BEFORE_PREFIX: Final = "BI_"
"""The default prefix of the transformation rule `add-before-image-columns`."""
_TRUNCATE: Final = "truncate-table"
_CONTROL_TABLE_PREFIX: Final = "awsdms_"


class _Metadata(Struct, rename="kebab", gc=False):
    operation: Literal["load", "insert", "update", "delete", "truncate-table"]
    timestamp: str
    """When DMS wrote the message. It differs in a redelivery."""
    commit_timestamp: str | None = None
    schema_name: str = ""
    table_name: str = ""
    stream_position: str | None = None
    """Its layout depends on the source database, so it identifies a change and does not order it."""
    transaction_id: int | str | None = None
    transaction_record_id: int | str | None = None


class _Message(Struct, gc=False):
    metadata: _Metadata
    data: dict[str, Any] | None = None
    before_image: dict[str, Any] | None = field(default=None, name="before-image")


class DmsParser(ChangeLogParser):
    omits_nulls = True  # Unless the endpoint sets IncludeNullAndEmpty.

    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        change = convert_message(record, _Message, DmsFormat.title)
        metadata, operation = change.metadata, change.metadata.operation
        if not self._is_selected(f"{metadata.schema_name}.{metadata.table_name}", origin):
            return ()
        if metadata.commit_timestamp:
            time = self._parse_time("commit-timestamp", metadata.commit_timestamp)
        else:
            time = self._parse_time("timestamp", metadata.timestamp)
        if operation == "truncate-table":
            return (ChangeEvent("truncate", (), time, ARRIVAL_POSITION),)
        if change.data is None:
            raise DecodeError("unreadable", f"the {operation} has no `data`. Use the rule map-record-to-record.")
        identity = metadata.stream_position, metadata.transaction_id, metadata.transaction_record_id
        entry = LogEntry(time, ARRIVAL_POSITION, identity, is_unique=metadata.transaction_record_id is not None)
        row, before = _split_images(change.data)
        if operation == "delete":
            # A null may stand for a column that the database did not log.
            return (self._build_event("delete", _remove_nulls(row), None, entry),)
        if operation == "update":
            return (self._build_event("update", _remove_nulls(change.before_image or before) or None, row, entry),)
        return (self._build_event("insert" if operation == "insert" else "read", None, row, entry),)


def _split_images(data: Record) -> tuple[Record, Record]:
    """Return the row, and the previous values that `data` has under a prefix."""
    before = {
        name.removeprefix(_BEFORE_PREFIX): value
        for name, value in data.items()
        if name.startswith(_BEFORE_PREFIX) and name.removeprefix(_BEFORE_PREFIX) in data
    }
    prefixed_names = {_BEFORE_PREFIX + name for name in before}
    return {name: value for name, value in data.items() if name not in prefixed_names} if before else data, before


def _remove_nulls(row: Record) -> Record:
    return {name: value for name, value in row.items() if value is not None}


def _get_metadata(record: Record) -> Record | None:
    metadata = record.get("metadata")
    return metadata if type(metadata) is dict and "record-type" in metadata and "operation" in metadata else None


def _is_control_message(metadata: Record) -> bool:
    """Recognize DDL other than a truncate, and the rows of the task's own tables."""
    if str(metadata.get("table-name")).startswith(_CONTROL_TABLE_PREFIX):
        return True
    return bool(metadata["record-type"] == "control" and metadata["operation"] != _TRUNCATE)


class DmsFormat(ChangeLogFormat):
    name = "dms"
    title = "DMS"
    parser_type: type[EventParser] = DmsParser
    missing_key_remedy = "Make the source database log all columns of a deleted row."

    def select_parser(self, record: Record) -> type[EventParser] | None:
        metadata = _get_metadata(record)
        return None if metadata and _is_control_message(metadata) else DmsParser

    def unwrap_record(self, record: Record) -> UnwrappedRecord | None:
        if not (metadata := _get_metadata(record)):
            return None
        if _is_control_message(metadata):
            return UnwrappedRecord("control", [])
        if metadata["operation"] == _TRUNCATE:
            return UnwrappedRecord("envelope", [])
        data = record.get("data")
        rows, is_delete = [_split_images(data)[0] if type(data) is dict else data], metadata["operation"] == "delete"
        return UnwrappedRecord("envelope", [], rows) if is_delete else UnwrappedRecord("envelope", rows)
