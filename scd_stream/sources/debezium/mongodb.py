"""Parses the events of Debezium's MongoDB connector, whose documents are Extended JSON text."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Struct

from scd_stream.model.observation import ARRIVAL_POSITION
from scd_stream.serializers.message import DecodeError, SourceMessage, get_kafka_timestamp
from scd_stream.sources.base import ChangeEvent, MessageKey, ParserContext
from scd_stream.sources.cells import MISSING, UNCHANGED, Cells, Record
from scd_stream.sources.change_log import ChangeLogParser, Count, LogEntry, RowOperation, convert_message
from scd_stream.sources.debezium.extended_json import parse_extended_json
from scd_stream.values.scalars import MAX_INT, is_number, truncate_repr

_OPERATIONS: Final[dict[str, RowOperation]] = {"c": "insert", "u": "update", "d": "delete", "r": "read"}
_FULL_DOCUMENT_REMEDY: Final = "Set the connector's capture.mode to change_streams_update_full."


class _SourceInfo(Struct, gc=False):
    ts_ms: Count = 0
    ord: Annotated[int, Meta(ge=-1, le=MAX_INT)] | None = None
    """The counter of the cluster time. The changes of a transaction share it, and a snapshot's read has -1."""


class _TruncatedArray(Struct, gc=False):
    field: str


class _UpdateDescription(Struct, rename="camel", gc=False):
    updated_fields: str | None = None
    removed_fields: list[str] | None = None
    truncated_arrays: list[_TruncatedArray] | None = None


class _Envelope(Struct, rename={"update": "updateDescription"}, gc=False):
    op: Literal["c", "u", "d", "r"]
    source: _SourceInfo | None = None
    ts_ms: Count | None = None
    before: str | None = None
    after: str | None = None
    update: _UpdateDescription | None = None


def is_mongodb_envelope(record: Record) -> bool:
    source = record.get("source")
    return type(source) is dict and (source.get("connector") == "mongodb" or "collection" in source)


def unwrap_document(after: Any) -> Any:
    """Return the document in `after`, or `after` itself if it is not Extended JSON."""
    with suppress(DecodeError):
        return parse_extended_json(after, "after") if type(after) is str else after
    return after


def decode_document_key(key: MessageKey) -> MessageKey:
    """The Kafka key's field `id` is the document's `_id`, and not a field of that name."""
    text = key.fields.get("id")
    return MessageKey(None, {"_id": parse_extended_json(text, "id")}) if type(text) is str else key


class MongoDBParser(ChangeLogParser):
    omits_nulls = True

    def __init__(self, context: ParserContext) -> None:
        super().__init__(context)
        self._read_key = context.read_key
        self._decimal_cells = {index for _, index in context.layout.list_column_cells("decimal")}

    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        envelope = convert_message(record, _Envelope, "Debezium MongoDB", "Check the connector's transforms.")
        source, operation = envelope.source or _SourceInfo(), _OPERATIONS[envelope.op]
        millis = source.ts_ms or envelope.ts_ms or get_kafka_timestamp(message)
        position = ARRIVAL_POSITION if source.ord is None else f"{source.ts_ms:015}:{source.ord:010}"
        entry = LogEntry(millis * 1000 if millis else None, position)
        before, after = _parse_document(envelope.before, "before"), _parse_document(envelope.after, "after")
        if operation == "delete":
            return (self._build_event(operation, before or self._read_id(message), None, entry),)
        if after is not None:
            return (self._build_event(operation, before, after, entry),)
        if operation != "update" or envelope.update is None:
            raise DecodeError("unreadable", f"the op {envelope.op!r} has no `after`. {_FULL_DOCUMENT_REMEDY}")
        return (self._parse_partial_update(envelope.update, before or self._read_id(message), entry),)

    def _parse_partial_update(self, update: _UpdateDescription, before: Record, entry: LogEntry) -> ChangeEvent:
        """Build the event from the changed paths. A document that was deleted before its lookup has no `after`."""
        changes = dict.fromkeys(update.removed_fields or ())
        changes |= _parse_document(update.updated_fields, "updatedFields") or {}
        partial_paths = [*changes, *(f"{array.field}." for array in update.truncated_arrays or ())]
        row = {}
        for field, cell in zip(self._layout.fields, self._layout.extract_cells(before), strict=True):
            if path := next((path for path in partial_paths if path.startswith(f"{field}.")), None):
                problem = f"the update has no `after`, and changes only the part {truncate_repr(path)} of {field!r}."
                raise DecodeError("missing_field", f"{problem} {_FULL_DOCUMENT_REMEDY}")
            if (value := _find_changed_value(changes, field, cell)) is not MISSING:
                row[field] = value
        event = self._build_event("update", before, row, entry)
        event.after = self._extract_cells(row, UNCHANGED)
        return event

    def _read_id(self, message: SourceMessage) -> Record:
        key = self._read_key(message)
        return decode_document_key(key).fields if key else {}

    def _extract_cells(self, row: Record, absent_value: object) -> Cells:
        """Convert text in a decimal column, which Debezium's decoders would read as base64."""
        return tuple(
            Decimal(cell) if index in self._decimal_cells and type(cell) is str and is_number(cell) else cell
            for index, cell in enumerate(super()._extract_cells(row, absent_value))
        )


def _find_changed_value(changes: Record, field: str, default: Any) -> Any:
    """Return the value that `changes` gives the dotted path `field`, directly or by replacing a parent."""
    for path, value in changes.items():
        if f"{field}.".startswith(f"{path}."):
            for name in field.removeprefix(path).split(".")[1:]:
                value = value.get(name) if type(value) is dict else None
            return value
    return default


def _parse_document(text: str | None, field: str) -> Record | None:
    document = None if text is None else parse_extended_json(text, field)
    if document is not None and type(document) is not dict:
        problem = f"`{field}` is not a document: {truncate_repr(text)}."
        raise DecodeError("unreadable", f"{problem} Check the connector's transforms.")
    return document
