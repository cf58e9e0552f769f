"""Converts a value to its column's canonical form (see `model.observation`), and back to a Python object."""

import binascii
import ipaddress
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from scd_stream.config import Column
from scd_stream.values.json import to_json
from scd_stream.values.scalars import (
    ConversionError,
    convert_byte_to_bool,
    to_base64,
    to_decimal,
    to_float,
    to_int,
    to_uuid,
    truncate_repr,
)
from scd_stream.values.temporal import build_date_converter, build_timestamp_converter, format_temporal

__all__ = ["ConversionError", "Converter", "build_converter", "build_python_converter"]

Converter = Callable[[Any], Any]
_STRINGIFIED_TYPES = (UUID, ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network)


def build_converter(column: Column, timezone: str) -> Converter:
    """Build a converter of non-null values, which raises ConversionError.

    The result is None for JSON's `null`, for MySQL's zero date, and under `empty_is_null` for empty
    text in any column but a string.
    """
    convert = _build_type_converter(column, timezone)
    if column.type == "string" or not column.empty_is_null:
        return convert
    return lambda value: None if is_empty(value, column) else convert(value)


def is_empty(value: Any, column: Column) -> bool:
    return type(value) is str and not (value.strip() if column.trim else value)


def build_python_converter(column_type: str) -> Converter:
    """Build a converter from a non-null canonical value to the object that typed writers take. `json` stays text."""
    return _PYTHON_CONVERTERS.get(column_type, _return_unchanged)


def _build_type_converter(column: Column, timezone: str) -> Converter:
    if column.type == "date":
        return build_date_converter(column.unit, column.format)
    if column.type == "timestamp":
        return build_timestamp_converter(timezone, column.unit, column.format)
    return _CANONICAL_CONVERTERS[column.type]


def _to_string(value: Any) -> str:
    if type(value) is str:
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal):
        return to_decimal(value)
    if isinstance(value, date | time | timedelta):
        return format_temporal(value)
    if isinstance(value, _STRINGIFIED_TYPES):
        return str(value)
    suggested_type = (
        "json" if isinstance(value, dict | list) else "bytes" if isinstance(value, bytes | memoryview) else None
    )
    remedy = f'Give the column type = "{suggested_type}".' if suggested_type else "Cast it to text in the query."
    raise ConversionError(f"{truncate_repr(value)} is not text. {remedy}")


def _return_unchanged(value: Any) -> Any:
    return value


_CANONICAL_CONVERTERS: dict[str, Converter] = {
    "string": _to_string,
    "int": to_int,
    "float": to_float,
    "decimal": to_decimal,
    "bool": convert_byte_to_bool,
    "uuid": to_uuid,
    "bytes": to_base64,
    "json": to_json,
}
_PYTHON_CONVERTERS: dict[str, Converter] = {
    "float": float,
    "decimal": Decimal,
    "date": date.fromisoformat,
    "timestamp": datetime.fromisoformat,
    "uuid": UUID,
    "bytes": binascii.a2b_base64,
}
