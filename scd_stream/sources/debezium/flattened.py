"""Parses the events that Debezium's `ExtractNewRecordState` transform has flattened to one row."""

from collections.abc import Sequence
from typing import Any, ClassVar, Final

from msgspec import Struct
from msgspec.structs import astuple

from scd_stream.model.observation import LEAVES_KEY, MAY_BE_RESENT, TAKES_KEY, LogPosition
from scd_stream.serializers.message import SourceMessage, get_kafka_timestamp
from scd_stream.sources.base import ChangeEvent, EventShape, FastParser, ParserContext
from scd_stream.sources.cells import MISSING, Cells, Record
from scd_stream.sources.debezium.placeholders import PlaceholderReplacer, has_real_key, has_real_values
from scd_stream.values.json import JSON_ERRORS, build_typed_parser
from scd_stream.values.scalars import MAX_INT

METADATA_PREFIX: Final = "__"
_IDENTIFYING_FIELDS: Final = ("__deleted", "__op", "__source_ts_us", "__source_ts_ms")


def is_flattened(record: Record) -> bool:
    return not record.keys().isdisjoint(_IDENTIFYING_FIELDS)


def is_flattened_delete(deleted: Any, op: Any) -> bool:
    """Take the values of `__deleted` and `__op`."""
    return bool(deleted == "true" or deleted is True or op == "d")


def remove_metadata(record: Record) -> Record:
    return {field: value for field, value in record.items() if not field.startswith(METADATA_PREFIX)}


class FlattenedParser:
    shape: ClassVar[EventShape] = "flat_change"
    metadata_fields: ClassVar[Sequence[str]] = (*_IDENTIFYING_FIELDS, "__lsn", "__source_lsn")

    def __init__(self, context: ParserContext) -> None:
        self._layout, self._read_key, self._from_log = context.layout, context.read_key, context.from_log
        self._has_time_field = bool(context.source.time)
        self._get_metadata = context.layout.build_getter(self.metadata_fields)
        self._replace_placeholders = PlaceholderReplacer(context.layout).replace_placeholders
        # With another `add.fields.prefix`, `delete_when` marks the connector's deletes, whose rows may hold defaults.
        self._matches_delete_when = context.matches_delete_when

    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        event = self._build_event(self._layout.extract_cells(record), message, False)
        if event.operation == "delete":
            event.key = self._read_key(message)
            before, key_fields = remove_metadata(record), self._layout.key_fields
            event.has_before_key = has_real_key(before, event.key, key_fields)
            event.has_before_values = has_real_values(before, key_fields, may_be_partial=False)
        return (event,)

    def build_fast_parser(self, row_struct: type[Struct]) -> FastParser:
        parse_row, build_event = build_typed_parser(row_struct), self._build_event

        def parse_fast(raw: bytes, message: SourceMessage, origin: str) -> ChangeEvent | None:
            try:
                event = build_event(astuple(parse_row(raw)), message, True)
            except JSON_ERRORS:
                return None
            return None if event.operation == "delete" else event

        return parse_fast

    def _build_event(self, raw_cells: Cells, message: SourceMessage, is_typed: bool) -> ChangeEvent:
        deleted, op, micros, millis, lsn, source_lsn = self._get_metadata(raw_cells)
        is_delete = is_flattened_delete(deleted, op) or bool(
            self._matches_delete_when and self._matches_delete_when(raw_cells)
        )
        kafka_millis = get_kafka_timestamp(message) if self._from_log else None
        commit_time = _to_count(micros) or _to_count(millis) * 1000
        time = commit_time or (kafka_millis and kafka_millis * 1000)
        position: LogPosition = None if kafka_millis is None else message.offset() or 0
        lsn_position = None
        if lsn is not MISSING or source_lsn is not MISSING:
            position = lsn_position = _to_count(lsn) or _to_count(source_lsn) or None
        cells = self._replace_placeholders(raw_cells)
        if is_delete:
            flags = LEAVES_KEY if lsn_position and not self._has_time_field else LEAVES_KEY | MAY_BE_RESENT
            event = ChangeEvent("delete", (), time, position, flags if op == "d" else 0, before=cells)
        else:
            flags, is_typed = TAKES_KEY if op == "c" else 0, is_typed and cells is raw_cells
            event = ChangeEvent("read" if op == "r" else "upsert", cells, time, position, flags, is_typed)
        if self._has_time_field and commit_time:
            event.commit_time = commit_time
        return event


def _to_count(value: Any) -> int:
    return value if type(value) is int and 0 <= value <= MAX_INT else 0
