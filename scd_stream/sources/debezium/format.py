"""Debezium's implementation of `SourceFormat`."""

from typing import Any

from scd_stream.config.history import Source
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.sources.base import EventParser, MessageKey, UnwrappedRecord
from scd_stream.sources.cells import Record
from scd_stream.sources.debezium.envelope import EnvelopeParser, is_envelope, is_heartbeat
from scd_stream.sources.debezium.flattened import FlattenedParser, is_flattened, is_flattened_delete, remove_metadata
from scd_stream.sources.debezium.mongodb import MongoDBParser, decode_document_key, is_mongodb_envelope, unwrap_document
from scd_stream.sources.debezium.placeholders import is_unavailable
from scd_stream.sources.debezium.value_decoders import DebeziumDecoders


class DebeziumFormat:
    name = "debezium"
    title = "Debezium"
    parser_type: type[EventParser] = EnvelopeParser
    tombstone_follows_delete = True
    missing_key_remedy = "On Postgres, set the table's REPLICA IDENTITY to FULL. On MongoDB, capture pre-images."

    def select_parser(self, record: Record) -> type[EventParser] | None:
        if is_envelope(record):
            return MongoDBParser if is_mongodb_envelope(record) else EnvelopeParser
        return None if is_heartbeat(record) else FlattenedParser

    def unwrap_record(self, record: Record) -> UnwrappedRecord | None:
        if is_envelope(record):
            if record["op"] == "d":
                return UnwrappedRecord("envelope", [], [unwrap_document(record.get("before"))])
            after = record.get("after")
            return UnwrappedRecord("envelope", [] if after is None else [unwrap_document(after)])
        if is_flattened(record):
            is_delete = is_flattened_delete(record.get("__deleted"), record.get("__op"))
            rows = [remove_metadata(record)]
            return UnwrappedRecord("flat", [], rows) if is_delete else UnwrappedRecord("flat", rows)
        return UnwrappedRecord("control", []) if is_heartbeat(record) else None

    def build_decoders(self, schema: ConnectSchema | None, source: Source) -> DebeziumDecoders:
        return DebeziumDecoders(schema, decimals_are_text=source.decimals == "text")

    def decode_key(self, key: MessageKey, parser_type: type[EventParser]) -> MessageKey:
        is_document_key = parser_type is MongoDBParser or '"$oid"' in str(key.fields.get("id"))
        return decode_document_key(key) if is_document_key else key

    def is_placeholder(self, value: Any) -> bool:
        return is_unavailable(value)
