"""Extracts the original event from a record of the `invalid` output, so that it can be replayed."""

from collections.abc import Callable
from typing import Any

import msgspec

from scd_stream.model.reports import InvalidRecord
from scd_stream.serializers.message import InMemoryMessage
from scd_stream.values.json import JSON_ERRORS


def parse_invalid(
    data: bytes, decode: Callable[[bytes], Any] = msgspec.json.decode, join: str | None = None
) -> tuple[InMemoryMessage, str] | None:
    """Return the original event and its origin, or None if `data` is not the `invalid` record of an event.

    The event must be one of the joined table `join`, or else of the source.
    """
    expected = "invalid", "event" if join is None else f"event:{join}"
    try:
        fields = decode(data)
        if type(fields) is not dict or (fields.get("_output"), fields.get("input", "event")) != expected:
            return None
        record = msgspec.convert(fields, InvalidRecord)
    except (ValueError, *JSON_ERRORS):
        return None
    if not (record.raw or record.key):  # A dimension with a masked column keeps neither.
        return None
    return InMemoryMessage(record.raw, record.offset, record.key, record.timestamp, record.size), record.origin
