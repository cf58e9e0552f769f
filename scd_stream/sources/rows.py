"""`source.format = "rows"`: each message is one plain row."""

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import astuple

from scd_stream.config.history import Source
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.logical_types import LogicalTypeDecoders
from scd_stream.serializers.message import SourceMessage, get_kafka_timestamp
from scd_stream.sources.base import ChangeEvent, EventParser, EventShape, FastParser, MessageKey, ParserContext
from scd_stream.sources.cells import Cells, Record
from scd_stream.values.json import JSON_ERRORS, build_typed_parser


class RowParser:
    shape: ClassVar[EventShape] = "flat_row"
    metadata_fields: ClassVar[Sequence[str]] = ()

    def __init__(self, context: ParserContext) -> None:
        self._layout, self._from_log = context.layout, context.from_log

    def parse(self, record: Record, message: SourceMessage, origin: str) -> Sequence[ChangeEvent]:
        return (self._build_event(self._layout.extract_cells(record), message, False),)

    def build_fast_parser(self, row_struct: type[Struct]) -> FastParser:
        parse_row, build_event = build_typed_parser(row_struct), self._build_event

        def parse_fast(raw: bytes, message: SourceMessage, origin: str) -> ChangeEvent | None:
            try:
                return build_event(astuple(parse_row(raw)), message, True)
            except JSON_ERRORS:
                return None

        return parse_fast

    def _build_event(self, cells: Cells, message: SourceMessage, is_typed: bool) -> ChangeEvent:
        millis = get_kafka_timestamp(message) if self._from_log else None
        if millis is None:
            return ChangeEvent("upsert", cells, None, None, 0, is_typed)
        return ChangeEvent("upsert", cells, millis * 1000, message.offset() or 0, 0, is_typed)


class RowsFormat:
    name = title = "rows"
    parser_type: type[EventParser] = RowParser
    tombstone_follows_delete = False
    missing_key_remedy = "Send the business key with each delete."

    def select_parser(self, record: Record) -> type[EventParser]:
        return RowParser

    def unwrap_record(self, record: Record) -> None:
        return None

    def build_decoders(self, schema: ConnectSchema | None, source: Source) -> LogicalTypeDecoders:
        return LogicalTypeDecoders(schema)

    def decode_key(self, key: MessageKey, parser_type: type[EventParser]) -> MessageKey:
        return key

    def is_placeholder(self, value: Any) -> bool:
        return False
