"""Decodes the logical types that a schema names, such as days for a date and base64 for a decimal.

These are Kafka Connect's own types and the `io.debezium` ones, which stay in a schema under any `source.format`.
"""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from scd_stream.common.float32 import shorten_float32
from scd_stream.common.limits import MAX_DECIMAL_DIGITS
from scd_stream.common.timestamps import EPOCH, MICROSECOND
from scd_stream.config import Column
from scd_stream.serializers.connect_schema import AVRO_FLOAT, AVRO_TIME, CONNECT_DECIMAL, CONNECT_PREFIX, ConnectSchema
from scd_stream.serializers.structured_times import decode_structured_time
from scd_stream.values.converters import Converter
from scd_stream.values.json import JSON_ERRORS, parse_json
from scd_stream.values.scalars import ConversionError, to_bytes, truncate_repr
from scd_stream.values.temporal import NANOS_PER_UNIT, WALL_EPOCH, build_timestamp_parser, from_epoch_count

_TIME_PREFIX, _DATA_PREFIX = "io.debezium.time.", "io.debezium.data."
_UNITS_BY_PREFIX = {"": "ms", "Micro": "us", "Nano": "ns"}
_EPOCH_DAY = EPOCH.toordinal()
_INFINITE_DAYS = range(2_100_000_000, 2**31 + 1)


class LogicalTypeDecoders:
    """Builds the decoder of each field of `row_schema`. A decoder returns a value of an unexpected type unchanged."""

    def __init__(self, row_schema: ConnectSchema | None = None) -> None:
        self.row_schema = row_schema

    def build_decoder(self, field: str, column: Column) -> Converter | None:
        """Build a decoder whose result the column's converter accepts, or return None if none is needed."""
        return self.build_schema_decoder(self.row_schema and self.row_schema.get_field(field), column.type)

    def build_row_decoder(self) -> Converter | None:
        return self.build_schema_decoder(self.row_schema, "json")

    def is_ambiguous(self, field: str, column: Column) -> bool:
        """Return whether a dump may represent the field's value differently. See `history.equivalence`."""
        field_schema = self.row_schema and self.row_schema.get_field(field)
        name = (field_schema.name if field_schema else None) or ""
        is_time = name == AVRO_TIME or (name in _TEMPORAL_DECODERS and name.endswith(("Time", "Duration")))
        return is_time and column.type == "string"

    def build_schema_decoder(self, schema: ConnectSchema | None, target_type: str) -> Converter | None:
        """`target_type` is a column type, or "nested" within an array or a struct."""
        if schema is None:
            return None
        parameters = schema.parameters or {}
        if schema.name == CONNECT_DECIMAL:
            return partial(decode_decimal, parameters.get("scale"))
        if schema.name == _DATA_PREFIX + "VariableScaleDecimal":
            return decode_variable_scale_decimal
        if schema.name == _DATA_PREFIX + "Bits":
            return partial(_decode_bits, str(parameters.get("length")), target_type)
        if schema.name == AVRO_FLOAT:
            return _decode_float32
        if schema.name in _NESTED_TEXT_DECODERS:
            return _NESTED_TEXT_DECODERS[schema.name] if target_type == "nested" else None
        if schema.name in _TEMPORAL_DECODERS:
            return None if target_type in ("int", "float", "decimal") else _TEMPORAL_DECODERS[schema.name]
        return self._build_container_decoder(schema)

    def _build_container_decoder(self, schema: ConnectSchema) -> Converter | None:
        if decode_item := self.build_schema_decoder(schema.items or schema.values, "nested"):
            return partial(_decode_items, decode_item)
        decoders = {
            field.field: decode
            for field in schema.fields or ()
            if (decode := self.build_schema_decoder(field, "nested"))
        }
        return partial(_decode_fields, decoders) if decoders else None


def decode_struct(value: Any) -> Any:
    """Decode a variable-scale decimal or a structured time. Their fields identify them, so no schema is needed."""
    return decode_structured_time(decode_variable_scale_decimal(value)) if type(value) is dict else value


def decode_integer(value: Any) -> Any:
    """Also read a boolean. Debezium sends MySQL's BOOLEAN as one, or as a number if it saw it as TINYINT(1)."""
    return int(value) if type(value) is bool else decode_struct(value)


def _decode_items(decode: Converter, value: Any) -> Any:
    if type(value) is dict:
        return {name: item if item is None else decode(item) for name, item in value.items()}
    return [item if item is None else decode(item) for item in value] if type(value) is list else value


def _decode_fields(decoders: dict[str, Converter], value: Any) -> Any:
    if type(value) is not dict:
        return value
    return value | {name: decode(value[name]) for name, decode in decoders.items() if value.get(name) is not None}


def decode_decimal(scale: Any, value: Any) -> Any:
    if type(value) is not str and type(value) is not bytes:
        return value
    data = to_bytes(value)
    try:
        if 0 < len(data) <= MAX_DECIMAL_DIGITS:
            return Decimal(f"{int.from_bytes(data, signed=True)}e{-int(scale)}")
    except TypeError, ValueError, ArithmeticError:
        pass
    raise ConversionError(
        f"{truncate_repr(value)} with the scale {truncate_repr(scale)} is not a decimal. Fix the value or its schema."
    )


def decode_variable_scale_decimal(value: Any) -> Any:
    return decode_decimal(value.get("scale"), value["value"]) if type(value) is dict and "value" in value else value


def _decode_bits(length: str, target_type: str, value: Any) -> Any:
    data = to_bytes(value)
    number = int.from_bytes(data, "little")
    bit_count = int(length) if length.isdecimal() and len(length) < 7 else 0  # `bit varying` has no length of its own.
    if target_type in ("string", "nested"):
        return f"{number:0{bit_count}b}"
    return data[::-1].rjust(-(-bit_count // 8), b"\0") if target_type == "bytes" else number


def _decode_float32(value: Any) -> Any:
    return shorten_float32(value) if type(value) is float else value


def decode_date(value: Any) -> Any:
    if type(value) is not int:
        return decode_struct(value)
    try:
        return date.fromordinal(_EPOCH_DAY + value)
    except ValueError, OverflowError:
        if abs(value) in _INFINITE_DAYS:
            return date.max if value > 0 else date.min
    raise ConversionError(
        f"{truncate_repr(value)} days since 1970 is outside the years 1 to 9999. If not days, set `unit`."
    )


def build_timestamp_decoder(unit: str, epoch: datetime) -> Converter:
    return lambda value: from_epoch_count(value, unit, epoch) if type(value) is int else decode_struct(value)


def build_time_decoder(unit: str) -> Converter:
    def decode(value: Any) -> timedelta | Any:
        if type(value) is not int:
            return decode_struct(value)
        try:
            return MICROSECOND * (value * NANOS_PER_UNIT[unit] // 1000)
        except OverflowError:
            raise ConversionError(f"{truncate_repr(value)} {unit} is too long for a time. Check the unit.") from None

    return decode


def _build_text_decoder(parse: Callable[[str], Any], suffix: str = "") -> Converter:
    def decode(value: Any) -> Any:
        try:
            return parse(value.removesuffix(suffix)) if type(value) is str else value
        except (ValueError, *JSON_ERRORS):
            return value

    return decode


_TEMPORAL_DECODERS: dict[str | None, Converter] = {
    _TIME_PREFIX + "Date": decode_date,
    CONNECT_PREFIX + "Date": decode_date,
    CONNECT_PREFIX + "Time": build_time_decoder("ms"),
    CONNECT_PREFIX + "Timestamp": build_timestamp_decoder("ms", EPOCH),
    _TIME_PREFIX + "ZonedTime": _build_text_decoder(time.fromisoformat),
    # time.precision.mode=isostring ends these with a Z, although they have no zone.
    _TIME_PREFIX + "IsoDate": _build_text_decoder(date.fromisoformat, "Z"),
    _TIME_PREFIX + "IsoTime": _build_text_decoder(time.fromisoformat, "Z"),
    _TIME_PREFIX + "IsoTimestamp": _build_text_decoder(datetime.fromisoformat, "Z"),
    **{
        f"{_TIME_PREFIX}Structured{kind}": decode_structured_time
        for kind in ("Date", "Time", "ZonedTime", "Timestamp", "ZonedTimestamp", "Duration")
    },
    **{
        f"{_TIME_PREFIX}{prefix}Timestamp": build_timestamp_decoder(unit, WALL_EPOCH)
        for prefix, unit in _UNITS_BY_PREFIX.items()
    },
    **{
        f"{_TIME_PREFIX}{prefix}{kind}": build_time_decoder(unit)
        for prefix, unit in _UNITS_BY_PREFIX.items()
        for kind in ("Time", "Duration")
    },
}
# A column converts these texts by its own type. Within an array or a struct they must be decoded here.
_NESTED_TEXT_DECODERS: dict[str | None, Converter] = {
    _TIME_PREFIX + "ZonedTimestamp": _build_text_decoder(build_timestamp_parser("UTC")),
    _DATA_PREFIX + "Json": _build_text_decoder(parse_json),
}
