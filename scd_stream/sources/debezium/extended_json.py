"""Parses MongoDB's Extended JSON, in its legacy, relaxed and canonical modes."""

from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from scd_stream.serializers.message import DecodeError
from scd_stream.values.json import JSON_ERRORS, parse_record
from scd_stream.values.scalars import is_number, to_bytes, truncate_repr
from scd_stream.values.temporal import build_timestamp_parser

_UUID_SUBTYPE: Final = 4
_parse_date = build_timestamp_parser("UTC", "ms")


def parse_extended_json(text: str, field: str) -> Any:
    """Return plain values in place of the type wrappers. Raises DecodeError, which names the envelope's `field`."""
    try:
        return _decode_value(parse_record(text.encode()))
    except (*JSON_ERRORS, ValueError):
        problem = f"`{field}` is not Extended JSON: {truncate_repr(text)}."
        raise DecodeError("unreadable", f"{problem} Check the connector's transforms.") from None


def _decode_value(value: Any) -> Any:
    if type(value) is list:
        return [_decode_value(item) for item in value]
    if type(value) is not dict:
        return value
    fields = {name: _decode_value(item) for name, item in value.items()}
    if not 0 < len(fields) <= 2 or not next(iter(fields)).startswith("$"):
        return fields
    try:
        return _decode_wrapper(fields)
    except ValueError, ArithmeticError:  # Such as a date after the year 9999. Only a column that reads it is invalid.
        return fields


def _decode_wrapper(fields: dict[str, Any]) -> Any:
    match fields:
        case {"$oid": str(text)} | {"$symbol": str(text)} | {"$uuid": str(text)}:
            return text
        case {"$numberLong": str(text)} | {"$numberInt": str(text)}:
            return int(text)
        case {"$numberDecimal": str(text)} | {"$numberDouble": str(text)}:
            return Decimal(text) if is_number(text) else text
        case {"$date": value}:
            return _parse_date(value)
        case {"$binary": str(text), "$type": str(subtype)} | {
            "$binary": {"base64": str(text), "subType": str(subtype)}
        }:
            return UUID(bytes=to_bytes(text)) if int(subtype, 16) == _UUID_SUBTYPE else to_bytes(text)
        case {"$undefined": True}:
            return None
    return fields
