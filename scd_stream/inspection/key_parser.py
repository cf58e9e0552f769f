"""Parses business keys from command-line arguments and the console's search form."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from scd_stream.config import Config, DimensionSchema
from scd_stream.errors import UsageError
from scd_stream.history.comparison import build_key_encoder, get_shard
from scd_stream.sources.masking import bind_hash_key, build_hasher
from scd_stream.values.converters import ConversionError, build_converter


class BusinessKey(NamedTuple):
    values: dict[str, Any]
    encoded: bytes
    shard: int


def parse_key_arguments(columns: list[str], arguments: list[str]) -> dict[str, str]:
    """Each argument is `column=value`, or else the value of the next column that is not named."""
    named_values: dict[str, str] = {}
    positional_values = []
    for argument in arguments:
        column, equals, value = argument.partition("=")
        if not equals or column not in columns:
            positional_values.append(argument)
        elif column in named_values:
            raise UsageError(f"KEY: {column} is given twice. Give it once.")
        else:
            named_values[column] = value
    if len(arguments) != len(columns):
        raise UsageError(
            f"KEY: the business key is ({', '.join(columns)}), but got {', '.join(map(repr, arguments))}. "
            "Give one value for each column, in that order or as column=value."
        )
    return named_values | dict(
        zip((column for column in columns if column not in named_values), positional_values, strict=True)
    )


def parse_business_key(config: Config, schema: DimensionSchema, key_texts: Mapping[str, str]) -> BusinessKey:
    """The text of a masked column is its published hash, or else its clear value."""
    schema = bind_hash_key(config, schema)
    values = {name: parse_column_value(schema, name, key_texts[name]) for name in schema.business_key}
    business_key = build_key_encoder(schema)(tuple(values.get(schema_column.name) for schema_column in schema.columns))
    return BusinessKey(values, business_key, get_shard(business_key, schema.shards))


def decode_business_key(schema: DimensionSchema, encoded: bytes) -> BusinessKey:
    """The values are in their compared form, after `trim` and `ignore_case`."""
    decoded = msgspec.msgpack.decode(encoded)
    values = decoded if len(schema.business_key) > 1 else [decoded]
    return BusinessKey(dict(zip(schema.business_key, values, strict=True)), encoded, get_shard(encoded, schema.shards))


def parse_column_value(schema: DimensionSchema, name: str, text: str) -> Any:
    """For a masked column, `schema` must be from `bind_hash_key`."""
    # Users enter the canonical representation that `export` prints, not the source's `format`.
    column = schema.columns[schema.column_indexes[name]].source_column.model_copy(update={"format": None})
    if column.mask and re.fullmatch("[0-9a-f]{64}", text):
        return text
    try:
        text.encode()
        value = build_converter(column, schema.source.timezone)(text)
        return build_hasher(schema, column)(value) if column.mask and value is not None else value
    except ConversionError, UnicodeError:
        raise UsageError(f"{name}: {text!r:.100} is not a valid {column.type}. Type it as `export` shows it.") from None
