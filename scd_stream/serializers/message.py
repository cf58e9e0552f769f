"""A source message, and the error that makes it invalid."""

from collections.abc import Sequence
from typing import Any, Final, Protocol

from scd_stream.common.limits import MAX_MESSAGE_BYTES, TRUNCATED_PAYLOAD_BYTES
from scd_stream.model.observation import InvalidInput

KEY_SCHEMA_HEADER: Final = "__key_schema_id"
VALUE_SCHEMA_HEADER: Final = "__value_schema_id"
WRONG_ENCODING: Final = "wrong_encoding"
"""The reason of an invalid event that contradicts `source.decimals`. The partitioner stops at it."""


class SourceMessage(Protocol):
    """The part of confluent-kafka's message that is read."""

    def value(self) -> bytes | None: ...
    def key(self) -> bytes | None: ...
    def timestamp(self) -> tuple[int, int]: ...
    def offset(self) -> int | None: ...
    def headers(self) -> Any: ...


class InMemoryMessage:
    """A file's line, or a record of `invalid` that is replayed.

    `timestamp` is in milliseconds. `size` is the original's length if `value` is truncated.
    """

    __slots__ = ("_key", "_offset", "_timestamp", "_value", "size")

    def __init__(
        self,
        value: bytes | None,
        offset: int = 0,
        key: bytes | None = None,
        timestamp: int | None = None,
        size: int | None = None,
    ) -> None:
        self._value, self._offset, self._key, self._timestamp, self.size = value, offset, key, timestamp, size

    def value(self) -> bytes | None:
        return self._value

    def key(self) -> bytes | None:
        return self._key

    def timestamp(self) -> tuple[int, int]:
        return (0, -1) if self._timestamp is None else (1, self._timestamp)

    def offset(self) -> int:
        return self._offset

    def headers(self) -> Sequence[tuple[str, bytes]] | None:
        return None


class DecodeError(Exception):
    """One input cannot be decoded. Decoders catch it and return an `InvalidInput`."""

    def __init__(self, reason: str, message: str, column: str | None = None) -> None:
        self.reason, self.message, self.column = reason, message, column
        self.business_key: bytes | None = None

    def to_invalid_input(self, origin: str, offset: int, raw: bytes | None, size: int | None = None) -> InvalidInput:
        if raw is not None and (size or len(raw) > MAX_MESSAGE_BYTES):
            raw, size = raw[:TRUNCATED_PAYLOAD_BYTES], size or len(raw)
        return InvalidInput(
            self.reason,
            self.message,
            self.column,
            origin,
            offset,
            raw,
            business_key=self.business_key,
            original_size=size,
        )

    def to_invalid_message(self, message: SourceMessage, origin: str) -> InvalidInput:
        size = getattr(message, "size", None)
        if size and self.reason != "too_large":
            return build_too_large_error(size).to_invalid_message(message, origin)
        invalid = self.to_invalid_input(
            origin, message.offset() or 0, get_payload_with_schema_id(message, VALUE_SCHEMA_HEADER), size
        )
        key = get_payload_with_schema_id(message, KEY_SCHEMA_HEADER)
        invalid.raw_key = key if key is None else key[:TRUNCATED_PAYLOAD_BYTES]
        invalid.timestamp = get_kafka_timestamp(message)
        return invalid


def build_too_large_error(size: int) -> DecodeError:
    return DecodeError(
        "too_large",
        f"the input has {size:,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}. Leave large fields out at the source.",
    )


def get_kafka_timestamp(message: SourceMessage) -> int | None:
    """Return milliseconds since 1970, or None if the message has no timestamp."""
    timestamp_type, millis = message.timestamp()
    return millis if timestamp_type and millis >= 0 else None


def get_payload_with_schema_id(message: SourceMessage, header: str) -> bytes | None:
    """Return the key or the value, prefixed with the schema id in `header`, so that it is readable without headers."""
    raw = message.key() if header == KEY_SCHEMA_HEADER else message.value()
    if raw is not None:
        for name, prefix in message.headers() or ():
            if name == header and prefix:
                return bytes(prefix) + raw
    return raw
