"""What the formats with plain JSON row images share: building their events, and selecting their table."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Final, Literal, NamedTuple
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from scd_stream.common.timestamps import to_micros
from scd_stream.config.history import Source
from scd_stream.errors import GuardError
from scd_stream.model.observation import (
    ARRIVAL_POSITION,
    FULL_BEFORE,
    LEAVES_KEY,
    MAY_REPEAT,
    POSITIONED,
    TAKES_KEY,
    LogPosition,
)
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.logical_types import LogicalTypeDecoders
from scd_stream.serializers.message import DecodeError
from scd_stream.sources.base import ChangeEvent, EventParser, EventShape, FastParser, MessageKey, ParserContext
from scd_stream.sources.cells import MISSING, UNCHANGED, Cells, Record
from scd_stream.sources.timestamp_extractor import list_ordering_fields
from scd_stream.values.scalars import MAX_INT, ConversionError, truncate_repr
from scd_stream.values.temporal import build_timestamp_parser

RowOperation = Literal["insert", "update", "delete", "read"]
Count = Annotated[int, Meta(ge=0, le=MAX_INT)]
_MAX_CACHED_TABLES: Final = 10_000


class LogEntry(NamedTuple):
    """When and where the database logged the changes of one message."""

    time: int | None
    position: LogPosition = ARRIVAL_POSITION
    identity: object = None
    """Metadata that a redelivery repeats, such as a transaction id. It distinguishes equal changes but has no order."""
    is_unique: bool = False
    """No other change of the row has the same `position` and `identity`."""


def matches_table(table: str, patterns: list[str]) -> bool:
    """A pattern of `source.tables` may omit the database or schema."""
    return any(fnmatchcase(table, pattern) or fnmatchcase(table, f"*.{pattern}") for pattern in patterns)


class ChangeLogParser:
    """The base of an `EventParser`. A subclass implements `parse`."""

    shape: ClassVar[EventShape] = "log_entry"
    metadata_fields: ClassVar[Sequence[str]] = ()
    omits_nulls: ClassVar[bool] = False
    """An absent field is null. Otherwise a field that is absent from an update is unchanged."""
    has_binlog_floats: ClassVar[bool] = False

    def __init__(self, context: ParserContext) -> None:
        self._layout = layout = context.layout
        self._table_patterns, self._has_time_field = context.source.tables, bool(context.source.time)
        self._table_matches: dict[str, bool] = {}
        self._first_tables: dict[str, str] = {}
        self._parse_timestamp = build_timestamp_parser(context.source.timezone)
        self._get_key_cells = layout.build_getter(layout.key_fields)
        self._float_cells = [index for _, index in layout.list_column_cells("float")] if self.has_binlog_floats else []
        # These cells stay MISSING, so that their own rules apply: `from` then reads the column's next field.
        excluded = {*layout.key_fields, *list_ordering_fields(context.source)}
        for column in layout.columns.values():
            fields = column.column.fields or [column.name]
            excluded.update(fields if self.omits_nulls and column.column.on_missing == "keep" else fields[:-1])
        self._is_optional = [field not in excluded for field in layout.fields]

    def build_fast_parser(self, row_struct: type[Struct]) -> FastParser | None:
        return None

    def _is_selected(self, table: str, origin: str) -> bool:
        """Return whether `source.tables` includes `table`. If it is not set, raise GuardError at a second table."""
        if not self._table_patterns:
            first_table = self._first_tables.setdefault(origin, table)
            if table != first_table:
                raise GuardError(
                    f"{origin} has changes of the tables {truncate_repr(first_table)} and {truncate_repr(table)}, "
                    "whose rows would be merged. Set source.tables to the tables of this dimension, and run `migrate`."
                )
            return True
        if table not in self._table_matches:
            if len(self._table_matches) >= _MAX_CACHED_TABLES:
                self._table_matches.clear()
            self._table_matches[table] = matches_table(table, self._table_patterns)
        return self._table_matches[table]

    def _parse_time(self, field: str, text: str) -> int:
        try:
            return to_micros(self._parse_timestamp(text))
        except ConversionError:
            problem = f"{field}: {truncate_repr(text)} is not a time in ISO 8601."
            raise DecodeError("bad_time", f"{problem} Restore the producer's default time format.") from None

    def _build_event(
        self, operation: RowOperation, before: Record | None, after: Record | None, entry: LogEntry
    ) -> ChangeEvent:
        """A delete has only `before`, which may lack fields. An update may have it."""
        absent_value = None if self.omits_nulls else UNCHANGED if operation == "update" else MISSING
        cells = () if after is None else self._extract_cells(after, absent_value)
        if operation == "read":
            event = ChangeEvent("read", cells, entry.time)
            event.approximate_cell_mask = sum({1 << index for index in self._float_cells})
            return event
        event = ChangeEvent("delete" if after is None else "upsert", cells, entry.time, entry.position)
        event.commit_time = (entry.time or 0) if self._has_time_field else None
        event.flags = POSITIONED if entry.is_unique else POSITIONED | MAY_REPEAT
        event.fingerprint = crc32(repr((entry.identity, before, after)).encode())
        if operation == "insert":
            event.flags |= TAKES_KEY
        elif before is not None:
            event.before, event.has_before_values = self._extract_cells(before, UNCHANGED), True
            if after is None:
                event.flags |= LEAVES_KEY | FULL_BEFORE
                event.has_before_key = True
            else:
                event.has_before_key = self._get_key_cells(event.before) != self._get_key_cells(cells)
                unchanged_floats = (index for index in self._float_cells if event.before[index] == cells[index])
                event.approximate_cell_mask = sum({1 << index for index in unchanged_floats})
        return event

    def _extract_cells(self, row: Record, absent_value: object) -> Cells:
        pairs = zip(self._layout.extract_cells(row), self._is_optional, strict=True)
        return tuple([absent_value if cell is MISSING and is_optional else cell for cell, is_optional in pairs])


class ChangeLogFormat:
    """The base of a `SourceFormat` with one parser, and without placeholders or value encodings."""

    parser_type: type[EventParser]
    tombstone_follows_delete = True

    def select_parser(self, record: Record) -> type[EventParser] | None:
        return self.parser_type

    def build_decoders(self, schema: ConnectSchema | None, source: Source) -> LogicalTypeDecoders:
        return LogicalTypeDecoders()

    def decode_key(self, key: MessageKey, parser_type: type[EventParser]) -> MessageKey:
        return key

    def is_placeholder(self, value: Any) -> bool:
        return False


def convert_message[T](record: Record, message_type: type[T], title: str, remedy: str = "Check source.format.") -> T:
    try:
        return msgspec.convert(record, message_type)
    except msgspec.ValidationError as error:
        raise DecodeError("unreadable", f"the message is not a {title} event: {error}. {remedy}") from None
