"""Reads the rows of a message for `init`, which knows neither the format nor the columns."""

from functools import lru_cache
from typing import Any

from scd_stream.config import Column
from scd_stream.config.history import Source
from scd_stream.serializers.connect_schema import ConnectSchema
from scd_stream.sources.base import replace_placeholders
from scd_stream.sources.cells import Record
from scd_stream.sources.registry import detect_format, get_source_format
from scd_stream.values.converters import Converter


def sample_rows(record: Record, schema: ConnectSchema | None) -> tuple[str | None, list[Record]]:
    """Return the `source.format` of `record`, or None for a control message, and the rows that it upserts.

    Logical types are decoded where there is a `schema`, and placeholders are null.
    Raises ConversionError for a value that contradicts its schema.
    """
    source_format, unwrapped = detect_format(record)

    def decode_value(field: str, value: Any) -> Any:
        decode = schema and _build_field_decoder(source_format.name, schema, field)
        return decode(value) if decode and value is not None else value

    rows = (replace_placeholders(source_format, row, None) for row in unwrapped.rows if row and type(row) is dict)
    decoded_rows = [{field: decode_value(field, value) for field, value in row.items()} for row in rows]
    return None if unwrapped.kind == "control" else source_format.name, decoded_rows


@lru_cache(maxsize=4096)
def _build_field_decoder(format_name: str, schema: ConnectSchema, field: str) -> Converter | None:
    return get_source_format(format_name).build_decoders(schema, Source()).build_decoder(field, Column(type="json"))
