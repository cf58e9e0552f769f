"""Decodes Debezium's values where the message has no schema, or where Debezium deviates from Kafka Connect."""

import re
from datetime import datetime
from functools import partial
from typing import Any

from scd_stream.config import Column
from scd_stream.serializers.connect_schema import CONNECT_TIMESTAMP, ConnectSchema
from scd_stream.serializers.logical_types import (
    LogicalTypeDecoders,
    build_time_decoder,
    build_timestamp_decoder,
    decode_date,
    decode_decimal,
    decode_integer,
    decode_struct,
    decode_variable_scale_decimal,
)
from scd_stream.sources.debezium.flattened import METADATA_PREFIX
from scd_stream.values.converters import Converter
from scd_stream.values.scalars import ConversionError, WrongEncodingError, is_number, truncate_repr
from scd_stream.values.temporal import WALL_EPOCH, from_epoch_count

_is_base64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/]{2}|[A-Za-z0-9+/]=|==)").fullmatch


class DebeziumDecoders(LogicalTypeDecoders):
    def __init__(self, schema: ConnectSchema | None, *, decimals_are_text: bool) -> None:
        super().__init__(schema and _get_row_schema(schema))
        self._decimals_are_text = decimals_are_text

    def build_decoder(self, field: str, column: Column) -> Converter | None:
        """Without a schema, decode by the connector's defaults and the column's options."""
        if self.row_schema:
            return super().build_decoder(field, column)
        if column.type == "decimal" or (column.type in ("int", "float") and column.scale is not None):
            return partial(_decode_schemaless_decimal, column.scale, self._decimals_are_text)
        if field.startswith(METADATA_PREFIX):  # Their times are instants, not wall-clock times.
            return None
        if column.type in ("date", "timestamp") and column.unit:
            return build_timestamp_decoder(column.unit, WALL_EPOCH)
        if column.type == "date" and not column.format:
            return decode_date
        if column.type == "string" and column.unit:
            return build_time_decoder(column.unit)
        if column.type == "int":
            return decode_integer
        return None if column.type in ("json", "bytes") else decode_struct

    def is_ambiguous(self, field: str, column: Column) -> bool:
        field_schema = self.row_schema and self.row_schema.get_field(field)
        if column.type in ("date", "timestamp"):  # MySQL's zero date is sent as the epoch in a NOT NULL column.
            return field_schema is not None and not field_schema.optional
        if field_schema is None:
            return column.type == "string" and column.unit is not None
        return super().is_ambiguous(field, column)

    def build_schema_decoder(self, schema: ConnectSchema | None, target_type: str) -> Converter | None:
        if schema and schema.name == CONNECT_TIMESTAMP:
            return _decode_wall_clock_timestamp
        if schema and schema.type == "boolean" and target_type == "int":
            return decode_integer
        return super().build_schema_decoder(schema, target_type)


def _get_row_schema(schema: ConnectSchema) -> ConnectSchema:
    after = schema.get_field("after")
    return after if after and after.fields and schema.get_field("op") else schema


def _decode_wall_clock_timestamp(value: Any) -> Any:
    if type(value) is datetime:
        return value.replace(tzinfo=None)
    return from_epoch_count(value, "ms", WALL_EPOCH) if type(value) is int else value


def _decode_schemaless_decimal(scale: int | None, is_text: bool, value: Any) -> Any:
    if type(value) is not str:
        return decode_variable_scale_decimal(value)
    if is_text and "." in value:  # Base64 has no point.
        return value
    is_base64 = bool(_is_base64(value))
    if is_text and is_base64 and not is_number(value) and value.lower() != "infinity":
        raise WrongEncodingError(
            f'{truncate_repr(value)} is base64, but source.decimals is "text". Set it to "base64".'
        )
    if not (is_text or is_base64 or scale is None) and is_number(value):
        raise WrongEncodingError(f'{truncate_repr(value)} is text, but source.decimals is "base64". Set it to "text".')
    if is_text or not is_base64:
        return value
    if scale is not None:
        return decode_decimal(scale, value)
    # "1234" is a number, and it is also the base64 of -2658824.
    problem = "may be digits or base64" if is_number(value) else "looks like base64"
    raise ConversionError(
        f"{truncate_repr(value)} {problem}, and the message has no schema. Set the column's `scale`, "
        'or source.decimals = "text" if the connector has decimal.handling.mode=string.'
    )
