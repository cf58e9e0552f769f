"""Deserializes a key or a value: JSON, JSON with Kafka Connect's embedded schema, or Avro."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import msgspec

from scd_stream.common.limits import MAX_MESSAGE_BYTES
from scd_stream.config import Config
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.serializers.message import (
    VALUE_SCHEMA_HEADER,
    DecodeError,
    SourceMessage,
    build_too_large_error,
    get_payload_with_schema_id,
)
from scd_stream.values.json import JSON_ERRORS, parse_json, parse_record
from scd_stream.values.scalars import truncate_repr

if TYPE_CHECKING:
    from scd_stream.serializers.avro_deserializer import AvroDeserializer

_SCHEMA_CACHE_SIZE = 16
_BATCH_MESSAGES = 500

DeserializedPayload = tuple[ConnectSchema | None, Any]


class _ConnectWrapper(msgspec.Struct, forbid_unknown_fields=True):
    schema: msgspec.Raw
    payload: msgspec.Raw


_parse_wrapper = msgspec.json.Decoder(_ConnectWrapper).decode
_parse_schema = msgspec.json.Decoder(ConnectSchema | None).decode


class MessageDeserializer:
    def __init__(self, config: Config) -> None:
        self.wrapper_cache: list[tuple[bytes, bytes, ConnectSchema | None]] = []
        """The prefix, suffix and schema around the payload of recent messages, so that a schema is parsed once."""
        self._schemas: dict[bytes, ConnectSchema | None] = {}
        self._avro: AvroDeserializer | None = None
        if config.registry:
            from scd_stream.serializers import avro_deserializer  # Slow to import.

            self._avro = avro_deserializer.AvroDeserializer(config)

    def deserialize(self, message: SourceMessage, header: str) -> DeserializedPayload:
        """Deserialize the key or the value, whichever the schema id `header` belongs to.

        Blocks while a schema is fetched. Raises DecodeError, or OutageError if the registry is unavailable.
        """
        raw = get_payload_with_schema_id(message, header)
        if raw is None:
            return None, None
        if len(raw) > MAX_MESSAGE_BYTES:
            raise build_too_large_error(len(raw))
        if raw[:1] in (b"\0", b"\1"):
            if self._avro is None:
                raise DecodeError(
                    "unreadable", "the message is not JSON. If it is Avro, add [registry] with a url to the config."
                )
            return self._avro.deserialize(raw)
        try:
            return self._deserialize_json(raw)
        except RecursionError:
            raise DecodeError("too_deep", "the JSON nests too deeply to be read. Flatten it at the source.") from None
        except JSON_ERRORS as error:
            problem = error if isinstance(error, msgspec.DecodeError) else "a number or a character is out of range"
            raise DecodeError(
                "unreadable", f"{truncate_repr(raw[:200])} cannot be read: {problem}. Send JSON in UTF-8."
            ) from None

    def deserialize_batch(self, messages: Sequence[SourceMessage]) -> Iterator[DeserializedPayload | None]:
        """Yield each message's deserialized value, or None if it must be passed to `deserialize`."""
        if self._avro is None:
            return repeat(None, len(messages))
        batches = (messages[start : start + _BATCH_MESSAGES] for start in range(0, len(messages), _BATCH_MESSAGES))
        values = ([get_payload_with_schema_id(message, VALUE_SCHEMA_HEADER) for message in batch] for batch in batches)
        return chain.from_iterable(map(self._avro.deserialize_batch, values))

    def _deserialize_json(self, raw: bytes) -> DeserializedPayload:
        for prefix, suffix, schema in self.wrapper_cache:
            if raw.startswith(prefix) and raw.endswith(suffix):
                return schema, parse_json(raw[len(prefix) : -len(suffix)])
        document = parse_record(raw)
        if type(document) is not dict or document.keys() != {"schema", "payload"}:
            return None, document
        wrapper = _parse_wrapper(raw)
        schema_bytes, payload = bytes(wrapper.schema), bytes(wrapper.payload)
        if schema_bytes not in self._schemas:
            if len(self._schemas) >= _SCHEMA_CACHE_SIZE:
                self._schemas.clear()
            self._schemas[schema_bytes] = _parse_schema(schema_bytes)
        prefix, _, suffix = raw.rpartition(payload)
        if suffix.strip() == b"}" and prefix.rstrip().endswith(b'"payload":'):
            self.wrapper_cache.insert(0, (prefix, suffix, self._schemas[schema_bytes]))
            del self.wrapper_cache[_SCHEMA_CACHE_SIZE:]
        return self._schemas[schema_bytes], document["payload"]


def require_record(document: Any) -> dict[str, Any]:
    if type(document) is not dict:
        raise DecodeError(
            "unreadable", f"{truncate_repr(document)} is not an object with fields. Send one row in each message."
        )
    return document
