"""Reads the business key of a delete or a tombstone from its Kafka key."""

from functools import lru_cache

from msgspec.structs import replace

from scd_stream.config import DimensionSchema
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.deserializer import MessageDeserializer
from scd_stream.serializers.message import KEY_SCHEMA_HEADER, DecodeError, SourceMessage
from scd_stream.sources.base import ChangeEvent, EventParser, MessageKey, SourceFormat, replace_placeholders
from scd_stream.sources.cells import UNCHANGED, RowLayout
from scd_stream.sources.row_mapper import RowMapper

SCHEMA_CACHE_SIZE = 64


class KeyReader:
    def __init__(self, schema: DimensionSchema, source_format: SourceFormat, deserializer: MessageDeserializer) -> None:
        self._schema, self._format, self._deserializer = schema, source_format, deserializer
        self._layout = RowLayout(schema)
        self._get_mapper = lru_cache(SCHEMA_CACHE_SIZE)(self._build_mapper)

    def read_key(self, message: SourceMessage) -> MessageKey | None:
        """Return the Kafka key if it is an object."""
        try:
            key_schema, key = self._deserializer.deserialize(message, KEY_SCHEMA_HEADER)
        except DecodeError:
            return None
        return MessageKey(key_schema, replace_placeholders(self._format, key, UNCHANGED)) if type(key) is dict else None

    def extract_deleted_key(self, event: ChangeEvent, row_mapper: RowMapper) -> bytes:
        """Return the business key of a `delete`. The Kafka key comes first, because `before` may hold defaults."""
        if event.key:
            key_cells = self._layout.extract_cells(event.key.fields)
            if business_key := self._get_mapper(event.key.schema).try_extract_business_key(key_cells):
                return business_key
        try:
            if event.has_before_key:
                return row_mapper.extract_business_key(event.before)
        except DecodeError as error:
            if error.reason not in ("missing_key", "null_key"):
                raise
        raise DecodeError(
            "missing_key",
            f"neither the delete's Kafka key nor its `before` holds the business key {self._layout.key_fields}. "
            + self._format.missing_key_remedy,
        )

    def extract_tombstone_key(self, message: SourceMessage, parser_type: type[EventParser]) -> bytes:
        key = self.read_key(message)
        key = self._format.decode_key(key, parser_type) if key else self._read_scalar_key(message)
        try:
            return self._get_mapper(key.schema).extract_business_key(self._layout.extract_cells(key.fields))
        except DecodeError as error:
            if error.reason == "missing_key":
                error.message = (
                    f"the value is null, and the Kafka key does not hold the business key {self._layout.key_fields}. "
                    "Key the topic by those fields."
                )
            raise

    def _read_scalar_key(self, message: SourceMessage) -> MessageKey:
        """Read a Kafka key that is a single value as a business key of one column."""
        raw = message.key()
        if raw is None or len(self._schema.business_key) > 1:
            return MessageKey(None, {})
        field = self._layout.key_fields[0]
        try:
            key_schema, value = self._deserializer.deserialize(message, KEY_SCHEMA_HEADER)
            if key_schema:
                return MessageKey(_wrap_in_struct(key_schema, field), {field: value})
            if type(value) is str:
                return MessageKey(None, {field: value})
        except DecodeError:
            if raw[:1] < b" " or raw[:1] == b"{":
                raise
        try:
            return MessageKey(None, {field: raw.decode()})  # Unparsed: the key 1.50 of a string column is not "1.5".
        except UnicodeError:
            raise DecodeError("unreadable", "the Kafka key is not text. Send keys as text, JSON or Avro.") from None

    def _build_mapper(self, key_schema: ConnectSchema | None) -> RowMapper:
        return RowMapper(self._schema, self._layout, self._format.build_decoders(key_schema, self._schema.source))


@lru_cache(SCHEMA_CACHE_SIZE)
def _wrap_in_struct(schema: ConnectSchema, field: str) -> ConnectSchema:
    return ConnectSchema(fields=[replace(schema, field=field)])
